"""Differentiating one node at a time, by the first kind of rule that its op has."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from attrs import evolve

from sferic.ir.autograd import pull, tape
from sferic.ir.builder import Builder, normalize
from sferic.ir.definitions import Rule, decomposition, gradient, training_form
from sferic.ir.errors import SfericError, Undecided
from sferic.ir.graph import Effect, Node, Region
from sferic.ir.memory import own
from sferic.ir.operators import Op, aten
from sferic.ir.ops.terms import sum_to, term
from sferic.ir.rewriting import expand, inline, replace_inputs
from sferic.ir.sizes import Dim
from sferic.ir.types import ObjectType, TensorType
from sferic.ir.values import Argument, Value
from sferic.transforms.autograd.costs import is_light, is_reduction

Gradients: TypeAlias = dict[Value, Value]

# At a tie or with crossed bounds, their gradient is not their decomposition's, and differs between versions of torch.
_LEFT_TO_TORCH = frozenset({aten.clamp.Tensor, aten.clip.Tensor, aten.clamp_min.Tensor, aten.clamp_max.Tensor})


class Claims(NamedTuple):
    """What the executors will do with a node."""

    gradient: Callable[[Node], Rule | None]  # the rule of the executor that takes it, if that brings one
    decomposed: Callable[[Node], bool]


class Step(NamedTuple):
    """A node of the joint graph that a gradient passes through. One that runs on a tape has no rule."""

    node: Node
    rule: Rule | None


class Differentiator:
    """Emits nodes into the active builder, first in the form that backward needs, and later their gradients."""

    def __init__(self, builder: Builder, claims: Claims) -> None:
        self.builder = builder
        self.claims = claims
        self.taped: dict[Value, tuple[Value, ...]] = {}  # what each tape of forward may hold: memory never to reuse
        self.in_backward = False
        self.without_statistics: set[object] = set()

    def forward(self, node: Node, steps: list[Step], within: object = None) -> Sequence[Value]:
        """Emit the node or what stands for it, and add the steps that its gradient takes."""
        if not (any(v.requires_grad for v in node.outputs) and any(v.requires_grad for v in node.inputs)):
            return self.builder.append(node).outputs
        rule = gradient.find(node.op)
        is_built_in = getattr(rule, "__module__", "").startswith("sferic.ir.")
        if foreign := self.claims.gradient(node) or (None if is_built_in else rule):
            rule = foreign
        elif _is_complex(node):  # the written rules don't conjugate
            return self._on_tape(node, steps)
        elif node.op != within and (form := training_form.find(node.op)):
            results = self._open(node, form, steps)
            if results is not None:
                return results
        if rule is None:
            return self._without_rule(node, steps)
        results = self._show_statistics(node)
        steps.append(Step(node if results is None else evolve(node, outputs=results), rule))
        return results or self.builder.append(node).outputs

    def backward(self, steps: Sequence[Step], grads: Gradients) -> None:
        """Carry `grads` from the steps' outputs to their inputs."""
        self.in_backward = True
        for node, rule in reversed(steps):
            given = tuple(grads.pop(output, None) for output in node.outputs)
            if not any(given):
                continue
            self.builder.source, self.builder.stem = node.source, None
            found = self._apply(rule, node, given) if rule else self._pull(node, given[:-1])
            if found is NotImplemented:
                self._redo(node, given, grads)
                continue
            for value, grad in _pairs(node.args, found):
                add_gradient(grads, value, grad)

    def _show_statistics(self, node: Node) -> tuple[Value, ...] | None:
        """Decompose a norm or a loss now, so that its row statistics can be saved in place of its whole result."""
        if node.op in self.without_statistics or node.effect or is_light(node) or not self.claims.decomposed(node):
            return None
        start, self.builder.stem = len(self.builder.nodes), None
        results = expand(node)
        if results and any(is_reduction(part) for part in self.builder.nodes[start:]):
            return results
        del self.builder.nodes[start:]
        self.without_statistics.add(node.op)
        return None

    def _without_rule(self, node: Node, steps: list[Step]) -> Sequence[Value]:
        if isinstance(node.op, Region):
            graph = node.op.graph
            return self._open(node, lambda *_: inline(graph, node.args), steps) or ()
        rule = None if node.op in _LEFT_TO_TORCH else decomposition.find(node.op)
        results = self._open(node, rule, steps) if rule else None
        return self._on_tape(node, steps) if results is None else results

    def _open(self, node: Node, rule: Rule, steps: list[Step]) -> Sequence[Value] | None:
        start = len(self.builder.nodes)
        results = expand(node, rule)
        if results is None:
            return None
        parts = self.builder.nodes[start:]
        del self.builder.nodes[start:]
        replaced: dict[Value, Value] = {}
        for part in parts:
            outputs = self.forward(replace_inputs(part, replaced), steps, within=node.op)
            replaced.update((old, new) for old, new in zip(part.outputs, outputs, strict=True) if old is not new)
        return [replaced.get(result, result) for result in results]

    def _apply(self, rule: Rule, node: Node, given: tuple[Value | None, ...]) -> Any:
        start = len(self.builder.nodes)
        pair = (given, node.outputs) if _returns_several(node) else (given[0], node.output)
        try:
            found = rule(*pair, *normalize(node.args))
        except Undecided:
            found = NotImplemented
        if found is NotImplemented:
            del self.builder.nodes[start:]
            return found
        return found if isinstance(found, tuple | list) else (found,)

    def _redo(self, node: Node, given: tuple[Value | None, ...], grads: Gradients) -> None:
        """The rule has declined, and forward is already built: differentiate the op's next form, run once more."""
        if node.effect:
            raise SfericError(f"the gradient rule of {node.op} declined, and the op can't be run twice")
        outputs = tuple(self.builder.value(output.type, output.name) for output in node.outputs)
        steps: list[Step] = []
        results = self._without_rule(Node(node.op, node.args, outputs, node.source, aliases=node.aliases), steps)
        for result, grad in zip(results, given, strict=True):
            add_gradient(grads, result, grad)
        self.backward(steps, grads)

    def _on_tape(self, node: Node, steps: list[Step]) -> Sequence[Value]:
        tracked = tuple(value.requires_grad for value in node.inputs if value.is_tensor)
        outputs = (*node.outputs, self.builder.value(ObjectType(), "tape"))
        aliases = (*(None if at is None else at + 2 for at in node.aliases), None) if node.aliases else ()
        taped = Node(tape, (node.op.name, tracked, *node.args), outputs, node.source, node.effect, aliases=aliases)
        steps.append(Step(self.builder.append(taped), None))
        if not self.in_backward:
            self.taped[outputs[-1]] = _tensors(taped)
        return node.outputs

    def _pull(self, node: Node, given: tuple[Value | None, ...]) -> tuple[Any, ...]:
        tracked = [value for value in node.inputs if value.requires_grad]
        held = () if node.outputs[-1] in self.taped else _tensors(node)
        outputs = tuple(self.builder.value(gradient_type(value), f"{value.name}.grad") for value in tracked)
        effect = Effect.EXTERNAL if node.effect is Effect.EXTERNAL else Effect.NONE
        self.builder.append(Node(pull, (node.outputs[-1], given, held), outputs, node.source, effect))
        found = iter(outputs)

        def aligned(argument: Argument) -> Any:
            if type(argument) is tuple:
                return tuple(map(aligned, argument))
            return next(found) if type(argument) is Value and argument.requires_grad else None

        result: tuple[Any, ...] = aligned(node.args)
        return result


def add_gradient(grads: Gradients, value: Value, grad: Value | None) -> None:
    """Add to a value's gradient, undoing broadcasts and promotions as torch's engine does."""
    if grad is None or not value.requires_grad:
        return
    if grad.dtype.is_complex and not value.dtype.is_complex:
        grad = aten.real(grad)
    grad = sum_to(grad, value)
    if grad.device != value.device:
        grad = aten._to_copy(grad, device=value.device)
    grads[value] = (term(grads[value]) + term(grad)).into(value.dtype) if value in grads else grad


def gradient_type(value: Value) -> TensorType:
    """Dense, and laid out as the value is: torch then takes a parameter's gradient without a copy."""
    kind = value.tensor
    if kind.is_dense:
        return TensorType(kind.dtype, kind.shape, kind.strides, kind.device)
    return TensorType.dense(kind.dtype, kind.shape, kind.device)


def private_copy(value: Value, strides: tuple[Dim, ...] | None = None) -> Value:
    """The value in memory that nobody else holds. It is only copied if somebody does."""
    result: Value = own(value, gradient_type(value).strides if strides is None else strides)
    return result


def _tensors(node: Node) -> tuple[Value, ...]:
    return tuple(value for value in node.inputs + node.outputs if value.is_tensor)


def _pairs(args: Sequence[Argument], found: Sequence[Any]) -> Iterator[tuple[Value, Value]]:
    for argument, grad in zip(args, found, strict=False):
        if type(argument) is tuple and grad is not None:
            yield from _pairs(argument, grad)
        elif type(argument) is Value and grad is not None:
            yield argument, grad


def _returns_several(node: Node) -> bool:
    if len(node.outputs) > 1:
        return True
    return isinstance(node.op, Op) and not node.op.is_own and node.op.schema.returns[0].startswith("List")


def _is_complex(node: Node) -> bool:
    if not isinstance(node.op, Op) or node.op == own:
        return False
    return any(value.is_tensor and value.dtype.is_complex for value in node.inputs + node.outputs)
