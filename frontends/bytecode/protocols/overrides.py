"""Give a call to the `__torch_function__` of its arguments, as torch's bindings do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch.overrides import TorchFunctionMode

from sferic.frontends._torch.subclasses import NO_TORCH_FUNCTION, are_overrides_enabled
from sferic.frontends.guards.paths import MISSING, show
from sferic.frontends.recording.wrappers import is_subclassed, tensors_in

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter


def are_involved(vm: Interpreter, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> bool:
    """Whether some argument has a `__torch_function__` that torch would call at present."""
    classes = {type(tensor) for tensor in tensors_in(args, kwargs) if is_subclassed(tensor)}
    if not any(vm.getattr(cls, "__torch_function__") is not NO_TORCH_FUNCTION for cls in classes):
        return False
    return are_enabled(vm)


def are_enabled(vm: Interpreter) -> bool:
    """The first answer is guarded, so ask before switching overrides off."""
    return bool(vm.recorder.state.read(are_overrides_enabled, ()))


def call(vm: Interpreter, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call a native function. If it asks for no override, it has run unseen, and the recording ends."""
    with _Interpreting(vm) as mode:
        result = function(*args, **kwargs)
    if not mode.was_asked:
        vm.refuse_opaque(f"it gives a tensor subclass to `{show(function)}`, which can't be recorded")
    return result


def read_field(vm: Interpreter, tensor: Any, field: Any) -> Any:
    """What the override makes of an attribute such as `shape`; MISSING if torch asks for none."""
    if not are_involved(vm, (tensor,)):
        return MISSING
    with _Interpreting(vm) as mode:
        value = field.__get__(tensor)
    return value if mode.was_asked else MISSING


def call_subclass(vm: Interpreter, method: Any, args: tuple[Any, ...]) -> Any:
    """Interpret a `__torch_function__` or a `__torch_dispatch__`."""
    was_inside, vm.rule_state[call_subclass] = is_inside_subclass(vm), True
    try:
        return vm.call(method, args)
    finally:
        vm.rule_state[call_subclass] = was_inside


def is_inside_subclass(vm: Interpreter) -> bool:
    return bool(vm.rule_state.get(call_subclass))


class _Interpreting(TorchFunctionMode):
    """Torch asks a mode first, and tells it what it would tell the subclasses: `x + y` may arrive as `add`."""

    def __init__(self, vm: Interpreter) -> None:
        super().__init__()
        self.vm = vm
        self.was_asked = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.was_asked = True
        vm, tensors = self.vm, tensors_in(args, kwargs)
        for cls in types:
            if owner := [tensor for tensor in tensors if type(tensor) is cls and is_subclassed(tensor)]:
                method = vm.getattr(owner[0], "__torch_function__")
                given = (function, types, args) if kwargs is None else (function, types, args, kwargs)
                if (result := call_subclass(vm, method, given)) is not NotImplemented:
                    return result
        return NotImplemented
