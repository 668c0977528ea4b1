"""Matrix products of a few rows: which nodes they are, and their loop form.

Such a product only streams its weight, so it is a sum over columns like any other, and fuses with what stands around
it. A block must use each piece of a weight for all that needs it. So the axes of the rows are unrolled, and so are
those along which a concatenation picks its parts: a rotary embedding's two halves, or two nibbles of a byte.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import torch
from attrs import evolve, frozen

from sferic.executors.fusion.indices import Axis, Index, IterationDomain, Point, axis_splits, flatten, reshaped
from sferic.executors.fusion.loop_ir import COMBINERS, IndexBelow, Load, LoopKernel, Reduce, Store
from sferic.executors.fusion.lowering import (
    Computation,
    LoopLowering,
    RegionKey,
    ordered_and_merged,
    parameter_of,
    written_values,
)
from sferic.executors.fusion.primitives import broadcast_point, name_of, reduced_dims, tensors_of, with_index
from sferic.executors.gpu.stages import PARTS, LaunchStage
from sferic.executors.gpu.tiling import VECTOR
from sferic.ir.facts import assuming, known_at_least
from sferic.ir.graph import Graph, Node
from sferic.ir.ops.layouts import broadcasts_plainly
from sferic.ir.sizes import Dim
from sferic.ir.storage import estimated_bytes
from sferic.ir.types import size_hint
from sferic.ir.values import Value

MOST_ROWS = 8
MOST_STREAMS = 8  # pieces of weights that one point reads
DEPTHS = range(16, 32769)  # a shorter sum wastes most threads, and a longer one would have to be shared among blocks
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@frozen
class FewRowProduct:
    """`(x @ weight) * scale + addend`. The weight's axes are (columns, depth) if it `is_linear`, else the reverse."""

    x: Value
    weight: Value
    is_linear: bool
    addend: Value | None = None
    scale: Value | None = None

    @property
    def depth(self) -> Dim:
        return self.x.shape[-1]

    @property
    def rows(self) -> Dim:
        """How many share one weight."""
        return math.prod(self.x.shape[:-1] if self.weight.ndim == 2 else self.x.shape[-2:-1])

    @property
    def sides(self) -> list[Value]:
        return [value for value in (self.addend, self.scale) if value is not None]

    def points(self, point: Point, k: Index) -> tuple[Point, Point]:
        """The elements of `x` and of the weight whose product is term `k` of the result's element at `point`."""
        *rows, column = point
        batch = rows[: len(rows) - (self.x.ndim > 1)]
        inside = (*batch, column, k) if self.is_linear else (*batch, k, column)
        return broadcast_point((*rows, k), self.x.shape), broadcast_point(inside, self.weight.shape)


def product_of(node: Node) -> FewRowProduct | None:
    """None if the op is no matrix product, or scales its terms."""
    match node.op.name.removeprefix("aten.").removesuffix(".default"), node.args:
        case "linear", (x, weight, bias):
            return FewRowProduct(x, weight, True, bias)
        case "_weight_int8pack_mm", (x, weight, scale):
            return FewRowProduct(x, weight, True, scale=scale)
        case "matmul" | "mv", (weight, x) if x.ndim == 1:
            return FewRowProduct(x, weight, True)
        case "matmul" | "mm" | "bmm", (x, weight):
            return FewRowProduct(x, weight, False)
        case "addmm" | "baddbmm", (addend, x, weight, 1, 1):
            return FewRowProduct(x, weight, False, addend)
    return None


def declines_product(product: FewRowProduct, out: Value) -> str | None:
    x, weight, rows = product.x, product.weight, product.rows
    if out.dtype not in FLOATS or x.dtype != out.dtype:
        return f"it has no products of {x.dtype}"
    if weight.ndim < 2 or not isinstance(rows, int) or not 1 <= rows <= MOST_ROWS:
        return f"it takes only products of at most {MOST_ROWS} rows"
    if size_hint(product.depth) not in DEPTHS or not all(
        known_at_least(size, 1) for size in (product.depth, *out.shape)
    ):
        return "the sum is very short or very long, or the result may be empty"
    batch = out.shape[: out.ndim - 1 - (x.ndim > 1)]
    is_plain = all(broadcasts_plainly(each.shape[:-2], batch) for each in (x, weight))
    if not is_plain or not all(broadcasts_plainly(side.shape, out.shape) for side in product.sides):
        return "a size that varies may be broadcast"
    inner, outer = sorted(zip(weight.strides[-2:], weight.shape[-2:], strict=True), key=lambda pair: size_hint(pair[0]))
    if inner[0] != 1 or inner[1] % VECTOR != 0 or (outer[0] % VECTOR != 0 and outer[1] != 1):
        return "the weight can't be read 128 bits at a time"
    return None


@frozen(cache_hash=True)
class ProductStage(LaunchStage):
    weights: tuple[int, ...] = ()  # the steps that load them
    terms: int = 1  # how many terms each element of a weight is in
    results: int = 0  # how many elements of products it computes, by the size hints


def lower_product(graph: Graph) -> ProductStage | None:
    """The stage of a region with products of one depth. None if its other ops don't fit into that."""
    return _lower(RegionKey.of(graph))


@frozen
class _Loop:
    size: Dim
    is_reduced: bool
    is_unrolled: bool = False


@functools.lru_cache(maxsize=1024)
def _lower(region: RegionKey) -> ProductStage | None:
    graph = region.graph
    depth = next(product.depth for product in map(product_of, graph.nodes) if product)
    shape = max((value.shape for value in written_values(graph)), key=len)
    loops: list[_Loop] | None = [*(_Loop(size, False) for size in shape if size != 1), _Loop(depth, True)]
    with assuming(graph.assumptions):
        while loops is not None:
            lowering = _ProductLowering(graph, loops)
            loops = lowering.without_divisions() or lowering.without_choices() or lowering.with_shared_weights()
        return lowering.stage()


class _ProductLowering(LoopLowering):
    """One attempt, with given loops. A product or a norm's statistic may be read at any point, and not only its own."""

    def __init__(self, graph: Graph, loops: Sequence[_Loop]) -> None:
        super().__init__(graph, IterationDomain.of(loop.size for loop in loops if not loop.is_unrolled))
        self.graph, self.loops = graph, loops
        self.kept = [at for at, loop in enumerate(loops) if not loop.is_unrolled]  # by the number of its axis
        self.reduced = frozenset(number for number, at in enumerate(self.kept) if loops[at].is_reduced)
        self.depth_sizes, outer = ([loop.size for loop in loops if loop.is_reduced == side] for side in (True, False))
        self.places = [flatten(point, self.depth_sizes) for point in self._points(is_reduced=True)]
        self.fits = True
        self.evaluated = 0
        self.stores = [
            (slot, self.store(output, value, reshaped(point, outer, value.shape)))
            for slot, (output, value) in enumerate(
                zip(graph.outputs, written_values(graph), strict=True), len(graph.inputs)
            )
            for point in self._points(is_reduced=False)
        ]
        bulks = [self._bulk(product.weight) for product in map(product_of, graph.nodes) if product]
        slots = {self.parameters[value] for value in bulks if value is not None}
        self.weights = {at: s for at, s in enumerate(self.steps) if isinstance(s, Load) and s.parameter in slots}

    def _points(self, is_reduced: bool) -> list[Point]:
        """One for each combination of the unrolled loops."""
        choices = [
            [Index(offset=k) for k in range(size_hint(loop.size))]
            if loop.is_unrolled
            else [Index.of(Axis(self.kept.index(at), loop.size))]
            for at, loop in enumerate(self.loops)
            if loop.is_reduced == is_reduced
        ]
        return list(itertools.product(*choices))

    def _bulk(self, weight: Value) -> Value | None:
        """The largest of the inputs that a weight is computed from."""
        values = [weight]
        for value in values:
            values += (
                [x for x in tensors_of(self.producers[value]) if x not in values] if value in self.producers else []
            )
        return max((value for value in values if value in self.parameters), key=estimated_bytes, default=None)

    def _compute(self, value: Value, point: Point, guard: int | None) -> Computation:
        node = self.producers.get(value)
        product = None if node is None else product_of(node)
        if node is None or not (product or reduced_dims(node)):
            return (yield from super()._compute(value, point, guard))
        self.fits &= guard is None and all(index.axes.isdisjoint(self.reduced) for index in point)
        steps, terms = self.steps, []
        if product is None:
            dim, *others = reduced_dims(node)
            self.fits &= not others and node.args[0].shape[dim] == math.prod(self.depth_sizes) and value.dtype in FLOATS
            for place in self.places if self.fits else [Index()]:
                terms.append((yield node.args[0], with_index(point, dim, place), None))
            return steps.cast(self._total(name_of(node), terms), value.dtype)
        self.evaluated += 1
        for place in self.places:
            in_x, in_weight = product.points(point, place)
            factors = (yield product.x, in_x, None), (yield product.weight, in_weight, None)
            terms.append(steps.apply("mul", [steps.cast(factor, torch.float32) for factor in factors], torch.float32))
        total = self._total("sum", terms)
        for op, side in (("mul", product.scale), ("add", product.addend)):
            if side is not None:
                operand = steps.cast((yield side, broadcast_point(point, side.shape), None), torch.float32)
                total = steps.apply(op, [total, operand], torch.float32)
        return steps.cast(total, value.dtype)

    def _total(self, op: str, terms: Sequence[int]) -> int:
        steps = self.steps
        terms = [steps.cast(term, torch.float32) for term in terms]
        term = functools.reduce(lambda a, b: steps.apply(COMBINERS[op], [a, b], torch.float32), terms)
        return steps.reduce(Reduce(torch.float32, op, term, self.reduced))

    # Each of these gives better loops, if it finds any.

    def without_divisions(self) -> list[_Loop] | None:
        accessed = [
            item.index for item in (*self.steps, *(store for _, store in self.stores)) if hasattr(item, "index")
        ]
        cut = next((cut for index in accessed for cut in axis_splits(index)), None)
        return cut and self._split(*cut, unrolls=False)

    def without_choices(self) -> list[_Loop] | None:
        for step in self.steps:
            if isinstance(step, IndexBelow) and step.index.terms:
                axis, stride = max(step.index.terms, key=lambda term: size_hint(term[1]))
                border = step.limit - step.index.offset
                if (
                    isinstance(axis, Axis)
                    and type(axis.size) is type(border) is type(stride) is int
                    and not border % stride
                ):
                    inner = math.gcd(size_hint(border // stride), size_hint(axis.size))
                    if (
                        inner < size_hint(axis.size)
                        and self._unrolled() * size_hint(axis.size) // inner <= MOST_STREAMS
                    ):
                        return self._split(axis.number, inner, unrolls=True)
        return None

    def with_shared_weights(self) -> list[_Loop] | None:
        read = frozenset().union(*(load.index.axes for load in self.weights.values()))
        for number, at in enumerate(self.kept):
            size = self.loops[at].size
            is_shared = number not in read | self.reduced and isinstance(size, int)
            if is_shared and self.weights and size_hint(size) * self.evaluated <= MOST_ROWS * len(self.weights):
                return self._split(number, 1, unrolls=True)
        return None

    def _unrolled(self) -> int:
        return math.prod(size_hint(loop.size) for loop in self.loops if loop.is_unrolled)

    def _split(self, axis: int, inner: Dim, unrolls: bool) -> list[_Loop]:
        at = self.kept[axis]
        loop = self.loops[at]
        parts = [evolve(loop, size=loop.size // inner, is_unrolled=unrolls), evolve(loop, size=inner)]
        return [*self.loops[:at], *(part for part in parts if part.size != 1), *self.loops[at + 1 :]]

    def stage(self) -> ProductStage | None:
        loads = self.weights.values()
        is_streamed = all(load.guard is None and 1 in map(load.index.stride, load.index.axes) for load in loads)
        if not (self.fits and self.reduced and is_streamed and 0 < len(loads) <= MOST_STREAMS):
            return None
        slots, stores = zip(*self.stores, strict=True)
        sizes, parameters = tuple(self.loops[at].size for at in self.kept), tuple(map(parameter_of, self.graph.inputs))
        kernel = ordered_and_merged(LoopKernel(sizes, self.reduced, parameters, tuple(self.steps), stores))
        rows = tuple(axis for axis in range(len(kernel.sizes)) if axis not in kernel.reduced)
        placed: tuple[tuple[int, Store], ...] = tuple(zip(slots, kernel.stores, strict=True))
        return ProductStage(
            (*kernel.sizes, PARTS), rows, tuple(sorted(kernel.reduced)), kernel.steps, placed,
            weights=tuple(self.weights),
            terms=max(1, self.evaluated * len(self.places) // len(loads)),
            results=self.evaluated * math.prod(size_hint(kernel.sizes[axis]) for axis in rows),
        )  # fmt: skip
