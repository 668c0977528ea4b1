"""The FX frontend: `importing.py` records a `torch.fx` graph, and `exporting.py` makes one from ours."""

from sferic.frontends.fx.exporting import to_graph_module

__all__ = ["to_graph_module"]
