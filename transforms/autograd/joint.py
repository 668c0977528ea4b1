"""Building one graph that holds a forward and every piece of its backward."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from attrs import evolve, frozen

from sferic.ir.analysis import binders, producers
from sferic.ir.autograd import leaf, pull, watch
from sferic.ir.autograd.pieces import Piece
from sferic.ir.builder import Builder
from sferic.ir.facts import assuming
from sferic.ir.graph import Graph, Node, bindings
from sferic.ir.memory import conform
from sferic.ir.operators import prims
from sferic.ir.rewriting import replace_inputs
from sferic.ir.values import Value, values_in
from sferic.transforms.autograd.rules import (
    Claims,
    Differentiator,
    Gradients,
    Step,
    add_gradient,
    gradient_type,
    private_copy,
)
from sferic.transforms.simplification import simplify


@frozen
class Backward:
    """Where a piece stands in the joint graph: it takes a seed for each result, and gives a gradient for each edge."""

    seeds: tuple[Value, ...]
    gradients: tuple[Value | None, ...]
    pulled: tuple[int, ...] = ()  # the positions of the gradients that come straight from a tape


@frozen
class Joint:
    """The graph's inputs are the forward's, then all seeds. Its outputs begin with the forward's."""

    graph: Graph
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    exported: dict[Value, Value]  # for the values of the original graph that leave the forward, their own here
    kept: dict[Value, Value]  # the same, for what the pieces that aren't compiled save
    eager_saves: tuple[Value, ...]  # what the gradient rules read of the forward
    backwards: dict[int, Backward]  # by the position of the piece

    @functools.cached_property
    def bound_at(self) -> dict[str, int]:
        """The node that binds each symbol that depends on data. A seed may have it in its type, but comes too late."""
        return binders(evolve(self.graph, inputs=self.inputs))

    @functools.cached_property
    def defined_at(self) -> dict[Value, int]:
        return {output: at for at, node in enumerate(self.graph.nodes) for output in node.outputs}


def build_joint(graph: Graph, pieces: Sequence[Piece], claims: Claims) -> Joint:
    with Builder.like(graph) as builder, assuming(graph.assumptions):
        differentiator = Differentiator(builder, claims)
        steps: list[list[Step]] = [[] for _ in pieces]
        lowered, kept = _emit_forward(graph, pieces, steps, differentiator)
        forward_nodes = len(builder.nodes)
        backwards = {
            at: _emit_backward(pieces[at], steps[at], lowered, differentiator)
            for at in reversed(range(len(pieces)))
            if pieces[at].kind == "compiled"
        }
    elsewhere = {v for p in pieces if p.kind != "compiled" for v in graph.nodes[p.positions[0]].outputs}
    exported = {value: lowered.get(value, value) for value in graph.outputs if value not in elsewhere}
    held = [value for values in differentiator.taped.values() for value in values]
    outputs = [
        *exported.values(),
        *kept.values(),
        *held,
        *(lowered.get(value, value) for value in _needed_unread(graph)),
    ]
    gradients = [grad for backward in backwards.values() for grad in backward.gradients if grad]
    eager_saves = _read_from_before(builder.nodes[forward_nodes:], gradients)

    joint = simplify(builder.finish(outputs + gradients + eager_saves))
    now = dict(zip(outputs + gradients + eager_saves, joint.outputs, strict=True))
    made_by = producers(joint)
    return Joint(
        joint,
        graph.inputs,
        joint.outputs[: len(outputs)],
        {value: now[own] for value, own in exported.items()},
        {value: now[own] for value, own in kept.items()},
        tuple(map(now.__getitem__, eager_saves)),
        {at: _shared(backward, now, made_by) for at, backward in backwards.items()},
    )


def _needed_unread(graph: Graph) -> list[Value]:
    """An output of each node that binds a size, or that nothing reads: that one is still here because it may raise."""
    read = {*graph.outputs, *(value for node in graph.nodes for value in node.inputs)}
    idle = [node.outputs[0] for node in graph.nodes if node.outputs and read.isdisjoint(node.outputs)]
    bound: set[str] = set()
    bindings(graph.inputs, bound)
    return idle + [value for node in graph.nodes for _, value, *_ in bindings(node.outputs, bound)]


def _read_from_before(nodes: Sequence[Node], results: Sequence[Value]) -> list[Value]:
    wanted = dict.fromkeys(results)
    for node in reversed(nodes):
        if not wanted.keys().isdisjoint(node.outputs):
            for output in node.outputs:
                wanted.pop(output, None)
            wanted.update(dict.fromkeys(node.inputs))
    return list(wanted)


def _emit_forward(
    graph: Graph, pieces: Sequence[Piece], steps: list[list[Step]], differentiator: Differentiator
) -> tuple[dict[Value, Value], dict[Value, Value]]:
    """Gives the values that stand for the graph's own where they differ, and those that uncompiled pieces save."""
    builder = differentiator.builder
    piece_at = {position: at for at, piece in enumerate(pieces) for position in piece.positions}
    lowered: dict[Value, Value] = {}
    kept: dict[Value, Value] = {}
    for position, original in enumerate(graph.nodes):
        node = replace_inputs(original, lowered)
        builder.source, builder.stem = node.source, node.outputs[0].name if node.outputs else None
        at = piece_at.get(position)
        if node.op == watch:
            builder.append(_alias(node.args[0], node.output, node))
        elif at is None:
            builder.append(node)
        elif pieces[at].kind == "compiled":
            results = differentiator.forward(node, steps[at])
            lowered.update((old, new) for old, new in zip(node.outputs, results, strict=True) if old is not new)
        elif pieces[at].kind == "native":
            builder.append(_alias(node.args[0], node.output, node) if node.op == leaf else node)
            kept.update(
                (old, new) for old, new in zip(original.inputs, node.inputs, strict=True) if not old.requires_grad
            )
        elif pieces[at].kind == "custom":
            for result, output in zip(values_in(node.args[1]), node.outputs, strict=False):
                builder.append(_alias(result, output, node))
            for value, own in zip(values_in(original.args[3]), values_in(node.args[3]), strict=True):
                kept[value] = _as_eager_saves(own, value)
    return lowered, kept


def _alias(value: Value, output: Value, origin: Node) -> Node:
    """An identity that keeps two values' gradients apart, and that simplification then removes."""
    return Node(prims.reshape, (value, output.shape), (output,), origin.source, aliases=(0,))


def _as_eager_saves(value: Value, original: Value) -> Value:
    """A user's backward may count on the layout."""
    is_settled = value.tensor.static or not original.ndim or not original.tensor.is_dense
    return value if is_settled else conform(value, original.strides)


def _emit_backward(
    piece: Piece, steps: Sequence[Step], lowered: dict[Value, Value], differentiator: Differentiator
) -> Backward:
    builder = differentiator.builder
    grads: Gradients = {}
    seeds = []
    for result in values_in(piece.results):
        seeds.append(builder.input(gradient_type(result), f"{result.name}.grad"))
        add_gradient(grads, lowered.get(result, result), seeds[-1])
    differentiator.backward(steps, grads)
    gradients: list[Value | None] = []
    for edge in values_in(piece.edges):
        # Torch keeps a gradient as it is if it has the right layout, so no two may be views of one tensor.
        grad, builder.stem = grads.pop(lowered.get(edge, edge), None), f"{edge.name}.grad"
        gradients.append(grad and private_copy(grad, gradient_type(edge).strides))
    return Backward(tuple(seeds), tuple(gradients))


def _shared(backward: Backward, now: dict[Value, Value], made_by: dict[Value, Node]) -> Backward:
    """The piece after simplification. Equal gradients are one tensor, which torch knows not to keep twice."""
    first = {(seed, seed.strides): seed for seed in backward.seeds}
    gradients = [grad and first.setdefault(made_by[now[grad]].args, now[grad]) for grad in backward.gradients]
    origins = [made_by.get(made_by[grad].args[0]) if grad in made_by else None for grad in gradients]
    pulled = tuple(at for at, origin in enumerate(origins) if origin and origin.op == pull)
    return Backward(backward.seeds, tuple(gradients), pulled)
