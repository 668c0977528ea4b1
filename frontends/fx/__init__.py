"""FX graphs in, and out again."""

from sferic.frontends.fx.exporting import to_graph_module

__all__ = ["to_graph_module"]
