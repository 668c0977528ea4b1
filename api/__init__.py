"""Sferic, a compiler for PyTorch."""
