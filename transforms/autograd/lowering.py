"""Putting each op that a gradient reaches into a form that has a gradient rule, or else on a tape."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, TypeAlias

from attrs import define, evolve, frozen

from sferic.ir import traits
from sferic.ir.builder import Builder, as_computed, normalize
from sferic.ir.definitions import Rule, decomposition, gradient, is_built_in, training_form
from sferic.ir.errors import SfericError, Undecided
from sferic.ir.facts import assuming
from sferic.ir.graph import Graph, Node
from sferic.ir.inference import is_untyped
from sferic.ir.operators import Op, aten, prims
from sferic.ir.ops.autograd import grad_via, reread
from sferic.ir.ops.memory import apply, conform, depends_on_layout, own
from sferic.ir.ops.tapes import tape
from sferic.ir.raising import may_raise
from sferic.ir.regions import Region
from sferic.ir.rewriting import eliminate_dead_code, expand, inline, replace_inputs
from sferic.ir.saves import RESULT, ExposedTensor, SavedTensor
from sferic.ir.types import ObjectType, TensorType
from sferic.ir.values import Argument, Value, argument_key, map_values
from sferic.transforms import Claims
from sferic.transforms.autograd.exposure import data_of
from sferic.transforms.autograd.pieces import PieceKind, checkpoints, kind_of

# On the CPU these save their input and something as large that they compute from it, which our rules compute again.
# That differs if the input is exposed. Then the first is decomposed as torch does it, and the second goes on a tape.
_SAVES_NORMALIZED, _SAVES_BUFFER = "aten.rms_norm", "aten.log_sigmoid"

Saves: TypeAlias = list[tuple[Value | None, SavedTensor]]  # each with its lowered value, or None for an intermediate


@define(eq=False)
class EagerOp:
    """What eager saves tensors for: one of its ops, or a whole checkpoint."""

    positions: range  # of the nodes that it has become in the lowered graph
    saves: Saves
    undecomposed: Node | None = None  # the op as it was, if it has been decomposed
    saves_parts: bool = False  # eager decomposes it in the same way, so it saves what the parts read
    is_checkpoint: bool = False
    saves_nothing: bool = False  # it was seen to save none, whatever its parts read


@frozen
class LoweredGraph:
    """A graph that is ready to differentiate. Each table is by the position of a node."""

    graph: Graph
    rules: dict[int, Rule]
    eager_ops: dict[int, EagerOp]
    checkpoints: dict[int, EagerOp]  # the outermost one, for the nodes that stand in any


def lower(graph: Graph, claims: Claims) -> LoweredGraph:
    reached = _reached_by_gradients(graph)
    eager_ops: dict[int, EagerOp] = {}
    replaced: dict[Value, Value] = {}
    with Builder.like(graph) as builder, assuming(graph.assumptions):
        lowerer = GradientLowerer(builder, claims)
        for original in graph.nodes:
            node, start = replace_inputs(original, replaced), len(builder.nodes)
            builder.source, builder.stem = node.source, node.outputs[0].name if node.outputs else None
            node, undecomposed = lowerer.in_recorded_layouts(node, original), None
            if reached.isdisjoint(node.outputs) or node.op == grad_via or kind_of(node) is not PieceKind.COMPILED:
                if node.op == tape:  # a backward inside the call has put it there
                    private = (value for value, saved in _saves_of(node) if not saved.exposed and value in node.inputs)
                    node = replace_inputs(node, {value: lowerer.privately(value) for value in private if value})
                saves = _saves_of(node)
                builder.append(evolve(node, saves=None) if node.saves else node)
            else:
                node = lowerer.with_distinct_arguments(node)
                saves = lowerer.saves = _saves_of(node)
                results = dict(zip(node.outputs, lowerer.lower(evolve(node, saves=None)), strict=True))
                replaced.update((old, new) for old, new in results.items() if old is not new)
                saves = [(value and results.get(value, value), saved) for value, saved in saves]
                saves += _before_reshapes(saves, builder.nodes[start:])
                # Replayed whole, an op with a training form could choose another kernel than it did in forward.
                if node.outputs not in lowerer.rules and not training_form.find(node.op):
                    undecomposed = evolve(node, outputs=tuple(results.values()))
            positions = range(start, len(builder.nodes))
            saves_parts = _saves_exposed_input(node, saves, _SAVES_NORMALIZED)
            op = EagerOp(positions, saves, undecomposed, saves_parts, saves_nothing=original.saves == ())
            eager_ops.update(dict.fromkeys(positions, op))
    lowered = _keeping_errors(builder.finish([replaced.get(output, output) for output in graph.outputs]))
    rules = {at: lowerer.rules[node.outputs] for at, node in enumerate(lowered.nodes) if node.outputs in lowerer.rules}
    return LoweredGraph(lowered, rules, eager_ops, _checkpoints_as_ops(lowered, eager_ops))


def apply_rule(rule: Rule, node: Node, given: tuple[Value | None, ...]) -> list[tuple[Value, Value]] | None:
    """Emit a gradient rule's nodes, and give the pairs of an argument and its gradient. None if the rule declines."""
    grad_and_out = (given, node.outputs) if _returns_several(node) else (given[0], node.output)
    try:
        found = rule(*grad_and_out, *normalize(node.args))
    except Undecided:
        return None
    if found is NotImplemented:
        return None
    return list(_pairs(node.args, found if isinstance(found, tuple | list) else (found,)))


def gradient_type(value: Value) -> TensorType:
    """Dense, and laid out as the value is: torch then takes a parameter's gradient without a copy."""
    kind = value.tensor
    if kind.is_dense:
        return TensorType(kind.dtype, kind.shape, kind.strides, kind.device)
    return TensorType.dense(kind.dtype, kind.shape, kind.device)


def taped(node: Node, builder: Builder) -> Node:
    """The node, run on a tape, which is one more output."""
    tracked = tuple(value.requires_grad for value in node.inputs if value.is_tensor)
    outputs = (*node.outputs, builder.value(ObjectType(), "tape"))
    aliases = (*(None if at is None else at + 2 for at in node.aliases), None) if node.aliases else ()
    return Node(tape, (node.op, tracked, *node.args), outputs, node.source, node.effect, aliases=aliases)


class GradientLowerer:
    def __init__(self, builder: Builder, claims: Claims, is_first_order: bool = True) -> None:
        self.builder = builder
        self.is_first_order = is_first_order  # or else only our own rules will do, whose results can be differentiated
        self.claims = claims
        self.rules: dict[tuple[Value, ...], Rule] = {}  # by the node's outputs
        self.saves: Saves = []  # of the eager op that is being lowered
        self._trials: dict[Hashable, frozenset[int] | None] = {}
        self._private: dict[Value, Value] = {}

    def in_recorded_layouts(self, node: Node, original: Node) -> Node:
        """A decomposition may give an argument other strides, which the op may depend on."""
        if node is original or not depends_on_layout(original):
            return node
        conformed = {}
        for new, old in zip(node.inputs, original.inputs, strict=True):
            if new.is_tensor and new.strides != old.strides and new not in conformed:
                conformed[new] = conform(new, old.strides)
                self.rules[(conformed[new],)] = gradient.rules[own.name]
        return replace_inputs(node, conformed)

    def with_distinct_arguments(self, node: Node) -> Node:
        """Give a repeated argument an alias for each place, if eager saves it in two ways, as in `linear(x, x)`."""
        ways: dict[Value, dict[int, set[ExposedTensor | None]]] = {}
        for at, argument in enumerate(node.args):
            if type(argument) is Value and node.inputs.count(argument) > 1:
                ways.setdefault(argument, {})[at] = {each.exposed for each in node.saves or () if each.argument == at}
        args = list(node.args)
        for value, at_each in ways.items():
            if len({frozenset(exposed - {None}) for exposed in at_each.values()}) > 1:
                for at in at_each:
                    args[at] = self._alias(value)
        return evolve(node, args=tuple(args)) if ways else node

    def lower(self, node: Node, within: object = None) -> Sequence[Value]:
        """Emit the node in the first form that it has of those in docs/training.md. It may be a part of `within`."""
        if not (any(v.requires_grad for v in node.outputs) and any(v.requires_grad for v in node.inputs)):
            return self.builder.append(node).outputs
        rule = gradient.find(node.op)
        if not self.is_first_order and rule and not is_built_in(rule):
            return self._on_tape(node, within)
        if self.is_first_order and (foreign := self.claims.gradient(node) or (None if is_built_in(rule) else rule)):
            rule = foreign
        elif (
            is_untyped(node)
            or _is_complex(node)
            or traits.has_sparse_gradient.holds(node.op, node.args)
            or self._eager_saves_more(node)
        ):
            return self._on_tape(node, within)
        elif _saves_exposed_input(node, self.saves, _SAVES_NORMALIZED):
            rule = None
        elif node.op != within and (form := self._training_form(node)) and (results := self._expand(node, form)):
            return results
        if rule is not None and (ignored := self._try(rule, node)) is not None:
            # Detach what gets no gradient, so that none seems to reach the nodes that compute it.
            node = replace_inputs(node, {node.inputs[at]: aten.detach.default(node.inputs[at]) for at in ignored})
            self.rules[node.outputs] = rule
            return self.builder.append(node).outputs
        if isinstance(node.op, Region):
            graph = node.op.graph
            return self._expand(node, lambda *_: inline(graph, node.args)) or ()
        form = None if node.op in traits.differs_from_parts else decomposition.find(node.op)
        return (form and self._expand(node, form)) or self._on_tape(node, within)

    def _training_form(self, node: Node) -> Rule | None:
        return (self.claims.training_form(node) if self.is_first_order else None) or training_form.find(node.op)

    def _eager_saves_more(self, node: Node) -> bool:
        """Whether eager saves what our rule would recompute from an exposed input, such as the mean of one element."""
        is_single = _saves_exposed_input(node, self.saves, "aten.layer_norm") and all(n == 1 for n in node.args[1])
        return is_single or _saves_exposed_input(node, self.saves, _SAVES_BUFFER)

    def _try(self, rule: Rule, node: Node) -> frozenset[int] | None:
        """The positions of the inputs that require grad and get none from the rule. None if the rule declines."""
        numbered = {value: (node.inputs.index(value), value.type) for value in node.inputs}
        args = argument_key(map_values(node.args, numbered.__getitem__))
        key = rule, node.op, args, tuple(output.type for output in node.outputs)
        if key not in self._trials:
            with Builder() as scratch:
                scratch.inputs += (*node.inputs, *node.outputs)
                scratch.reserve(scratch.inputs)
                seeds = tuple(scratch.input(gradient_type(out)) if out.requires_grad else None for out in node.outputs)
                found = apply_rule(rule, node, seeds)
            given = {value for value, _ in found or ()}  # with none at all, the result must still have a history
            ignored = [value for value in numbered if value.requires_grad and given and value not in given]
            self._trials[key] = None if found is None else frozenset(numbered[value][0] for value in ignored)
        return self._trials[key]

    def _expand(self, node: Node, form: Rule) -> Sequence[Value] | None:
        """Lower the nodes that `form` emits for this one. None if it declines, or would lose a gradient."""
        start = len(self.builder.nodes)
        results = expand(node, form)
        parts = self.builder.nodes[start:]
        del self.builder.nodes[start:]
        if results is None or any(
            old.requires_grad and not new.requires_grad for old, new in zip(node.outputs, results, strict=True)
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
        """A tape saves the very tensors that its op gets. So each must be private, unless it is exposed in eager."""
        is_custom = isinstance(node.op, Op) and node.op.is_custom
        if is_custom and any(saved.exposed and saved.exposed.is_written for _, saved in self.saves):
            raise SfericError(f"can't compile a write to an input that {node.op} may then save, at {node.source}")
        if within is None and node.op != apply:
            private = {value for value, saved in self.saves if saved.exposed is None or saved.exposed.is_written}
        else:  # it isn't known what this op saves
            exposed = {value for value, saved in self.saves if saved.exposed and not saved.exposed.is_written}
            private = {value for value in node.inputs + node.outputs if value.is_tensor and value not in exposed}
        node = replace_inputs(node, {value: self.privately(value) for value in node.inputs if value in private})
        unchecked = [v for v, saved in self.saves if v and saved.exposed and not saved.exposed.checks_version]
        node = replace_inputs(node, {v: data_of(v) for v in unchecked if v in node.inputs and not v.requires_grad})
        self.builder.append(taped(node, self.builder))
        return [self.privately(value) if value in private and not node.aliases else value for value in node.outputs]

    def _alias(self, value: Value) -> Value:
        alias = self.builder.value(as_computed(value.type), value.name)
        self.rules[(alias,)] = gradient.rules[prims.reshape.name]
        return self.builder.append(Node(prims.reshape, (value, value.shape), (alias,), aliases=(0,))).output

    def privately(self, value: Value) -> Value:
        if value not in self._private:
            copy = own(value, value.strides)
            self._private[value] = self._private[copy] = copy
            self.rules[(copy,)] = gradient.rules[own.name]
        return self._private[value]


def _reached_by_gradients(graph: Graph) -> set[Value]:
    reached = {output for output in graph.outputs if output.requires_grad}
    for node in reversed(graph.nodes):
        if not reached.isdisjoint(node.outputs):
            reached.update(value for value in node.inputs if value.requires_grad)
    return reached


def _keeping_errors(graph: Graph) -> Graph:
    """Mark as checks the ops that may raise, and whose last reader a decomposition has dropped. Every node stays."""
    kept = eliminate_dead_code(graph, lambda node: may_raise(node, graph.assumptions))
    by_outputs = {node.outputs: node for node in kept.nodes if node.outputs}
    return evolve(graph, nodes=tuple(by_outputs.get(node.outputs, node) for node in graph.nodes))


def _saves_of(node: Node) -> Saves:
    if node.saves or not isinstance(node.op, Region):
        return [(saved.value_in(node), saved) for saved in node.saves or ()]
    inner = node.op.graph
    outer = dict(zip((*inner.inputs, *inner.outputs), (*node.args, *node.outputs), strict=True))
    return [(value and outer.get(value), saved) for part in inner.nodes for value, saved in _saves_of(part)]


def _before_reshapes(saves: Saves, parts: Sequence[Node]) -> Saves:
    """A decomposition may end by reshaping its result. The value before that counts as the saved result too."""
    sources = {part.output: part.args[0] for part in parts if part.op == prims.reshape}
    found = [(sources[value], saved) for value, saved in saves if saved.argument == RESULT and value in sources]
    return [
        (x, evolve(saved, path=(*saved.path, (prims.reshape, (x.shape,))), view_type=x.tensor)) for x, saved in found
    ]


def _checkpoints_as_ops(graph: Graph, eager_ops: dict[int, EagerOp]) -> dict[int, EagerOp]:
    found: dict[int, EagerOp] = {}
    for positions in checkpoints(graph):
        rereads = [at for at in positions if graph.nodes[at].op == reread]
        saves: Saves = [(graph.nodes[at].output, saved) for at in rereads for _, saved in eager_ops[at].saves]
        found.update(dict.fromkeys(positions, EagerOp(positions, saves, is_checkpoint=True)))
    return found


def _saves_exposed_input(node: Node, saves: Saves, packet: str) -> bool:
    """Whether the node is this op on the CPU, and eager saves its first argument, which is exposed."""
    if node.op.packet != packet or node.args[0].device.type != "cpu":
        return False
    return any(value == node.args[0] and saved.exposed for value, saved in saves)


def _is_complex(node: Node) -> bool:
    """Our rules don't conjugate, so complex ops are left to torch."""
    if not isinstance(node.op, Op) or node.op in (own, reread):
        return False
    return any(value.is_tensor and value.dtype.is_complex for value in node.inputs + node.outputs)


def _pairs(args: Sequence[Argument], found: Sequence[Any]) -> Iterator[tuple[Value, Value]]:
    for argument, grad in zip(args, found, strict=False):
        if type(argument) is tuple and grad is not None:
            yield from _pairs(argument, grad)
        elif type(argument) is Value and argument.requires_grad and grad is not None:
            yield argument, grad


def _returns_several(node: Node) -> bool:
    if len(node.outputs) > 1:
        return True
    return isinstance(node.op, Op) and not node.op.is_own and node.op.schema.returns[0].startswith("List")
