"""The shapes and strides that eager gives to results. Any size may be symbolic."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import torch

from sferic.ir.errors import IRError, require
from sferic.ir.facts import equal, known_equal
from sferic.ir.sizes import Dim
from sferic.ir.types import CPU, TensorType, dense_strides, size_hint
from sferic.ir.values import Value

Shape: TypeAlias = tuple[Dim, ...]

_CHANNELS_LAST = {4: (0, 2, 3, 1), 5: (0, 2, 3, 4, 1)}


# Shapes and axes.


def product(sizes: Iterable[Dim]) -> Dim:
    return math.prod(sizes)


def require_unrefuted(*margins: Dim) -> None:
    """Refuse a view that is known to reach outside its tensor. A margin is room to spare, and may be symbolic."""
    require(not any(isinstance(margin, int) and margin < 0 for margin in margins), "the view doesn't fit its tensor")


def axis_of(dim: int, ndim: int) -> int:
    """`dim` counted from the front. As in torch, a tensor with no axes takes 0 and -1."""
    rank = max(ndim, 1)
    if not -rank <= dim < rank:
        raise IRError(f"a tensor with {ndim} axes has no axis {dim}")
    return dim % rank


def axes_of(dims: int | Sequence[int] | None, ndim: int) -> tuple[int, ...]:
    """The axes that a reduction covers, sorted. Naming none means all."""
    listed = (dims,) if isinstance(dims, int) else dims or range(ndim)
    return tuple(sorted({axis_of(dim, ndim) for dim in listed})) if ndim else ()


def replaced(shape: Sequence[Dim], axis: int, *sizes: Dim) -> Shape:
    """The shape with `sizes`, of which there may be none, in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def reduced(shape: Sequence[Dim], axes: Sequence[int], keepdim: bool = True) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape) if keepdim or axis not in axes)


def along(axis: int, size: Dim, ndim: int) -> Shape:
    """The shape of a vector that lies along one axis, and broadcasts over the others."""
    return replaced((1,) * ndim, axis, size)


def padded(shape: Sequence[Dim], ndim: int) -> Shape:
    return (1,) * (ndim - len(shape)) + tuple(shape)


def agreed(left: Dim, right: Dim) -> Dim:
    """The simpler of two sizes that must be equal."""
    if left != right and not equal(left, right):
        raise IRError(f"the sizes {left} and {right} must be equal")
    return right if isinstance(right, int) else left


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    result = tuple(shapes[0])
    for shape in shapes[1:]:
        if shape and shape != result:
            ndim = max(len(result), len(shape))
            result = tuple(map(_broadcast_sizes, padded(result, ndim), padded(shape, ndim)))
    return result


def _broadcast_sizes(left: Dim, right: Dim) -> Dim:
    if left == right or known_equal(right, 1):
        return left
    if known_equal(left, 1):
        return right
    if equal(left, right):
        return right if isinstance(right, int) else left
    if equal(right, 1):
        return left
    if equal(left, 1):
        return right
    raise IRError(f"the sizes {left} and {right} don't broadcast")


def broadcasts_plainly(shape: Sequence[Dim], target: Sequence[Dim]) -> bool:
    """Whether each size is the constant 1 or is known to be the target's, so that a stride of 0 can broadcast it."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size == 1 or known_equal(size, full) for size, full in pairs)


def require_broadcast(shape: Sequence[Dim], target: Sequence[Dim]) -> None:
    for size, full in zip(reversed(shape), reversed(target), strict=False):
        if size != 1:
            agreed(size, full)


def ceil_div(left: Dim, right: Dim) -> Dim:
    return (left + right - 1) // right


# Devices and strides.


def device_of(tensors: Sequence[Value]) -> torch.device:
    """The device of an op's result. A CPU tensor with no axes may be mixed with tensors on another device."""
    return next((tensor.device for tensor in tensors if tensor.device != CPU), CPU)


def placed(device: torch.device | None) -> torch.device:
    """The device that a tensor made on `device` reports."""
    if device is None or device.type == "cpu":
        return CPU
    return torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device


def fresh(x: Value, shape: Sequence[Dim], dtype: torch.dtype | None = None) -> TensorType:
    """A contiguous tensor on the device of `x`."""
    return TensorType.dense(dtype or x.dtype, shape, x.device)


def viewed(x: Value, shape: Sequence[Dim], strides: Sequence[Dim]) -> TensorType:
    return TensorType(x.dtype, tuple(shape), tuple(strides), x.device)


def channels_last(ndim: int) -> tuple[int, ...] | None:
    return _CHANNELS_LAST.get(ndim)


def suggested_order(x: Value) -> tuple[int, ...] | None:
    """Channels last if the strides resemble that, else None for contiguous: the choice of most image ops."""
    order = channels_last(x.ndim)
    if order is None or x.strides[1] == 0:
        return None
    floor = size_hint(x.strides[1])
    for axis in reversed(order):
        size, stride = size_hint(x.shape[axis]), size_hint(x.strides[axis])
        if size == 0 or stride < floor or (axis == 0 and floor == size_hint(x.strides[1])):
            return None
        floor = stride * size
    return order


def like(x: Value, dtype: torch.dtype | None = None) -> TensorType:
    """A fresh tensor with the shape of `x`, and its layout as far as that can be kept."""
    return TensorType(dtype or x.dtype, x.shape, formatted(x, None), x.device)


def image(x: Value, shape: Sequence[Dim], dtype: torch.dtype | None = None) -> TensorType:
    """A fresh tensor that is channels-last if `x` is."""
    return TensorType.dense(dtype or x.dtype, shape, x.device, suggested_order(x))


def formatted(x: Value, memory_format: torch.memory_format | None) -> Shape:
    """The strides of a copy of `x` in a memory format. None keeps the layout."""
    if memory_format not in (None, torch.preserve_format):
        return dense_strides(x.shape, None if memory_format == torch.contiguous_format else channels_last(x.ndim))
    if x.tensor.is_dense:
        return x.strides
    return dense_strides(x.shape, _iteration_order(x.shape, ((x.shape, x.strides),)))


def elementwise_strides(shape: Shape, tensors: Sequence[Value]) -> Shape:
    return _elementwise_strides(shape, tuple([(x.shape, x.strides) for x in tensors]))


@functools.lru_cache(maxsize=4096)
def _elementwise_strides(shape: Shape, layouts: tuple[tuple[Shape, Shape], ...]) -> Shape:
    if all(own == shape for own, _ in layouts):
        types = [TensorType(torch.bool, *layout) for layout in layouts]
        for order in (None, channels_last(len(shape))):
            if all(kind.has_strides(dense_strides(shape, order)) for kind in types):
                return dense_strides(shape, order)
        if len(set(layouts)) == 1 and types[0].is_dense:
            return types[0].strides
    return dense_strides(shape, _iteration_order(shape, layouts))


def _iteration_order(shape: Shape, layouts: tuple[tuple[Shape, Shape], ...]) -> tuple[int, ...]:
    """The axes, outermost first. The first operand that tells two axes apart decides between them."""
    ndim, sizes = len(shape), [size_hint(size) for size in shape]
    operands = []
    for own, steps in layouts:
        axes = zip(own, shape[ndim - len(own) :], steps, strict=True)
        operands.append([0] * (ndim - len(own)) + [0 if a == 1 != b else size_hint(step) for a, b, step in axes])

    def is_outside(a: int, b: int) -> bool | None:
        for strides in operands:
            if strides[a] and strides[b] and (strides[a] != strides[b] or sizes[a] > sizes[b]):
                return strides[a] >= strides[b]
        return None

    # The comparison isn't transitive, so only an insertion sort gives eager's answer.
    inward = list(reversed(range(ndim)))
    for moving in range(1, ndim):
        for other in reversed(range(moving)):
            verdict = is_outside(inward[other], inward[moving])
            if verdict:
                inward[other], inward[moving], moving = inward[moving], inward[other], other
            elif verdict is not None:
                break
    return tuple(reversed(inward))


def expanded_strides(x: Value, shape: Shape) -> Shape:
    old_shape, new = padded(x.shape, len(shape)), len(shape) - x.ndim
    strides: list[Dim] = [*(0,) * new, *x.strides]
    for axis in reversed(range(len(shape))):
        if old_shape[axis] == 1 != shape[axis]:
            strides[axis] = 0
        elif axis < new and x.ndim:
            strides[axis] = shape[axis + 1] * strides[axis + 1]
    return tuple(strides)


@functools.lru_cache(maxsize=4096)
def reshaped_strides(shape: Shape, strides: Shape, target: Shape) -> Shape | None:
    """The strides of a view in the `target` shape, or None if it isn't evident that there is one."""
    return _view_strides(shape, strides, target, operator.eq)


def has_view(x: Value, target: Shape) -> bool:
    """Whether `x` has a view in that shape. If that depends on symbols, they are compared, which leaves guards."""
    if reshaped_strides(x.shape, x.strides, target) is not None or equal(x.tensor.numel, 0):
        return True
    return _view_strides(x.shape, x.strides, target, equal) is not None


def lies_as(shape: Shape, strides: Shape, wanted: Shape) -> bool:
    """Whether the strides are the wanted ones, but for axes of size 1. It compares symbols, which leaves guards."""
    axes = zip(shape[::-1], strides[::-1], wanted[::-1], strict=True)
    return all(size == 1 or equal(a, b) or equal(size, 1) for size, a, b in axes) or any(equal(n, 0) for n in shape)


def ask_unit_sizes(x: Value) -> None:
    """Guard whether each size is 1, since that changes which memory format the tensor's strides suggest."""
    for size in x.shape:
        equal(size, 1)


def _view_strides(shape: Shape, strides: Shape, target: Shape, same: Callable[[Dim, Dim], bool]) -> Shape | None:
    if not shape or 0 in shape:
        return strides if shape == target else dense_strides(target)
    result: list[Dim] = []
    pending = list(target)
    base: Dim = strides[-1]
    run: Dim = 1
    for axis in reversed(range(len(shape))):
        run = run * shape[axis]
        if axis and (shape[axis - 1] == 1 or same(strides[axis - 1], run * base) or same(shape[axis - 1], 1)):
            continue
        # A run of evenly spaced elements ends here, and whole axes of the target must cover it.
        covered: Dim = 1
        while pending and (not same(covered, run) or pending[-1] == 1):
            result.append(covered * base)
            covered = covered * pending.pop()
        if axis and not same(covered, run):
            return None
        base, run = strides[axis - 1], 1
    return tuple(reversed(result)) if all(same(size, 1) for size in pending) else None
