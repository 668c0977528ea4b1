"""Rules for reading sizes, strides and numbers out of tensors, as symbolic numbers, so that nothing is frozen."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from sferic.frontends._torch.callables import GROUP_BY_TYPE, INFER_SIZE, MESHGRID
from sferic.frontends._torch.tensors import TensorBase
from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.frontends.bytecode.protocols.tensors import set_requires_grad
from sferic.frontends.bytecode.rules.torch_bindings import run_directly, run_refused, run_specialized, torch_rule
from sferic.frontends.recording import Recorder, concrete, is_symbolic
from sferic.frontends.recording.numbers import calculate, from_size
from sferic.frontends.recording.types import specialize_symbols
from sferic.frontends.recording.wrappers import is_wrapper_subclass
from sferic.ir import traits
from sferic.ir._torch import existing
from sferic.ir.sizes import maximum, minimum

aten = torch.ops.aten

_ORDERS = {torch.channels_last: (0, 2, 3, 1), torch.channels_last_3d: (0, 2, 3, 4, 1)}
_MOST_LISTED = 1024  # each element of a `tolist` takes two nodes
_MATH = "sqrt exp expm1 log log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh erf fabs"
_CONVERSIONS = {TensorBase.__int__: int, TensorBase.__float__: float, TensorBase.__index__: operator.index}
_CONVERSIONS |= {torch.sym_int: int, torch.sym_float: float, torch.sym_max: max, torch.sym_min: min}


# Sizes, strides and flags.


@torch_rule(TensorBase.size, aten.sym_size.int, aten.size.int)
def _size(vm: Interpreter, function: Any, tensor: torch.Tensor, /, dim: Any = None) -> Any:
    dim = vm.recorder.specialize(dim)
    if dim is None:
        return torch.Size(vm.recorder.shape(tensor))
    tensor.size(dim)  # for eager's error
    return vm.recorder.shape(tensor)[dim]


@torch_rule(TensorBase.stride, aten.sym_stride.int, aten.stride.int)
def _stride(vm: Interpreter, function: Any, tensor: torch.Tensor, /, dim: Any = None) -> Any:
    dim = vm.recorder.specialize(dim)
    if dim is None:
        return vm.recorder.strides(tensor)
    tensor.stride(dim)
    return vm.recorder.strides(tensor)[dim]


@torch_rule(TensorBase.storage_offset)
def _storage_offset(vm: Interpreter, function: Any, tensor: torch.Tensor, /) -> Any:
    """No type holds it. It follows from the views that lead to the tensor, and from where an input starts."""
    recorder, value = vm.recorder, vm.recorder.value(tensor)
    if value is None or recorder.transforms.depth:
        return run_refused(vm, function, tensor)
    if (origin := recorder.builder.origins.get(value.name)) is not None:
        vm.outside.guarded_call(function, vm.outside.inputs[origin][1])
    while made := recorder.builder.views.get(value.name):
        node, position = made
        keeps_start = any(node.op in trait for trait in (traits.reshapes, traits.permutes, traits.detaches))
        if not (keeps_start or node.writes):
            specialize_symbols(recorder.symbols, node.args)
        value = node.args[node.aliases[position] or 0]
    return function(tensor)


@torch_rule(TensorBase.numel, TensorBase.nelement, torch.numel, aten.sym_numel.default)
def _numel(vm: Interpreter, function: Any, /, input: torch.Tensor) -> Any:
    return math.prod(vm.recorder.shape(input))


@torch_rule(torch.Size.numel)
def _product(vm: Interpreter, function: Any, size: torch.Size, /) -> Any:
    return math.prod(size)


@torch_rule(torch.Tensor.__len__, TensorBase.__len__)
def _length(vm: Interpreter, function: Any, tensor: torch.Tensor, /) -> Any:
    function(tensor)
    return vm.recorder.shape(tensor)[0]


@torch_rule(torch.Tensor.__iter__)
def _iterate(vm: Interpreter, function: Any, tensor: torch.Tensor, /) -> Any:
    vm.recorder.specialize(vm.recorder.shape(tensor)[:1])
    return function(tensor)


@torch_rule(TensorBase.is_contiguous, TensorBase.contiguous)
def _contiguous(vm: Interpreter, function: Any, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """These answer, or return their argument, from the strides alone: later calls must have the same answer."""
    recorder, result = vm.recorder, function(tensor, *args, **kwargs)
    if (value := recorder.value(tensor)) is not None and value.type.symbols:
        order = _ORDERS.get(kwargs.get("memory_format"), range(tensor.ndim))  # type: ignore[arg-type]
        is_dense = len(order) == tensor.ndim and _is_dense(recorder.shape(tensor), recorder.strides(tensor), order)
        if not is_dense and (result is True or result is tensor):
            recorder.specialize(tensor)  # the strides in its type are not quite the real ones
    return result


def _is_dense(shape: Sequence[Any], strides: Sequence[Any], order: Sequence[int]) -> bool:
    expected = 1
    for axis in reversed(order):
        size = shape[axis]
        if (type(size) is not int or size != 1) and strides[axis] != expected and size != 1:
            return 0 in shape
        expected = expected * shape[axis]
    return True


@torch_rule(*existing(TensorBase, "is_same_size"), torch.is_same_size)
def _same_size(vm: Interpreter, function: Any, /, input: torch.Tensor, other: torch.Tensor) -> bool:
    return vm.recorder.shape(input) == vm.recorder.shape(other)


@torch_rule(GROUP_BY_TYPE)
def _group_by_type(vm: Interpreter, function: Any, lists: Any, /, *args: Any) -> Any:
    vm.recorder.value(lists)
    return function(lists, *args)


@torch_rule(torch.broadcast_tensors)
def _broadcast(vm: Interpreter, function: Any, /, *tensors: Any) -> Any:
    """Each result is a view of another argument, which one node can't express, so each gets its own `expand`."""
    if not all(isinstance(tensor, torch.Tensor) for tensor in tensors) or not tensors:
        return run_specialized(vm, function, *tensors)
    shapes = [vm.recorder.shape(tensor) for tensor in tensors]
    common = _broadcast_shapes(vm, None, *shapes)
    if common is None:
        return run_specialized(vm, function, *tensors)
    return tuple(t if shape == common else t.expand(common) for t, shape in zip(tensors, shapes, strict=True))


@torch_rule(MESHGRID)
def _meshgrid(vm: Interpreter, function: Any, tensors: Any, /, **options: Any) -> Any:
    with vm.recorder.paused():
        function(tensors, **options)  # for eager's errors and warnings
    axes = list(range(len(tensors)))
    if options.get("indexing") == "xy":
        axes[:2] = axes[1::-1]
    shape = [math.prod(vm.recorder.shape(tensors[axis])) for axis in axes]
    lines = [
        tensor.view([shape[at] if at == axis else 1 for at in range(len(axes))])
        for tensor, axis in zip(tensors, axes, strict=True)
    ]
    return tuple(line.expand(shape) for line in lines)


@torch_rule(torch.broadcast_shapes, INFER_SIZE)
def _broadcast_shapes(vm: Interpreter, function: Any, /, *shapes: Any) -> Any:
    """Torch's own imports sympy. If the shapes don't agree, `function` raises eager's error, or else this is None."""
    listed = [tuple(shape) if isinstance(shape, tuple | list) else (shape,) for shape in shapes]
    common = [1] * max(map(len, listed), default=0)
    for shape in listed:
        for axis, size in enumerate(shape, len(common) - len(shape)):
            if type(common[axis]) is int and common[axis] == 1 and size >= 0:
                common[axis] = size
            elif (type(size) is not int or size != 1) and size != common[axis] and size != 1:
                if common[axis] != 1 or size < 0:
                    return function and run_specialized(vm, function, *shapes)
                common[axis] = size
    return torch.Size(common)


# These are written in Python, and read nothing that isn't guarded.
torch_rule(
    *existing(torch.Tensor, "__rsub__ __rtruediv__ __pow__ __rpow__ __floordiv__ __rfloordiv__ __rmod__ __contains__")
)(run_directly)


@torch_rule(TensorBase.requires_grad_)
def _requires_grad(vm: Interpreter, function: Any, tensor: torch.Tensor, /, requires_grad: bool = True) -> Any:
    set_requires_grad(vm, tensor, requires_grad, function)
    return tensor


# Numbers.


@torch_rule(TensorBase.item, aten.item.default, aten._local_scalar_dense.default)
def _item(vm: Interpreter, function: Any, tensor: torch.Tensor, /) -> Any:
    return vm.recorder.item(tensor)


@torch_rule(TensorBase.tolist)
def _tolist(vm: Interpreter, function: Any, tensor: torch.Tensor, /) -> Any:
    if tensor.numel() > _MOST_LISTED:
        return vm.recorder.give_up(f"`tolist` is called on more than {_MOST_LISTED} elements", function, tensor)
    vm.recorder.specialize(tensor)

    def listed(part: torch.Tensor) -> Any:
        return [listed(row) for row in part.unbind()] if part.ndim else vm.recorder.item(part)

    return listed(tensor.detach().cpu())


def _as_number(recorder: Recorder, function: Any, value: Any) -> Any:
    """A tensor's one element, once the function has had the chance to raise eager's error."""
    if not isinstance(value, torch.Tensor):
        return value
    if is_wrapper_subclass(value):  # reading it may take a collective, which must not run twice
        return recorder.item(value)
    try:
        with recorder.paused():
            function(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        recorder.fail("a tensor can't be converted to a number", transient=True)
        raise
    return recorder.item(value)


@torch_rule(torch.sym_int, torch.sym_float, on_numbers=True)
@torch_rule(TensorBase.__int__, TensorBase.__float__, TensorBase.__index__)
def convert_number(vm: Interpreter, function: Any, value: Any, /, *rest: Any) -> Any:
    function = _CONVERSIONS.get(function, function)
    if rest:
        return function(*vm.recorder.specialize((value, *rest)))
    number = _as_number(vm.recorder, function, value)
    if not is_symbolic(number):
        return function(number)
    if function is float:
        return number if isinstance(number, float) else calculate("float", float, number)
    function(concrete(number))
    return math.trunc(number)


@torch_rule(*existing(math, _MATH), math.isnan, math.isinf, math.isfinite, on_numbers=True)
def _math(vm: Interpreter, function: Any, /, *args: Any) -> Any:
    numbers = [_as_number(vm.recorder, float, argument) for argument in args]
    if any(map(is_symbolic, numbers)) and all(is_symbolic(n) or type(n) in (int, float, bool) for n in numbers):
        return calculate(function.__name__, function, *numbers)
    return function(*numbers)


@torch_rule(torch.sym_min, torch.sym_max, on_numbers=True)
def choose_extreme(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Of two floats or two data-dependent ints, the choice is left to the graph. Sizes are compared, and so guarded."""
    function = _CONVERSIONS.get(function, function)
    if kwargs or len(args) != 2 or not all(is_symbolic(n) or type(n) in (int, float) for n in args):
        return function(*args, **kwargs)
    if all(isinstance(number, float) for number in args):
        return calculate(function.__name__, function, *args)
    dims = vm.recorder.value(args)
    if dims and all(isinstance(number, int) for number in args) and not vm.recorder.symbols.is_known(dims[0] - dims[1]):
        return from_size(vm.recorder.symbols, (minimum if function is min else maximum)(*dims))
    return function(*args)


# Symbolic numbers and the dispatcher see to these themselves.
torch_rule(math.floor, math.ceil, math.trunc, on_numbers=True)(run_directly)
torch_rule(torch.sym_not, on_numbers=True)(lambda vm, function, value: not value)
