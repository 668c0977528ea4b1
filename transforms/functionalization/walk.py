"""The walk over a captured graph that replaces each write by a new value."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from attrs import evolve

from sferic.ir.autograd.saves import saves_of_applied, saves_of_item
from sferic.ir.builder import Builder, as_computed
from sferic.ir.facts import assuming
from sferic.ir.graph import Graph, Node, Region
from sferic.ir.inference import writes_of
from sferic.ir.memory import apply, depends_on_layout, own, unversioned, written_inputs
from sferic.ir.operators import Op, aten
from sferic.ir.rewriting import inline, rewrite
from sferic.ir.values import Value, map_values, values_in
from sferic.transforms.functionalization.aliases import Memory
from sferic.transforms.functionalization.escapes import emit_tail
from sferic.transforms.functionalization.twins import pure_results, same_shape, unrolled

# A pure graph promises no layout, and these would fail on the wrong one.
_STRICT_VIEWS = frozenset({"aten.view.default", "aten._unsafe_view.default", "aten.view_as.default"})
_DETACHING = frozenset({"aten.detach.default", unversioned.name})


def functionalize(graph: Graph, overlaps: Collection[Sequence[int]] = ()) -> Graph:
    """A pure core, then a tail that writes inputs back and rebuilds the outputs that are views.

    `overlaps` holds the groups of input positions that share memory.
    """
    graph = _opened(graph)
    walk = _Walk(graph, overlaps)
    with walk.builder, assuming(graph.assumptions):
        walk.protect_saved_inputs()
        walk.run()
        return walk.builder.finish(emit_tail(walk.memory, graph))


class _Walk:
    def __init__(self, graph: Graph, overlaps: Collection[Sequence[int]]) -> None:
        self.graph = graph
        self.builder = Builder.like(graph)
        self.memory = Memory(self.builder)
        for value in graph.inputs:
            self.memory.alias(value).storage.input = value
        for group in overlaps:
            members = [self.memory.alias(graph.inputs[at]) for at in group]
            for member in members:
                member.storage.overlaps += [other for other in members if other is not member]

    def protect_saved_inputs(self) -> None:
        """The tail writes last, when backward may have saved an input's old numbers. So the core reads a copy."""
        targets = written_inputs(self.graph)
        read = (value for node in self.graph.nodes if node.op.name not in _DETACHING for value in node.inputs)
        if targets and any(value.requires_grad for value in read):
            for alias in map(self.memory.alias, self.graph.inputs):
                if alias.recorded in targets or any(other.recorded in targets for other in alias.storage.overlaps):
                    alias.value = own(alias.value, alias.value.strides)

    def run(self) -> None:
        has_data = any(node.op.name == unversioned.name for node in self.graph.nodes)
        for node in self.graph.nodes:
            self.builder.source = node.source
            if "._foreach_" in node.op.name and (calls := unrolled(node)):
                self.foreach(node, [Node(op, args, (), node.source, writes=writes_of(op)) for op, args in calls])
            elif node.writes:
                self.mutation(node)
            elif node.aliases:
                self.view(node)
            else:
                self.builder.append(self.refreshed(node))
            if has_data and (node.writes or not node.aliases) and any(out.requires_grad for out in node.outputs):
                for value in node.inputs + node.outputs:
                    self.memory.alias(value).storage.saved = True

    def refreshed(self, node: Node) -> Node:
        """The node, reading what its arguments hold now."""
        read = self.memory.read
        if node.op.name in _STRICT_VIEWS:
            args = (read(node.args[0]), node.output.shape)
            return Node(aten.reshape.default, args, node.outputs, node.source, aliases=node.aliases)
        if all(read(value) is value for value in node.inputs):
            return node
        return evolve(node, args=map_values(node.args, self.read_in_layout if depends_on_layout(node) else read))

    def read_in_layout(self, value: Value) -> Value:
        return self.memory.in_eager_layout(self.memory.read(value), value)

    def view(self, node: Node) -> None:
        memory = self.memory
        if set(node.aliases) != {0} or type(node.args[0]) is not Value:
            memory.refuse(f"{node.op}, whose results share memory with more than its first argument")
        parent = memory.alias(node.args[0])
        if node.op.name in _DETACHING:
            alias = memory.derive(node.output, memory.untracked(memory.current(parent)), parent, None)
            alias.is_data = node.op == unversioned
            return
        node = self.refreshed(node)
        aliases = [memory.derive(output, output, parent, node) for output in node.outputs]
        if aliases[0].is_strided:
            aliases[0].value = memory.cut_again(aliases[0])
        else:
            self.builder.append(node)

    def foreach(self, node: Node, calls: list[Node]) -> None:
        for at, call in enumerate(calls):
            call = evolve(call, saves=saves_of_item(node, at))
            if node.writes:
                self.mutation(call)
                if node.outputs:
                    self.memory.aliases[node.outputs[at]] = self.memory.alias(call.args[0])
            else:
                self.builder.append(self.refreshed(evolve(call, outputs=(node.outputs[at],))))

    def mutation(self, node: Node) -> None:
        memory = self.memory
        assert isinstance(node.op, Op)
        if not node.op.is_own and torch.Tag.inplace_view in node.op.overload.tags:
            memory.refuse(f"{node.op}, which changes a tensor's shape or storage in place")
        if node.op.name.startswith("c10d.recv"):  # `apply` would wait for it, perhaps before the matching send
            memory.refuse("a write by a point-to-point receive")
        targets = values_in(node.args[at] for at in node.writes)
        returned = _returned_targets(node)
        if not self.is_copy_onto_itself(node):
            self.write(node, node.op, targets, returned)
        for output, target in returned.items():
            memory.aliases[output] = memory.alias(target)

    def is_copy_onto_itself(self, node: Node) -> bool:
        """Python's `x[i] += y` ends with `x[i] = x[i]`."""
        if node.op.name != "aten.copy_.default" or type(node.args[1]) is not Value:
            return False
        target, source = map(self.memory.alias, node.args[:2])
        return target.storage.written and self.memory.is_same_view(target, source)

    def write(self, node: Node, op: Op, targets: list[Value], returned: dict[Value, Value]) -> None:
        memory = self.memory
        # Torch advances no version for a write that its own schema leaves out, such as to running statistics.
        counted = op.namespace not in ("aten", "c10d") or bool(writes_of(op))
        if op.namespace != "aten" and any(t.requires_grad and memory.alias(t).storage.input for t in targets):
            memory.refuse(f"a write by {op}, which autograd doesn't see, to an input that requires grad")
        finals = {target: output for output, target in returned.items()}
        kept = [at for at, output in enumerate(node.outputs) if output not in returned]
        args = self.refreshed(node).args
        start = len(self.builder.nodes)
        results = pure_results(op, args, node.effect)
        if node.saves and len(self.builder.nodes) > start:  # the pure op comes first, and takes the same arguments
            self.builder.nodes[start] = evolve(self.builder.nodes[start], saves=node.saves)
        if results is None or len(results) != len(kept) + len(targets):
            results = self.on_copies(node, kept, [finals.get(target, target) for target in targets])
        for at, result in zip(kept, results, strict=False):
            memory.define(node.outputs[at], result)
        for target, result in zip(targets, results[len(kept) :], strict=True):
            alias, final = memory.alias(target), finals.get(target, target)
            if same_shape(final, target):
                memory.write(alias, result, counted)
            elif alias.parent is None and alias.storage.input is None and target.tensor.numel == 0:
                memory.aliases[target] = memory.define(final, result)
            else:
                memory.refuse("an `out=` that resizes an input, a view or a tensor that isn't empty")

    def on_copies(self, node: Node, kept: list[int], finals: list[Value]) -> tuple[Value, ...]:
        args = (node.op.name, node.writes, tuple(kept), *map_values(node.args, self.read_in_layout))
        changed = [self.builder.value(as_computed(final.type), final.name) for final in finals]
        outputs = (*[node.outputs[at] for at in kept], *changed)
        saves = saves_of_applied(node, len(args) - len(node.args))
        return self.builder.append(Node(apply, args, outputs, node.source, node.effect, saves=saves)).outputs


def _opened(graph: Graph) -> Graph:
    """The graph with those regions inlined that hide a view or a write."""

    def rule(node: Node) -> tuple[Value, ...] | None:
        if not isinstance(node.op, Region):
            return None
        inner = node.op.graph
        distinct = len({*inner.inputs, *inner.outputs}) == len(inner.inputs) + len(inner.outputs)
        if distinct and not any(part.writes or part.aliases for part in inner.walk()):
            return None
        return inline(_opened(inner), node.args)

    return rewrite(graph, rule) if any(isinstance(node.op, Region) for node in graph.nodes) else graph


def _returned_targets(node: Node) -> dict[Value, Value]:
    """The outputs that are just the tensors written to, each with that tensor."""
    # By value, not by position: in `maximum(a, b, out=a)` the output may be said to alias either place.
    written = [node.args[at] for at in node.writes]
    lists = {argument: iter(argument) for argument in written if type(argument) is tuple}
    shared = {out: node.args[at] for out, at in zip(node.outputs, node.aliases, strict=False) if at is not None}
    return {out: next(lists[it]) if it in lists else it for out, it in shared.items() if it in written}
