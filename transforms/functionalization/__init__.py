"""Turning a graph with views and writes into a pure core, and a tail that gives eager's aliasing back."""

from sferic.transforms.functionalization.walk import functionalize

__all__ = ["functionalize"]
