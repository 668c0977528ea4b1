"""Building one graph that holds a forward and every piece of its backward."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

from attrs import evolve, frozen

from sferic.ir.analysis import binders, producers
from sferic.ir.autograd import begin_checkpoint, custom, end_checkpoint, leaf, recall, tape, watch
from sferic.ir.autograd.pieces import Piece
from sferic.ir.autograd.saves import RESULT, Saved, Shared
from sferic.ir.builder import Builder
from sferic.ir.definitions import Rule, is_built_in
from sferic.ir.errors import SfericError
from sferic.ir.facts import assuming
from sferic.ir.graph import Graph, Node, bindings
from sferic.ir.operators import aten, prims
from sferic.ir.ops.memory import conform
from sferic.ir.ops.promotion import HALVES
from sferic.ir.rewriting import expand, replace_inputs
from sferic.ir.values import Value, values_in
from sferic.transforms.autograd.costs import is_light, is_reduction
from sferic.transforms.autograd.lowering import Claims, Lowered, Origin
from sferic.transforms.autograd.rules import Gradients, add_gradient, apply_rule, gradient_type, private_copy, unchecked
from sferic.transforms.autograd.seeing import Sights, view_of
from sferic.transforms.simplification import simplify


@frozen
class Step:
    """A node of forward that a gradient passes through."""

    node: Node
    reads: dict[Value, Value]  # its inputs and outputs that its gradient needs, each with what backward sees of it
    saves: bool  # whether eager's op saves any tensor
    checked: tuple[Value, ...]  # the shared tensors that eager's op checks for writes
    is_overwritten: bool
    returned: tuple[Value, Value] | None  # a result that eager saves and users hold, and its shared tensor


@frozen
class Backward:
    """Where a piece stands in the joint graph: it takes a seed for each result, and gives a gradient for each edge."""

    results: tuple[Value, ...]
    edges: tuple[Value, ...]
    steps: tuple[Step, ...]
    seeds: tuple[Value, ...]
    gradients: tuple[Value | None, ...]

    @property
    def reads(self) -> list[Value]:
        """A higher derivative needs these themselves, whatever the gradients could do with."""
        return list(dict.fromkeys(value for step in self.steps for value in step.reads.values()))


@frozen
class Joint:
    """The graph's inputs are the forward's, then the seeds and shared tensors. Its outputs begin with the forward's."""

    graph: Graph
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    exported: dict[Value, Value]  # for the values of the lowered graph that leave the forward, their own here
    kept: dict[tuple[Value, int], Value]  # what the custom nodes save, by their context and its position
    binding: tuple[Value, ...]  # the values that bind the sizes which depend on data
    shared: dict[Value, Shared]
    backwards: dict[int, Backward]  # by the position of the piece

    @functools.cached_property
    def bound_at(self) -> dict[str, int]:
        """The node that binds each symbol that depends on data. A seed may have it in its type, but comes too late."""
        return binders(evolve(self.graph, inputs=self.inputs))

    @functools.cached_property
    def defined_at(self) -> dict[Value, int]:
        return {output: at for at, node in enumerate(self.graph.nodes) for output in node.outputs}


def build_joint(
    lowered: Lowered, pieces: Sequence[Piece], claims: Claims, tensor_of: Callable[[Shared], Value]
) -> Joint:
    """`tensor_of` gives the lowered graph's value for a shared tensor."""
    graph = lowered.graph
    with Builder.like(graph) as builder, assuming(graph.assumptions):
        emitter = _Emitter(builder, lowered, claims, tensor_of)
        emitter.forward({position for piece in pieces for position in piece.positions})
        kept = {key: value for piece in pieces for key, value in emitter.kept_by(piece.positions[0]).items()}
        order = [at for at in reversed(range(len(pieces))) if pieces[at].kind == "compiled"]
        backwards = {at: emitter.backward(pieces[at]) for at in order}
    elsewhere = {v for p in pieces if p.kind != "compiled" for v in graph.nodes[p.positions[0]].outputs}
    exported = {value: emitter.own(value) for value in graph.outputs if value not in elsewhere}
    bound: set[str] = set()
    bindings(graph.inputs, bound)
    binding = [emitter.own(value) for node in graph.nodes for _, value, *_ in bindings(node.outputs, bound)]
    tapes = [node.outputs[-1] for node in graph.nodes if node.op == tape]
    outputs = [*exported.values(), *kept.values(), *tapes, *binding, *emitter.sights.statistics]
    later = [value for backward in backwards.values() for value in (*values_in(backward.gradients), *backward.reads)]

    joint = simplify(builder.finish(outputs + later), keep_errors=False)
    now = dict(zip(outputs + later, joint.outputs, strict=True))
    made_by = producers(joint)
    return Joint(
        joint,
        graph.inputs,
        joint.outputs[: len(outputs)],
        {value: now[own] for value, own in exported.items()},
        {key: now[own] for key, own in kept.items()},
        tuple(map(now.__getitem__, binding)),
        {value: shared for shared, value in emitter.sights.inputs.items()},
        {at: _simplified(backward, now, made_by) for at, backward in backwards.items()},
    )


class _Emitter:
    def __init__(
        self, builder: Builder, lowered: Lowered, claims: Claims, tensor_of: Callable[[Shared], Value]
    ) -> None:
        self.builder = builder
        self.lowered = lowered
        self.claims = claims
        self.tensor_of = tensor_of
        self.renamed: dict[Value, Value] = {}
        self.parts: list[list[Node]] = []  # what each node of the lowered graph has become
        self.reached: set[int] = set()  # the positions of the nodes that are in some piece
        self.without_statistics: set[object] = set()
        self.sights = Sights(builder, self.parts, self.own, tensor_of)

    def own(self, value: Value) -> Value:
        """What stands here for a value of the lowered graph."""
        return self.renamed.get(value, value)

    def forward(self, reached: set[int]) -> None:
        builder, self.reached = self.builder, reached
        for position, original in enumerate(self.lowered.graph.nodes):
            node, start = replace_inputs(original, self.renamed), len(builder.nodes)
            builder.source, builder.stem = node.source, None
            rule = self.lowered.rules.get(position)
            if node.op in (watch, recall) or (node.op == leaf and position in reached):
                builder.append(_alias(node.args[0], node.output, node))
            elif node.op == custom and position in reached:
                for result, output in zip(values_in(node.args[1]), node.outputs, strict=False):
                    builder.append(_alias(result, output, node))
            elif rule and (results := self._show_statistics(node)):
                self.renamed.update(zip(node.outputs, results, strict=True))
            elif node.op not in (begin_checkpoint, end_checkpoint):
                builder.append(node)
            self.parts.append(builder.nodes[start:])

    def _show_statistics(self, node: Node) -> tuple[Value, ...] | None:
        """Decompose a norm or a loss now, so that its row statistics can be saved in place of its whole result."""
        if node.op in self.without_statistics or node.effect or is_light(node) or not self.claims.decomposed(node):
            return None
        start = len(self.builder.nodes)
        results = expand(node)
        if results and any(is_reduction(part) for part in self.builder.nodes[start:]):
            return results
        del self.builder.nodes[start:]
        self.without_statistics.add(node.op)
        return None

    def kept_by(self, position: int) -> dict[tuple[Value, int], Value]:
        """What the node saves, if it is a custom one."""
        node = self.lowered.graph.nodes[position]
        saves = self.lowered.origins[position].saves if node.op == custom else []
        return {(node.outputs[-1], saved.item): self._as_eager_saves(value, saved) for value, saved in saves if value}

    def _as_eager_saves(self, value: Value, saved: Saved) -> Value:
        if saved.shared:
            own = view_of(self.own(self.tensor_of(saved.shared)), saved)
            return own if saved.shared.is_checked else unchecked(own)
        # A user's backward may count on the layout.
        return conform(self.own(value), value.strides) if value.ndim and value.tensor.is_dense else self.own(value)

    def backward(self, piece: Piece) -> Backward:
        builder = self.builder
        results, edges = (tuple(map(self.own, values_in(ends))) for ends in (piece.results, piece.edges))
        seeds = tuple(builder.input(gradient_type(result), f"{result.name}.grad") for result in results)
        grads: Gradients = {}
        for result, seed in zip(results, seeds, strict=True):
            add_gradient(grads, result, seed)
        steps = {at: step for at in reversed(piece.positions) if (step := self._step(at, grads, piece))}
        gradients: list[Value | None] = []
        for edge in edges:
            # Torch keeps a gradient as it is if it has the right layout, so no two may be views of one tensor.
            grad, builder.stem = grads.pop(edge, None), f"{edge.name}.grad"
            gradients.append(grad and private_copy(grad, gradient_type(edge).strides))
        return Backward(results, edges, tuple(self._as_in_eager(steps, piece)), seeds, tuple(gradients))

    def _step(self, position: int, grads: Gradients, piece: Piece) -> Step | None:
        """Carry `grads` from a node's outputs to its inputs."""
        builder, lowered = self.builder, self.lowered
        node = self._renamed(lowered.graph.nodes[position])
        given = tuple(grads.pop(output, None) for output in node.outputs)
        if not any(given):
            return None
        builder.source, builder.stem = node.source, None
        rule, origin = lowered.rules.get(position), lowered.checkpoints.get(position) or lowered.origins[position]
        seen, start = self.sights.of(origin), len(builder.nodes)
        found = apply_rule(rule, node, given) if rule else []
        if found is None:
            raise SfericError(f"the gradient rule of {node.op} declined some gradients, and not all of them")
        needed = _reads(node, rule, builder.nodes[start:], [grad for _, grad in found])
        self.sights.redirect(start, origin, values_in(given))
        for value, grad in found:
            add_gradient(grads, value, seen.get(grad, grad))
        step = self._described(node, needed, origin, lowered.origins[position], piece)
        is_exposed = node.op == aten.layer_norm.default and node.args[0] in seen and not origin.is_checkpoint
        return self._with_statistics(step) if is_exposed else step

    def _with_statistics(self, step: Step) -> Step:
        """A replay must not find a norm's statistics from an input that may have been written to."""
        if step.node.args[0].dtype in HALVES:  # their dtype depends on the device
            return step
        aten.native_layer_norm.default(*step.node.args[:5])
        native = self.builder.nodes.pop()
        _, *statistics = expand(native) or self.builder.append(native).outputs
        self.sights.statistics += statistics
        outputs = [Value(value.name, evolve(value.tensor, requires_grad=False)) for value in native.outputs[1:]]
        reads = step.reads | dict(zip(outputs, statistics, strict=True))
        return evolve(step, node=evolve(native, outputs=(step.node.output, *outputs)), reads=reads)

    def _as_in_eager(self, steps: dict[int, Step], piece: Piece) -> Iterator[Step]:
        """The steps in order, with a decomposed op whole again where it is known what torch's formula needs."""
        for op, positions in itertools.groupby(sorted(steps), self.lowered.origins.__getitem__):
            parts = list(positions)
            if op.whole is None or not self._can_replay_whole(op, parts):
                yield from map(steps.__getitem__, parts)
                continue
            node, origin = self._renamed(op.whole), self.lowered.checkpoints.get(parts[0]) or op
            saved = {self.own(value) for value, _ in op.saves if value}
            needed = [value for value in node.inputs + node.outputs if value in saved or not value.is_tensor]
            yield self._described(node, needed, origin, op, piece)

    def _can_replay_whole(self, op: Origin, parts: Sequence[int]) -> bool:
        node = op.whole
        if node is None or node.effect or node.saves is None or self.reached.intersection(op.positions) != set(parts):
            return False
        made = {output for at in op.positions for output in self.lowered.graph.nodes[at].outputs}
        if not (made.issuperset(node.outputs) and all(saved.is_certain for _, saved in op.saves)):
            return False
        saved = {value for value, _ in op.saves}
        if None in saved:  # the op computes something that it saves, from any of its arguments
            return all(value in saved for value in node.inputs if value.is_tensor)
        # An in-place op may save its result where the pure one saves its argument.
        return not saved or not saved.isdisjoint(node.inputs)

    def _renamed(self, node: Node) -> Node:
        return evolve(replace_inputs(node, self.renamed), outputs=tuple(map(self.own, node.outputs)))

    def _described(self, node: Node, needed: Sequence[Value], origin: Origin, op: Origin, piece: Piece) -> Step:
        """`origin` is the op, or the checkpoint that it stands in."""
        seen = self.sights.of(origin)
        reads = {value: seen.get(value, value) for value in needed}
        certain = [saved for _, saved in op.saves if saved.is_certain and node.op != recall]
        saves = any(value.is_tensor for value in reads) or bool(certain and not node.aliases)
        checked, returned = [], None
        for value, saved in origin.saves if saves else ():
            if saved.shared is None or not (saved.is_certain or (value and self.own(value) in reads)):
                continue
            tensor = self.sights.input(saved.shared)
            checked += [tensor] if saved.shared.is_checked else []
            is_returned = saved.shared.is_hooked and not saved.path and self.tensor_of(saved.shared) in piece.results
            if saved.argument == RESULT and is_returned and value and self.own(value) in node.outputs:
                returned = self.own(value), tensor
        is_overwritten = saves and any(saved.is_overwritten for saved in certain)
        return Step(node, reads, saves, tuple(dict.fromkeys(checked)), is_overwritten, returned)


def _reads(node: Node, rule: Rule | None, emitted: Sequence[Node], gradients: Sequence[Value]) -> list[Value]:
    """What a replay needs of the node's values. Torch's formula needs no others, since it is the same function.

    But where a rule reads the result, torch's might read the arguments. Ours do so only where torch's does.
    """
    wanted = set(gradients)
    for part in reversed(emitted):
        if not wanted.isdisjoint(part.outputs):
            wanted.update(part.inputs)
    if not is_built_in(rule) and not wanted.isdisjoint(node.outputs):
        wanted.update(node.inputs)
    return [v for v in node.inputs if v in wanted or not v.is_tensor] + [v for v in node.outputs if v in wanted]


def _alias(value: Value, output: Value, origin: Node) -> Node:
    """An identity that keeps two values' gradients apart, and that simplification then removes."""
    return Node(prims.reshape, (value, output.shape), (output,), origin.source, aliases=(0,))


def _simplified(backward: Backward, now: dict[Value, Value], made_by: dict[Value, Node]) -> Backward:
    """The piece after simplification. Equal gradients are one tensor, which torch knows not to keep twice."""
    first = {(seed, seed.strides): seed for seed in backward.seeds}
    gradients = [grad and first.setdefault(made_by[now[grad]].args, now[grad]) for grad in backward.gradients]
    steps = [evolve(step, reads={value: now[read] for value, read in step.reads.items()}) for step in backward.steps]
    return evolve(backward, steps=tuple(steps), gradients=tuple(gradients))
