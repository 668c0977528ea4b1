"""What the planner knows about primitives: which fuse, how many to a kernel, and what elements each one reads."""

from collections.abc import Iterator

import attrs

from sferic.executors.fusion.indices import Axis, DivMod, Index, Point, combine, reshaped
from sferic.ir.graph import Node
from sferic.ir.sizes import Dim
from sferic.ir.types import size_hint
from sferic.ir.values import Value

# Rough costs, in simple vector instructions.
_SIMPLE = "neg abs invert add sub mul maximum minimum bit_and bit_or bit_xor eq ne lt le gt ge where cast"
ELEMENTWISE = {
    **dict.fromkeys(_SIMPLE.split(), 1),
    **dict.fromkeys(["floor", "ceil", "trunc", "round"], 4),
    **dict.fromkeys(["div", "sqrt"], 10),
    **dict.fromkeys(["rsqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos"], 20),
    **dict.fromkeys(["floor_div", "remainder", "pow"], 40),
}
VIEWS = frozenset({"broadcast", "reshape", "permute", "slice"})
REDUCTIONS = frozenset({"sum", "amax", "amin"})
FUSIBLE = frozenset({*ELEMENTWISE, *VIEWS, *REDUCTIONS, "full", "iota", "copy", "cat", "take"})


@attrs.frozen
class Limits:
    """What an executor tells the planner about the kernels that it can run well."""

    nodes: int = 256  # primitives in one kernel
    inputs: int = 40  # tensors that one kernel reads
    outputs: int = 16
    parts: int = 8  # operands of one concatenation
    # Rows longer than `longest_row` and fewer than `fewest_rows` can't keep the threads busy. Their reduction is then
    # not fused with its full-size consumers, so that a renderer can split each row among threads.
    longest_row: int = 32768
    fewest_rows: int = 16
    # Nor is a reduction down columns that are longer than this, in a tensor of `cached` elements or more. Each pass
    # then follows memory, where a fused one would take a part of each cache line.
    longest_column: int | None = None
    cached: int = 2**18
    # A crosswise kernel both reduces along rows and sums down columns, as a norm's backward does. This is the longest
    # row that one may have. None allows any, even a symbolic one.
    crosswise_row: int | None = 0
    # Up to so many elements, a value that is read a few times is computed again, since that costs less than a launch.
    recomputed: int = 0
    gather_reads: int | None = None  # how often a value that is read at computed indices may be computed again
    fewest_shared: int = 0  # elements that two small kernels must both read, to be merged
    overwrites: bool = True  # whether a kernel can write an output over an input


def name_of(node: Node) -> str:
    """A primitive's short name, such as "add". Any other op keeps its whole name."""
    return node.op.name.removeprefix("prims.")


def tensors_of(node: Node) -> list[Value]:
    return [value for value in node.inputs if value.is_tensor]


def numel_hint(value: Value) -> int:
    return size_hint(value.tensor.numel)


def reduced_dims(node: Node) -> frozenset[int]:
    """The dimensions that a node shrinks to 1. A reduction with none only passes its operand on."""
    if name_of(node) not in REDUCTIONS:
        return frozenset()
    pairs = zip(node.args[0].shape, node.output.shape, strict=True)
    return frozenset(dim for dim, (before, after) in enumerate(pairs) if before != after)


def iterated_tensor(node: Node) -> Value:
    """The tensor whose every element is visited to compute the node."""
    operand: Value = node.args[0] if reduced_dims(node) else node.output
    return operand


def identity_point(shape: tuple[Dim, ...]) -> Point:
    """The point `(i0, i1, ...)`, which has one axis for each dimension of the shape."""
    return tuple(Index.of(Axis(dim, size)) for dim, size in enumerate(shape))


def broadcast_point(point: Point, shape: tuple[Dim, ...]) -> Point:
    """The element of an operand of this shape that broadcasts to `point`."""
    point = point[len(point) - len(shape) :]
    if 1 not in shape:
        return point
    return tuple(Index() if size == 1 else index for index, size in zip(point, shape, strict=True))


def with_index(point: Point, dim: int, index: Index) -> Point:
    dim %= len(point)
    return (*point[:dim], index, *point[dim + 1 :])


def operand_point(node: Node, operand: Value, point: Point) -> Point:
    """The element of `operand` that the result needs at `point`. Not for `cat`, nor for the source of a `take`."""
    match name_of(node):
        case "reshape":
            return reshaped(point, node.output.shape, operand.shape)
        case "permute":
            dims = [dim % len(point) for dim in node.args[1]]
            return tuple(point[dims.index(dim)] for dim in range(len(point)))
        case "slice":
            _, dim, start, _, step = node.args
            return with_index(point, dim, combine((point[dim],), (step,), start))
    return broadcast_point(point, operand.shape)


def parts_of(node: Node, point: Point) -> Iterator[tuple[Value, Point, Dim]]:
    """For each non-empty part of a `cat`: the part, `point` relative to the part's start, and the part's end."""
    parts, dim = node.args
    start: Dim = 0
    for part in parts:
        if part.tensor.numel != 0:
            yield part, with_index(point, dim, point[dim].shifted(-start)), start + part.shape[dim]
            start += part.shape[dim]


def taken_point(node: Node, point: Point, index: Index) -> Point:
    """The element of a `take`'s source that the result needs at `point`, where the index tensor holds `index`."""
    source, dim, _ = node.args
    return with_index(broadcast_point(point, source.shape), dim, index)


def is_view(node: Node) -> bool:
    """Whether torch can give the result without a copy."""
    if name_of(node) != "reshape":
        return name_of(node) in VIEWS
    source, result = node.args[0].tensor, node.output.tensor
    if source.is_contiguous or not result.is_dense:
        return True
    offset = combine(reshaped(identity_point(result.shape), result.shape, source.shape), source.strides)
    return not any(isinstance(atom, DivMod) for atom, _ in offset.terms)
