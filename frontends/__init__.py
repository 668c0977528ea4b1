"""The frontends: a program in, a graph out."""
