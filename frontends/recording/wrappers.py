"""Wrapper subclasses: tensors that have no data of their own, but keep other tensors among their attributes.

A graph computes only on those inner tensors. A wrapper's own value in the graph is its *handle*, which gives its sizes
and its place in autograd's history, and whose data no node reads. An outside wrapper is its own handle. That of a
fresh one is an `autograd.placeholder`, through which the gradient passes whatever its class.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MemberDescriptorType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sferic.frontends._torch.subclasses import has_own_dispatch, make_wrapper_subclass, without_subclass_overrides
from sferic.ir._torch import skip_dynamo_recursively
from sferic.ir.inference import flatten_results
from sferic.ir.ops.autograd import make_placeholder
from sferic.ir.ops.memory import grafted
from sferic.ir.types import PLAIN_TENSORS, dense_strides


def is_subclassed(value: object) -> bool:
    return type(value) not in PLAIN_TENSORS and issubclass(type(value), Tensor)


def is_wrapper_subclass(value: Any) -> bool:
    """A class that can be flattened promises that its instances are nothing but their attributes."""
    if not (is_subclassed(value) and has_own_dispatch(type(value)) and hasattr(type(value), "__tensor_flatten__")):
        return False
    with without_subclass_overrides():
        return not value.is_nested and value.layout is torch.strided


def is_plain_subclass(value: Any) -> bool:
    """A subclass with no `__torch_dispatch__` holds its own data, and is a plain tensor to every op."""
    if not is_subclassed(value) or has_own_dispatch(type(value)):
        return False
    return not issubclass(type(value), torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer)


def as_class(tensor: Tensor, cls: type[Tensor] = Tensor) -> Tensor:
    with without_subclass_overrides():
        return Tensor.as_subclass(tensor, cls)


def tensors_in(args: Iterable[Any], kwargs: Mapping[str, Any] | None = None) -> list[Tensor]:
    """The tensors among a call's arguments, each once."""
    items = flatten_results([*args, *(kwargs or {}).values()])
    return list({id(item): item for item in items if issubclass(type(item), Tensor)}.values())


class Shell(NamedTuple):
    """What torch itself knows of a wrapper."""

    cls: type
    shape: Sequence[int]
    strides: Sequence[int] | None  # None, as is the offset, if it is contiguous from the start of its storage
    offset: int | None
    dtype: torch.dtype
    device: torch.device


def shell_of(wrapper: Tensor, shape: Sequence[int] | None = None) -> Shell:
    with without_subclass_overrides():
        strides, offset = wrapper.stride(), int(wrapper.storage_offset())
        sizes = tuple(wrapper.shape if shape is None else shape)
        shell = Shell(type(wrapper), sizes, strides, offset, wrapper.dtype, wrapper.device)
        is_contiguous = not offset and strides == dense_strides(wrapper.shape)
    return shell._replace(strides=None, offset=None) if is_contiguous else shell


def make_wrapper(shell: Shell, state: Mapping[str, Any], handle: Tensor | None = None) -> Tensor:
    """A wrapper with these attributes, whose gradient goes to `handle`. None of its class's code runs."""
    cls, shape, strides, offset, dtype, device = shell
    wrapper: Tensor = make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=device)
    for name, value in state.items():
        object.__setattr__(wrapper, name, value)
    return wrapper if handle is None else with_history(wrapper, handle)


def state_of(wrapper: Tensor) -> dict[str, Any]:
    """A wrapper's attributes, those in slots too."""
    spaces = (vars(base) for base in type(wrapper).__mro__ if "__slots__" in vars(base))
    slots = [name for space in spaces for name, field in space.items() if type(field) is MemberDescriptorType]
    return {name: getattr(wrapper, name) for name in slots if hasattr(wrapper, name)} | vars(wrapper)


def twin_of(wrapper: Tensor, handle: Tensor | None = None) -> Tensor:
    """A second wrapper of the same inner tensors. Unlike `detach`, it needs nothing of the class."""
    return make_wrapper(shell_of(wrapper), state_of(wrapper), handle)


def parts_of(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor, then all that it wraps, at any depth."""
    yield tensor
    for inner in tensors_in(state_of(tensor).values()) if is_wrapper_subclass(tensor) else ():
        yield from parts_of(inner)


def placeholder_for(tensor: Tensor) -> Tensor:
    with without_subclass_overrides():
        return make_placeholder(tensor.shape, tensor.dtype, tensor.device)


def handle_of(tensor: Tensor) -> Tensor:
    """A plain tensor with no data, whose gradient goes to this one."""
    with without_subclass_overrides():
        return grafted(placeholder_for(tensor), tensor)


def with_history(wrapper: Tensor, handle: Tensor) -> Tensor:
    """Make the wrapper's gradient go to the handle, whatever its history was."""
    if handle.requires_grad:
        with torch.enable_grad():
            _Wrap.apply([wrapper], handle)
    return wrapper


class _Wrap(torch.autograd.Function):
    """The wrapper comes in a list, so that torch gives a history to that very object, and takes no view of it."""

    @staticmethod
    def forward(ctx: Any, wrapper: list[Tensor], handle: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return wrapper.pop()

    @staticmethod
    @skip_dynamo_recursively
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None]:
        return None, grad
