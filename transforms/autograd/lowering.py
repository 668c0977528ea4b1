"""Putting each op that a gradient reaches into a form that has a rule, or else on a tape."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from attrs import define, evolve, frozen

from sferic.ir import traits
from sferic.ir.autograd import begin_checkpoint, end_checkpoint, recall, tape, watch
from sferic.ir.autograd.pieces import kind_of
from sferic.ir.autograd.saves import RESULT, Saved, Shared
from sferic.ir.builder import Builder, as_computed
from sferic.ir.definitions import Rule, decomposition, gradient, is_built_in, training_form
from sferic.ir.facts import assuming
from sferic.ir.graph import Graph, Node
from sferic.ir.operators import Op, aten, prims
from sferic.ir.ops.memory import apply, own
from sferic.ir.raising import may_raise
from sferic.ir.regions import Region
from sferic.ir.rewriting import eliminate_dead_code, expand, inline, replace_inputs
from sferic.ir.types import ObjectType
from sferic.ir.values import Value, argument_key, map_values
from sferic.transforms.autograd.rules import apply_rule, gradient_type, private_copy, unchecked

# At a tie or with crossed bounds, their gradient is not their decomposition's, and differs between versions of torch.
_LEFT_TO_TORCH = frozenset({aten.clamp.Tensor, aten.clip.Tensor, aten.clamp_min.Tensor, aten.clamp_max.Tensor})
# On the CPU these save their input and something as large that they compute from it, which our rules compute again.
# That differs if users write to the input. Then the first goes by parts that are torch's own, and the second on a tape.
_SAVES_NORMALIZED, _SAVES_BUFFER = "aten.rms_norm", "aten.log_sigmoid"

Saves = list[tuple[Value | None, Saved]]  # each with its value in the lowered graph, unless the op has computed it


class Claims(NamedTuple):
    """What the executors will do with a node."""

    gradient: Callable[[Node], Rule | None]  # the rule of the executor that takes it, if that brings one
    decomposed: Callable[[Node], bool]


@define(eq=False)
class Origin:
    """One of eager's ops, or a whole checkpoint: the nodes that it has become, and what it saves."""

    positions: range
    saves: Saves
    whole: Node | None = None  # the op, if it has been decomposed
    saves_parts: bool = False  # eager saves what the nodes of the decomposition read, and computes none again
    is_checkpoint: bool = False


@frozen
class Lowered:
    graph: Graph
    rules: dict[int, Rule]  # by the node's position
    origins: dict[int, Origin]
    checkpoints: dict[int, Origin]  # the outermost one, for the nodes that stand in any


def lower(graph: Graph, claims: Claims) -> Lowered:
    reached = _reached(graph)
    origins: dict[int, Origin] = {}
    replaced: dict[Value, Value] = {}
    with Builder.like(graph) as builder, assuming(graph.assumptions):
        lowerer = _Lowerer(builder, claims)
        for original in graph.nodes:
            node, start = replace_inputs(original, replaced), len(builder.nodes)
            builder.source, builder.stem = node.source, node.outputs[0].name if node.outputs else None
            whole = None
            if reached.isdisjoint(node.outputs) or node.op == watch or kind_of(node) != "compiled":
                saves = _saves_of(node)
                builder.append(evolve(node, saves=None) if node.saves else node)
            else:
                node = _apart(node, lowerer)
                saves = lowerer.saves = _saves_of(node)
                results = dict(zip(node.outputs, lowerer.lower(evolve(node, saves=None)), strict=True))
                replaced.update((old, new) for old, new in results.items() if old is not new)
                saves = [(value and results.get(value, value), saved) for value, saved in saves]
                saves += _before_reshapes(saves, builder.nodes[start:])
                if node.outputs not in lowerer.rules and not training_form.find(node.op):  # a form follows modes
                    whole = evolve(node, outputs=tuple(results.values()))
            origin = Origin(
                range(start, len(builder.nodes)), saves, whole, _shares_input(node, saves, _SAVES_NORMALIZED)
            )
            origins.update(dict.fromkeys(origin.positions, origin))
    lowered = _keeping_errors(builder.finish([replaced.get(output, output) for output in graph.outputs]))
    rules = {at: lowerer.rules[node.outputs] for at, node in enumerate(lowered.nodes) if node.outputs in lowerer.rules}
    return Lowered(lowered, rules, origins, _checkpoints(lowered, origins))


def _reached(graph: Graph) -> set[Value]:
    reached = {output for output in graph.outputs if output.requires_grad}
    for node in reversed(graph.nodes):
        if not reached.isdisjoint(node.outputs):
            reached.update(value for value in node.inputs if value.requires_grad)
    return reached


def _keeping_errors(graph: Graph) -> Graph:
    """An op that may raise can lose its last reader to a decomposition. No node is dropped, since positions count."""
    kept = eliminate_dead_code(graph, lambda node: may_raise(node, graph.assumptions))
    by_outputs = {node.outputs: node for node in kept.nodes if node.outputs}
    return evolve(graph, nodes=tuple(by_outputs.get(node.outputs, node) for node in graph.nodes))


def _apart(node: Node, lowerer: _Lowerer) -> Node:
    """Eager may save a tensor in one way as one argument, and in another way as another, as in `linear(x, x)`."""
    ways: dict[Value, dict[int, set[Shared | None]]] = {}
    for at, argument in enumerate(node.args):
        if type(argument) is Value and node.inputs.count(argument) > 1:
            ways.setdefault(argument, {})[at] = {saved.shared for saved in node.saves or () if saved.argument == at}
    args = list(node.args)
    for value, at_each in ways.items():
        if len({frozenset(shared - {None}) for shared in at_each.values()}) > 1:
            for at in at_each:
                args[at] = lowerer.alias(value)
    return evolve(node, args=tuple(args)) if ways else node


def _saves_of(node: Node) -> Saves:
    if node.saves or not isinstance(node.op, Region):
        return [(saved.value_in(node), saved) for saved in node.saves or ()]
    inner = node.op.graph
    outer = dict(zip((*inner.inputs, *inner.outputs), (*node.args, *node.outputs), strict=True))
    return [(value and outer.get(value), saved) for part in inner.nodes for value, saved in _saves_of(part)]


def _before_reshapes(saves: Saves, parts: Sequence[Node]) -> Saves:
    """A decomposition may end by dropping a reduced axis. What its gradient reads is still the saved result."""
    sources = {part.output: part.args[0] for part in parts if part.op == prims.reshape}
    found = [(sources[value], saved) for value, saved in saves if saved.argument == RESULT and value in sources]
    return [
        (x, evolve(saved, path=(*saved.path, (prims.reshape.name, (x.shape,))), kind=x.tensor)) for x, saved in found
    ]


def _checkpoints(graph: Graph, origins: dict[int, Origin]) -> dict[int, Origin]:
    found: dict[int, Origin] = {}
    open_at: list[int] = []
    for at, node in enumerate(graph.nodes):
        if node.op == begin_checkpoint:
            open_at.append(at)
        elif node.op == end_checkpoint:
            positions = range(open_at.pop(), at)
            recalls = [position for position in positions if graph.nodes[position].op == recall]
            saves = [
                (graph.nodes[position].output, saved) for position in recalls for _, saved in origins[position].saves
            ]
            found.update(dict.fromkeys(positions, Origin(positions, list(saves), is_checkpoint=True)))
    return found


class _Lowerer:
    def __init__(self, builder: Builder, claims: Claims) -> None:
        self.builder = builder
        self.claims = claims
        self.rules: dict[tuple[Value, ...], Rule] = {}  # by the node's outputs
        self.saves: Saves = []  # of the op that is being lowered
        self._trials: dict[Hashable, frozenset[int] | None] = {}
        self._private: dict[Value, Value] = {}

    def lower(self, node: Node, within: object = None) -> Sequence[Value]:
        """Emit the node or what stands for it: the first that it has of the forms in docs/training.md."""
        if not (any(v.requires_grad for v in node.outputs) and any(v.requires_grad for v in node.inputs)):
            return self.builder.append(node).outputs
        rule = gradient.find(node.op)
        if foreign := self.claims.gradient(node) or (None if is_built_in(rule) else rule):
            rule = foreign
        elif _is_complex(node) or _is_sparse(node) or self._keeps_more(node):
            return self._on_tape(node, within)
        elif _shares_input(node, self.saves, _SAVES_NORMALIZED):
            rule = None
        elif node.op != within and (form := training_form.find(node.op)) and (results := self._open(node, form)):
            return results
        if rule is not None and (ignored := self._try(rule, node)) is not None:
            # No gradient must seem to reach what only such an argument was computed from.
            node = replace_inputs(node, {node.inputs[at]: aten.detach.default(node.inputs[at]) for at in ignored})
            self.rules[node.outputs] = rule
            return self.builder.append(node).outputs
        if isinstance(node.op, Region):
            graph = node.op.graph
            return self._open(node, lambda *_: inline(graph, node.args)) or ()
        form = None if node.op in _LEFT_TO_TORCH else decomposition.find(node.op)
        return (form and self._open(node, form)) or self._on_tape(node, within)

    def _keeps_more(self, node: Node) -> bool:
        """Whether eager keeps what our rule would compute again from an input. The mean of one element is such."""
        is_single = _shares_input(node, self.saves, "aten.layer_norm") and all(size == 1 for size in node.args[1])
        return is_single or _shares_input(node, self.saves, _SAVES_BUFFER)

    def _try(self, rule: Rule, node: Node) -> frozenset[int] | None:
        """The positions of the inputs that require grad and get none from the rule. None if that declines."""
        numbers = {value: (node.inputs.index(value), value.type) for value in node.inputs}
        args = argument_key(map_values(node.args, numbers.__getitem__))
        key = rule, node.op, args, tuple(output.type for output in node.outputs)
        if key not in self._trials:
            with Builder() as scratch:
                scratch.inputs += (*node.inputs, *node.outputs)
                scratch.reserve(scratch.inputs)
                seeds = tuple(scratch.input(gradient_type(out)) if out.requires_grad else None for out in node.outputs)
                found = apply_rule(rule, node, seeds)
            given = {value for value, _ in found or ()}  # with none at all, the result must still have a history
            ignored = [value for value in numbers if value.requires_grad and given and value not in given]
            self._trials[key] = None if found is None else frozenset(numbers[value][0] for value in ignored)
        return self._trials[key]

    def _open(self, node: Node, form: Rule) -> Sequence[Value] | None:
        start = len(self.builder.nodes)
        results = expand(node, form)
        parts = self.builder.nodes[start:]
        del self.builder.nodes[start:]
        if results is None or any(
            a.requires_grad > b.requires_grad for a, b in zip(node.outputs, results, strict=True)
        ):
            return None
        replaced: dict[Value, Value] = {}
        for part in parts:
            outputs = self.lower(evolve(replace_inputs(part, replaced), saves=None), within=node.op)
            replaced.update((old, new) for old, new in zip(part.outputs, outputs, strict=True) if old is not new)
        results = tuple(replaced.get(result, result) for result in results)
        pairs = zip(node.outputs, results, strict=True)
        return [aten.detach.default(new) if new.requires_grad and not old.requires_grad else new for old, new in pairs]

    def _on_tape(self, node: Node, within: object) -> Sequence[Value]:
        """A tape saves real tensors. Where eager's are private, passes may have made ours a user's."""
        if within is None and node.op != apply:
            saved = {value for value, saved in self.saves if saved.shared is None or saved.shared.is_written}
        else:
            shared = {value for value, saved in self.saves if saved.shared and not saved.shared.is_written}
            saved = {value for value in node.inputs + node.outputs if value.is_tensor and value not in shared}
        node = replace_inputs(node, {value: self._privately(value) for value in node.inputs if value in saved})
        data = [
            value
            for value, saved in self.saves
            if value in node.inputs and saved.shared and not saved.shared.is_checked
        ]
        node = replace_inputs(node, {value: unchecked(value) for value in data if value and not value.requires_grad})
        tracked = tuple(value.requires_grad for value in node.inputs if value.is_tensor)
        outputs = (*node.outputs, self.builder.value(ObjectType(), "tape"))
        aliases = (*(None if at is None else at + 2 for at in node.aliases), None) if node.aliases else ()
        args = (node.op.name, tracked, *node.args)
        self.builder.append(Node(tape, args, outputs, node.source, node.effect, aliases=aliases))
        return [self._privately(value) if value in saved and not aliases else value for value in node.outputs]

    def alias(self, value: Value) -> Value:
        alias = self.builder.value(as_computed(value.type), value.name)
        self.rules[(alias,)] = gradient.rules[prims.reshape.name]
        return self.builder.append(Node(prims.reshape, (value, value.shape), (alias,), aliases=(0,))).output

    def _privately(self, value: Value) -> Value:
        if value not in self._private:
            copy = private_copy(value, value.strides)
            self._private[value] = self._private[copy] = copy
            self.rules[(copy,)] = gradient.rules[own.name]
        return self._private[value]


def _shares_input(node: Node, saves: Saves, packet: str) -> bool:
    if node.op.packet != packet or node.args[0].device.type != "cpu":
        return False
    return any(value == node.args[0] and saved.shared for value, saved in saves)


def _is_complex(node: Node) -> bool:
    """The written rules don't conjugate."""
    if not isinstance(node.op, Op) or node.op in (own, recall):
        return False
    return any(value.is_tensor and value.dtype.is_complex for value in node.inputs + node.outputs)


def _is_sparse(node: Node) -> bool:
    return traits.has_sparse_gradient.holds(node.op, node.args)
