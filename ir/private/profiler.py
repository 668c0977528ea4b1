"""The profiler's switch and its cheap named range."""

from typing import Any

import torch

from sferic.ir.private import find

profiler_state: Any = torch.autograd.profiler
PROFILER_IS_ON = "_is_profiler_enabled"  # an attribute of `profiler_state`
find(f"torch.autograd.profiler:{PROFILER_IS_ON}")
named_range: Any = find("torch._C:_profiler._RecordFunctionFast")
