"""The private torch names that tensor subclasses need."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sferic.frontends._torch.dispatcher import (
    COMPOSITE,
    MODE_KEYS,
    callers_keys,
    excluded_keys,
    forced_keys,
    has_kernel,
    included_keys,
    key_set,
)
from sferic.ir._torch import DispatchMode, existing, private

_C: Any = torch._C

make_wrapper_subclass = private("torch:Tensor._make_wrapper_subclass")
make_subclass = private("torch:Tensor._make_subclass")
running_node: Callable[[], Any] = private("torch._C:_current_autograd_node")
PYTHON_DISPATCH = "torch.utils._python_dispatch"

# --- `__torch_function__`

NO_TORCH_FUNCTION = private("torch._C:_disabled_torch_function_impl")
without_subclass_overrides = private("torch._C:DisableTorchFunctionSubclass")
are_overrides_enabled: Callable[[], bool] = private("torch._C:_is_torch_function_enabled")
_SWITCHES = [without_subclass_overrides, private("torch._C:DisableTorchFunction")]
OVERRIDE_SWITCHES = [each for cls in _SWITCHES for each in (cls, cls.__enter__, cls.__exit__)]
OVERRIDE_GETTERS = [are_overrides_enabled, *existing(_C, "_is_torch_function_all_disabled")]

# --- `__torch_dispatch__`

_DECOMPOSITIONS = {"torch._decomp": "decomposition_table", "torch._inductor.decomposition": "decompositions"}
_PLANNERS = ("torch.distributed.tensor._sharding_prop", "torch.distributed.device_mesh")
_SNAPSHOT_KEY = key_set("PythonTLSSnapshot")


def has_own_dispatch(cls: type[Tensor]) -> bool:
    return cls.__torch_dispatch__ is not Tensor.__torch_dispatch__


def python_decomposition(operator: Any) -> Any:
    """For a library's composite op, the function that it has registered with torch as the op's decomposition."""
    is_packet = not hasattr(type(operator), "name")
    overload = operator.default if is_packet and operator.overloads() == ["default"] else operator
    tables = (getattr(sys.modules.get(module), name, {}) for module, name in _DECOMPOSITIONS.items())
    body = next((table[overload] for table in tables if overload in table), None)
    is_composite = body and overload.namespace != "aten" and has_kernel(overload, COMPOSITE)
    return body if is_composite else None


class BelowAutograd(DispatchMode):
    """A mode that gets each op where a subclass would, with the subclasses among its arguments.

    `part` runs with no autograd and no autocast, as `__torch_dispatch__` does, and may enter a mode of its own.
    """

    def __init__(self, part: Callable[[Any, Sequence[type], Sequence[Any], Mapping[str, Any]], Any]) -> None:
        self.part = part

    def __torch_dispatch__(self, overload: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_bookkeeping():
            return overload(*args, **kwargs)
        included = included_keys() - MODE_KEYS
        excluded = excluded_keys() - _SNAPSHOT_KEY
        with callers_keys(), forced_keys(included, excluded), torch.no_grad():
            return self.part(overload, list(filter(has_own_dispatch, types)), args, kwargs)


def _is_bookkeeping() -> bool:
    """Whether DTensor runs this op to plan another, as it does once for each kind of call, on fakes or on its mesh."""
    frame: Any = sys._getframe(2)
    while frame and not (module := frame.f_globals.get("__name__", "")).startswith(("sferic.", *_PLANNERS)):
        frame = frame.f_back
    return bool(frame) and module.startswith(_PLANNERS)


# --- Torch's own subclasses. Importing their modules would import Dynamo, so they are known by name.

COLLECTIVES = "torch.distributed._functional_collectives"
GROUP_LOOKUPS = ("_resolve_group", "_resolve_group_name", "_get_group_size_by_name")
ASKS_FOR_TRACING = "_are_we_tracing"
LOCAL_TENSOR, SPEC = "_local_tensor", "_spec"
DTENSOR_HANDLERS = ("_op_dispatcher", "_custom_op_handlers")  # `loss_parallel` adds to them


def waited(tensor: Any) -> Any:
    """The plain tensor in place of a collective's pending result."""
    module = sys.modules.get(COLLECTIVES)
    is_pending = module and type(tensor) is module.AsyncCollectiveTensor and not tensor.requires_grad
    return tensor.trigger_wait() if is_pending else tensor


def replicates_implicitly() -> bool:
    return bool(sys.modules["torch.distributed.tensor"].DTensor._op_dispatcher._allow_implicit_replication)


def tracks_random_offsets() -> bool:
    """Whether a random op on a DTensor moves the generator to its shard's place, which no op shows."""
    return sys.modules["torch.distributed.tensor._random"]._rng_tracker is not None


def holds_mask(spec: Any) -> bool:
    """Whether a DTensor from a sharded embedding has left a tensor in its placement, for its reduction to use."""
    return any(getattr(getattr(each, "mask_buffer", None), "data", None) is not None for each in spec.placements)
