"""The autograd pass: wrapping a functional graph's core in a region that holds its forward and its backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from attrs import evolve

from sferic.ir.autograd import begin_checkpoint, end_checkpoint, recall, tape
from sferic.ir.autograd.pieces import Piece, divide
from sferic.ir.autograd.saves import Shared
from sferic.ir.builder import Builder, strongest_effect
from sferic.ir.definitions import Rule
from sferic.ir.graph import Graph, Node
from sferic.ir.operators import scalar
from sferic.ir.ops.memory import own
from sferic.ir.regions import Region
from sferic.ir.rewriting import rewrite
from sferic.ir.sizes import symbol, symbols_of
from sferic.ir.storage import storages
from sferic.ir.values import Value, symbols_in
from sferic.transforms.autograd.extraction import Extractor
from sferic.transforms.autograd.joint import build_joint
from sferic.transforms.autograd.lowering import Claims, Lowered, lower
from sferic.transforms.autograd.partition import partition
from sferic.transforms.autograd.tail import take_watched, write_backs
from sferic.transforms.autograd.wiring import Wirer
from sferic.transforms.write_back import split_write_back


def differentiate(
    graph: Graph,
    gradient: Callable[[Node], Rule | None] = lambda node: None,
    decomposed: Callable[[Node], bool] = lambda node: True,
) -> Graph:
    """`gradient` gives the rule that a node's executor brings, and `decomposed` says if it takes the node in parts."""
    core, tail = split_write_back(graph)
    if not any(output.requires_grad for output in core.outputs):
        return _without_checkpoints(graph)
    reference, rest = take_watched(_giving_sizes(core, tail), tail)
    region = _region(reference, tail, Claims(gradient, decomposed))
    node = Node(region, graph.inputs, reference.outputs, effect=strongest_effect(reference.nodes))
    known = symbols_in(graph.inputs + reference.outputs)
    assumptions = tuple(fact for fact in graph.assumptions if symbols_of(fact.size) <= known)
    return evolve(graph, nodes=(node, *rest.nodes), outputs=rest.outputs, assumptions=assumptions)


def generic_ops(graph: Graph) -> list[str]:
    """The ops of a differentiated graph that have no rule and no decomposition, so that torch's formula runs."""
    return sorted({node.args[0] for node in graph.walk() if node.op == tape})


def _without_checkpoints(graph: Graph) -> Graph:
    markers = (begin_checkpoint, end_checkpoint, recall)
    if not any(node.op in markers for node in graph.nodes):
        return graph
    return rewrite(graph, lambda node: node.args[: len(node.outputs)] if node.op in markers else None)


def _giving_sizes(core: Graph, tail: Graph) -> Graph:
    """Add outputs that bind, outside the region, the sizes which depend on data and are needed there."""
    needed = symbols_in(core.outputs).union(*(node.symbols for node in tail.nodes)) - symbols_in(core.inputs)
    if not needed:
        return core
    with Builder.like(evolve(core, nodes=core.nodes + tail.nodes)) as builder:
        builder.nodes += core.nodes
        return builder.finish([*(scalar.int(symbol(name)) for name in sorted(needed)), *core.outputs])


def _region(reference: Graph, tail: Graph, claims: Claims) -> Region:
    lowered = lower(reference, claims)
    graph, pieces = lowered.graph, divide(lowered.graph)
    roots, lowered_output = storages(tail), dict(zip(reference.outputs, graph.outputs, strict=True))

    def tensor_of(shared: Shared) -> Value:
        if not shared.is_output:
            return graph.inputs[shared.position]
        output = tail.outputs[shared.position]
        return lowered_output[roots.get(output, output)]

    returned = _saved_and_returned(lowered, pieces, tensor_of)
    pieces = [piece for piece in pieces if set(returned.values()).isdisjoint(piece.results)]
    joint = build_joint(lowered, pieces, claims, tensor_of)
    extractor = Extractor(joint, partition(joint))
    names = (f"backward_{count}" if count else "backward" for count in range(len(pieces)))
    backwards = {at: extractor.backward(next(names), backward) for at, backward in joint.backwards.items()}
    wirer = Wirer(lowered, joint, extractor, backwards, tensor_of, write_backs(tail), returned)
    wirings = [wirer.wire(at, piece) for at, piece in enumerate(pieces)]
    return wirer.region(reference, tuple(wirings), wirer.slots_of(graph.outputs))


def _saved_and_returned(
    lowered: Lowered, pieces: Sequence[Piece], tensor_of: Callable[[Shared], Value]
) -> dict[Value, Value]:
    """For a result that a tape or a custom node saves and that is returned, the output, which that piece then makes.

    A second derivative passes through a saved result, and must meet the hooks on the output there.
    """
    nodes, found = lowered.graph.nodes, {}
    sources = {node.output: node.args[0] for node in nodes if node.op == own and node.output.requires_grad}
    for piece in pieces:
        for _, saved in lowered.origins[piece.positions[0]].saves if piece.kind in ("tape", "custom") else ():
            if saved.is_certain and saved.shared and saved.shared.is_output and not saved.path:
                output = tensor_of(saved.shared)
                if output in sources and sources[output] in piece.results:
                    found[sources[output]] = output
    return found
