"""The autograd pass: wrapping a functional graph's core in a region that holds its forward and its backward."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from attrs import evolve

from sferic.ir.autograd import begin_checkpoint, end_checkpoint, placeholder, tape, watch
from sferic.ir.autograd.pieces import Piece, Wiring, divide, needed_nodes, watched_outputs
from sferic.ir.builder import Builder, strongest_effect
from sferic.ir.definitions import Rule
from sferic.ir.graph import Graph, Node, Region
from sferic.ir.memory import TAIL_EXECUTOR, split_tail, storages, written_inputs
from sferic.ir.operators import prims, scalar
from sferic.ir.outline import wrap
from sferic.ir.sizes import Size, symbol, symbols_of
from sferic.ir.values import Value, symbols_in, values_in
from sferic.transforms.autograd.extraction import BackwardGraph, Extractor
from sferic.transforms.autograd.joint import Joint, build_joint
from sferic.transforms.autograd.partition import partition
from sferic.transforms.autograd.rules import Claims


def differentiate(
    graph: Graph,
    gradient: Callable[[Node], Rule | None] = lambda node: None,
    decomposed: Callable[[Node], bool] = lambda node: True,
) -> Graph:
    """`gradient` gives the rule that a node's executor brings, and `decomposed` says if it takes the node in parts."""
    core, tail = split_tail(graph)
    if not any(output.requires_grad for output in core.outputs):
        return _without_checkpoints(graph)
    written = written_inputs(graph)
    reference, rest = _take_watched_views(_giving_sizes(core, tail), tail, written)
    region = _region(reference, written, Claims(gradient, decomposed))
    node = Node(region, graph.inputs, reference.outputs, effect=strongest_effect(reference.nodes))
    known = symbols_in(graph.inputs + reference.outputs)
    assumptions = tuple(fact for fact in graph.assumptions if symbols_of(fact.size) <= known)
    return evolve(graph, nodes=(node, *rest), assumptions=assumptions)


def generic_ops(graph: Graph) -> list[str]:
    """The ops of a differentiated graph that have no rule and no decomposition, so that torch's formula runs."""
    return sorted({node.args[0] for node in graph.walk() if node.op == tape})


def _without_checkpoints(graph: Graph) -> Graph:
    nodes = tuple(node for node in graph.nodes if node.op not in (begin_checkpoint, end_checkpoint))
    return graph if len(nodes) == len(graph.nodes) else evolve(graph, nodes=nodes)


def _giving_sizes(core: Graph, tail: Graph) -> Graph:
    """Add outputs that bind, outside the region, the sizes which depend on data and are needed there."""
    needed = symbols_in(core.outputs).union(*(node.symbols for node in tail.nodes)) - symbols_in(core.inputs)
    if not needed:
        return core
    with Builder.like(evolve(core, nodes=core.nodes + tail.nodes)) as builder:
        builder.nodes += core.nodes
        return builder.finish([*(scalar.int(symbol(name)) for name in sorted(needed)), *core.outputs])


def _take_watched_views(core: Graph, tail: Graph, written: frozenset[Value]) -> tuple[Graph, list[Node]]:
    """Move into the core the tail's views that the core's gradient must pass through. Also gives what is left."""
    watches = [node for node in core.nodes if node.op == watch]
    if not watches:
        return core, list(tail.nodes)
    roots = storages(tail)
    targets = {node.output: tail.outputs[node.args[1]] for node in watches}
    # A view of a written input is made only after the write, so its watch is given up.
    targets = {v: out for v, out in targets.items() if out.requires_grad and roots.get(out, out) not in written}
    moving = needed_nodes(tail, targets.values())
    moved = [node for at, node in enumerate(tail.nodes) if at in moving]
    outputs = core.outputs + tuple(output for node in moved for output in node.outputs)
    position = {output: at for at, output in enumerate(outputs)}

    def aimed(node: Node) -> Node:
        if targets.get(node.output) in position:
            return evolve(node, args=(node.args[0], position[targets[node.output]]))
        return evolve(node, op=prims.reshape, args=(node.args[0], node.output.shape), aliases=(0,))

    nodes = [aimed(node) if node.op == watch else node for node in core.nodes]
    rest = [node for at, node in enumerate(tail.nodes) if at not in moving]
    return evolve(core, nodes=(*nodes, *moved), outputs=outputs), rest


def _region(reference: Graph, written: frozenset[Value], claims: Claims) -> Region:
    pieces = divide(reference)
    joint = build_joint(reference, pieces, claims)
    cut = partition(joint)
    extractor = Extractor(joint, cut)
    names = (f"backward_{count}" if count else "backward" for count in range(len(pieces)))
    backwards = {at: extractor.backward(next(names), backward) for at, backward in joint.backwards.items()}
    slots = _Slots(reference, joint, extractor, backwards.values())
    graphs = [backward.graph for backward in backwards.values()]
    graph_at = {at: count + 2 for count, at in enumerate(backwards)}
    wirings = []
    for at, piece in enumerate(pieces):
        node = reference.nodes[piece.positions[0]]
        if piece.kind in ("view", "native"):
            native = wrap("native", [evolve(node, executor=TAIL_EXECUTOR)], node.outputs, reference.assumptions)
            assert isinstance(native.op, Region)
            graphs.append(native.op.graph)
            wirings.append(Wiring(piece.kind, len(graphs) + 1, slots.arguments(native.args), slots.made(node.outputs)))
        elif piece.kind == "custom":
            saved = tuple(value and slots.kept[value] for value in node.args[3])
            context = slots.made(node.outputs[-1:])
            wirings.append(Wiring("custom", piece.positions[0], *slots.ends(piece), context, saved))
        else:
            backward = backwards[at]
            others = slots.of([symbol(name) for name in backward.symbols]) + slots.saved(backward.others)
            unreached = tuple(edge for edge, grad in enumerate(joint.backwards[at].gradients) if grad is None)
            ends, saved = slots.ends(piece), slots.saved(backward.saved)
            wirings.append(
                Wiring("compiled", graph_at[at], *ends, others, saved, unreached, joint.backwards[at].pulled)
            )
    options = (
        ("pieces", tuple(map(tuple, wirings))),
        ("outputs", slots.of(reference.outputs)),
        ("borrowed", tuple(at for at, v in enumerate(reference.inputs) if v in cut.borrowed and v in slots.held)),
        ("overwritten", _overwritten(reference, pieces, written)),
    )
    return Region("autograd", (reference, slots.finish(), *graphs), options)


def _overwritten(reference: Graph, pieces: Sequence[Piece], written: frozenset[Value]) -> tuple[int, ...]:
    """The inputs that the tail overwrites although a replay of the graph would need them."""
    if not written:
        return ()
    needed = needed_nodes(reference, values_in(piece.results for piece in pieces))
    read = {value for at in needed for value in reference.nodes[at].inputs}
    return tuple(at for at, value in enumerate(reference.inputs) if value in written and value in read)


class _Slots:
    """Numbers the values that pass between the region's graphs, and makes the forward graph give them."""

    def __init__(
        self, reference: Graph, joint: Joint, extractor: Extractor, backwards: Iterable[BackwardGraph]
    ) -> None:
        saved = dict.fromkeys(value for backward in backwards for value in backward.others + backward.saved)
        self.forward, self.held = extractor.forward(saved)
        self.watched = watched_outputs(reference)
        self.outputs: list[Value] = []
        self.extra = 0
        self.raw = {value: at for at, value in enumerate(self.forward.inputs)}
        self.slots: dict[Value | Size, int] = {value: at for at, value in enumerate(reference.inputs)}
        copies = self.forward.copies
        # A piece replaces its results by tensors with a history, so they share no slot with what is saved.
        self.slots.update({value: self._add(copies[own]) for value, own in joint.exported.items()})
        self.kept = {value: self._raw(copies[own]) for value, own in joint.kept.items()}
        returned = set(self.outputs)
        for value in joint.outputs:
            if copies[value] not in returned:
                self._raw(copies[value])

    def of(self, values: Sequence[Value | Size | None]) -> tuple[Any, ...]:
        return tuple(None if value is None else self._slot(value) for value in values)

    def arguments(self, args: Sequence[Any]) -> tuple[int, ...]:
        """For an op that runs under torch's autograd: its tracked arguments have a history, and the others are real."""
        return tuple(self.kept[arg] if arg in self.kept and not arg.requires_grad else self._slot(arg) for arg in args)

    def ends(self, piece: Piece) -> tuple[tuple[int | None, ...], tuple[int | None, ...]]:
        return self.of(piece.edges), self.of(piece.results)

    def saved(self, values: Sequence[Value]) -> tuple[int, ...]:
        return tuple(self._raw(self.held[value]) for value in values)

    def made(self, values: Sequence[Value]) -> tuple[int, ...]:
        """Slots for what a piece makes by itself. They count back from the end."""
        for value in values:
            self.extra += 1
            self.slots[value] = -self.extra
        return self.of(values)

    def finish(self) -> Graph:
        return self.forward.finish(self.outputs)

    def _slot(self, value: Value | Size) -> int:
        if isinstance(value, Value):
            value = self.watched.get(value, value)
        if value not in self.slots:
            if isinstance(value, Size):
                stand_in = self.forward.emit(scalar.int, value)
            else:  # only its gradient passes between two pieces
                stand_in = self.forward.emit(placeholder, value.shape, value.dtype, value.device)
            self.slots[value] = self._add(stand_in)
        return self.slots[value]

    def _raw(self, value: Value) -> int:
        if value not in self.raw:
            self.raw[value] = self._add(value)
        return self.raw[value]

    def _add(self, value: Value) -> int:
        self.outputs.append(value)
        return len(self.forward.inputs) + len(self.outputs) - 1
