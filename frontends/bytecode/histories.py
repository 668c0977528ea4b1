"""What is left of autograd's graph when a call that has gone backward returns.

A loss that it returns still has a history, but a spent one, since backward has freed what was saved. The graph then
returns the bare tensor, and the epilogue gives it such a history (`spent.py`). So a step saves nothing for its caller.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterable
from typing import Any

from attrs import evolve
from torch import Tensor
from torch.autograd.function import FunctionCtx

from sferic.frontends._torch.tensors import leaf_of, view_origin, watch_release, why_node_raises
from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.frontends.bytecode.outside import SideEffect
from sferic.frontends.bytecode.recipes import Recipes
from sferic.frontends.bytecode.spent import find_remnant, with_spent_history
from sferic.frontends.guards.boundary import EpilogueCall, EpilogueResult, GraphOutput, Operand
from sferic.frontends.guards.paths import Constant
from sferic.frontends.recording import Unrecordable
from sferic.frontends.recording.reach import Reach
from sferic.ir._torch import saved_by_function, storage_of
from sferic.ir.builder import Builder
from sferic.ir.graph import Graph
from sferic.ir.operators import aten, scalar
from sferic.ir.ops.autograd import fill_context, observe
from sferic.ir.rewriting import eliminate_dead_code
from sferic.ir.sizes import Size
from sferic.ir.values import Value

_GRAD = vars(Tensor.__base__)["grad"]
_ON_HISTORY = (Tensor.register_hook, Tensor.retain_grad, fill_context)


def sets_gradient(effect: SideEffect) -> bool:
    return getattr(effect.function, "__self__", None) is _GRAD


def _following(node: Any, ends: Collection[Any] = ()) -> list[Any]:
    return [] if node in ends else [each for each, _ in node.next_functions if each is not None]


def _in_postorder(start: Any, done: Collection[Any], ends: Collection[Any] = ()) -> Iterable[Any]:
    """The autograd nodes behind one, each after those that it leads to. The caller adds each to `done`."""
    pending = [start]
    while pending:
        if pending[-1] in done:
            pending.pop()
        elif waiting := [each for each in _following(pending[-1], ends) if each not in done]:
            pending += waiting
        else:
            yield pending.pop()


class LeafSets:
    """The leaves that each real history leads to. Histories share most of their nodes, so each is visited once."""

    def __init__(self, ends: dict[Any, Tensor] | None = None) -> None:
        self.ends = ends or {}  # nodes that count as leaves, with their tensors
        self.tensors: list[Tensor] = []
        self.bits: dict[Any, int] = {}

    def of_node(self, start: Any) -> int:
        for node in _in_postorder(start, self.bits, self.ends):
            if (tensor := self.ends[node] if node in self.ends else leaf_of(node)) is not None:
                self.bits[node] = 1 << len(self.tensors)
                self.tensors.append(tensor)
            else:
                self.bits[node] = functools.reduce(operator.or_, map(self.bits.__getitem__, _following(node)), 0)
        return self.bits[start]

    def leaves(self, tensor: Tensor) -> list[Tensor]:
        if tensor.grad_fn is None:
            return [tensor] * tensor.requires_grad
        bits = self.of_node(tensor.grad_fn)
        return [leaf for at, leaf in enumerate(self.tensors) if bits >> at & 1]


def leaves_behind(roots: Iterable[Tensor]) -> list[Tensor]:
    sets = LeafSets()
    return list({id(leaf): leaf for root in roots for leaf in sets.leaves(root)}.values())


def note_functions(vm: Interpreter, roots: Iterable[Tensor]) -> None:
    """Note before a backward what its nodes won't show afterwards.

    A `Function` that has saved nothing then looks freed, yet can run again. A write to a view looks whole, but can't.
    """
    is_unsaved: dict[Any, bool] = vm.rule_state.setdefault(note_functions, {})
    for node in (node for root in roots if root.grad_fn for node in _in_postorder(root.grad_fn, is_unsaved)):
        is_unsaved[node] = isinstance(node, FunctionCtx) and not why_node_raises(node) and not saved_by_function(node)
        watch_release(node)


def _hooked_edge(alias: Any) -> Any:
    """The edge of the tensor that a hook's alias was taken from, unless a write has since given it another history."""
    return alias.grad_fn.next_functions[0] if alias.grad_fn.name().startswith("ViewBackward") else None


def as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()


class Histories:
    """Settles the histories of the tensors that outlive a call. Make it before the call's effects are described."""

    def __init__(self, vm: Interpreter) -> None:
        self.vm, self.recorder = vm, vm.recorder
        self._tensors: dict[GraphOutput, Tensor] = {}  # the outputs that require grad
        self._errors: dict[GraphOutput, str] = {}  # of those whose history is spent
        self._leaves: list[GraphOutput] = []  # that no live history leads to
        self._on_history: list[SideEffect] = []
        pairs = zip(self.recorder.builder.inputs, vm.outside.inputs, strict=False)
        inputs = [tensor for value, (_, tensor) in pairs if value.requires_grad]
        self._sets = LeafSets({tensor.grad_fn: tensor for tensor in inputs if tensor.grad_fn})
        self._blocked: dict[Any, tuple[int, str]] = {}  # the leaves that a node can't reach without an error, and that
        self._raising: set[Any] = set()
        if self.recorder.goes_backward:
            self._sift_effects()

    def _sift_effects(self) -> None:
        """Only the last value of each `.grad` is kept. A hook or a `ctx` matters only if some history outlives it."""
        outside, kept, written = self.vm.outside, [], set()
        for effect in reversed(outside.effects):
            function, (owner, *_) = effect.function, effect.args or (None,)
            if any(function is each for each in _ON_HISTORY) and id(owner) not in outside.paths:
                self._on_history.insert(0, effect)
            elif not sets_gradient(effect):
                kept.append(effect)
            elif id(owner) not in written:
                written.add(id(owner))
                kept.append(effect)
        outside.effects[:] = reversed(kept)

    def describe(self, recipes: Recipes) -> None:
        """Complete the epilogue, once all else is in it."""
        if not self.recorder.goes_backward:
            return
        tensors = self._tensors = self._with_gradients(recipes)
        errors = {output: self._error_of(tensor) for output, tensor in tensors.items() if tensor.grad_fn}
        live = [tensors[output] for output, error in errors.items() if error is None]
        written = [tensor for at in self.recorder.written if (tensor := self.vm.outside.inputs[at][1]).grad_fn]
        if any(map(self._error_of, written)):  # only the graph can extend an input's history, and it frees nothing
            raise self._freed_in_part()
        # The write has replaced the input's old history, to which a stand-in could then have no edge.
        behind_spent = (x for out, error in errors.items() if error for x in self._sets.leaves(tensors[out]))
        if written and not all(map(self.recorder.knows, behind_spent)):
            raise self._freed_in_part()
        live += written
        if live and self._would_see_write(live):
            raise self._make_opaque("it keeps a history that would see a write that came after the forward")
        spent = {(x.grad_fn, x.output_nr): x for output, x in tensors.items() if errors.get(output)}
        for function, (owner, *rest), _ in self._on_history:
            if not (isinstance(owner, Tensor) and owner.grad_fn and self._error_of(owner)):
                if live:
                    recipes.step(function, owner, *rest)
            elif function is Tensor.register_hook and (edge := _hooked_edge(owner)) in spent:
                recipes.step(function, spent[edge], *rest)  # a gradient can still be taken by a spent result
        in_use = {id(leaf) for tensor in live for leaf in self._sets.leaves(tensor)}
        self._leaves = [out for out, tensor in tensors.items() if out not in errors and id(tensor) not in in_use]
        self._errors = {output: error for output, error in errors.items() if error}

    def _with_gradients(self, recipes: Recipes) -> dict[GraphOutput, Tensor]:
        """The outputs that require grad. Those that hold a gradient are given it."""
        found: dict[GraphOutput, Tensor] = {}
        while new := {
            output: tensor
            for output, tensor in recipes.made.values()
            if type(output) is GraphOutput and output not in found and getattr(tensor, "requires_grad", False)
        }:
            found |= new
            for tensor in new.values():
                if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None:
                    recipes.step(setattr, tensor, "grad", tensor.grad)
        return found

    def _error_of(self, tensor: Tensor) -> str | None:
        """What any backward from the tensor would raise. None if no backward would."""
        sets, blocked, is_unsaved = self._sets, self._blocked, self.vm.rule_state.get(note_functions, {})
        leaves = sets.of_node(tensor.grad_fn)
        for node in _in_postorder(tensor.grad_fn, blocked, sets.ends):
            behind = [blocked[each] for each in _following(node, sets.ends)]
            with self.recorder.paused():
                error = None if node in sets.ends or is_unsaved.get(node) else why_node_raises(node)
            self._raising.update([node] if error else ())
            if error:
                blocked[node] = sets.bits[node], error
            else:
                bits = functools.reduce(operator.or_, (bits for bits, _ in behind), 0)
                blocked[node] = bits, next((error for _, error in behind if error), "")
        bits, error = blocked[tensor.grad_fn]
        if error and bits != leaves:
            raise self._freed_in_part()
        return error or None

    def _would_see_write(self, live: list[Tensor]) -> bool:
        """Expanding a backward loses what its ops have saved, so the caller's backward would read the old values."""
        builder = self.recorder.builder
        pairs = zip(builder.inputs, self.vm.outside.inputs, strict=False)
        storages = {value: storage_of(real) for value, (_, real) in pairs if value.is_tensor}
        return Reach(builder.nodes, self.recorder.value(live) or ()).within_backwards().sees_later_write(storages)

    def _freed_in_part(self) -> Unrecordable:
        return self._make_opaque("it keeps a tensor whose history a backward has freed only in part")

    def _make_opaque(self, reason: str) -> Unrecordable:
        if self.vm.plan:
            self.vm.plan.why_backward_is_opaque = reason
        return Unrecordable(reason)

    def settle(self, graph: Graph, recipes: Recipes, result: Operand) -> tuple[Graph, Operand]:
        """Have the epilogue stand in for histories. Gives the graph without those, and the result's new operand."""
        if not (self._leaves or self._errors or any(node.op == observe for node in graph.nodes)):
            return graph, result
        calls = {output: EpilogueCall(as_leaf, (output,)) for output in self._leaves}
        extra: dict[Value | Size, GraphOutput] = {}  # the outputs that only remnants need
        behind = self._outputs_behind() if self._errors else {}
        order = {node: at for at, node in enumerate(behind)}
        for output in sorted(self._errors, key=lambda output: order[self._tensors[output].grad_fn]):
            calls[output] = self._spent(graph, output, *behind[self._tensors[output].grad_fn], extra)
        live = set(range(len(graph.outputs))) - {output.position for output in calls}
        with Builder.like(graph) as builder:
            builder.nodes += graph.nodes
            operands = [each if isinstance(each, Value) else scalar.int(each) for each in extra]
            outputs = [
                aten.detach.default(value) if value.requires_grad and at not in live else value
                for at, value in enumerate((*graph.outputs, *operands))
            ]
        graph = eliminate_dead_code(builder.finish(outputs), only=lambda node: node.op == observe)
        return graph, _prepend(recipes, calls, result)

    def _outputs_behind(self) -> dict[Any, tuple[frozenset[GraphOutput], frozenset[GraphOutput]]]:
        """For each node, in postorder: the nearest outputs in its history, and those on the way to which one raises."""
        at_edge = {(x.grad_fn, x.output_nr): output for output, x in self._tensors.items() if x.grad_fn}
        found: dict[Any, tuple[frozenset[GraphOutput], frozenset[GraphOutput]]] = {}
        for node in self._blocked:
            near = blocked = frozenset[GraphOutput]()
            for edge in () if node in self._sets.ends else node.next_functions:
                if edge in at_edge:
                    near |= {at_edge[edge]}
                elif edge[0] is not None:
                    near, blocked = near | found[edge[0]][0], blocked | found[edge[0]][1]
            found[node] = near, near if node in self._raising else blocked
        return found

    def _spent(
        self,
        graph: Graph,
        output: GraphOutput,
        near: frozenset[GraphOutput],
        blocked: frozenset[GraphOutput],
        extra: dict[Value | Size, GraphOutput],
    ) -> EpilogueCall:
        tensor, remnant = self._tensors[output], None
        ends = [each for each in self._tensors if each in near and each not in blocked]
        if ends:
            values = {each: graph.outputs[each.position] for each in self._tensors}
            others = [value for each, value in values.items() if each is not output and each not in ends]
            if (remnant := find_remnant(graph, values[output], [values[end] for end in ends], others)) is None:
                raise self._freed_in_part()
        operands = [
            extra.setdefault(value, GraphOutput(len(graph.outputs) + len(extra)))
            for value in (remnant.operands if remnant else ())
        ]
        leaves = self._sets.leaves(tensor)
        own = {id(leaf) for leaf in leaves}
        beyond = [each for each, kept in self._tensors.items() if each in blocked or id(kept) in own]
        constants = map(Constant, (self._errors[output], remnant, tensor.retains_grad, view_origin(tensor)))
        rest = *ends, *operands, *beyond, *filter(None, map(self.vm.outside.operand, leaves))
        return EpilogueCall(with_spent_history, (output, *constants, *rest))


def _prepend(recipes: Recipes, calls: dict[GraphOutput, EpilogueCall], result: Operand) -> Operand:
    """Begin the epilogue with these calls, whose results then stand for the outputs."""
    made = {output: EpilogueResult(at) for at, output in enumerate(calls)}

    def moved(operand: Operand) -> Operand:
        if type(operand) is EpilogueResult:
            return EpilogueResult(operand.position + len(calls))
        return made.get(operand, operand) if type(operand) is GraphOutput else operand

    first = [evolve(call, args=(output, *map(moved, call.args[1:]))) for output, call in calls.items()]
    recipes.steps[:] = [*first, *(evolve(step, args=tuple(map(moved, step.args))) for step in recipes.steps)]
    return moved(result)
