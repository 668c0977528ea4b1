"""Turn values into text, without freezing the tensors and symbolic numbers in it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from sferic.frontends.bytecode import settings
from sferic.frontends.bytecode.deferred import (
    DeferredCall,
    DeferredScalar,
    DeferredText,
    PrintedObject,
    current_value,
    visible_type,
    with_grad_fn_name,
)
from sferic.frontends.bytecode.kinds import ATOMS, TENSORS, from_parts, is_immutable_class, parts
from sferic.frontends.bytecode.protocols.attributes import call_method, is_user_code, lookup, type_name

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter

_METHODS = {str: "__str__", repr: "__repr__", format: "__format__"}
_SEQUENCES = (tuple, torch.Size, slice)


def render(vm: Interpreter, function: Any, value: Any, *spec: Any) -> Any:
    """`str`, `repr`, `ascii` or `format` of a value."""
    cls = visible_type(value)
    if cls is str and function in (str, format) and spec in ((), ("",)):
        return value
    if function is ascii:
        return compose(vm, _escaped, render(vm, repr, value))
    is_plain = cls in ATOMS or cls in TENSORS or type(value) is DeferredScalar
    if not vm.recording or is_plain or _has_fixed_text(vm, value):
        return compose(vm, function, value, *spec)
    method = lookup(vm, cls, _METHODS[function])
    if method is object.__str__:
        return render(vm, repr, value)
    if method is object.__format__ and spec in ((), ("",)):
        return render(vm, str, value)
    if cls in (*_SEQUENCES, list, dict):
        return compose(vm, function, value, *spec)
    result = call_method(vm, method, value, *(spec or ("",)) * (function is format))
    if not isinstance(result, str):
        raise TypeError(f"{_METHODS[function]} returned non-string (type {type_name(result)})")
    return result


def _has_fixed_text(vm: Interpreter, value: Any) -> bool:
    """An enum's member is a constant, but a `__str__` that the user has given it may read anything."""
    cls = type(value)
    if not vm.outside.is_constant(value):
        return False
    return is_immutable_class(cls) or not any(is_user_code(lookup(vm, cls, name)) for name in _METHODS.values())


def _escaped(text: str) -> str:
    return text.encode("ascii", "backslashreplace").decode()


def compose(vm: Interpreter, function: Callable[..., Any], *args: Any) -> Any:
    """Call a pure function that makes text of its arguments."""
    if not vm.recording:
        return function(*current_value(args, copy=True))
    return deferred(vm, function, freeze(vm, args))


def deferred(vm: Interpreter, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """`function(*args)`, as text that later calls make anew if any argument varies."""
    if not _varies(vm, args):
        return settings.compute(vm, function, *current_value(args, copy=True))
    with vm.recorder.paused():
        return DeferredText(DeferredCall(function, args, function(*current_value(args, copy=True))))


def _varies(vm: Interpreter, value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        return any(_varies(vm, item) for item in (value.values() if type(value) is dict else value))
    return type(value) is not PrintedObject and not vm.outside.is_constant(value)


def can_interpolate(vm: Interpreter, values: Any) -> bool:
    """Whether `%` would ask of these values, once frozen, nothing but their text."""
    if type(values) is dict:
        values = tuple(vm.containers.read_all(values).values())
    elif type(values) is not tuple:
        is_mapping = not isinstance(values, list | str | torch.Tensor) and hasattr(type(values), "keys")
        return not is_mapping and can_interpolate(vm, (values,))
    objects = [v for v in values if type(v) is visible_type(v) and type(v) not in TENSORS and _varies(vm, v)]
    return not any(hasattr(type(value), name) for value in objects for name in ("__float__", "__index__", "__int__"))


def freeze(vm: Interpreter, value: Any, within: tuple[int, ...] = ()) -> Any:
    """A copy that prints as the value does now, whatever happens to the value later."""
    cls = type(value)
    if visible_type(value) is not cls or vm.outside.is_constant(value):
        return value
    if cls in TENSORS:
        history = type(value.grad_fn).__name__ if value.grad_fn else value.requires_grad
        return DeferredCall(with_grad_fn_name, (value.detach().clone(), history, cls is not torch.Tensor), value)
    if id(value) in within:
        return PrintedObject(*["[...]" if cls is list else "{...}"] * 2)
    inner = (*within, id(value))
    if cls in _SEQUENCES:
        return from_parts(cls, *(freeze(vm, item, inner) for item in parts(value)))
    if cls is list:
        return [freeze(vm, item, inner) for item in vm.containers.read_all(value)]
    if cls is dict and all(map(vm.outside.is_constant, vm.containers.read_all(value))):
        return {key: freeze(vm, item, inner) for key, item in vm.containers.read_all(value).items()}
    if cls is dict:
        vm.refuse("it prints a dict whose keys are objects")
        return value
    as_repr = render(vm, repr, value)
    has_str = lookup(vm, cls, "__str__") is not object.__str__
    texts = (render(vm, str, value) if has_str else as_repr, as_repr)
    if _varies(vm, texts):
        return DeferredCall(PrintedObject, texts, PrintedObject(*current_value(texts)))
    return PrintedObject(*texts)
