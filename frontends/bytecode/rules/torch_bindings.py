"""Calls into torch: `torch_rule`, the ready-made rules, and the rule for the native functions that have no other."""

import re
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from sferic.frontends._torch.callables import (
    CONSTANT,
    OPERATOR_MODULES,
    OPERATOR_TYPES,
    UNOBSERVABLE,
    UNRECORDABLE,
    has_python_kernel,
)
from sferic.frontends._torch.tensors import TensorBase, is_graph_object
from sferic.frontends.bytecode.calls import DECLINE, R, Rule, call_unrecorded, family, rule
from sferic.frontends.bytecode.deferred import DeferredScalar, DeferredText
from sferic.frontends.bytecode.histories import sets_gradient
from sferic.frontends.bytecode.interpreter import Interpreter, Opacity
from sferic.frontends.bytecode.kinds import ATOMS, C_METHODS, TENSORS, Kind, kind_of
from sferic.frontends.bytecode.op_bodies import watching_for_state
from sferic.frontends.bytecode.protocols import attributes, overrides
from sferic.frontends.guards.paths import MISSING
from sferic.frontends.recording import concrete, is_symbolic
from sferic.ir._torch import existing
from sferic.ir.inference import flatten_results

_NUMBER_HOOKS = ("__index__", "__int__", "__float__", "__torch_function__", "__array__", "__getitem__")
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)
_BLOCK_EDGES = {"__enter__": 1, "autocast_increment_nesting": 1, "__exit__": -1, "autocast_decrement_nesting": -1}
_VALUE_TYPES = (torch.device, torch.dtype, torch.finfo, torch.iinfo)
# To these, a NumPy scalar is not the same as the Python number that it holds.
_KEEPING_TYPES = frozenset(map(id, (min, max, pow, divmod, round, torch.sym_min, torch.sym_max)))

# Most of torch's bindings only choose an overload and call the dispatcher, where the recorder sees them.
_BINDINGS = frozenset(
    id(member)
    for module in OPERATOR_MODULES
    for name in dir(module)
    if type(member := getattr(module, name)) is types.BuiltinFunctionType and not name.startswith("__")
)
# These bindings go round the dispatcher.
_PAST_THE_DISPATCHER = {
    id(binding): binding
    for binding in (
        *UNRECORDABLE,
        *existing(TensorBase, "numpy data_ptr const_data_ptr untyped_storage is_set_to is_pinned"),
        *existing(TensorBase, "apply_ map_ map2_ as_subclass is_inference record_stream retain_grad"),
        *existing(torch, "from_numpy frombuffer from_file is_inference"),
    )
}


def torch_rule(*callables: object, on_numbers: bool = False) -> Callable[[R], R]:
    """Like `rule`, for a callable that reads all that it is given: the rule is applied through `call_torch`.

    With `on_numbers`, it is applied only if some argument is a tensor or a symbolic number.
    """

    def register(perform: R) -> R:
        rule(*callables)(as_torch_rule(perform, on_numbers))
        return perform

    return register


def as_torch_rule(perform: Rule, on_numbers: bool = False) -> Rule:
    """What `torch_rule` registers, for a family to give."""

    def apply(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if on_numbers and not has_graph_value(args):
            return DECLINE
        return call_torch(vm, perform, function, *args, **kwargs)

    return apply


def has_graph_value(args: Iterable[Any]) -> bool:
    """Whether any of these is a tensor or a symbolic number."""
    return any(is_symbolic(arg) or isinstance(arg, torch.Tensor) for arg in args)


def call_torch(vm: Interpreter, perform: Rule, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Apply a rule, once the containers among the arguments are guarded whole and the tensors are in the graph."""
    if id(function) in _KEEPING_TYPES:
        args = tuple(vm.outside.specialize(arg) if type(arg) is DeferredScalar else arg for arg in args)
    args = tuple([_guarded(vm, arg) for arg in args])
    kwargs = {name: _guarded(vm, arg) for name, arg in kwargs.items()}
    recorder = vm.recorder
    try:
        is_overridable = type(function) is not types.BuiltinFunctionType or id(function) in _BINDINGS
        if is_overridable and overrides.are_involved(vm, args, kwargs):
            return overrides.call(vm, function, args, kwargs)
        # A binding may read a tensor's type and dispatch nothing, so the tensor must be a guarded input by then.
        # A generator or a packed weight reaches the dispatcher in a new wrapper, which has no path.
        for arg in flatten_results([*args, *kwargs.values()]):
            if isinstance(arg, torch.Tensor) or is_graph_object(arg):
                recorder.value(arg)
        if recorder.failure is not None:
            return recorder.give_up("", function, *args, **kwargs)
        return perform(vm, function, *args, **kwargs)
    finally:
        vm.notice_failure()


def _guarded(vm: Interpreter, value: Any) -> Any:
    """An argument as torch may read it: all of a container is guarded, and so is the identity of any other object."""
    cls = type(value)
    if cls in TENSORS or cls in ATOMS or is_symbolic(value):
        return value
    if cls is DeferredText:
        return vm.outside.specialize(value)
    if cls is DeferredScalar:
        return value.number
    if issubclass(cls, list | tuple | dict):
        view = vm.containers.read_all(value)
        old = list(dict.values(view) if issubclass(cls, dict) else view)
        new = [_guarded(vm, item) for item in old]
        if all(a is b for a, b in zip(old, new, strict=True)):
            return view
        return dict(zip(view, new, strict=True)) if issubclass(cls, dict) else (tuple, list)[cls is list](new)
    if kind_of(cls) is Kind.OBJECT and not (issubclass(cls, torch.Tensor) or is_graph_object(value)):
        hooks = [attributes.lookup(vm, cls, name) for name in _NUMBER_HOOKS]
        is_outside = id(value) in vm.outside.paths
        if any(type(hook) is types.FunctionType or (is_outside and hook is not MISSING) for hook in hooks):
            vm.refuse_opaque(f"it passes torch a {cls.__qualname__}, whose contents can't be guarded")
        vm.outside.guard_identity(value)
    return value


# Ready-made rules, as in `torch_rule(function)(run_directly)`.


def run_directly(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a function whose every dealing with tensors goes through the dispatcher."""
    return vm.recorder.call_binding(function, args, kwargs)


def run_specialized(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a function that also looks at sizes or numbers itself."""
    specialize = vm.recorder.specialize
    return function(*specialize(args), **{name: specialize(value) for name, value in kwargs.items()})


def run_unrecorded(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a function that later calls needn't repeat."""
    vm.recorder.open_blocks += _BLOCK_EDGES.get(getattr(function, "__name__", ""), 0)
    with vm.recorder.paused():
        return function(*concrete(args), **concrete(kwargs))


def run_refused(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a function that can't be recorded: the call falls back, and the warning names the function."""
    owner = getattr(function, "__objclass__", None)
    home = owner.__name__.removesuffix("Base") if owner else getattr(function, "__module__", "torch")
    name = f"{home}.{getattr(function, '__name__', function)}".replace("torch._tensor.", "Tensor.")
    return vm.recorder.give_up(f"`{name}` can't be recorded", function, *args, **kwargs)


def read_state(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a getter of global state, which the guards call again."""
    args = vm.recorder.specialize(args)
    if kwargs.keys() == {"group"} and not args:
        args, kwargs = tuple(kwargs.values()), {}
    if kwargs or any(isinstance(argument, torch.Tensor | list | dict) for argument in args):
        return run_refused(vm, function, *args, **kwargs)
    if function is torch.is_autocast_enabled and not args:
        args = ("cuda",)
    with vm.recorder.paused():
        value = vm.recorder.state.read(function, args)
    if not isinstance(value, _PLAIN):
        del vm.recorder.state.at_entry[function, args]
        vm.recorder.fail(f"`{function.__name__}` gives an object of torch's that can't be guarded")
    return value


torch_rule(torch.Size, *_VALUE_TYPES, *CONSTANT)(run_directly)
torch_rule(*UNOBSERVABLE)(run_unrecorded)
torch_rule(
    *existing(torch.autograd.profiler.record_function, "__enter__ __exit__"),
    *existing(torch.cuda, "is_available device_count"),
    *existing(torch.cuda.nvtx, "range_push range_pop range_start range_end mark"),
    *existing(torch.accelerator, "is_available current_accelerator device_count"),
    *existing(torch.backends.mps, "is_available is_built"),
    *existing(torch.xpu, "is_available"),
    *existing(torch, "autocast_increment_nesting autocast_decrement_nesting clear_autocast_cache"),
)(run_unrecorded)
torch_rule(
    *existing(torch.Tensor, "__array__ __repr__ __format__ __deepcopy__ __reduce_ex__ __dlpack__"),
    *existing(torch.Tensor, "register_post_accumulate_grad_hook share_memory_"),
)(run_refused)


def _bindings(function: Any) -> Rule | None:
    perform = _binding_rule(function)
    return perform and as_torch_rule(perform)


def _binding_rule(function: Any) -> Rule | None:
    """How to call one of torch's native functions that has no rule of its own."""
    kind = type(function)
    if id(function) in _PAST_THE_DISPATCHER:
        return run_refused
    if id(function) in _BINDINGS:
        return run_directly
    if issubclass(kind, OPERATOR_TYPES):
        return _call_operator
    if kind in C_METHODS:
        home = function.__objclass__
        if home is TensorBase or home is torch.Size or (home in _VALUE_TYPES and function.__name__ != "__enter__"):
            return run_directly
        return run_refused if home is torch.Generator or home is torch.device else None
    is_torchs = kind is types.BuiltinFunctionType and str(function.__module__).partition(".")[0] == "torch"
    return _call_extension if is_torchs else None


def _call_operator(vm: Interpreter, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A graph's effects come after its ops, but a body in Python could read what the function has just written."""
    if not has_python_kernel(operator):
        return run_directly(vm, operator, *args, **kwargs)
    if any(effect.observable and not sets_gradient(effect) for effect in vm.outside.effects):
        vm.refuse(f"it changes Python state, which {operator} may read", opacity=Opacity.REQUIRED)
        return call_unrecorded(vm, operator, args, kwargs)
    state: list[str] = []
    try:
        with watching_for_state(state):
            result = run_directly(vm, operator, *args, **kwargs)
    finally:
        if state:
            vm.refuse(f"it calls {operator}, whose body uses {state[0]}", opacity=Opacity.REQUIRED)
    return result if vm.recording else concrete(result)


def _call_extension(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A function of `torch._C` that is no operator."""
    owner = type(args[0]) if args else object
    is_placement = kind_of(owner) is Kind.VALUE and owner.__module__.startswith("torch.distributed.")
    if is_placement or hasattr(owner, "__members__"):  # a method of that, or of one of torch's enumerations
        return function(*args, **kwargs)
    is_getter = re.match(r"_?(\w+_)?(get|is|has|are|len)[_A-Z]", function.__name__)
    return (read_state if is_getter else run_refused)(vm, function, *args, **kwargs)


family(_bindings, first=True)  # ahead of the rules for any method of an immutable value, or any `__getattribute__`
