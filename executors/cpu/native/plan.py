"""Plans a run: its steps, and where each of its tensors lies."""

from attrs import frozen

from sferic.executors.cpu.native.arena import THREADS, Layout, Spot
from sferic.executors.cpu.native.places import Place, place_of_view, place_of_whole, places_of_results, span
from sferic.executors.cpu.native.routine import Lowering, Routine, Scratch
from sferic.ir.graph import Graph, Node, Region
from sferic.ir.values import Argument, Value


@frozen
class Step:
    routine: Routine
    scratch: dict[int, Spot]  # by position among the routine's arguments


@frozen
class Plan:
    """`places` covers every tensor. Each root is a parameter, or lies in the arena (`spots`), or is `returned`."""

    parameters: tuple[Argument, ...]
    outputs: tuple[Value, ...]
    steps: list[Step]
    places: dict[Value, Place]
    layout: Layout
    spots: dict[Value, Spot]
    returned: list[Value]


def plan(node: Node, lower: Lowering) -> Plan:
    """The plan of a run, or of one kernel as a run of its own."""
    if isinstance(node.op, Region) and node.op.kind == "run":
        graph = node.op.graph
        parameters = tuple(
            inner if type(arg) is Value else arg for inner, arg in zip(graph.inputs, node.args, strict=True)
        )
    else:
        graph, parameters = Graph("kernel", node.inputs, (node,), node.outputs), node.args
    places = _places(graph)
    kernels = [member for member in graph.nodes if isinstance(member.op, Region)]
    fresh = [value for kernel in kernels for value in kernel.outputs if places[value].root == value]
    escaping = {places[value].root for value in graph.outputs}
    last_use = {
        places[v].root: at for at, kernel in enumerate(kernels) for v in kernel.inputs + kernel.outputs if v.is_tensor
    }

    inside = set(fresh) - escaping
    layout, steps, spots = Layout(), [], {}
    ending: dict[int, list[Spot]] = {}
    for at, kernel in enumerate(kernels):
        routine = lower(kernel)
        for value in filter(inside.__contains__, kernel.outputs):
            spots[value] = layout.take(span(value.tensor))
            ending.setdefault(last_use[value], []).append(spots[value])
        scratch = {
            position: layout.take(wanted.nbytes * THREADS if wanted.per_thread else wanted.nbytes)
            for position, wanted in enumerate(routine.arguments)
            if type(wanted) is Scratch
        }
        steps.append(Step(routine, scratch))
        for spot in (*scratch.values(), *ending.pop(at, ())):
            layout.release(spot)
    return Plan(parameters, graph.outputs, steps, places, layout, spots, [root for root in fresh if root in escaping])


def _places(graph: Graph) -> dict[Value, Place]:
    places = {value: place_of_whole(value) for value in graph.inputs if value.is_tensor}
    for node in graph.nodes:
        if isinstance(node.op, Region):
            places.update(places_of_results(node, places))
        else:
            place = place_of_view(node, places[node.args[0]])
            assert place is not None, "a run holds only the views that need no copy"
            places[node.output] = place
    return places
