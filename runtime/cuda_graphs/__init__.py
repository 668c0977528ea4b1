"""Capturing regions as CUDA graphs, and replaying them."""

from sferic.runtime.cuda_graphs.region import CapturedRegion

__all__ = ["CapturedRegion"]
