"""The check for a machine with a GPU: `make gpu-check`."""
