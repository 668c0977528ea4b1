"""Every private torch name that Sferic uses, so that a torch release which moves one is mended in one place."""
