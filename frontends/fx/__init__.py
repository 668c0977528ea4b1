"""FX graphs in, and out again."""

from sferic.frontends.fx.exporting import to_graph_module
from sferic.frontends.fx.walking import run_graph

__all__ = ["run_graph", "to_graph_module"]
