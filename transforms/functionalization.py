"""The `functionalize` pass, which replaces each write in a captured graph by a new value.

An in-place op becomes its out-of-place form, and `aliases.py` carries the result to the tensors that share the memory.
`write_back.py` ends the graph with the writes and views that the caller must see.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from attrs import evolve

from sferic.ir import traits
from sferic.ir.builder import Builder, bind, choose
from sferic.ir.definitions import type_rule
from sferic.ir.errors import IRError
from sferic.ir.facts import assuming, known_at_least, known_equal
from sferic.ir.graph import Effect, Graph, Node
from sferic.ir.inference import out_of_place, without_out, writes_of
from sferic.ir.operators import Op, active_builder, aten, prims
from sferic.ir.ops.autograd import begin_checkpoint, end_checkpoint, grad_via, leaf, with_data
from sferic.ir.ops.memory import apply, depends_on_layout, own, unversioned, update
from sferic.ir.regions import Region
from sferic.ir.rewriting import as_tuple, inline, rewrite
from sferic.ir.saves import saves_of_applied, saves_of_item
from sferic.ir.storage import returns_history, written_inputs
from sferic.ir.values import Argument, Value, map_values, values_in
from sferic.transforms import fused_optimizers
from sferic.transforms.aliases import FREED_WITH_WRITE, AliasTable
from sferic.transforms.write_back import emit_write_back


def functionalize(graph: Graph, overlaps: Collection[Sequence[int]] = ()) -> Graph:
    """The graph as a pure core followed by its write-back.

    `overlaps` holds the groups of input positions that share memory.
    """
    graph = _inline_impure_regions(graph)
    state = _Functionalizer(graph, overlaps)
    with state.builder, assuming(graph.assumptions):
        state.protect_saved_inputs()
        state.run()
        return state.builder.finish(emit_write_back(state.table, graph))


class _Functionalizer:
    def __init__(self, graph: Graph, overlaps: Collection[Sequence[int]]) -> None:
        self.graph = graph
        self.builder = Builder.like(graph)
        self.table = AliasTable(self.builder)
        self.saves = returns_history(graph)  # or no backward comes after the call, to read what it has written over
        for value in graph.inputs:
            self.table.alias(value).storage.input = value
        for group in overlaps:
            members = [self.table.alias(graph.inputs[at]) for at in group]
            for member in members:
                member.storage.overlaps += [other for other in members if other is not member]

    def protect_saved_inputs(self) -> None:
        """Give the core a copy of each written input, or the write-back would overwrite what backward has saved."""
        targets = written_inputs(self.graph)
        read = (value for node in self.graph.nodes if node.op not in traits.detaches for value in node.inputs)
        if self.saves and targets and any(value.requires_grad for value in read):
            for alias in map(self.table.alias, self.graph.inputs):
                if alias.recorded in targets or any(other.recorded in targets for other in alias.storage.overlaps):
                    alias.value = own(alias.value, alias.value.strides)

    def run(self) -> None:
        has_data = self.saves and any(node.op.name == unversioned.name for node in self.graph.nodes)
        checkpoints = 0
        for node in self.graph.nodes:
            self.builder.source = node.source
            checkpoints += (node.op == begin_checkpoint) - (node.op == end_checkpoint)
            if node.op in traits.maps_over_lists and (calls := _unroll_foreach(node)):
                self.foreach(node, [Node(op, args, (), node.source, writes=writes_of(op)) for op, args in calls])
            elif fused_optimizers.is_fused_step(node):
                for target, new in fused_optimizers.updates(node, self.table.read):
                    self.table.write(self.table.alias(target), new, bumps_version=False)
            elif node.writes:
                self.mutation(node)
            elif node.op == leaf:
                self.leaf(node)
            elif node.aliases:
                self.view(node)
            else:
                self.builder.append(self.with_current_args(node))
            may_save = node.op != grad_via and (node.writes or not node.aliases)
            if has_data and may_save and any(out.requires_grad for out in node.outputs):
                # A checkpoint runs again in backward, and so reads all its arguments then.
                saved = None if node.saves is None or checkpoints else _saved_outside_inputs(node)
                for value in node.inputs + node.outputs if saved is None else filter(None, saved):
                    self.table.alias(value).storage.saved = True

    def with_current_args(self, node: Node) -> Node:
        """The node, with each argument replaced by its current value."""
        read = self.table.read
        if node.op in traits.needs_viewable:  # a pure graph promises no layout
            args = (read(node.args[0]), node.output.shape)
            return Node(aten.reshape.default, args, node.outputs, node.source, aliases=node.aliases)
        if all(read(value) is value for value in node.inputs):
            return node
        return evolve(node, args=map_values(node.args, self.read_in_layout if depends_on_layout(node) else read))

    def read_in_layout(self, value: Value) -> Value:
        return self.table.in_eager_layout(self.table.read(value), value)

    def view(self, node: Node) -> None:
        table = self.table
        if set(node.aliases) != {0} or type(node.args[0]) is not Value:
            table.refuse(f"{node.op}, whose results share memory with more than its first argument")
        parent = table.alias(node.args[0])
        if node.op in traits.detaches:
            alias = table.derive(node.output, table.untracked(table.current(parent)), parent, None)
            alias.is_data = node.op == unversioned
            return
        if node.op == with_data:
            history = table.read(node.args[1]) if node.output.requires_grad else None
            value = table.with_history(table.untracked(table.current(parent)), history)
            table.derive(node.output, value, parent, None).history = history
            return
        node = self.with_current_args(node)
        aliases = [table.derive(output, output, parent, node) for output in node.outputs]
        if aliases[0].is_strided:
            aliases[0].value = table.regenerate(aliases[0])
        else:
            self.builder.append(node)

    def leaf(self, node: Node) -> None:
        """A new history in the same memory."""
        self.builder.append(evolve(self.with_current_args(node), aliases=(0,)))
        self.table.derive(node.output, node.output, self.table.alias(node.args[0]), None).history = node.output

    def foreach(self, node: Node, calls: list[Node]) -> None:
        for at, call in enumerate(calls):
            call = evolve(call, saves=saves_of_item(node, at))
            if node.writes:
                self.mutation(call)
                if node.outputs:
                    self.table.aliases[node.outputs[at]] = self.table.alias(call.args[0])
            else:
                self.builder.append(self.with_current_args(evolve(call, outputs=(node.outputs[at],))))

    def mutation(self, node: Node) -> None:
        table = self.table
        assert isinstance(node.op, Op)
        if node.op in traits.changes_metadata:
            table.refuse(f"{node.op}, which changes a tensor's shape or storage in place")
        if node.op in traits.receives:  # `apply` would wait for it, perhaps before the matching send
            table.refuse("a write by a point-to-point receive")
        targets = values_in(node.args[at] for at in node.writes)
        returned = _returned_targets(node)
        if not self.is_copy_onto_itself(node):
            self.write(node, node.op, targets, returned)
        for output, target in returned.items():
            table.aliases[output] = table.alias(target)

    def is_copy_onto_itself(self, node: Node) -> bool:
        """Python's `x[i] += y` ends with `x[i] = x[i]`."""
        if node.op.name != "aten.copy_.default" or type(node.args[1]) is not Value:
            return False
        target, source = map(self.table.alias, node.args[:2])
        return target.storage.written and self.table.is_same_view(target, source)

    def write(self, node: Node, op: Op, targets: list[Value], returned: dict[Value, Value]) -> None:
        """Compute what the node writes into `targets`, and record that as their new contents."""
        table = self.table
        # Torch advances no version for a write that its own schema leaves out, such as to running statistics.
        bumps_version = op.namespace not in ("aten", "c10d") or bool(writes_of(op))
        if op.namespace != "aten" and any(t.requires_grad and table.alias(t).storage.input for t in targets):
            table.refuse(f"a write by {op}, which autograd doesn't see, to an input that requires grad")
        finals = {target: output for output, target in returned.items()}
        kept = [at for at, output in enumerate(node.outputs) if output not in returned]
        args = self.with_current_args(node).args
        start = len(self.builder.nodes)
        results = _emit_out_of_place(op, args, node.effect)
        saves = node.saves
        if saves == () and any(table.alias(target).view_node for target in targets):
            saves = FREED_WITH_WRITE
        # The pure op comes first, and takes the same arguments.
        if saves is not None and len(self.builder.nodes) > start:
            self.builder.nodes[start] = evolve(self.builder.nodes[start], saves=saves)
        if results is None or len(results) != len(kept) + len(targets):
            results = self.on_copies(node, kept, [finals.get(target, target) for target in targets])
        for at, result in zip(kept, results, strict=False):
            table.define(node.outputs[at], result)
        for target, result in zip(targets, results[len(kept) :], strict=True):
            alias, final = table.alias(target), finals.get(target, target)
            if _same_shape(final, target):
                table.write(alias, result, bumps_version)
            elif alias.parent is None and alias.storage.input is None and target.tensor.numel == 0:
                table.aliases[target] = table.define(final, result)
            else:
                table.refuse("an `out=` that resizes an input, a view or a tensor that isn't empty")

    def on_copies(self, node: Node, kept: list[int], finals: list[Value]) -> tuple[Value, ...]:
        """Run an op that has no out-of-place form on copies of the tensors that it writes to."""
        args = (node.op, node.writes, tuple(kept), *map_values(node.args, self.read_in_layout))
        kinds = [evolve(final.tensor, static=False) for final in finals]
        # A `_foreach_` op has no result to show which targets it has given a history.
        if node.op.name.startswith("aten.") and not node.outputs:
            kinds = [evolve(kind, requires_grad=_is_tracked_at(node, item)) for item, kind in enumerate(kinds)]
        changed = [self.builder.value(kind, final.name) for kind, final in zip(kinds, finals, strict=True)]
        outputs = (*[node.outputs[at] for at in kept], *changed)
        saves = saves_of_applied(node, len(args) - len(node.args))
        return self.builder.append(Node(apply, args, outputs, node.source, node.effect, saves=saves)).outputs


def _is_tracked_at(node: Node, item: int) -> bool:
    """Whether an operand of one item of a `_foreach_` op requires grad."""
    operands = (argument[item : item + 1] if type(argument) is tuple else argument for argument in node.args)
    return any(value.requires_grad for value in values_in(operands))


def _saved_outside_inputs(node: Node) -> list[Value | None]:
    """Backward reads an exposed input as it is by then, so a later write to one does no harm."""
    return [each.value_in(node) for each in node.saves or () if not each.exposed or each.exposed.is_output]


def _inline_impure_regions(graph: Graph) -> Graph:
    """Inline the regions that hide a view or a write."""

    def rule(node: Node) -> tuple[Value, ...] | None:
        if not isinstance(node.op, Region):
            return None
        inner = node.op.graph
        distinct = len({*inner.inputs, *inner.outputs}) == len(inner.inputs) + len(inner.outputs)
        if distinct and not any(part.writes or part.aliases for part in inner.walk()):
            return None
        return inline(_inline_impure_regions(inner), node.args)

    return rewrite(graph, rule) if any(isinstance(node.op, Region) for node in graph.nodes) else graph


def _returned_targets(node: Node) -> dict[Value, Value]:
    """The outputs that are just the tensors written to, each with that tensor."""
    # By value, not by position: in `maximum(a, b, out=a)` the output may be said to alias either place.
    written = [node.args[at] for at in node.writes]
    lists = {argument: iter(argument) for argument in written if type(argument) is tuple}
    shared = {out: node.args[at] for out, at in zip(node.outputs, node.aliases, strict=False) if at is not None}
    return {out: next(lists[it]) if it in lists else it for out, it in shared.items() if it in written}


# Out-of-place forms.


def _unroll_foreach(node: Node) -> list[tuple[Op, tuple[Argument, ...]]] | None:
    """A `_foreach_` op as one ordinary op for each tensor, if it has that form."""
    name = node.op.packet.removeprefix("aten._foreach_")
    if node.op.name.endswith("out"):
        return None
    name = name.replace("maximum", "clamp_min").replace("minimum", "clamp_max")  # as torch does
    count = len(next(argument for argument in node.args if type(argument) is tuple))
    rows = [tuple([a[at] if type(a) is tuple else a for a in node.args]) for at in range(count)]
    try:
        return [(op := choose(f"aten.{name}", row, {}), bind(op, row, {})) for row in rows]
    except IRError:
        return None


def _emit_out_of_place(op: Op, args: tuple[Argument, ...], effect: Effect) -> tuple[Value, ...] | None:
    """Emit an op's out-of-place form, if it has one. Gives the op's other results, then the values that it writes."""
    builder = active_builder()
    start = len(builder.nodes)
    try:
        if rule := _OUT_OF_PLACE_RULES.get(op.packet):
            results = rule(*args)
        elif effect or op.namespace != "aten":
            results = None
        else:
            results = _emit_without_out(op, args) if op.schema.is_out else _emit_without_write(op, args)
    except IRError:
        results = None
    if results is None:
        del builder.nodes[start:]
        return None
    return as_tuple(results)


def _emit_without_write(op: Op, args: tuple[Argument, ...]) -> Value | None:
    pure = out_of_place(op)
    if pure is None or type_rule.find(pure) is None or writes_of(op) != (0,) or type(args[0]) is not Value:
        return None
    return _cast_like(pure(*args), args[0])


def _emit_without_out(op: Op, args: tuple[Argument, ...]) -> tuple[Value, ...] | None:
    pure, writes = without_out(op), writes_of(op)
    if pure is None or type_rule.find(pure) is None or any(type(args[at]) is not Value for at in writes):
        return None
    results = as_tuple(pure(*[argument for at, argument in enumerate(args) if at not in writes]))
    # Some ops compute in the dtype of `out`, so a cast afterwards would round differently.
    return results if [result.dtype for result in results] == [args[at].dtype for at in writes] else None


def _same_shape(left: Value, right: Value) -> bool:
    return left.shape == right.shape or (left.ndim == right.ndim and all(map(known_equal, left.shape, right.shape)))


def _cast_like(value: Value, target: Value) -> Value:
    return value if value.dtype == target.dtype else aten.to.dtype(value, target.dtype)


def _replacing(target: Value, value: Value) -> Value:
    """`value`, in place of all of `target`. As in eager, the old contents get a gradient of zeros, not None."""
    if target.requires_grad:
        return update(target, value, ())  # type: ignore[no-any-return]
    return prims.reshape(value, value.shape) if value.requires_grad else value  # a history of its own


def _copy(target: Value, source: Any, non_blocking: bool = False) -> Value | None:
    if not (isinstance(source, Value) and source.is_tensor):
        return _replacing(target, aten.full(target.shape, source, dtype=target.dtype, device=target.device))
    if source.device != target.device or source.ndim > target.ndim:
        return None
    value = _cast_like(source, target)
    return _replacing(target, value if _same_shape(value, target) else prims.broadcast(value, target.shape))


def _dropout(x: Value, probability: Any, training: bool) -> Value | None:
    # On a GPU the two forms draw different numbers.
    return aten.dropout(x, probability, training) if x.device.type == "cpu" else None


def _batch_norm(
    x: Value, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: Any, eps: Any, *_: bool
) -> Sequence[Value] | None:
    """The result, and both running statistics, which follow from those of the batch."""
    if not training or None in (mean, variance) or mean.dtype not in (torch.float32, torch.float64):
        return None
    if not known_at_least(x.tensor.numel, 1):
        return None  # an empty batch leaves the statistics as they are
    results = aten._native_batch_norm_legit_functional(x, weight, bias, mean, variance, True, momentum, eps)
    return results[0], *map(aten.detach, results[3:])


_OUT_OF_PLACE_RULES: dict[str, Callable[..., Value | Sequence[Value] | None]] = {
    "aten.copy_": _copy,
    "aten.fill_": _copy,
    "aten.zero_": lambda target: _copy(target, 0),
    "aten.dropout_": _dropout,
    "aten.batch_norm": _batch_norm,
}
