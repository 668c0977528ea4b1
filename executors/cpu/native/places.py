"""Where a tensor lies in the memory of another, so that a view inside a run is just an offset."""

from collections.abc import Mapping

from attrs import frozen

from sferic.ir.graph import Node
from sferic.ir.ops.layouts import expanded_strides, reshaped_strides
from sferic.ir.sizes import Dim
from sferic.ir.types import TensorType
from sferic.ir.values import Value

VIEWS = ("prims.broadcast", "prims.reshape", "prims.permute", "prims.slice")


@frozen
class Place:
    """`offset` and `strides` count elements of `root`."""

    root: Value
    offset: Dim
    strides: tuple[Dim, ...]


def place_of_whole(value: Value) -> Place:
    return Place(value, 0, value.strides)


def place_of_view(node: Node, base: Place) -> Place | None:
    """The place of the output of one of VIEWS, whose operand is at `base`. None if it needs a copy."""
    x, offset, strides = node.args[0], base.offset, base.strides
    match node.op.name:
        case "prims.permute":
            strides = tuple(strides[dim] for dim in node.args[1])
        case "prims.slice":
            dim, start, _, step = node.args[1:]
            offset += start * strides[dim]
            strides = (*strides[:dim], strides[dim] * step, *strides[dim + 1 :])
        case "prims.broadcast":
            strides = expanded_strides(Value(x.name, TensorType(x.dtype, x.shape, strides)), node.output.shape)
        case _:
            if (reshaped := reshaped_strides(x.shape, strides, node.output.shape)) is None:
                return None
            strides = reshaped
    return Place(base.root, offset, strides)


def places_of_results(kernel: Node, places: Mapping[Value, Place]) -> dict[Value, Place]:
    """A kernel's outputs are fresh, or else overwrite an argument."""
    aliases = kernel.aliases or (None,) * len(kernel.outputs)
    return {
        value: place_of_whole(value) if at is None else places[kernel.args[at]]
        for value, at in zip(kernel.outputs, aliases, strict=True)
    }


def span(kind: TensorType) -> Dim:
    """The bytes from a tensor's first element to the end of its last."""
    if kind.is_dense:
        return kind.numel * kind.dtype.itemsize
    last = sum((size - 1) * stride for size, stride in zip(kind.shape, kind.strides, strict=True))
    return (last + 1) * kind.dtype.itemsize
