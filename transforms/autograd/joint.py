"""Building the joint graph, which holds a forward and the backward of each of its compiled pieces.

A *seed* is the gradient that arrives at a piece's result. Seeds are inputs of the joint graph. So are the exposed
tensors that eager saves, a second time: by backward they may hold other values than forward read.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import torch
from attrs import evolve, frozen

from sferic.ir import traits
from sferic.ir.builder import Builder
from sferic.ir.definitions import Rule, is_built_in
from sferic.ir.errors import SfericError
from sferic.ir.facts import assuming
from sferic.ir.graph import Graph, Node, binders, bindings, producer_positions, producers
from sferic.ir.operators import Op, active_builder, aten, prims
from sferic.ir.ops.autograd import begin_checkpoint, cached_cast, custom, end_checkpoint, grad_via, leaf, reread
from sferic.ir.ops.memory import conform, own
from sferic.ir.ops.normalization import saved_statistics
from sferic.ir.ops.tapes import tape
from sferic.ir.ops.terms import sum_to, term
from sferic.ir.rewriting import expand, replace_inputs
from sferic.ir.saves import RESULT, ExposedTensor, SavedTensor
from sferic.ir.values import Value, symbols_in, values_in
from sferic.transforms import Claims
from sferic.transforms.autograd.exposure import data_of, saved_view
from sferic.transforms.autograd.lowering import EagerOp, LoweredGraph, apply_rule, gradient_type
from sferic.transforms.autograd.pieces import PieceKind, PiecePlan
from sferic.transforms.simplification import simplify

Substitutes: TypeAlias = dict[Value, Value]  # for values of forward, what backward reads in their place


@frozen
class ReplayStep:
    """A node of forward that a gradient passes through, with what a replay must know of it."""

    node: Node
    reads: Substitutes  # for the inputs and outputs that its gradient needs
    saves: bool  # whether eager's op saves any tensor
    checked: tuple[Value, ...]  # the exposed tensors whose versions eager's op checks
    is_overwritten: bool
    returned: tuple[Value, Value] | None  # a result that eager saves and users hold, and its exposed tensor
    statistics: tuple[Value, ...] = ()  # of a norm whose input is exposed


@frozen
class JointPiece:
    """A compiled piece in the joint graph. It takes a seed for each result, and gives a gradient for each edge."""

    results: tuple[Value, ...]
    edges: tuple[Value, ...]
    steps: tuple[ReplayStep, ...]
    seeds: tuple[Value, ...]
    gradients: tuple[Value | None, ...]

    @property
    def replay_reads(self) -> list[Value]:
        """The values that a replay needs at hand, even if the gradients could do without them."""
        return list(dict.fromkeys(value for step in self.steps for value in (*step.reads.values(), *step.statistics)))


@frozen
class JointGraph:
    """`graph` takes the forward's inputs, then seeds and exposed tensors. Its outputs begin with the forward's."""

    graph: Graph
    forward_inputs: tuple[Value, ...]
    forward_outputs: tuple[Value, ...]  # all that forward must compute
    returned: dict[Value, Value]  # for the lowered graph's outputs that forward makes, their values here
    custom_saves: dict[tuple[Value, int], Value]  # by the custom node's context, and the position among its saves
    size_binders: tuple[Value, ...]  # the values that bind the sizes which depend on data
    exposed: dict[Value, ExposedTensor]
    pieces: dict[int, JointPiece]  # by the position of the piece

    @functools.cached_property
    def bound_at(self) -> dict[str, int]:
        """The node that binds each symbol that depends on data. A seed may have it in its type, but comes too late."""
        return binders(evolve(self.graph, inputs=self.forward_inputs))

    @functools.cached_property
    def defined_at(self) -> dict[Value, int]:
        return producer_positions(self.graph)


def build_joint(
    lowered: LoweredGraph, pieces: Sequence[PiecePlan], claims: Claims, value_of: Callable[[ExposedTensor], Value]
) -> JointGraph:
    """`value_of` gives an exposed tensor's value in the lowered graph."""
    graph = lowered.graph
    with Builder.like(graph) as builder, assuming(graph.assumptions):
        forward = _ForwardEmitter(builder, lowered, claims, value_of)
        forward.emit({position for piece in pieces for position in piece.positions})
        custom_saves = {key: value for piece in pieces for key, value in forward.custom_saves(piece.positions[0])}
        backward = _BackwardEmitter(forward)
        compiled = [at for at in reversed(range(len(pieces))) if pieces[at].kind is PieceKind.COMPILED]
        emitted = {at: backward.emit(pieces[at]) for at in compiled}
    others = {v for p in pieces if p.kind is not PieceKind.COMPILED for v in graph.nodes[p.positions[0]].outputs}
    returned = {value: forward.joint_value(value) for value in graph.outputs if value not in others}
    bound: set[str] = set()
    bindings(graph.inputs, bound)
    size_binders = [forward.joint_value(v) for node in graph.nodes for _, v, *_ in bindings(node.outputs, bound)]
    tapes = [node.outputs[-1] for node in graph.nodes if node.op == tape]
    outputs = [*returned.values(), *custom_saves.values(), *tapes, *size_binders, *backward.reads.statistics]
    later = [value for piece in emitted.values() for value in (*values_in(piece.gradients), *piece.replay_reads)]

    joint = simplify(builder.finish(outputs + later), keep_errors=False)
    now = dict(zip(outputs + later, joint.outputs, strict=True))
    made_by = producers(joint)
    return JointGraph(
        joint,
        graph.inputs,
        joint.outputs[: len(outputs)],
        {key: now[value] for key, value in returned.items()},
        {key: now[value] for key, value in custom_saves.items()},
        tuple(map(now.__getitem__, size_binders)),
        {value: exposed for exposed, value in backward.reads.inputs.items()},
        {at: _simplified(piece, now, made_by) for at, piece in emitted.items()},
    )


def is_light(node: Node) -> bool:
    """Whether the node can be recomputed inside a kernel that backward runs anyway."""
    op = node.op
    if node.effect or not isinstance(op, Op) or (op.namespace == "autograd" and op != reread):
        return False
    return bool(node.aliases) or (len(node.outputs) == 1 and _is_light(op))


@functools.cache
def _is_light(op: Op) -> bool:
    return op in traits.cheap or (op.namespace == "aten" and torch.Tag.pointwise in op.overload.tags)


class StatisticsDecomposer:
    """Decomposes norms and losses, so that backward can use their row statistics in place of their whole results."""

    def __init__(self, claims: Claims) -> None:
        self.claims = claims
        self._without_statistics: set[object] = set()  # ops

    def decompose(self, node: Node) -> tuple[Value, ...] | None:
        if node.op in self._without_statistics or node.effect or is_light(node) or not self.claims.decomposes(node):
            return None
        nodes = active_builder().nodes
        start = len(nodes)
        results = expand(node)
        if results and any(part.op in traits.reduces for part in nodes[start:]):
            return results
        del nodes[start:]
        self._without_statistics.add(node.op)
        return None


class _ForwardEmitter:
    """Copies the lowered graph into the joint one, without its markers."""

    def __init__(
        self, builder: Builder, lowered: LoweredGraph, claims: Claims, value_of: Callable[[ExposedTensor], Value]
    ) -> None:
        self.builder, self.lowered, self.claims, self.value_of = builder, lowered, claims, value_of
        self.renamed: dict[Value, Value] = {}
        self.parts: list[list[Node]] = []  # what each node of the lowered graph has become
        self.reached: set[int] = set()  # the positions of the nodes that are in some piece
        self._decomposer = StatisticsDecomposer(claims)
        self._early: set[tuple[Value, ...]] = set()  # the outputs of the nodes that were emitted ahead of their place

    def joint_value(self, value: Value) -> Value:
        """What stands in the joint graph for a value of the lowered one."""
        return self.renamed.get(value, value)

    def joint_node(self, node: Node) -> Node:
        return evolve(replace_inputs(node, self.renamed), outputs=tuple(map(self.joint_value, node.outputs)))

    def emit(self, reached: set[int]) -> None:
        builder, self.reached = self.builder, reached
        for position, original in enumerate(self.lowered.graph.nodes):
            node = replace_inputs(original, self.renamed)
            builder.source, builder.stem = node.source, None
            node = self._reading_outputs(node, position) if node.op == tape else node
            start = len(builder.nodes)
            if node.op in (grad_via, reread, leaf):
                builder.append(identity(node.args[0], node.output, node))
            elif node.op == custom and position in reached:
                for result, output in zip(values_in(node.args[1]), node.outputs, strict=False):
                    builder.append(identity(result, output, node))
            elif position in self.lowered.rules and (results := self._decomposer.decompose(node)):
                self.renamed.update(zip(node.outputs, results, strict=True))
            elif node.op not in (begin_checkpoint, end_checkpoint) and node.outputs not in self._early:
                builder.append(node)
            self.parts.append(builder.nodes[start:])

    @functools.cached_property
    def _defined_at(self) -> dict[Value, int]:
        return producer_positions(self.lowered.graph)

    def _reading_outputs(self, node: Node, position: int) -> Node:
        """A tape saves the tensors that it gets, so it must get an output itself, and not one that merely equals it."""
        substitutes = {}
        for value, saved in self.lowered.eager_ops[position].saves:
            if not (value and saved.exposed and saved.exposed.is_output and self.joint_value(value) in node.inputs):
                continue
            if self._emit_early(output := self.value_of(saved.exposed), position):
                substitutes[self.joint_value(value)] = saved_view(self.joint_value(output), saved)
        return replace_inputs(node, substitutes)

    def _emit_early(self, value: Value, position: int) -> bool:
        """Have a value defined ahead of this position, if only an `own` and views are missing for that."""
        if (at := self._defined_at.get(value, -1)) < position:
            return True
        node = self.lowered.graph.nodes[at]
        if node.outputs in self._early:
            return True
        is_alias = node.op == own or (node.aliases and not node.effect and node.op.name.startswith(("aten.", "prims.")))
        if not (is_alias and all(self._emit_early(source, position) for source in node.inputs)):
            return False
        self._early.add(self.builder.append(replace_inputs(node, self.renamed)).outputs)
        return True

    def custom_saves(self, position: int) -> Iterator[tuple[tuple[Value, int], Value]]:
        """Emit what the node saves, if it is a user's `autograd.Function`."""
        node = self.lowered.graph.nodes[position]
        for value, saved in self.lowered.eager_ops[position].saves if node.op == custom else ():
            if value:
                yield (node.outputs[-1], saved.item), self._as_eager_saves(value, saved)

    def _as_eager_saves(self, value: Value, saved: SavedTensor) -> Value:
        if saved.exposed:
            view = saved_view(self.joint_value(self.value_of(saved.exposed)), saved)
            return view if saved.exposed.checks_version else data_of(view)
        tensor = self.joint_value(value)  # a user's backward may count on its layout
        return conform(tensor, value.strides) if value.ndim and value.tensor.is_dense else tensor


class _BackwardReads:
    """What the gradient of each eager op reads in place of forward's values.

    Where eager has saved an exposed tensor, the op's gradient reads that tensor as it is by backward. What the gradient
    would compute from it is recomputed from there. Every other value stays as forward made it.
    """

    def __init__(self, forward: _ForwardEmitter) -> None:
        self.forward, self.builder = forward, forward.builder
        self.inputs: dict[ExposedTensor, Value] = {}
        self.statistics: list[Value] = []  # of norms whose input is exposed. Forward must compute these
        self._substitutes: dict[EagerOp, Substitutes] = {}

    def input(self, exposed: ExposedTensor) -> Value:
        """The exposed tensor as backward is given it."""
        if exposed not in self.inputs:
            tensor = self.forward.value_of(exposed)
            self.inputs[exposed] = self.builder.input(tensor.type, tensor.name)
        return self.inputs[exposed]

    def substitutes(self, op: EagerOp) -> Substitutes:
        if op not in self._substitutes:
            joint_value = self.forward.joint_value
            found = self._substitutes[op] = {}
            for value, saved in op.saves:
                if value and saved.exposed and saved.view_type and saved.view_type.shape == value.shape:
                    found[joint_value(value)] = saved_view(self.input(saved.exposed), saved)
            nodes = [node for position in op.positions for node in self._parts_to_recompute(position)]
            if op.is_checkpoint:
                self._recompute_checkpoint(nodes, found)
            elif found and not op.saves_parts:
                results = {joint_value(value) for value, saved in op.saves if value and saved.argument == RESULT}
                for node in nodes:
                    if is_light(node) and results.isdisjoint(node.outputs):
                        self._recompute(node, found)
        return self._substitutes[op]

    def _parts_to_recompute(self, position: int) -> list[Node]:
        is_kept = any(saved.is_kept for _, saved in self.forward.lowered.eager_ops[position].saves)
        return [node for node in self.forward.parts[position] if not is_kept or is_light(node)]

    def redirect(self, start: int, op: EagerOp, grads: Sequence[Value]) -> None:
        """Make the nodes that a rule has emitted, from position `start` on, read the op's substitutes."""
        substitutes = self.substitutes(op)
        if not substitutes:
            return
        emitted, self.builder.nodes[start:] = self.builder.nodes[start:], []
        saves_statistics = not op.is_checkpoint and any(_may_be_statistic(saved) for _, saved in op.saves)
        from_grads = set(grads)
        for node in emitted:
            if not from_grads.isdisjoint(node.inputs):
                from_grads.update(self.builder.append(replace_inputs(node, substitutes)).outputs)
                continue
            self.builder.append(node)
            if not (saves_statistics and node.op in traits.reduces):
                self._recompute(node, substitutes)
            elif node.args[0] in substitutes:  # eager saves a norm's statistics beside its input
                self.statistics.append(node.output)

    def _recompute_checkpoint(self, nodes: Sequence[Node], substitutes: Substitutes) -> None:
        """What can't be recomputed, such as a random draw, is left to be saved."""
        for node in nodes:
            node = evolve(node, op=prims.cast) if node.op == cached_cast else node
            if can_recompute(node) and node.outputs[0] not in substitutes:
                for value in node.inputs:
                    if value.is_tensor and value not in substitutes:
                        substitutes[value] = reread(value)
                self._recompute(node, substitutes)

    def _recompute(self, node: Node, substitutes: Substitutes) -> None:
        """If one of the node's inputs has a substitute, emit the node again on that, as its outputs' substitute."""
        known = substitutes.keys()
        if not known.isdisjoint(node.inputs) and known.isdisjoint(node.outputs) and can_recompute(node):
            outputs = tuple(self.builder.value(output.type, output.name) for output in node.outputs)
            self.builder.append(evolve(replace_inputs(node, substitutes), outputs=outputs))
            substitutes.update(zip(node.outputs, outputs, strict=True))


class _BackwardEmitter:
    """Applies the gradient rules of one piece after another."""

    def __init__(self, forward: _ForwardEmitter) -> None:
        self.forward, self.builder, self.lowered = forward, forward.builder, forward.lowered
        self.reads = _BackwardReads(forward)

    def emit(self, piece: PiecePlan) -> JointPiece:
        builder = self.builder
        results, edges = (tuple(map(self.forward.joint_value, values_in(v))) for v in (piece.results, piece.edges))
        seeds = tuple(builder.input(gradient_type(result), f"{result.name}.grad") for result in results)
        grads: dict[Value, Value] = {}
        for result, seed in zip(results, seeds, strict=True):
            accumulate(grads, result, seed)
        steps = {at: step for at in reversed(piece.positions) if (step := self._differentiate(at, grads, piece))}
        gradients: list[Value | None] = []
        for edge in edges:
            # Torch keeps a gradient as it is if it has the right layout, so no two may be views of one tensor.
            grad, builder.stem = grads.pop(edge, None), f"{edge.name}.grad"
            gradients.append(grad and own(grad, gradient_type(edge).strides))
        return JointPiece(results, edges, tuple(self._as_in_eager(steps, piece)), seeds, tuple(gradients))

    def _differentiate(self, position: int, grads: dict[Value, Value], piece: PiecePlan) -> ReplayStep | None:
        """Carry `grads` from a node's outputs to its inputs."""
        builder, lowered = self.builder, self.lowered
        node = self.forward.joint_node(lowered.graph.nodes[position])
        given = tuple(grads.pop(output, None) for output in node.outputs)
        if not any(given):
            return None
        builder.source, builder.stem = node.source, None
        rule, saver = lowered.rules.get(position), self._saver(position)
        substitutes, start = self.reads.substitutes(saver), len(builder.nodes)
        found = apply_rule(rule, node, given) if rule else []
        if found is None:
            raise SfericError(f"the gradient rule of {node.op} declined some gradients, and not all of them")
        needed = _needed_by_replay(node, rule, builder.nodes[start:], [grad for _, grad in found])
        self.reads.redirect(start, saver, values_in(given))
        for value, grad in found:
            accumulate(grads, value, substitutes.get(grad, grad))
        step = self._step(node, needed, position, piece)
        if saver.is_checkpoint or not any(value in substitutes for value in node.inputs[:1]):
            return step
        # A replayed norm must not take its statistics from an input that may have been written to.
        statistics = saved_statistics(node.op, node.args)
        self.reads.statistics += statistics
        return evolve(step, statistics=statistics)

    def _saver(self, position: int) -> EagerOp:
        """What saves tensors for this node in eager: the checkpoint around it, or else its op."""
        return self.lowered.checkpoints.get(position) or self.lowered.eager_ops[position]

    def _step(self, node: Node, needed: Sequence[Value], position: int, piece: PiecePlan) -> ReplayStep:
        saver, joint_value = self._saver(position), self.forward.joint_value
        substitutes = self.reads.substitutes(saver)
        reads = {value: substitutes.get(value, value) for value in needed}
        certain = [each for _, each in self.lowered.eager_ops[position].saves if each.is_certain and node.op != reread]
        reads_tensors = any(value.is_tensor for value in reads) and not saver.saves_nothing
        saves = reads_tensors or bool(certain and not node.aliases)
        checked, returned = [], None
        for value, saved in saver.saves if saves else ():
            exposed = saved.exposed
            if exposed is None or not (saved.is_certain or (value and joint_value(value) in reads)):
                continue
            tensor = self.reads.input(exposed)
            checked += [tensor] if exposed.checks_version else []
            is_returned = exposed.is_saveable and not saved.path and self.forward.value_of(exposed) in piece.results
            if saved.argument == RESULT and is_returned and value and joint_value(value) in node.outputs:
                returned = joint_value(value), tensor
        is_overwritten = saves and any(saved.is_overwritten for saved in certain)
        return ReplayStep(node, reads, saves, tuple(dict.fromkeys(checked)), is_overwritten, returned)

    def _as_in_eager(self, steps: dict[int, ReplayStep], piece: PiecePlan) -> Iterator[ReplayStep]:
        """The steps in order, with a decomposed op whole again where it is known what torch's formula needs."""
        for op, positions in itertools.groupby(sorted(steps), self.lowered.eager_ops.__getitem__):
            parts = list(positions)
            if op.undecomposed is None or not self._can_replay_whole(op.undecomposed, op, parts):
                yield from map(steps.__getitem__, parts)
                continue
            node = self.forward.joint_node(op.undecomposed)
            saved = {self.forward.joint_value(value) for value, _ in op.saves if value}
            needed = [value for value in node.inputs + node.outputs if value in saved or not value.is_tensor]
            yield self._step(node, needed, parts[0], piece)

    def _can_replay_whole(self, node: Node, op: EagerOp, parts: Sequence[int]) -> bool:
        if node.effect or node.saves is None or op.saves_parts:
            return False
        if self.forward.reached.intersection(op.positions) != set(parts):
            return False
        made = {output for at in op.positions for output in self.lowered.graph.nodes[at].outputs}
        if not (made.issuperset(node.outputs) and all(saved.is_certain for _, saved in op.saves)):
            return False
        saved = {value for value, _ in op.saves}
        if None in saved:  # the op saves an intermediate, which may depend on any of its arguments
            return all(value in saved for value in node.inputs if value.is_tensor)
        # An in-place op may save its result where the pure one saves its argument.
        return not saved or not saved.isdisjoint(node.inputs)


def accumulate(grads: dict[Value, Value], value: Value, grad: Value) -> None:
    """Add to a value's gradient, undoing broadcasts and promotions as torch's engine does."""
    if grad.dtype.is_complex and not value.dtype.is_complex:
        grad = aten.real(grad)
    grad = sum_to(grad, value)
    if grad.device != value.device:
        grad = aten._to_copy(grad, device=value.device)
    grads[value] = (term(grads[value]) + term(grad)).into(value.dtype) if value in grads else grad


def _needed_by_replay(node: Node, rule: Rule | None, emitted: Sequence[Node], grads: Sequence[Value]) -> list[Value]:
    """The node's values that torch's formula needs: those that the rule has read, since the two are one function.

    But where a user's rule reads the result, torch's might read the arguments. Ours read it only where torch's do.
    """
    wanted = set(grads)
    for part in reversed(emitted):
        if not wanted.isdisjoint(part.outputs):
            wanted.update(part.inputs)
    if not is_built_in(rule) and not wanted.isdisjoint(node.outputs):
        wanted.update(node.inputs)
    return [v for v in node.inputs if v in wanted or not v.is_tensor] + [v for v in node.outputs if v in wanted]


def _may_be_statistic(saved: SavedTensor) -> bool:
    return saved.argument is None or (saved.argument == RESULT and saved.item > 0)


def can_recompute(node: Node) -> bool:
    if node.effect or node.op.name.startswith("autograd.") or not all(output.is_tensor for output in node.outputs):
        return False
    return symbols_in(node.outputs) <= symbols_in(node.args)  # or else a size depends on its data


def identity(value: Value, output: Value, node: Node) -> Node:
    """An identity that keeps two values' gradients apart, and that simplification then removes."""
    return Node(prims.reshape, (value, output.shape), (output,), node.source, aliases=(0,))


def _simplified(piece: JointPiece, now: dict[Value, Value], made_by: dict[Value, Node]) -> JointPiece:
    """The piece after simplification. Equal gradients become one tensor, which torch knows not to keep twice."""
    first = {(seed, seed.strides): seed for seed in piece.seeds}  # by the arguments of the gradient's `own`
    gradients = [grad and first.setdefault(made_by[now[grad]].args, now[grad]) for grad in piece.gradients]
    steps = []
    for step in piece.steps:
        reads = {value: now[read] for value, read in step.reads.items()}
        steps.append(evolve(step, reads=reads, statistics=tuple(map(now.__getitem__, step.statistics))))
    return evolve(piece, steps=tuple(steps), gradients=tuple(gradients))
