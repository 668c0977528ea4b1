"""Plans a run: the C functions that it calls, and where each of its tensors lies."""

import bisect
from collections.abc import Callable
from typing import TypeAlias

from attrs import define, field, frozen

from sferic.executors.cpu.native.compiler import TranslationUnit
from sferic.executors.cpu.native.runs import Placement, own_placement, result_placements, view_placement
from sferic.executors.cpu.native.teams import Member, Role, roles
from sferic.ir.graph import Graph, Node
from sferic.ir.regions import Region, RunRegion
from sferic.ir.sizes import Dim, Size, substitute, symbol
from sferic.ir.types import size_hint
from sferic.ir.values import Argument, Literal, Value

THREADS = symbol("t0")
_ALIGNMENT = 64
_WORST_FIT = 4  # a small tensor that lives long must not tie up a large slot


@frozen
class Scratch:
    """Uninitialised memory for the length of one call, aligned to 64 bytes."""

    nbytes: Dim
    per_thread: bool = False


@frozen(eq=False)
class CCall:
    """A call of `int kernel(const word *a)`. a[0] is the thread count, unless `threaded` is off; `arguments` follow.

    A tensor is passed as the address of its first element, and has exactly its type's strides. A TranslationUnit is
    passed as the address of its `kernel` symbol, so that code which several kernels share is built once.

    A kernel with `shared_work`, its number of multiplications, never fails and accepts IN_TEAM as the thread count.
    Any other can be in a team only if it starts no threads. Each holds in the calls where `excess` is at most 0.
    """

    name: str
    source: str
    arguments: tuple[Value | Literal | Dim | float | Scratch | TranslationUnit, ...]
    flags: tuple[str, ...] = ()
    threaded: bool = True
    shared_work: Dim | None = None
    excess: Dim = 1

    @property
    def unit(self) -> TranslationUnit:
        return TranslationUnit(self.source, self.flags)

    @property
    def units(self) -> list[TranslationUnit]:
        """All that must be loaded before the call."""
        return [self.unit, *(argument for argument in self.arguments if type(argument) is TranslationUnit)]


Lowering: TypeAlias = Callable[[Node], CCall]


@define(eq=False)
class ArenaSlot:
    """A part of the arena that tensors of symbolic size use in turn. It is as long as the largest of them."""

    sizes: set[Size] = field(factory=set)
    size_hint_bytes: int = 0

    @property
    def size_expression(self) -> str:
        return f"(max(0, {', '.join(sorted(map(str, self.sizes)))}) + {_ALIGNMENT - 1} & -{_ALIGNMENT})"


ArenaLocation = int | ArenaSlot  # a fixed offset, or a slot


class ArenaLayout:
    """Places intermediates in one arena, so that those which are never alive together share memory.

    A fixed size takes the first gap that fits it. Slots for symbolic sizes follow, measured on each call.
    """

    def __init__(self) -> None:
        self.fixed_bytes = 0
        self.slots: list[ArenaSlot] = []
        self._taken: list[tuple[int, int]] = []  # (start, end), in order
        self._free: list[ArenaSlot] = []

    def take(self, size: Dim) -> ArenaLocation:
        return self._take_slot(size) if isinstance(size, Size) else self._take_gap(max(size, 1))

    def release(self, location: ArenaLocation) -> None:
        if isinstance(location, ArenaSlot):
            self._free.append(location)
        else:
            del self._taken[bisect.bisect_left(self._taken, (location, 0))]

    def _take_gap(self, size: int) -> int:
        size, start = size + -size % _ALIGNMENT, 0
        for begin, end in self._taken:
            if start + size <= begin:
                break
            start = end
        bisect.insort(self._taken, (start, start + size))
        self.fixed_bytes = max(self.fixed_bytes, start + size)
        return start

    def _take_slot(self, size: Size) -> ArenaSlot:
        """The nearest free slot in size. Of equals, the one freed last, which is likeliest to be in the cache."""
        wanted = max(size_hint(substitute(size, {THREADS.text: 4})), _ALIGNMENT)
        fitting = [slot for slot in reversed(self._free) if slot.size_hint_bytes <= _WORST_FIT * wanted]
        if fitting:
            slot = min(fitting, key=lambda slot: abs(slot.size_hint_bytes - wanted))
            self._free.remove(slot)
        else:
            slot = ArenaSlot()
            self.slots.append(slot)
        slot.sizes.add(size)
        slot.size_hint_bytes = max(slot.size_hint_bytes, wanted)
        return slot


@frozen
class PlannedCall:
    call: CCall
    scratch: dict[int, ArenaLocation]  # by position among the call's arguments
    role: Role


@frozen
class RunPlan:
    """A run's calls, and where its tensors lie.

    `placements` covers every tensor. Each root is a parameter, or lies in the arena (`locations`), or is `returned`.
    """

    parameters: tuple[Argument, ...]
    outputs: tuple[Value, ...]
    steps: list[PlannedCall]
    placements: dict[Value, Placement]
    layout: ArenaLayout
    locations: dict[Value, ArenaLocation]
    returned: list[Value]


def plan(node: Node, lower: Lowering) -> RunPlan:
    """The plan of a run, or of one kernel as a run of its own."""
    if isinstance(node.op, RunRegion):
        graph = node.op.graph
        pairs = zip(graph.inputs, node.args, strict=True)
        parameters = tuple(inner if type(arg) is Value else arg for inner, arg in pairs)
    else:
        graph, parameters = Graph("kernel", node.inputs, (node,), node.outputs), node.args
    placements = _placements(graph)
    kernels = [member for member in graph.nodes if isinstance(member.op, Region)]
    fresh = [value for kernel in kernels for value in kernel.outputs if placements[value].root == value]
    escaping = {placements[value].root for value in graph.outputs}
    uses = ((value, at) for at, kernel in enumerate(kernels) for value in kernel.inputs + kernel.outputs)
    last_use = {placements[value].root: at for value, at in uses if value.is_tensor}

    inside = set(fresh) - escaping
    layout, steps, locations = ArenaLayout(), [], {}
    ending: dict[int, list[ArenaLocation]] = {}
    calls = list(map(lower, kernels))
    parts = roles([_member(kernel, call, placements) for kernel, call in zip(kernels, calls, strict=True)])
    spent: list[ArenaLocation] = []
    for at, (kernel, call, role) in enumerate(zip(kernels, calls, parts, strict=True)):
        if role != Role.BY_ALL:  # with no barrier before it, other threads may still be in the kernels before
            for location in spent:
                layout.release(location)
            spent = []
        for value in filter(inside.__contains__, kernel.outputs):
            locations[value] = layout.take(value.tensor.byte_span)
            ending.setdefault(last_use[value], []).append(locations[value])
        scratch = {
            position: layout.take(wanted.nbytes * THREADS if wanted.per_thread else wanted.nbytes)
            for position, wanted in enumerate(call.arguments)
            if type(wanted) is Scratch
        }
        steps.append(PlannedCall(call, scratch, role))
        spent += (*scratch.values(), *ending.pop(at, ()))
    returned = [root for root in fresh if root in escaping]
    return RunPlan(parameters, graph.outputs, steps, placements, layout, locations, returned)


def _member(kernel: Node, call: CCall, placements: dict[Value, Placement]) -> Member:
    reads, writes = ({placements[v].root for v in side if v.is_tensor} for side in (kernel.inputs, kernel.outputs))
    work = None if call.shared_work is None else size_hint(call.shared_work)
    may_join = isinstance(call.excess, Size) or call.excess <= 0
    return Member(may_join, work, reads, writes, bool(kernel.writes))


def _placements(graph: Graph) -> dict[Value, Placement]:
    placements = {value: own_placement(value) for value in graph.inputs if value.is_tensor}
    for node in graph.nodes:
        if isinstance(node.op, Region):
            placements.update(result_placements(node, placements))
        else:
            placement = view_placement(node, placements[node.args[0]])
            assert placement is not None, "a run holds only the views that need no copy"
            placements[node.output] = placement
    return placements
