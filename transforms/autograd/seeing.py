"""What backward sees of the values of forward, if users write to inputs and outputs in between.

Where eager has saved such a tensor, the op's gradient reads it as it is by then, and so does a checkpoint that runs
again. Every other value stays as forward made it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from attrs import evolve

from sferic.ir.autograd import cached_cast, recall
from sferic.ir.autograd.saves import RESULT, Saved, Shared
from sferic.ir.builder import Builder, as_computed
from sferic.ir.errors import IRError, Undecided
from sferic.ir.graph import Node
from sferic.ir.operators import active_builder, prims
from sferic.ir.ops.memory import follow, view
from sferic.ir.rewriting import replace_inputs
from sferic.ir.values import Value, symbols_in
from sferic.transforms.autograd.costs import is_light, is_reduction
from sferic.transforms.autograd.lowering import Origin

Sight = dict[Value, Value]  # for values of forward, what backward reads in their place


class Sights:
    """Emits into the joint graph. `parts` holds what each node of the lowered graph is there, and `own` each value."""

    def __init__(
        self,
        builder: Builder,
        parts: Sequence[Sequence[Node]],
        own: Callable[[Value], Value],
        tensor_of: Callable[[Shared], Value],
    ) -> None:
        self.builder, self.parts, self.own, self.tensor_of = builder, parts, own, tensor_of
        self.inputs: dict[Shared, Value] = {}
        self.statistics: list[Value] = []  # forward must compute these
        self._sights: dict[Origin, Sight] = {}

    def input(self, shared: Shared) -> Value:
        """The tensor as backward is given it."""
        if shared not in self.inputs:
            tensor = self.tensor_of(shared)
            self.inputs[shared] = self.builder.input(tensor.type, tensor.name)
        return self.inputs[shared]

    def of(self, origin: Origin) -> Sight:
        if origin not in self._sights:
            seen = self._sights[origin] = {}
            for value, saved in origin.saves:
                if value and saved.shared and saved.kind and saved.kind.shape == value.shape:
                    seen[self.own(value)] = view_of(self.input(saved.shared), saved)
            nodes = [node for position in origin.positions for node in self.parts[position]]
            if origin.is_checkpoint:
                self._run_again(nodes, seen)
            elif seen and not origin.saves_parts:
                results = {self.own(value) for value, saved in origin.saves if value and saved.argument == RESULT}
                for node in nodes:
                    if is_light(node) and results.isdisjoint(node.outputs):
                        self._twin(node, seen)
        return self._sights[origin]

    def redirect(self, start: int, origin: Origin, given: Sequence[Value]) -> None:
        """Make the nodes that a rule has emitted from `start` on read what backward sees."""
        seen = self.of(origin)
        if not seen:
            return
        emitted, self.builder.nodes[start:] = self.builder.nodes[start:], []
        has_statistics = not origin.is_checkpoint and any(_may_be_statistic(saved) for _, saved in origin.saves)
        late = set(given)
        for node in emitted:
            if not late.isdisjoint(node.inputs):
                late.update(self.builder.append(replace_inputs(node, seen)).outputs)
                continue
            self.builder.append(node)
            if not (has_statistics and is_reduction(node)):
                self._twin(node, seen)
            elif node.args[0] in seen:  # eager saves a norm's statistics beside its input
                self.statistics.append(node.output)

    def _run_again(self, nodes: Sequence[Node], seen: Sight) -> None:
        """What is drawn at random, or can't be repeated, is saved."""
        for node in nodes:
            node = evolve(node, op=prims.cast) if node.op == cached_cast else node
            if _can_repeat(node) and node.outputs[0] not in seen:
                for value in node.inputs:
                    if value.is_tensor and value not in seen:
                        seen[value] = recall(value)
                self._twin(node, seen)

    def _twin(self, node: Node, seen: Sight) -> None:
        if not seen.keys().isdisjoint(node.inputs) and seen.keys().isdisjoint(node.outputs) and _can_repeat(node):
            outputs = tuple(self.builder.value(output.type, output.name) for output in node.outputs)
            self.builder.append(evolve(replace_inputs(node, seen), outputs=outputs))
            seen.update(zip(node.outputs, outputs, strict=True))


def view_of(tensor: Value, saved: Saved) -> Value:
    """The saved tensor, cut from the shared one."""
    assert saved.kind is not None
    if all(name.startswith("prims.") for name, *_ in saved.path):
        try:
            return follow(tensor, saved.path)
        except (IRError, Undecided):
            pass
    return active_builder().emit_typed(view, (tensor, saved.path), (as_computed(saved.kind),)).output


def _may_be_statistic(saved: Saved) -> bool:
    return saved.argument is None or (saved.argument == RESULT and saved.item > 0)


def _can_repeat(node: Node) -> bool:
    if node.effect or node.op.name.startswith("autograd.") or not all(output.is_tensor for output in node.outputs):
        return False
    return symbols_in(node.outputs) <= symbols_in(node.args)  # or else it finds a size in its data
