"""Lays out a run: where each tensor lies, and which intermediates share memory."""

from attrs import define, field, frozen

from sferic.executors.cpu.native.places import Place, place_of_view, place_of_whole, places_of_results, span
from sferic.executors.cpu.native.routine import Lowering, Routine, Scratch
from sferic.ir.graph import Graph, Node, Region
from sferic.ir.sizes import Dim, substitute, symbol
from sferic.ir.types import typical
from sferic.ir.values import Value

THREADS = symbol("t0")
_ALIGNMENT = 64
_WORST_FIT = 4  # a small tensor that lives long must not tie up a large slot


@define(eq=False)
class Slot:
    """A stretch of the arena, as long as the largest of the tensors that use it in turn."""

    sizes: set[Dim] = field(factory=set)
    typical_size: int = 0


@frozen
class Step:
    routine: Routine
    scratch: dict[int, Slot]  # by position among the routine's arguments


@frozen
class Plan:
    """`places` covers every tensor. Each root is an input, or is in `slots`, or is in `returned`."""

    graph: Graph
    steps: list[Step]
    places: dict[Value, Place]
    slots: dict[Value, Slot]
    returned: list[Value]


def plan(node: Node, lower: Lowering) -> Plan:
    """The plan of a run, or of one kernel as a run of its own."""
    graph = node.op.graph if isinstance(node.op, Region) and node.op.kind == "run" else _alone(node)
    places = {value: place_of_whole(value) for value in graph.inputs if value.is_tensor}
    kernels = []
    for member in graph.nodes:
        if isinstance(member.op, Region):
            kernels.append(member)
            places.update(places_of_results(member, places))
        else:
            place = place_of_view(member, places[member.args[0]])
            assert place is not None, "a run holds only the views that need no copy"
            places[member.output] = place
    fresh = {places[value].root: None for kernel in kernels for value in kernel.outputs}
    kept = {places[value].root for value in (*graph.inputs, *graph.outputs) if value.is_tensor}
    last_use = {
        places[value].root: at
        for at, kernel in enumerate(kernels)
        for value in (*kernel.inputs, *kernel.outputs)
        if value.is_tensor
    }
    dying: dict[int, list[Value]] = {}
    for root in fresh:
        if root not in kept:
            dying.setdefault(last_use[root], []).append(root)

    steps, slots = [], {}
    free: list[Slot] = []
    for at, kernel in enumerate(kernels):
        routine = lower(kernel)
        for value in kernel.outputs:
            if value in fresh and value not in kept:
                slots[value] = _take(free, span(value.tensor))
        scratch = {
            position: _take(free, wanted.nbytes * THREADS if wanted.per_thread else wanted.nbytes)
            for position, wanted in enumerate(routine.arguments)
            if type(wanted) is Scratch
        }
        steps.append(Step(routine, scratch))
        free += [*scratch.values(), *(slots[root] for root in dying.get(at, ()))]
    inputs = set(graph.inputs)
    return Plan(graph, steps, places, slots, [root for root in fresh if root in kept and root not in inputs])


def slot_size(slot: Slot) -> str:
    """A Python expression for the slot's aligned size."""
    fixed = max([0, *(size for size in slot.sizes if isinstance(size, int))])
    varying = sorted(str(size) for size in slot.sizes if not isinstance(size, int))
    if not varying:
        return str(fixed + -fixed % _ALIGNMENT)
    return f"(max({fixed}, {', '.join(varying)}) + {_ALIGNMENT - 1} & -{_ALIGNMENT})"


def _alone(node: Node) -> Graph:
    return Graph("kernel", tuple(dict.fromkeys(node.inputs)), (node,), node.outputs)


def _take(free: list[Slot], size: Dim) -> Slot:
    """The nearest free slot in size. Of equals, the one freed last, which is likeliest to be in the cache."""
    wanted = max(_guess(size), _ALIGNMENT)
    fitting = [slot for slot in reversed(free) if slot.typical_size <= _WORST_FIT * wanted]
    slot = min(fitting, key=lambda slot: abs(slot.typical_size - wanted), default=None)
    if slot is None:
        slot = Slot()
    else:
        free.remove(slot)
    slot.sizes.add(size)
    slot.typical_size = max(slot.typical_size, wanted)
    return slot


def _guess(size: Dim) -> int:
    return typical(substitute(size, {THREADS.text: 4}))
