"""Kernels written in C for what fusion can't express: matrix products, attention, convolution and pooling."""

from sferic.executors.cpu.library.claims import build, covers, declines, fuse, prepare

__all__ = ["build", "covers", "declines", "fuse", "prepare"]
