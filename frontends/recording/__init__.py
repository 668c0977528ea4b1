"""Recording the ATen ops of a real run as a graph.

`recorder.py` runs each op, `nodes.py` adds its node, and `tracker.py` maps real tensors to the graph's values. Sizes
that may change between calls are symbols (`symbols.py`), which Python code sees as the numbers of `numbers.py`.
`types.py` gives results their symbolic types by the ops' rules, and `untyped.py` where there is none.
`func_transforms.py` records beneath `torch.func`, and `probing.py` keeps sizes symbolic there.
`wrappers.py` says how a tensor subclass stands in a graph, and `formulas.py` how it goes backward.
"""

from sferic.frontends.recording.building import Unrecordable
from sferic.frontends.recording.numbers import concrete, is_symbolic, python_type
from sferic.frontends.recording.recorder import Recorder

__all__ = ["Recorder", "Unrecordable", "concrete", "is_symbolic", "python_type"]
