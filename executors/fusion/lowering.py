"""Lowering a fusion region to the loop IR."""

import functools
import math
from collections.abc import Generator, Hashable, Mapping
from typing import Any, Self

import attrs
import torch
from attrs import evolve

from sferic.executors.fusion import indices, loop_ir, primitives
from sferic.executors.fusion.indices import Axis, DivMod, Index, IterationDomain, Point, ReductionShape, combine
from sferic.executors.fusion.loop_ir import IndexedStep, Load, LoopKernel, LoopStep, Reduce, Store
from sferic.executors.fusion.primitives import ELEMENTWISE, iterated_tensor, name_of, reduced_dims, tensors_of
from sferic.executors.fusion.scatters import Scatter, scatter_of
from sferic.ir.builder import Builder
from sferic.ir.facts import assuming, known_at_least
from sferic.ir.graph import Graph, Node, producers
from sferic.ir.ops import memory
from sferic.ir.regions import Region
from sferic.ir.sizes import Dim, Size
from sferic.ir.types import ScalarType, size_hint
from sferic.ir.values import Value, argument_key, map_values

# A value, the element of it that is wanted, and the step that tells whether it is wanted at all.
Request = tuple[Value, Point, int | None]
Computation = Generator[Request, int, int]
REARRANGEMENTS = ("reshape", "permute", "copy")


@attrs.frozen
class RegionKey:
    """A region's graph, compared by its ops and types but not by its names."""

    key: Hashable
    graph: Graph = attrs.field(eq=False)

    @classmethod
    def of(cls, graph: Graph) -> Self:
        values = (*graph.inputs, *(inner.output for inner in graph.nodes))
        numbers = {value: f"%{number}" for number, value in enumerate(values)}
        ops = tuple((inner.op.name, argument_key(map_values(inner.args, numbers.__getitem__))) for inner in graph.nodes)
        types = tuple(value.type for value in values)
        return cls((types, ops, tuple(map(numbers.get, graph.outputs)), graph.assumptions), graph)


def lower(node: Node) -> LoopKernel:
    """The kernel of a fusion that the planner made."""
    assert isinstance(node.op, Region)
    return _lower(RegionKey.of(node.op.graph))


@functools.lru_cache(maxsize=1024)
def _lower(region: RegionKey) -> LoopKernel:
    graph = region.graph
    reductions = [node for node in graph.nodes if reduced_dims(node)]
    # In a crosswise kernel, a reduction along the rows decides the domain.
    leader = max(reductions, key=lambda node: _reduction_shape_of(node)[-1][1], default=None)
    written = written_values(graph)
    largest = max(written, key=lambda value: (size_hint(value.tensor.numel), value.ndim))
    reference = iterated_tensor(leader) if leader else largest
    with assuming(graph.assumptions):
        domain = IterationDomain.of(reference.shape)
        while True:
            lowering = LoopLowering(graph, domain)
            stores = tuple(
                lowering.store(output, value, lowering.point_of(value, reference))
                for output, value in zip(graph.outputs, written, strict=True)
            )
            accessed = [step.index for step in (*lowering.steps, *stores) if hasattr(step, "index")]
            finer = domain.split_for(accessed)
            if finer is None:
                break
            domain = finer
        reduced = lowering.axes_of(leader) if leader else frozenset()
        parameters = tuple(map(parameter_of, graph.inputs))
        return ordered_and_merged(LoopKernel(domain.sizes or (1,), reduced, parameters, tuple(lowering.steps), stores))


def written_values(graph: Graph) -> list[Value]:
    """What a kernel computes for each output: the output itself, or what a scatter's source is a rearrangement of."""
    made_by, found = producers(graph), []
    for value in graph.outputs:
        if (scatter := scatter_of(made_by[value])) is not None:
            views = _rearrangements(scatter.source, made_by)
            value = views[-1].args[0] if views else scatter.source
        found.append(value)
    return found


def _rearrangements(value: Value, made_by: Mapping[Value, Node]) -> list[Node]:
    """The rearrangements that lead to a value, last first."""
    views = []
    while value in made_by and name_of(made_by[value]) in REARRANGEMENTS:
        views.append(made_by[value])
        value = views[-1].args[0]
    return views


def _reduction_shape_of(reduction: Node) -> ReductionShape:
    return indices.reduction_shape(iterated_tensor(reduction).shape, reduced_dims(reduction))


def parameter_of(value: Value) -> loop_ir.KernelParameter:
    if not isinstance(value.type, ScalarType):
        return loop_ir.KernelParameter(value.dtype, is_tensor=True)
    size = value.type.size
    symbol = size.text if isinstance(size, Size) and size.is_symbol else None
    return loop_ir.KernelParameter(loop_ir.SCALAR_DTYPES[value.type.kind], is_tensor=False, symbol=symbol)


class LoopLowering:
    """Works back from the stores, asking each value for the one element that is needed of it."""

    def __init__(self, graph: Graph, domain: IterationDomain) -> None:
        self.domain = domain
        self.parameters = {value: number for number, value in enumerate(graph.inputs)}
        self.producers = {node.output: node for node in graph.nodes}
        self.steps = loop_ir.LoopBuilder(self.parameters)
        self.known: dict[Request, int] = {}
        self.reductions: dict[Value, list[Node]] = {}  # the nearest ones that each value is computed from
        for node in graph.nodes:
            behind = (found for operand in tensors_of(node) for found in self.reductions.get(operand, ()))
            self.reductions[node.output] = [node] if reduced_dims(node) else list(dict.fromkeys(behind))

    def axes_of(self, reduction: Node) -> frozenset[int]:
        axes = self.domain.reduced(_reduction_shape_of(reduction))
        assert axes is not None, "the planner joins only reductions with equal borders"
        return axes

    def point_of(self, value: Value, reference: Value) -> Point:
        """The current element of a value that is as large as the reference, or else as a reduction's result."""
        fills = value.tensor.numel == reference.tensor.numel
        domain = self.domain if fills else self.domain.without(self.axes_of(self.reductions[value][0]))
        return domain.point(value.shape)

    def store(self, output: Value, value: Value, point: Point) -> Store:
        """Write an element of the value that `written_values` gives for the output."""
        step = self._run((value, point, None))
        if (scatter := scatter_of(self.producers[output])) is not None:
            point = self._scattered_point(scatter, point)
        return Store(output.dtype, combine(point, output.strides), step)

    def _scattered_point(self, scatter: Scatter, point: Point) -> Point:
        for view in reversed(_rearrangements(scatter.source, self.producers)):
            if name_of(view) == "permute":
                point = tuple(point[dim] for dim in view.args[1])
            else:
                point = indices.reshaped(point, view.args[0].shape, view.output.shape)
        if scatter.index is None:
            with Builder() as scratch:
                memory.follow(scatter.target, scatter.path)
            for view in reversed(scratch.nodes):
                point = primitives.operand_point(view, view.args[0], point)
            return point
        steps, size = self.steps, scatter.target.shape[scatter.dim]
        place = steps.cast(self._run((scatter.index, (Index(),), None)), torch.int64)
        if scatter.wraps:
            is_negative = steps.apply("lt", [place, steps.number(0, torch.int64)], torch.bool)
            from_end = steps.apply("add", [place, steps.number(size, torch.int64)], torch.int64)
            place = steps.apply("where", [is_negative, from_end, place], torch.int64)
        checked = indices.Indirect(steps.add(loop_ir.CheckedIndex(place, size)), size)
        point = (Index(),) * (scatter.target.ndim - len(point)) + point
        return primitives.with_index(point, scatter.dim, Index(((checked, 1),)))

    def _run(self, request: Request) -> int:
        """Serve a request and all that it leads to. The stack is explicit, since a region can be very deep."""
        stack = [(request, self._compute(*request))]
        answer: Any = None
        while stack:
            try:
                wanted = stack[-1][1].send(answer)
            except StopIteration as done:
                answer = self.known[stack.pop()[0]] = done.value
                continue
            answer = self.known.get(wanted)
            if answer is None:
                stack.append((wanted, self._compute(*wanted)))
        step: int = answer
        return step

    def _compute(self, value: Value, point: Point, guard: int | None) -> Computation:
        if value in self.parameters:
            guard = None if guard is None or _is_inside(point, value) else guard
            return self.steps.add(Load(value.dtype, self.parameters[value], combine(point, value.strides), guard))
        node = self.producers[value]
        name = name_of(node)
        if reduced_dims(node):
            # The planner ensures that a reduction is read only in its own row.
            term = yield node.args[0], self.domain.point(node.args[0].shape), None
            return self.steps.reduce(Reduce(value.dtype, name, term, self.axes_of(node)))
        if name == "cat":
            return (yield from self._cat(node, point, guard))
        if name == "take":
            return (yield from self._take(node, point, guard))
        if name == "iota":
            return self.steps.cast(self.steps.add(loop_ir.IndexValue(point[0])), value.dtype)
        if name == "full":
            return self.steps.cast(self.steps.number(node.args[1], value.dtype), value.dtype)
        steps = {}
        for operand in tensors_of(node):
            steps[operand] = yield operand, primitives.operand_point(node, operand, point), guard
        if name == "cast" or name not in ELEMENTWISE:
            source = node.args[0]
            return self.steps.cast(steps[source] if steps else self.steps.number(source, value.dtype), value.dtype)
        operands = [
            steps[arg] if isinstance(arg, Value) and arg.is_tensor else self.steps.number(arg, dtype)
            for arg, dtype in zip(node.args, operand_dtypes(node), strict=True)
        ]
        return self.steps.apply(name, operands, value.dtype)

    def _cat(self, node: Node, point: Point, guard: int | None) -> Computation:
        index = point[node.args[1]]
        parts = list(primitives.parts_of(node, point))
        choices = []
        for number, (part, inside, end) in enumerate(parts):
            if number == len(parts) - 1 or known_at_least(end - 1, index.largest):
                result = yield part, inside, guard
                break
            if not known_at_least(index.offset, end):
                here = self.steps.add(loop_ir.IndexBelow(index, end))
                choices.append((here, (yield part, inside, self.steps.both(guard, here))))
                guard = self.steps.both(guard, self.steps.apply("invert", [here], torch.bool))
        for here, step in reversed(choices):
            result = self.steps.apply("where", [here, step, result], node.output.dtype)
        return result

    def _take(self, node: Node, point: Point, guard: int | None) -> Computation:
        source, dim, index = node.args
        wanted = yield index, primitives.broadcast_point(point, index.shape), guard
        checked = self.steps.add(loop_ir.CheckedIndex(self.steps.cast(wanted, torch.int64), source.shape[dim], guard))
        found = Index(((indices.Indirect(checked, source.shape[dim]), 1),))
        result = yield source, primitives.taken_point(node, point, found), guard
        if self.steps.depends(result, checked):
            return result
        # A table that is the same all along the axis reads no index, which must be checked all the same.
        is_valid = self.steps.apply("ge", [checked, self.steps.number(0, torch.int64)], torch.bool)
        return self.steps.apply("where", [is_valid, result, self.steps.number(0, source.dtype)], source.dtype)


def operand_dtypes(node: Node) -> list[torch.dtype]:
    """The dtype in which an elementwise primitive takes each operand, numbers included."""
    if name_of(node) == "where":
        return [torch.bool, node.output.dtype, node.output.dtype]
    return [tensors_of(node)[0].dtype] * len(node.args)


def _is_inside(point: Point, tensor: Value) -> bool:
    """Whether the element exists at every point of the kernel."""
    return all(
        known_at_least(index.offset, 0)
        and known_at_least(size - 1, index.largest)
        and not any(isinstance(atom, DivMod) for atom, _ in index.terms)
        for index, size in zip(point, tensor.shape, strict=True)
    )


def ordered_and_merged(kernel: LoopKernel) -> LoopKernel:
    """Put the kernel's axes in memory order, and merge neighbours that every access walks through as one."""
    accessed = [item.index for item in (*kernel.steps, *kernel.stores) if isinstance(item, IndexedStep | Store)]
    strides = [_strides(inner) for index in accessed for inner in index.nested()]
    runs: list[list[int]] = []
    for axis in _memory_order(kernel):
        outer = runs[-1][-1] if runs else None
        alike = outer is not None and (outer in kernel.reduced) == (axis in kernel.reduced)
        if alike and all(each.get(outer, 0) == each.get(axis, 0) * kernel.sizes[axis] for each in strides):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    sizes: list[Dim] = [math.prod(kernel.sizes[axis] for axis in run) for run in runs]
    # A run moves at the stride of its innermost axis, and the others drop out.
    renamed = {run[-1]: Axis(number, sizes[number]) for number, run in enumerate(runs)}

    def rename_axes(axes: frozenset[int]) -> frozenset[int]:
        return frozenset(renamed[axis].number for axis in axes if axis in renamed)

    def rename_step(step: LoopStep) -> LoopStep:
        if isinstance(step, IndexedStep):
            return evolve(step, index=_rename(step.index, renamed))
        return evolve(step, axes=rename_axes(step.axes)) if isinstance(step, Reduce) else step

    stores = tuple(evolve(store, index=_rename(store.index, renamed)) for store in kernel.stores)
    steps = tuple(map(rename_step, kernel.steps))
    return LoopKernel(tuple(sizes), rename_axes(kernel.reduced), kernel.parameters, steps, stores)


def _memory_order(kernel: LoopKernel) -> list[int]:
    """The axes, outermost first. Each access votes on each pair, weighted by its bytes; a store counts double."""
    votes = []
    for access in kernel.accesses:
        count = math.prod([size_hint(kernel.sizes[axis]) for axis in access.index.axes])
        weight = 2.1 if isinstance(access, Store) else 1.0
        strides = {axis: size_hint(stride) for axis, stride in _strides(access.index).items()}
        votes.append((strides, weight * count * access.dtype.itemsize))
    is_crosswise = any(isinstance(step, Reduce) and step.axes != kernel.reduced for step in kernel.steps)

    def compare(a: int | None, b: int | None) -> float:
        if is_crosswise and (a in kernel.reduced) != (b in kernel.reduced):
            return 1 if a in kernel.reduced else -1
        shared = ((strides[b] - strides[a], weight) for strides, weight in votes if a in strides and b in strides)
        return sum(math.copysign(weight, difference) for difference, weight in shared if difference)

    return sorted(range(len(kernel.sizes)), key=functools.cmp_to_key(compare))  # type: ignore[arg-type]


def _strides(index: Index) -> dict[int | None, Dim]:
    return {atom.number: stride for atom, stride in index.terms if isinstance(atom, Axis)}


def _rename(index: Index, renamed: Mapping[int, Axis]) -> Index:
    terms: list[tuple[indices.Atom, Dim]] = []
    for atom, stride in index.terms:
        if isinstance(atom, DivMod):
            terms.append((evolve(atom, index=_rename(atom.index, renamed)), stride))
        elif not isinstance(atom, Axis):
            terms.append((atom, stride))
        elif atom.number in renamed:
            terms.append((renamed[atom.number], stride))
    return combine((Index(tuple(terms), index.offset),), (1,))
