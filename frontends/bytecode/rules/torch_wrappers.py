"""Rules for making tensor subclasses, and how a custom `Function` saves and returns them."""

import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from sferic.frontends._torch import subclasses
from sferic.frontends._torch.callables import OPERATOR_TYPES
from sferic.frontends.bytecode import calls
from sferic.frontends.bytecode.calls import DECLINE, family, rule
from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.frontends.bytecode.protocols import overrides
from sferic.frontends.bytecode.rules.torch_bindings import run_refused, run_unrecorded, torch_rule
from sferic.frontends.guards.paths import Constant
from sferic.frontends.recording import concrete, wrappers
from sferic.frontends.recording.formulas import EagerBackward
from sferic.frontends.recording.wrappers import Shell, is_wrapper_subclass
from sferic.ir.ops.autograd import CustomContext, backward_of, fill_context
from sferic.ir.values import Argument

aten = torch.ops.aten

_OF_A_SHELL = {"strides", "storage_offset", "memory_format", "dtype", "layout", "device", "requires_grad", "pin_memory"}


@rule(*subclasses.OVERRIDE_SWITCHES, *subclasses.OVERRIDE_GETTERS)
def _switch_overrides(vm: Interpreter, function: Any, /, *args: Any) -> Any:
    overrides.are_enabled(vm)
    return run_unrecorded(vm, function, *args)


@torch_rule(subclasses.make_wrapper_subclass)
def _make_wrapper(vm: Interpreter, function: Any, cls: type, /, size: Any, *args: Any, **options: Any) -> Any:
    if args[6:] or any(options[name] for name in options.keys() - _OF_A_SHELL):
        return run_refused(vm, function, cls, size, *args, **options)
    recorder, strides = vm.recorder, args[0] if args else options.get("strides")
    with recorder.paused():
        wrapper = function(cls, concrete(size), *concrete(args), **concrete(options))
    if not is_wrapper_subclass(wrapper):
        recorder.fail(f"it makes a {cls.__name__}, a tensor subclass that has no `__tensor_flatten__`")
        return wrapper
    if strides is not None and wrappers.shell_of(wrapper).strides is not None:
        recorder.specialize((size, strides))
    recorder.specialize((args[1:2], options.get("storage_offset")))
    recorder.add_handle(wrapper, recorder.value(tuple(size)))
    return wrapper


@rule(Tensor.as_subclass)
def _as_subclass(vm: Interpreter, function: Any, tensor: Tensor, /, cls: type[Tensor]) -> Any:
    return _with_class(vm, tensor, cls, aten.alias.default, lambda alias: function(alias, cls))


@rule(subclasses.make_subclass)
def _make_subclass(vm: Interpreter, function: Any, cls: Any, data: Tensor, /, require_grad: bool = False) -> Any:
    if require_grad or cls is torch.nn.Parameter:
        return DECLINE
    return _with_class(vm, data, cls, aten.detach.default, lambda alias: function(cls, alias))


def _with_class(vm: Interpreter, tensor: Tensor, cls: Any, view: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    recorder = vm.recorder
    is_plain = isinstance(cls, type) and issubclass(cls, Tensor) and not subclasses.has_own_dispatch(cls)
    if not is_plain or recorder.transforms.depth or is_wrapper_subclass(tensor) or recorder.value(tensor) is None:
        return DECLINE
    with subclasses.without_subclass_overrides():
        alias = view(tensor)
        with recorder.paused():
            made = convert(alias)
    if (value := recorder.value(alias)) is not None:
        recorder.bind(made, value)
    return made


def _correct_aliasing(vm: Interpreter, function: Any, /, func: Any, args: Any, kwargs: Any, out: Any) -> Any:
    """It picks the argument that an op returns, or makes two wrappers share a storage, which holds nothing."""
    with vm.recorder.paused():
        result = function(func, concrete(args), concrete(kwargs), plain := concrete(out))
    return out if result is plain else result


@family
def _aliasing(function: Any) -> Any:
    is_it = type(function) is types.FunctionType and function.__name__ == "return_and_correct_aliasing"
    return _correct_aliasing if is_it and function.__module__ == subclasses.PYTHON_DISPATCH else None


def _open_composite(vm: Interpreter, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A subclass's own composite op, such as one that dequantises, is interpreted so that its parts can fuse."""
    body = overrides.is_inside_subclass(vm) and subclasses.python_decomposition(operator)
    if not body or any(map(wrappers.is_subclassed, wrappers.tensors_in(args, kwargs))):
        return DECLINE
    vm.outside.register(Constant(body), body)
    return calls.start(vm, body, args, kwargs)


family(lambda function: _open_composite if issubclass(type(function), OPERATOR_TYPES) else None, first=True)


# Custom `Function`s. A graph can save only its own values, so backward puts a fresh wrapper together again.


class _Flattened(NamedTuple):
    """A fresh wrapper, whose tensors are given by their positions among the saved ones."""

    shell: Shell
    state: dict[str, Any]
    inner: dict[str, Any]
    handle: int | None


def with_twins(vm: Interpreter, results: Sequence[Any], saved: Sequence[Any], inputs: Sequence[Any]) -> Any:
    """The results and the saved tensors, with a twin for each resulting wrapper, which may take a new history."""
    twins = {id(result): twin(vm, result) for result in results if is_wrapper_subclass(result)}
    own = twins.keys() - set(map(id, inputs))
    return [twins.get(id(item), item) for item in results], [twins[id(t)] if id(t) in own else t for t in saved]


def twin(vm: Interpreter, wrapper: Tensor) -> Tensor:
    """A second wrapper of the same inner tensors, with no history."""
    recorder = vm.recorder
    if id(wrapper) in vm.outside.paths:
        for name in wrappers.state_of(wrapper):
            vm.getattr(wrapper, name)  # so that later calls find each attribute
    with recorder.paused():
        second = wrappers.twin_of(wrapper)
    if (value := recorder.value(wrapper)) is not None:
        recorder.add_handle(second, value.shape)
    return second


def flatten_saved(vm: Interpreter, context: CustomContext, saved: Sequence[Any]) -> tuple[CustomContext, Argument]:
    """The context that later calls have in place of this one, and the values that they save."""
    recorder, function = vm.recorder, context._sferic_function
    is_formula = function is EagerBackward
    values: list[Argument] = []

    def keep(tensor: Any, has_history: bool = True) -> int:
        value = recorder.value(tensor)
        values.append(value if has_history or value is None else recorder.argument(tensor, detach=True))
        return len(values) - 1

    def flatten(tensor: Any, has_history: bool) -> Any:
        if not is_wrapper_subclass(tensor) or id(tensor) in vm.outside.paths:
            return keep(tensor, has_history or is_wrapper_subclass(tensor))
        state = wrappers.state_of(tensor)
        inner = {name: flatten(state.pop(name), False) for name in list(state) if isinstance(state[name], Tensor)}
        handle = keep(tensor) if has_history else None
        return _Flattened(wrappers.shell_of(tensor, recorder.shape(tensor)), state, inner, handle)

    if not is_formula and any(map(wrappers.is_plain_subclass, saved)):
        vm.refuse_opaque(f"{function.__qualname__} saves a tensor subclass that holds its own data")
    if not (is_formula or any(map(is_wrapper_subclass, saved))):
        return context, recorder.value(saved)
    # A formula's own nodes give a history to what they have saved.
    flat = {"saved_tensors": [flatten(tensor, not is_formula) for tensor in saved]}
    if is_formula:
        flat["edges"] = [keep(edge) for edge in vars(context)["edges"]]
    attributes = {name: value for name, value in vars(context).items() if name not in flat}
    later = CustomContext()
    fill_context(later, _Unflattening, attributes | {"_sferic_flat": (function, flat)})
    return later, tuple(values)


class _Unflattening(Function):
    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (function, flat), values = ctx._sferic_flat, ctx.saved_tensors
        try:
            for name, items in flat.items():
                setattr(ctx, name, tuple([_unflatten(item, values) for item in items]))
            return backward_of(function, ctx, grads)
        finally:
            for name in flat:
                setattr(ctx, name, ())


def _unflatten(saved: int | _Flattened, values: Sequence[Any]) -> Any:
    if isinstance(saved, int):
        return values[saved]
    state = saved.state | {name: _unflatten(inner, values) for name, inner in saved.inner.items()}
    return wrappers.make_wrapper(saved.shell, state, None if saved.handle is None else values[saved.handle])
