"""Replacing each backward inside a graph by the nodes that compute its gradients.

One sweep copies the graph. A gradient is computed where the graph first asks for it, so the user's hooks keep their
places among the nodes. With `create_graph`, the new nodes are treated as the copied ones are, and so a later backward
differentiates them in turn.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence

from attrs import Factory, define, evolve

from sferic.ir import traits
from sferic.ir.builder import Builder, as_computed
from sferic.ir.definitions import Rule
from sferic.ir.errors import SfericError
from sferic.ir.facts import assuming
from sferic.ir.graph import Effect, Graph, Node, producer_positions, producers, tracks_gradients
from sferic.ir.inference import as_output
from sferic.ir.operators import Op, aten, prims
from sferic.ir.ops.autograd import begin_checkpoint, custom, end_checkpoint, grad_via, leaf, observe, reread
from sferic.ir.ops.backward import backward, custom_edge, edge, goes_backward, link, receive, send
from sferic.ir.ops.memory import conform, graft
from sferic.ir.ops.tapes import pullback, tape
from sferic.ir.ops.terms import filled
from sferic.ir.raising import may_raise
from sferic.ir.rewriting import eliminate_dead_code, replace_inputs, rewrite
from sferic.ir.saves import RESULT, saves_of_taped
from sferic.ir.values import Value, values_in
from sferic.transforms import Claims
from sferic.transforms.autograd.exposure import inheriting_saves
from sferic.transforms.autograd.joint import StatisticsDecomposer, accumulate, can_recompute, identity, is_light
from sferic.transforms.autograd.lowering import GradientLowerer, apply_rule, gradient_type, taped
from sferic.transforms.simplification import simplify, without_gradients

_WATCHING = (observe, grad_via)  # the function or its caller may see the gradient there
_PASS_THROUGH = (*_WATCHING, reread)
_HISTORY_AT = {graft: 1, grad_via: 0, reread: 0}  # the argument whose history the result shares


def mark_edges(graph: Graph) -> Graph:
    """Pass each value whose gradient is asked for through an `observe`, so that it is merged with no other."""
    if not goes_backward(graph):
        return graph
    made_by = producers(graph)

    def origin(value: Value) -> Value:
        while (node := made_by.get(value)) and (at := _HISTORY_AT.get(node.op)) is not None:  # type: ignore[arg-type]
            value = node.args[at]
        return value

    asked = {node.args[1] for node in graph.nodes if node.op == receive or (node.op == send and node.args[3])}
    marked = {origin(node.args[0]) for node in graph.nodes if node.op == edge and node.output in asked}
    replaced: dict[Value, Value] = {}
    with Builder.like(graph) as builder:
        for node in graph.nodes:
            node = evolve(node, args=(origin(node.args[0]),)) if node.op == edge else node
            if node.op == backward:  # it stays even if nothing reads it, so that the marks are taken off again
                node = evolve(node, effect=Effect.CHECK)
            builder.source = builder.append(replace_inputs(node, replaced)).source
            for value in () if node.op in (leaf, custom) else filter(marked.__contains__, node.outputs):
                builder.stem = value.name
                replaced[value] = builder.emit_typed(observe, (value,), (value.type,)).output
    return builder.finish([replaced.get(output, output) for output in graph.outputs])


def expand_backwards(graph: Graph, claims: Claims) -> Graph:
    """The graph with arithmetic in place of the ops of `ir/ops/backward.py`."""
    if not goes_backward(graph):
        return graph
    with Builder.like(graph) as builder, assuming(graph.assumptions):
        expander = _Expander(builder, claims, graph)
        expander.copy(graph)
    graph = builder.finish([expander.replaced.get(output, output) for output in graph.outputs])
    if not expander.keeps_history:
        graph = expander.with_shared_statistics(graph)
    # A gradient that nothing reads is dropped, though its op may raise. Forward would have raised first.
    gradients = expander.gradient_values
    graph = eliminate_dead_code(
        graph, lambda node: gradients.isdisjoint(node.outputs) and may_raise(node, graph.assumptions)
    )
    graph = simplify(without_gradients(graph), keep_errors=False)
    return rewrite(graph, lambda node: node.args[0] if node.op == observe else None)


@define(eq=False)
class _Step:
    """A node that gradients can pass through."""

    position: int  # among the new graph's nodes
    node: Node
    rule: Rule | None  # or else torch's formula runs
    checkpoint: int | None  # where the outermost one around it begins


@define
class _Backward:
    """What is known so far of one backward."""

    create_graph: bool
    start: int  # only the nodes before this position are differentiated
    grads: dict[Value, Value] = Factory(dict)
    seeds: list[Node] = Factory(list)  # the nodes that have sent it an exposed tensor
    passed: set[_Step] = Factory(set)
    recomputed: dict[int, dict[Value, Value]] = Factory(dict)  # by checkpoint


class _Untaped(GradientLowerer):
    """An op goes on a tape only once a gradient has reached it."""

    def _on_tape(self, node: Node, within: object) -> Sequence[Value]:
        return self.builder.append(node).outputs


class _Expander:
    def __init__(self, builder: Builder, claims: Claims, graph: Graph) -> None:
        self.builder, self.claims = builder, claims
        self.keeps_history = tracks_gradients(graph)  # the caller may go backward too
        self.lowerer = _Untaped(builder, claims, not any(node.op == backward and node.args[0] for node in graph.nodes))
        self.has_third_order = _may_have_third_order(graph)
        self.watched_as = {node.args[0]: node.output for node in reversed(graph.nodes) if node.op in _WATCHING}
        results = (each.value_in(node) for node in graph.nodes for each in node.saves or () if each.argument == RESULT)
        self.watched_results = self.watched_as.keys() & set(results)  # that their ops save
        self.replaced: dict[Value, Value] = {}
        self.gradient_values: set[Value] = set()
        self.readers: dict[Value, list[_Step]] = defaultdict(list)
        self.made_by: dict[Value, _Step] = {}
        self.edges: dict[Value, Value] = {}
        self.sweeps: dict[Value, _Backward] = {}
        self.customs: dict[Value, Node] = {}  # by their context
        self.open_checkpoints: list[int] = []
        self.checkpoint_ends: dict[int, int] = {}
        self.kept: set[tuple[Value, ...]] = set()  # the outputs of the nodes that a selective checkpoint saves
        self.leaf_bits: dict[Value, int] = {}
        self.leaves_behind: dict[Value, int] = {}  # sets, with one bit for each leaf

    def copy(self, graph: Graph) -> None:
        builder, reached = self.builder, _reached_by_backwards(graph)
        for original in graph.nodes:
            node = replace_inputs(original, self.replaced)
            builder.source, builder.stem = node.source, node.outputs[0].name if node.outputs else None
            if node.op == edge:
                self.edges[node.output] = node.args[0]
            elif node.op == custom_edge:
                context, is_result, position = node.args
                function = self.customs[context]
                self.edges[node.output] = (function.outputs if is_result else function.args[0])[position]
            elif node.op == backward:
                self.sweeps[node.output] = _Backward(node.args[0], len(builder.nodes))
            elif node.op == send:
                sweep = self.sweeps[node.output] = self.sweeps[node.args[0]]
                if any(saved.exposed for saved in node.saves or ()):
                    sweep.seeds.append(node)
                self._send(sweep, self.edges[node.args[1]], *node.args[2:])
            elif node.op == receive:
                self.replaced[node.output] = self._receive(node)
            elif node.op == custom:
                self._copy_custom(node)
            else:
                start = len(builder.nodes)
                builder.append(self.lowerer.in_recorded_layouts(node, original))
                parts, builder.nodes[start:] = builder.nodes[start:], []
                for part in parts:
                    self._copy(part, is_reached=not reached.isdisjoint(node.outputs))

    def _copy(self, node: Node, is_reached: bool = True) -> None:
        builder, start = self.builder, len(self.builder.nodes)
        is_kept = any(saved.is_kept for saved in node.saves or ())
        node = evolve(node, saves=None) if node.saves and not self.keeps_history else node
        if node.op == begin_checkpoint:
            self.open_checkpoints.append(start)
        elif node.op == end_checkpoint:
            self.checkpoint_ends[self.open_checkpoints.pop()] = start
        if node.op in _PASS_THROUGH:
            builder.append(identity(node.args[0], node.output, node) if node.op == observe else node)
            self.lowerer.rules[node.outputs] = lambda grad, *_: grad
        elif node.op == leaf and not self.keeps_history:
            builder.append(identity(node.args[0], node.output, node))
        elif is_reached and not self._needs_torchs_formula(node):
            results = zip(node.outputs, self.lowerer.lower(node), strict=True)
            self.replaced.update((old, new) for old, new in results if old is not new)
            builder.nodes[start:] = list(inheriting_saves(builder.nodes[start:], node))
        else:
            builder.append(node)
        self.kept.update(part.outputs for part in builder.nodes[start:] if is_kept and not is_light(part))
        checkpoint = self.open_checkpoints[0] if self.open_checkpoints else None
        for position, part in enumerate(builder.nodes[start:], start) if is_reached else ():
            sources = [value for value in part.inputs if value.requires_grad]
            if sources and any(output.requires_grad for output in part.outputs):
                step = _Step(position, part, self.lowerer.rules.get(part.outputs), checkpoint)
                self.made_by.update(dict.fromkeys(part.outputs, step))
                for value in sources:
                    self.readers[value].append(step)
                if part.op != pullback:  # only its run shows which of its sources it depends on
                    self._note_leaves(part.outputs, sources)

    def _needs_torchs_formula(self, node: Node) -> bool:
        """Whether a derivative of our rule could differ from that of torch's.

        Ours would keep what it has computed from an exposed tensor, which the caller may write to before its backward.
        And it would bypass a saved result, where a hook or `autograd.grad` must meet that derivative.
        """
        if self.has_third_order and node.op in traits.inexact_at_third_order:
            return True
        if self.lowerer.is_first_order:
            return False
        if not self.watched_results.isdisjoint(node.outputs):
            return True
        is_exposed = any(
            saved.exposed and saved.view_type.dtype.is_floating_point for saved in node.saves or () if saved.view_type
        )
        return is_exposed and node.op in traits.has_backward_op

    def _copy_custom(self, node: Node) -> None:
        """No gradient passes through it: the user's backward is in the graph, between a `receive` and a `send`."""
        self.customs[node.outputs[-1]] = node
        self._note_leaves(node.outputs, [value for value in values_in(node.args[0]) if value.requires_grad])
        if self.keeps_history:
            self.builder.append(node)
            return
        for result, output in zip(values_in(node.args[1]), node.outputs, strict=False):
            self.builder.append(identity(result, output, node))

    def _note_leaves(self, outputs: Iterable[Value], sources: Iterable[Value]) -> None:
        if self.keeps_history:
            self.leaves_behind.update(
                dict.fromkeys(outputs, functools.reduce(operator.or_, map(self._leaves, sources)))
            )

    def _leaves(self, value: Value) -> int:
        return self.leaves_behind.get(value) or self.leaf_bits.setdefault(value, 1 << len(self.leaf_bits))

    def _send(self, sweep: _Backward, value: Value, grad: Value | None, replaces: bool) -> None:
        if replaces:
            self._gather(sweep, value)
            sweep.grads.pop(value, None)
        self.builder.stem, start = None, len(self.builder.nodes)
        self._add(sweep, [(value, grad or filled(value, 1))], start)

    def _receive(self, node: Node) -> Value:
        sweep, value, kind = self.sweeps[node.args[0]], self.edges[node.args[1]], node.output.tensor
        self._gather(sweep, value)
        self.builder.source, self.builder.stem = node.source, node.output.name
        start = len(self.builder.nodes)
        grad = sweep.grads.get(value) or filled(value, 0)
        if grad.requires_grad and not kind.requires_grad:
            grad = aten.detach.default(grad)
        if not grad.tensor.has_strides(kind.strides):
            grad = (prims.copy if kind.is_dense else conform)(grad, kind.strides)
        (grad,) = self._settle([grad], start, kind.requires_grad)
        leaves = map(self.edges.__getitem__, node.args[2] if self.keeps_history else ())
        found = self._leaves(grad) if grad.requires_grad else 0
        if missing := tuple(each for each in leaves if self._leaves(each) & ~found):
            start = len(self.builder.nodes)
            (grad,) = self._settle([link(grad, missing)], start, True)
        return grad

    def _gather(self, sweep: _Backward, value: Value) -> None:
        """Differentiate the steps that may still add to the value's gradient, the last first."""
        found, pending = [], [value]
        while pending:
            for step in self.readers.get(pending.pop(), ()):
                if step.position < sweep.start and step not in sweep.passed:
                    sweep.passed.add(step)
                    found.append(step)
                    pending += step.node.outputs
        for step in sorted(found, key=lambda step: -step.position):
            self._differentiate(sweep, step)

    def _differentiate(self, sweep: _Backward, step: _Step) -> None:
        """Carry the gradients from a node's outputs to its inputs."""
        builder, node = self.builder, step.node
        given = tuple(sweep.grads.get(output) for output in node.outputs)
        if not any(given):
            return
        builder.source, builder.stem = node.source, None
        substitutes = self._recomputed(sweep, step)
        if sweep.create_graph and node.op in traits.returns_statistics:
            node = evolve(node, outputs=node.outputs[:1])  # so the rule computes them again, with their history
        start = len(builder.nodes)
        found = apply_rule(step.rule, node, given) if step.rule else None
        if found is None:
            del builder.nodes[start:]
            found = self._by_torch(sweep, step, given)
        parts = [replace_inputs(part, substitutes) for part in builder.nodes[start:]]
        builder.nodes[start:] = list(inheriting_saves(parts, step.node, *sweep.seeds)) if sweep.create_graph else parts
        self._add(sweep, found, start, is_from_step=True)

    def _by_torch(self, sweep: _Backward, step: _Step, given: Sequence[Value | None]) -> list[tuple[Value, Value]]:
        builder, node = self.builder, step.node
        if sweep.create_graph and self._has_uncertain_history(node):
            raise SfericError(f"can't compile a gradient whose history can't be foreseen, at {node.source}")
        if builder.nodes[step.position].op != tape:
            # The caller's backward may pass through this tape too, and must know which saved tensors are exposed.
            builder.nodes[step.position] = evolve(taped(node, builder), saves=saves_of_taped(node))
        sources = tuple(value for value in node.inputs if value.requires_grad)
        held = tuple(self._as_watched(output) if output in self.watched_results else None for output in node.outputs)
        tracked = (sources, held) if sweep.create_graph else ((), ())
        args = builder.nodes[step.position].outputs[-1], tuple(given), *tracked
        outputs = tuple(
            builder.value(as_output(gradient_type(v), sweep.create_graph), f"{v.name}.grad") for v in sources
        )
        # A custom op's backward may draw numbers or communicate, as its forward may.
        builder.append(Node(pullback, args, outputs, node.source, node.effect))
        return list(zip(sources, outputs, strict=True))

    def _has_uncertain_history(self, node: Node) -> bool:
        """Whether the op's gradient may or may not depend on its result, and users can tell."""
        is_uncertain = node.op in traits.formula_follows_data or (isinstance(node.op, Op) and node.op.is_custom)
        return is_uncertain and not self.watched_as.keys().isdisjoint(node.outputs)

    def _as_watched(self, value: Value) -> Value:
        while value in self.watched_as:
            value = self.watched_as[value]
        return value

    def _add(self, sweep: _Backward, found: list[tuple[Value, Value]], start: int, is_from_step: bool = False) -> None:
        """Add to gradients. The nodes that compute the additions begin at `start`."""
        for value, grad in found:
            if not is_from_step and self.made_by.get(value) in sweep.passed:
                raise SfericError(f"can't compile a gradient that comes back to its own hook, at {self.builder.source}")
            accumulate(sweep.grads, value, grad)
        values = [value for value, _ in found]
        grads = self._settle([sweep.grads[value] for value in values], start, sweep.create_graph)
        sweep.grads.update(zip(values, grads, strict=True))

    def _settle(self, results: list[Value], start: int, is_differentiable: bool) -> list[Value]:
        """The nodes from `start` on compute these gradients. Make steps of them, if they are differentiable."""
        nodes = self.builder.nodes
        if is_differentiable:
            parts, nodes[start:] = nodes[start:], []
            for part in parts:
                self._copy(replace_inputs(part, self.replaced))
        self.gradient_values.update(output for node in nodes[start:] for output in node.outputs)
        return [self.replaced.get(result, result) for result in results]

    def _recomputed(self, sweep: _Backward, step: _Step) -> dict[Value, Value]:
        """What a checkpoint's gradients read in place of its values. With `create_graph` eager too keeps them all."""
        begin, builder = step.checkpoint, self.builder
        if begin is None or sweep.create_graph or begin not in self.checkpoint_ends:
            return {}
        if begin not in sweep.recomputed:
            again = sweep.recomputed[begin] = {}
            for node in filter(can_recompute, builder.nodes[begin : self.checkpoint_ends[begin]]):
                if node.outputs in self.kept:
                    continue
                for value in node.inputs:
                    if value.is_tensor and value not in again:  # or simplification would merge the two
                        again[value] = builder.emit_typed(observe, (value,), (as_computed(value.type),)).output
                outputs = tuple(builder.value(output.type, output.name) for output in node.outputs)
                builder.append(evolve(replace_inputs(node, again), outputs=outputs, saves=None))
                again.update(zip(node.outputs, outputs, strict=True))
                self.gradient_values.update(outputs)
        return sweep.recomputed[begin]

    def with_shared_statistics(self, graph: Graph) -> Graph:
        """Decompose norms and losses, whose gradients can then use the same row statistics."""
        decomposer = StatisticsDecomposer(self.claims)

        def rule(node: Node) -> Sequence[Value] | None:
            return decomposer.decompose(node) if node.outputs in self.lowerer.rules else None

        return rewrite(graph, rule)


def _reached_by_backwards(graph: Graph) -> set[Value]:
    """The values that some backward inside the graph may give a gradient."""
    reached: set[Value] = set()
    for node in reversed(graph.nodes):
        if node.op == custom_edge:  # its backward has run, though the gradients before it may be a subclass's
            reached.add(node.args[0])
        elif node.op in (edge, send) or not reached.isdisjoint(node.outputs):
            reached.update(value for value in node.inputs if value.requires_grad)
    return reached


def _may_have_third_order(graph: Graph) -> bool:
    """Whether a gradient with a history is asked for, of a value that is older than another such gradient."""
    defined_at = producer_positions(graph)
    latest = before_backward = -2  # the position of such a gradient
    for position, node in enumerate(graph.nodes):
        if node.op == backward:
            before_backward = latest
        elif node.op == receive and node.output.requires_grad:
            if defined_at.get(graph.nodes[defined_at[node.args[1]]].args[0], -1) < before_backward:
                return True
            latest = position
    return False
