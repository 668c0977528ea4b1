"""Bundles: kernels that follow each other and don't depend on each other, and so run as the blocks of one launch."""

from collections.abc import Callable, Sequence

from attrs import evolve, frozen

from sferic.executors.fusion.loop_ir import Load, ScalarArgument
from sferic.executors.fusion.primitives import VIEWS, name_of, numel_hint
from sferic.executors.fusion.scatters import scattered_outputs
from sferic.executors.gpu.source import KernelSource, LaunchSignature
from sferic.executors.gpu.stages import LaunchStage, unsplit
from sferic.executors.gpu.tiling import CallFacts, GpuSchedule, LoopSchedule, PlannedLaunch, Tile, Tiling, only_grows
from sferic.executors.triton.product_writer import ProductSchedule, writer_for
from sferic.executors.triton.products import ProductStage
from sferic.executors.triton.writer import kernel_source
from sferic.ir.graph import Effect, Graph, Node, users
from sferic.ir.ops import memory
from sferic.ir.regions import FusionRegion, RunRegion
from sferic.ir.rewriting import wrap
from sferic.ir.sizes import Dim
from sferic.ir.storage import storages
from sferic.ir.types import size_hint
from sferic.ir.values import Value

MOST_KERNELS = 32
MOST_VALUES = 256  # a launch takes 4 KB of arguments
SMALL = 1 << 19  # points; such a kernel takes no longer than its launch
LONGEST_ROW = 4096
TINY = 16


def defer_counters(graph: Graph, executor: str) -> Graph:
    """Move each tiny kernel that only gives an input its new value to the end, where the others of its kind are.

    The other readers of the old value then come first, so it can be overwritten in place.
    """
    nodes, readers = graph.nodes, users(graph)
    places: list[float] = list(range(len(nodes)))
    for at, node in enumerate(nodes):
        tensors = [value for value in (*node.inputs, *node.outputs) if value.is_tensor]
        if node.executor == executor and not node.has_effect and all(numel_hint(value) <= TINY for value in tensors):
            later = [reader for value in node.outputs for reader in readers[value]]
            if later and all(reader < len(nodes) and nodes[reader].op == memory.own for reader in later):
                stops = (k for k in range(at, min(later)) if nodes[k].is_barrier or nodes[k].effect >= Effect.CHECK)
                places[at] = next(stops, min(later)) - 0.5
    return evolve(graph, nodes=tuple(nodes[at] for at in sorted(range(len(nodes)), key=places.__getitem__)))


def form_bundles(graph: Graph, executor: str, schedule: Callable[[Node], GpuSchedule]) -> Graph:
    """Blocks run in any order, so no kernel of a bundle may touch the memory that another writes."""
    roots = storages(graph)
    nodes: list[Node] = []
    members: list[Node] = []
    behind: list[Node] = []  # the views of the members' results
    touched, written, kinds = set[Value](), set[Value](), set[tuple[object, ...]]()

    def close() -> None:
        outputs = [value for member in members for value in member.outputs]
        nodes.extend([wrap(RunRegion, members, outputs, graph.assumptions, executor)] if len(members) > 1 else members)
        nodes.extend(behind)
        for each in (members, behind, touched, written, kinds):
            each.clear()

    for node in graph.nodes:
        reads, writes = ({roots.get(x, x) for x in values if x.is_tensor} for values in (node.inputs, node.outputs))
        if not node.has_effect and (name_of(node) in (*VIEWS, "constant") or node.op == memory.conform):
            (nodes if written.isdisjoint(reads) else behind).append(node)
            continue
        kind = _kind(node, schedule(node)) if node.executor == executor and isinstance(node.op, FusionRegion) else None
        has_room = len(members) < MOST_KERNELS and len(touched | reads | writes) <= MOST_VALUES
        if kind is None or not has_room or reads & written or writes & touched or len((kinds | {kind}) - {()}) > 1:
            close()
        if kind is None:
            nodes.append(node)
            continue
        members.append(node)
        touched.update(reads, writes)
        written.update(writes)
        kinds.add(kind)
    close()
    return evolve(graph, nodes=tuple(nodes))


def _kind(node: Node, schedule: GpuSchedule) -> tuple[object, ...] | None:
    """None for a kernel that needs a launch of its own. Products share one only with those whose blocks are alike."""
    assert isinstance(node.op, FusionRegion)
    if any(not node.aliases or node.aliases[k] is None for k in scattered_outputs(node.op.graph)):
        return None
    if isinstance(schedule, ProductSchedule):
        product = schedule.stage
        return product.extent(product.columns), product.inner in product.rows, product.terms
    if not isinstance(schedule, LoopSchedule):
        return None
    stage, *others = unsplit(schedule.kernel).stages
    rows, columns = stage.extent(stage.rows), stage.extent(stage.columns)
    is_one_launch = not stage.columns or (
        stage.inner in stage.columns and isinstance(columns, int) and columns <= LONGEST_ROW
    )
    return (
        ()
        if is_one_launch and not (others or stage.is_split) and size_hint(rows * columns) <= SMALL and only_grows(rows)
        else None
    )


@frozen(cache_hash=True)
class BundleStage:
    parts: tuple[tuple[LaunchStage, Tile], ...]


@frozen
class BundleSchedule:
    """For each kernel: its schedule, the bundle's slot for each of its own, and whether it overwrites an argument."""

    kernels: tuple[tuple[GpuSchedule, tuple[int, ...], bool], ...]

    @staticmethod
    def of(graph: Graph, schedule: Callable[[Node], GpuSchedule]) -> "BundleSchedule":
        slots = {value: at for at, value in enumerate((*graph.inputs, *graph.outputs))}
        # A symbol is an argument too, but a stage knows it by name.
        kernels = [
            (schedule(n), tuple(slots.get(x, -1) for x in (*n.args, *n.outputs)), bool(n.writes)) for n in graph.nodes
        ]
        return BundleSchedule(tuple(kernels))

    @property
    def grows_with_sizes(self) -> bool:
        return all(schedule.grows_with_sizes for schedule, _, _ in self.kernels)

    def plan(self, facts: CallFacts) -> Tiling:
        stages, tiles, blocks = [], [], 0
        for schedule, slots, overwrites in self.kernels:
            unaligned = frozenset(at for at, slot in enumerate(slots) if slot in facts.unaligned)
            (launch,) = schedule.plan(evolve(facts, unaligned=unaligned, overwrites=overwrites)).launches
            assert isinstance(launch.stage, LaunchStage)
            stages.append(_renumbered(launch.stage, slots))
            tiles.append(launch.tile)
            blocks += launch.grid[0]
        widest = max(
            zip(stages, tiles, strict=True), key=lambda pair: (isinstance(pair[0], ProductStage), pair[1].warps)
        )[1]
        whole = evolve(
            widest, unaligned=facts.unaligned, long_indices=any(tile.long_indices for tile in tiles),
            multiples=frozenset().union(*(tile.multiples for tile in tiles)),
        )  # fmt: skip
        tiles = [evolve(tile, unaligned=whole.unaligned, long_indices=whole.long_indices) for tile in tiles]
        return Tiling(
            (PlannedLaunch(BundleStage(tuple(zip(stages, tiles, strict=True))), whole, (blocks, 1)),), facts.sizes
        )


def _renumbered(stage: LaunchStage, slots: Sequence[int]) -> LaunchStage:
    steps = (
        evolve(s, parameter=slots[s.parameter]) if isinstance(s, Load | ScalarArgument) else s for s in stage.steps
    )
    return evolve(stage, steps=tuple(steps), stores=tuple((slots[slot], store) for slot, store in stage.stores))


def write_bundle(bundle: BundleStage, tile: Tile) -> KernelSource:
    launch, helpers, lines = LaunchSignature(tile), [], []
    start: Dim = 0
    for stage, part in bundle.parts:
        end = start + (stage.extent(stage.rows) + part.rows - 1) // part.rows
        writer = writer_for(stage)(stage, part, launch)
        writer.block = f"(tl.program_id(0) - {launch.size(start)})"
        with writer.branch(f"(tl.program_id(0) >= {launch.size(start)}) & (tl.program_id(0) < {launch.size(end)})"):
            writer.write_body()
        helpers += writer.helpers
        lines += writer.lines
        start = end
    ops = dict.fromkeys(op for stage, _ in bundle.parts for op in stage.ops)
    return kernel_source("_".join(["sferic_bundle", *list(ops)[:6]]), launch, helpers, lines)
