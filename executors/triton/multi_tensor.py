"""Multi-tensor kernels: one launch does the same elementwise work on many tensors, as an optimizer's step needs.

The kernel has the work once. A block first finds its tensor by a binary search, whose leaves pick the arguments.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from attrs import evolve, frozen

from sferic.executors.fusion.indices import Axis, Index
from sferic.executors.fusion.loop_ir import Elementwise, Immediate, Load, LoopStep, ScalarArgument
from sferic.executors.gpu.source import KernelSource, LaunchParameter, LaunchSignature
from sferic.executors.gpu.stages import PARTS, LaunchStage
from sferic.executors.gpu.tiling import (
    VECTOR,
    CallFacts,
    GpuSchedule,
    LoopSchedule,
    PlannedLaunch,
    Tile,
    Tiling,
    ceil_div,
    tile_for,
)
from sferic.executors.triton.bundles import SMALL
from sferic.executors.triton.writer import TritonWriter, module_text, table_word
from sferic.ir.graph import Graph, Node
from sferic.ir.regions import FusionRegion, RunRegion
from sferic.ir.rewriting import wrap
from sferic.ir.sizes import evaluate, symbol
from sferic.ir.storage import is_large, storages
from sferic.ir.values import Value, values_in

MOST_VALUES = 480  # a launch takes 4 KB of arguments
FEW_STEPS = 128  # small kernels with so many in all can share a bundle, which has the work of each
LEFT = symbol("z1")  # how many of a block's elements lie inside its tensor
_EACH = Index.of(Axis(0, LEFT))

Scheduler = Callable[[Node], GpuSchedule]


@frozen
class FlatKernel:
    """An elementwise kernel on `length` consecutive elements. The slots of `work` are positions in `values`."""

    work: LaunchStage
    values: tuple[Value, ...]
    length: int

    @staticmethod
    def of(node: Node, schedule: GpuSchedule) -> "FlatKernel | None":
        if not isinstance(schedule, LoopSchedule) or node.symbols:
            return None
        kernel, length = schedule.kernel, evaluate(math.prod(schedule.kernel.sizes), {})
        roles: dict[Value, int] = {}

        def role(value: Value) -> int:
            return roles.setdefault(value, len(roles))

        def is_dense(index: Index) -> bool:
            terms = {Axis(at, size): math.prod(kernel.sizes[at + 1 :]) for at, size in enumerate(kernel.sizes)}
            return index.offset == 0 and dict(index.terms) == {a: s for a, s in terms.items() if a.size != 1}

        steps: list[LoopStep] = []
        for step in kernel.steps:
            match step:
                case Immediate() | Elementwise():
                    steps.append(step)
                case ScalarArgument():
                    steps.append(evolve(step, parameter=role(node.args[step.parameter])))
                case Load(guard=None) if step.index == Index() or is_dense(step.index):
                    index = _EACH if step.index.terms else step.index
                    steps.append(evolve(step, parameter=role(node.args[step.parameter]), index=index))
                case _:
                    return None
        if not all(is_dense(store.index) for store in kernel.stores):
            return None
        places = zip(node.outputs, node.aliases or itertools.repeat(None), kernel.stores, strict=False)
        stores = tuple(
            (role(output if at is None else node.args[at]), evolve(store, index=_EACH if length > 1 else Index()))
            for output, at, store in places
        )
        sizes = (LEFT if length > 1 else 1, PARTS)
        return FlatKernel(LaunchStage(sizes, (0,), (), tuple(steps), stores), tuple(roles), length)


def form_multi_tensor_kernels(graph: Graph, executor: str, schedule: Scheduler) -> Graph:
    """Merge alike kernels. They move only among views and kernels that allocate little, so no more memory is held."""
    roots = storages(graph)

    def is_movable(node: Node) -> bool:
        if node.effect or node.symbols:
            return False
        shared = zip(node.outputs, node.aliases or itertools.repeat(None), strict=False)
        fresh = [value for value, at in shared if at is None and value.is_tensor]
        if node.executor == executor and isinstance(node.op, FusionRegion):
            return not any(map(is_large, fresh))
        is_view = bool(node.aliases) and not (fresh or node.writes)
        return node.executor == "torch" and (is_view or _is_arithmetic(node))

    nodes: list[Node] = []
    for movable, group in itertools.groupby(graph.nodes, is_movable):
        stretch = list(group)
        if movable and sum(bool(node.writes) for node in stretch) > 1:
            batches = [b for level in _levels(stretch, executor, roots) for b in _batches(level, executor, schedule)]
            if len(batches) < len(stretch):
                stretch = [_merged(batch, graph, executor) for batch in batches]
        nodes += stretch
    return evolve(graph, nodes=tuple(nodes))


def _is_arithmetic(node: Node) -> bool:
    return not any(value.is_tensor for value in (*node.inputs, *node.outputs))


def _levels(nodes: Sequence[Node], executor: str, roots: dict[Value, Value]) -> list[list[Node]]:
    """Each node as late as it can run. The kernels of a level are independent, and its views follow them.

    Arithmetic on Python numbers goes first: it may raise, and every write before it would have to be undone.
    """
    read: dict[Value, int] = {}  # how many levels from the end each value or storage is first read, and written
    written: dict[Value, int] = {}
    levels: dict[int, list[Node]] = defaultdict(list)
    for node in itertools.filterfalse(_is_arithmetic, reversed(nodes)):
        is_kernel = node.executor == executor
        reads = {*node.inputs, *(roots.get(x, x) for x in node.inputs)}
        writes = {*node.outputs, *(roots.get(x, x) for x in values_in(node.args[at] for at in node.writes))}
        later = [written.get(x, 0) for x in reads | writes] + [read.get(x, 0) for x in writes]
        level = max(later, default=0)
        levels[level].insert(0, node)
        read.update((x, max(read.get(x, 0), level + is_kernel)) for x in reads)
        written.update(dict.fromkeys(writes, level + is_kernel))
    return [list(filter(_is_arithmetic, nodes)), *(levels[level] for level in sorted(levels, reverse=True))]


def _batches(level: Sequence[Node], executor: str, schedule: Scheduler) -> Iterator[list[Node]]:
    alike: dict[Hashable, list[tuple[Node, FlatKernel]]] = defaultdict(list)
    alone = []
    for node in level:
        if node.executor == executor and (flat := FlatKernel.of(node, schedule(node))):
            alike[flat.work, node.outputs[0].device].append((node, flat))
        else:
            alone.append(node)
    for members in alike.values():
        flats = [flat for _, flat in members]
        if len(flats) * len(flats[0].work.steps) > FEW_STEPS or any(flat.length > SMALL for flat in flats):
            yield from _within_limit(members)
        else:
            alone[:0] = [node for node, _ in members]
    yield from ([node] for node in sorted(alone, key=lambda node: node.executor != executor))


def _within_limit(members: Iterable[tuple[Node, FlatKernel]]) -> Iterator[list[Node]]:
    batch: list[Node] = []
    values: set[Value] = set()
    for node, flat in members:
        if len(values) + len(flat.values) > MOST_VALUES:
            yield batch
            batch, values = [], set()
        batch.append(node)
        values.update(flat.values)
    yield batch


def _merged(batch: Sequence[Node], graph: Graph, executor: str) -> Node:
    outputs = [value for node in batch for value in node.outputs]
    return wrap(RunRegion, batch, outputs, graph.assumptions, executor) if len(batch) > 1 else batch[0]


@frozen(cache_hash=True)
class MultiTensorStage:
    """The schedule of a multi-tensor kernel, and its one stage. `members` has each tensor's length and slots."""

    work: LaunchStage
    members: tuple[tuple[int, tuple[int, ...]], ...]
    grows_with_sizes = True

    @staticmethod
    def of(graph: Graph, schedule: Scheduler) -> "MultiTensorStage | None":
        """None if the kernels of the graph are not alike."""
        slots = {value: at for at, value in enumerate((*graph.inputs, *graph.outputs))}
        flats: list[FlatKernel] = []
        for node in graph.nodes:
            flat = FlatKernel.of(node, schedule(node))
            if flat is None or (flats and flat.work != flats[0].work):
                return None
            flats.append(flat)
        members = tuple((flat.length, tuple(slots[value] for value in flat.values)) for flat in flats)
        return MultiTensorStage(flats[0].work, members)

    def plan(self, facts: CallFacts) -> Tiling:
        known = {"unaligned": facts.unaligned, "overwrites": facts.overwrites, "indirect": facts.indirect}
        tile = evolve(tile_for(self.work, {}), **known)  # type: ignore[arg-type]
        blocks = sum(ceil_div(length, tile.rows) for length, _ in self.members)
        return Tiling((PlannedLaunch(self, tile, (blocks, 1)),), facts.sizes)


class _Roles(LaunchSignature):
    """What the work reads and writes. These are variables of the kernel, beside its parameters."""

    def _name(self, key: object, parameter: LaunchParameter) -> str:
        return super()._name(key, evolve(parameter, name="left" if key == LEFT else f"own_{parameter.name}"))


def write_multi_tensor(stage: MultiTensorStage, tile: Tile) -> KernelSource:
    roles = _Roles(evolve(tile, indirect=None))
    lengths = [length for length, _ in stage.members]
    body = _BlockWriter(stage.work, roles, "").lines
    if not any(length % VECTOR for length in lengths):
        body.insert(0, f"    left = tl.multiple_of(left, {VECTOR})")
    elif max(lengths) >= tile.rows:  # the mask would take vectors from the full blocks too
        full = _BlockWriter(evolve(stage.work, sizes=(tile.rows, PARTS)), roles, "full_").lines
        body = [f"    if left == {tile.rows}:", *_indented(full), "    else:", *_indented(body)]
    variables = {role: role.slot for role in roles.divided()[0] if role.slot is not None}
    launch = LaunchSignature(tile)
    given = [
        [(launch.tensor if x.is_tensor else launch.number)(slots[at], x.dtype).text for x, at in variables.items()]
        for _, slots in stage.members
    ]
    passed, listed = launch.divided()
    # A number in the table is read after the search, which only finds its place.
    places = {parameter.name: f"tl.full([], {at}, tl.int32)" for at, parameter in enumerate(listed)}
    starts = [0, *itertools.accumulate(ceil_div(length, tile.rows) for length in lengths)]

    def search(low: int, high: int) -> list[str]:
        if high - low > 1:
            middle = (low + high) // 2
            before, after = _indented(search(low, middle)), _indented(search(middle, high))
            return [f"    if block < {starts[middle]}:", *before, "    else:", *after]
        picks = [f"    {x.name} = {places.get(name, name)}" for x, name in zip(variables, given[low], strict=True)]
        picks.append(f"    first = tl.full([], {starts[low]}, tl.int32)")
        return [*picks, f"    length = tl.full([], {lengths[low]}, tl.int64)"]

    walked = {step.parameter for step in stage.work.accesses if isinstance(step, Load) and step.index.terms}
    walked.update(slot for slot, _ in stage.work.stores)
    lines = [
        "    block = tl.program_id(0)",
        *search(0, len(lengths)),
        f"    start = (block - first).to(tl.int64) * {tile.rows}",
        f"    left = tl.minimum(length - start, {tile.rows}).to(tl.int32)",
        *(f"    {x.name} += start" for x in variables if x.slot in walked),
        *(f"    {x.name} = {table_word(x, x.name, tile)}" for x in variables if listed and not x.is_tensor),
        *body,
    ]
    name = "_".join(["sferic_multi_tensor", *stage.work.ops[:6]])
    return KernelSource(name, module_text(name, passed, (), lines), passed, tile, listed)


class _BlockWriter(TritonWriter):
    """Writes the work of one block. Triton refuses two branches that give one name different types."""

    def __init__(self, work: LaunchStage, roles: _Roles, prefix: str) -> None:
        super().__init__(work, roles.tile, roles)
        self.block, self._prefix = "0", prefix
        self.write_body()

    def fresh_name(self) -> str:
        return self._prefix + super().fresh_name()


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]
