"""Recording the ATen ops of a real run as a graph.

- `recorder.py` runs each op, `calls.py` observes the call, and `nodes.py` makes its node. `tracker.py` maps real
  tensors to the graph's values, and `building.py` holds the nodes so far.
- Sizes that may change between calls are symbols (`symbols.py`). Python code sees them as the numbers of `numbers.py`,
  which `bindings.py` carries through torch's bindings. `overlaps.py` guards writes between views at such sizes.
- `types.py` gives results their symbolic types by the ops' rules, and `untyped.py` where there is none.
- `func_transforms.py` records beneath `torch.func`, and `probing.py` keeps sizes symbolic there.
- `wrappers.py` says how a tensor subclass stands in a graph, and `formulas.py` how it goes backward.
- `reach.py` foresees what a backward would pass through, and `triton_pointers.py` what a user's kernel may write.
"""

from sferic.frontends.recording.building import Unrecordable
from sferic.frontends.recording.numbers import concrete, is_symbolic, python_type
from sferic.frontends.recording.recorder import Recorder

__all__ = ["Recorder", "Unrecordable", "concrete", "is_symbolic", "python_type"]
