"""Rules for indexing a tensor, and for making one from Python data, as an index that is a list needs.

Torch's own indexing looks at the real sizes (it skips a slice that covers its axis) and reads a tensor that stands for
an int, and the recorder would see neither. So indexing is lowered to ops here. Whatever is unusual or wrong is left to
torch, with its sizes specialized. Methods are taken from `TensorBase`, since eager wouldn't call a user's replacement.
"""

import numbers
from typing import Any

import torch

from sferic.frontends._torch.functorch import is_batched
from sferic.frontends._torch.tensors import LEGACY_TENSOR_TYPE, TensorBase
from sferic.frontends.bytecode.calls import DECLINE, family, rule
from sferic.frontends.bytecode.deferred import current_value
from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.frontends.bytecode.kinds import is_numpy_number
from sferic.frontends.bytecode.number_lists import as_input
from sferic.frontends.bytecode.rules.pure import tensor_from_array
from sferic.frontends.bytecode.rules.torch_bindings import call_torch, torch_rule
from sferic.frontends.recording import Recorder, concrete, is_symbolic

aten = torch.ops.aten

_MASKS = (torch.bool, torch.uint8)
_INDICES = (torch.int64, torch.int32)
_DATA_KEYWORDS = ("data", "obj")


@torch_rule(TensorBase.__getitem__)
def _get_item(vm: Interpreter, function: Any, tensor: torch.Tensor, index: Any, /) -> Any:
    lowered = _lower(vm, tensor, index)
    if lowered is None:
        return _leave_to_torch(vm, function, tensor, index)
    view, indices = lowered
    if indices:
        return aten.index.Tensor(view, indices)
    return aten.alias.default(view) if view is tensor else view


@torch_rule(TensorBase.__setitem__)
def _set_item(vm: Interpreter, function: Any, tensor: torch.Tensor, index: Any, value: Any, /) -> Any:
    is_number = is_symbolic(value) or type(value) in (int, float, bool)
    lowered = _lower(vm, tensor, index) if is_number or isinstance(value, torch.Tensor) else None
    if lowered is None:
        return _leave_to_torch(vm, function, tensor, index, value)
    view, indices = lowered
    if is_number:
        if indices:
            aten.index_put_.default(view, indices, torch.full((), value, dtype=view.dtype, device=view.device))
        else:
            TensorBase.fill_(view, value)
        return None
    # The value may have more axes than its place, if the extra ones are leading and of size 1.
    while value.ndim > (0 if indices else view.ndim) and _is_one(vm.recorder.shape(value)[0]):
        value = TensorBase.squeeze(value, 0)
    if indices:
        aten.index_put_.default(view, indices, value)
    elif value.ndim <= view.ndim and all(map(_fills, reversed(concrete(value.shape)), reversed(view.shape))):
        TensorBase.copy_(view, value)
    else:
        _leave_to_torch(vm, function, tensor, index, value)
    return None


def _is_one(size: Any) -> bool:
    return type(size) is int and size == 1


def _fills(size: int, place: int) -> bool:
    return size in (1, place)


def _leave_to_torch(vm: Interpreter, function: Any, tensor: torch.Tensor, index: Any, *value: Any) -> Any:
    items = index if isinstance(index, tuple) else (index,)
    for item in (*items, *value):
        plain = item is None or item is Ellipsis or isinstance(item, slice | torch.Tensor)
        if not plain and not all(isinstance(leaf, numbers.Number) for leaf in _leaves(item)):
            reason = f"a tensor is indexed with, or assigned, this {type(item).__name__}"
            return vm.recorder.give_up(reason, function, tensor, index, *value)
    try:
        return function(*vm.recorder.specialize((tensor, index, *value)))
    except IndexError:
        if any(isinstance(item, torch.Tensor) for item in items):
            vm.recorder.fail("an index is out of range", transient=True)
        raise


def _lower(vm: Interpreter, tensor: torch.Tensor, index: Any) -> tuple[torch.Tensor, list[Any]] | None:
    """The view that ints, slices and None select, and the tensors that then index it. None: leave it to torch."""
    if type(index) is list and not all(isinstance(item, int) for item in index):
        return None  # torch may take it for a tuple
    items = [_normalize(vm, item, tensor) for item in (index if type(index) is tuple else (index,))]
    if any(item is NotImplemented for item in items) or sum(item is Ellipsis for item in items) > 1:
        return None
    skipped = tensor.ndim - sum(map(_axes_taken, items))
    if skipped < 0:
        return None
    view, axis, covered = tensor, 0, 0
    indices: list[Any] = []
    for item in items:
        if item is Ellipsis:
            axis += skipped
        elif item is None:
            view, axis = TensorBase.unsqueeze(view, axis), axis + 1
        elif type(item) is slice:
            if item.start is not None or item.stop is not None or item.step != 1:
                view = aten.slice.Tensor(view, axis, item.start, item.stop, item.step)
            axis += 1
        elif isinstance(item, torch.Tensor):
            indices += [None] * (axis - covered) + [item]
            axis = covered = axis + _axes_taken(item)
        else:
            size = vm.recorder.shape(view)[axis]
            if not (item < size if item >= 0 else item >= -size):
                return None
            view = TensorBase.select(view, axis, item)
    return view, indices


def _axes_taken(item: Any) -> int:
    if isinstance(item, torch.Tensor) and item.dtype in _MASKS:
        return item.ndim
    return 0 if item is None or item is Ellipsis else 1


def _normalize(vm: Interpreter, item: Any, tensor: torch.Tensor) -> Any:
    """One of None, ..., an int, a slice of ints with a positive step, a tensor with axes, or NotImplemented."""
    if item is None or item is Ellipsis:
        return item
    if type(item) is slice:
        start, stop, step = (
            None if end is None else _integer(vm.recorder, end) for end in (item.start, item.stop, item.step)
        )
        if any(end is NotImplemented for end in (start, stop, step)):
            return NotImplemented
        step = 1 if step is None else vm.recorder.specialize(step)
        return slice(start, stop, step) if step > 0 else NotImplemented
    if type(item) in (list, tuple, range) and all(map(_can_index, members := _leaves(item))) and members:
        item = _construct(vm, torch.tensor, item, device=tensor.device)
    if (
        isinstance(item, torch.Tensor)
        and vm.recorder.value(item) is not None
        and (item.ndim or _is_batched_index(item))
    ):
        return item if item.dtype in _MASKS or item.dtype in _INDICES else NotImplemented
    return _integer(vm.recorder, item)


def _is_batched_index(item: torch.Tensor) -> bool:
    """Under `vmap`, a tensor with no axes may hold a number for each sample."""
    return item.dtype in _INDICES and bool(is_batched(item))


def _can_index(leaf: Any) -> bool:
    return isinstance(leaf, int) or (isinstance(leaf, torch.Tensor) and not leaf.ndim and leaf.dtype in _INDICES)


def _integer(recorder: Recorder, item: Any) -> Any:
    if isinstance(item, torch.Tensor):
        is_integer = recorder.value(item) is not None and not item.ndim and item.dtype in _INDICES
        return recorder.item(item) if is_integer else NotImplemented
    if is_symbolic(item):
        return item if isinstance(item, int) else NotImplemented
    fits = type(item) is not bool and isinstance(item, numbers.Integral) and abs(int(item)) < 2**63
    return int(item) if fits else NotImplemented


# Tensors from Python data. Torch reads that data unseen, so whatever varies in it is put together from ops.


def _leaves(data: Any) -> list[Any]:
    """The members of nested sequences, in order."""
    if isinstance(data, list | tuple | range):
        return [leaf for item in data for leaf in _leaves(item)]
    return [data]


def _is_literal(leaf: Any) -> bool:
    return isinstance(leaf, numbers.Number | torch.Tensor)


@rule(torch.tensor, torch.as_tensor, torch.asarray)
def _from_data(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    tensor = tensor_from_array(vm, function, *args, **kwargs) if args else DECLINE
    if tensor is DECLINE:
        tensor = _from_changing_list(vm, function, args, kwargs)
    if tensor is not DECLINE:
        return tensor
    data = current_value(args[0] if args else kwargs.get("data", kwargs.get("obj")), copy=True)
    leaves = _leaves(data)
    if kwargs.get("dtype") is None and any(is_numpy_number(type(x)) for x in leaves) and all(map(_is_literal, leaves)):
        with vm.recorder.paused():  # NumPy's scalars decide the dtype, but those that change arrive as plain numbers
            kwargs["dtype"] = function(data).dtype
    return call_torch(vm, _construct, function, *args, **kwargs)


@rule(TensorBase.new_tensor)
def _new_tensor(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    tensor = _from_changing_list(vm, function, args, kwargs)
    return call_torch(vm, _construct, function, *args, **kwargs) if tensor is DECLINE else tensor


def _from_changing_list(vm: Interpreter, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A copy of the input that the guards make of an outside list, or DECLINE."""
    is_method = function is TensorBase.new_tensor
    if len(args) != 1 + is_method or type(args[-1]) is not list or not kwargs.keys() <= {"dtype", "device"}:
        return DECLINE
    if not all(map(vm.outside.is_constant, kwargs.values())) or (is_method and vm.recorder.value(args[0]) is None):
        return DECLINE
    with vm.recorder.paused():
        empty = function(*args[:-1], [], **kwargs)
    infers_dtype = function in (torch.tensor, torch.as_tensor, torch.asarray) and kwargs.get("dtype") is None
    tensor = as_input(vm, args[-1], None if infers_dtype else empty.dtype)
    return DECLINE if tensor is None else TensorBase.to(tensor, empty.device, copy=True)


def _construct(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = [*args[function is TensorBase.new_tensor :], *(kwargs[name] for name in _DATA_KEYWORDS if name in kwargs)]
    items = [] if not given or isinstance(given[0], torch.Tensor) else _leaves(given[0])
    if not all(map(_is_literal, items)):
        kind = next(type(item).__name__ for item in items if not _is_literal(item))
        return vm.recorder.give_up(f"a tensor is made from a {kind}", function, *args, **kwargs)
    if kwargs.get("requires_grad") or not any(is_symbolic(item) or isinstance(item, torch.Tensor) for item in items):
        if kwargs.get("pin_memory") and not kwargs.get("requires_grad"):
            # Otherwise no op would say that it is pinned.
            return aten._pin_memory.default(function(*args, **kwargs | {"pin_memory": False}))
        made = function(*args, **kwargs)
        if made.is_meta and not made.requires_grad and not vm.recorder.knows(made):
            return torch.empty(made.shape, dtype=made.dtype, device=made.device)  # torch has made it with no op
        return made
    vm.recorder.specialize([item for item in items if isinstance(item, torch.Tensor)])
    with vm.recorder.paused():
        model = function(*concrete(args), **concrete(kwargs))
    elements = [_element(item, model) for item in items]
    return torch.stack(elements).view(model.shape).clone() if model.ndim else elements[0]


def _element(item: Any, model: torch.Tensor) -> torch.Tensor:
    if isinstance(item, torch.Tensor):
        return item.detach().reshape(()).to(model.device, model.dtype)
    if is_symbolic(item) and model.is_floating_point():  # too large a number gives infinity, where `full` raises
        return torch.ones((), dtype=model.dtype, device=model.device).mul(item)
    return torch.full((), item, dtype=model.dtype, device=model.device)


@torch_rule(TensorBase.new)
def _legacy_constructor(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`torch.LongTensor(...)` and its kin, which take sizes or data."""
    items = _leaves([argument for argument in args if not isinstance(argument, torch.Tensor)])
    if not all(isinstance(item, numbers.Number) for item in items):
        return vm.recorder.give_up("a legacy constructor gets data other than numbers", function, *args, **kwargs)
    vm.recorder.specialize(items)
    return function(*concrete(args), **kwargs)


@family
def _legacy_types(function: Any) -> Any:
    return _legacy_type if type(function) is LEGACY_TENSOR_TYPE else None


@rule(torch.Tensor)
def _legacy_type(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    tensor = _from_changing_list(vm, function, args, kwargs)
    return call_torch(vm, _legacy_constructor, function, *args, **kwargs) if tensor is DECLINE else tensor
