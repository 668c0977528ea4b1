"""The profiler's switch and its cheap named range."""

from typing import Any

import torch

profiler_state: Any = torch.autograd.profiler
PROFILER_IS_ON = "_is_profiler_enabled"  # an attribute of `profiler_state`
named_range: Any = torch._C._profiler._RecordFunctionFast
