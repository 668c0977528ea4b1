"""Recording a backward that the call itself runs.

Torch's engine runs it, with the recorder paused, so the call that traces has eager's gradients and errors. Whenever the
engine calls Python code, such as a hook or a `Function`'s backward, that code is interpreted and recorded. So is the
writing of each `.grad`. The graph only notes where gradients cross between the two: see `ir/ops/backward.py`.
"""

from __future__ import annotations

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from attrs import evolve
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from sferic.frontends._torch.state import function_modes
from sferic.frontends._torch.tensors import ACCUMULATION_HOOKS, TENSOR_HOOKS
from sferic.frontends.bytecode.histories import LeafSets, note_functions
from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.frontends.bytecode.protocols import attributes
from sferic.frontends.bytecode.subclass_gradients import EngineWatch, as_accumulated, saves_wrappers
from sferic.frontends.guards.boundary import GuardKind
from sferic.frontends.guards.paths import Attribute
from sferic.frontends.recording.building import Unrecordable
from sferic.frontends.recording.formulas import EagerBackward
from sferic.frontends.recording.types import require_plain, require_resolved
from sferic.frontends.recording.wrappers import is_wrapper_subclass
from sferic.ir._torch import storage_of
from sferic.ir.graph import Node
from sferic.ir.operators import Op, aten
from sferic.ir.ops import backward as ops
from sferic.ir.ops.autograd import CustomContext, backward_of
from sferic.ir.types import ObjectType, TensorType, dense_strides
from sferic.ir.values import Argument, Value, values_in


class Edge(NamedTuple):
    """An edge in the graph, and the tensor whose gradient gathers there."""

    value: Value
    tensor: Value


class Backwards:
    """What the backwards of one recording share."""

    def __init__(self) -> None:
        self.running: list[RecordedBackward] = []  # a hook or a `Function` may start another
        self.retained: dict[int, Tensor] = {}  # the tensors that keep their gradient, though they are no leaves
        self.had_hooks: dict[int, bool] = {}  # at entry, for each input on which the call has hung one

    @staticmethod
    def of(vm: Interpreter) -> Backwards:
        found: Backwards = vm.rule_state.setdefault(Backwards, Backwards())
        return found


class _Callback:
    """Python code that torch's engine calls. It outlives the recording, and so holds that weakly."""

    def __init__(self, vm: Interpreter) -> None:
        self._backwards = weakref.ref(Backwards.of(vm))

    def running(self) -> RecordedBackward | None:
        backwards = self._backwards()
        return backwards.running[-1] if backwards and backwards.running else None


class TracedHook(_Callback):
    """What hangs on a real tensor in place of the user's hook."""

    def __init__(self, vm: Interpreter, hook: Callable[..., Any], edge: Edge | None) -> None:
        super().__init__(vm)
        self.hook, self.edge = hook, edge
        self.__name__ = getattr(hook, "__name__", "hook")  # for torch's errors

    def __call__(self, grad: Tensor | None) -> Any:
        running = self.running()
        return running.call_hook(self.hook, self.edge, grad) if running and self.edge else self.hook(grad)


class TracedBackward(_Callback):
    """What a real node calls in place of the backward of the user's `Function`."""

    node: Node | None = None  # in the graph

    def __call__(self, function: Any, context: CustomContext, grads: Sequence[Tensor | None]) -> Any:
        if self.node and (running := self.running()):
            return running.call_function(self.node, function, context, grads)
        return backward_of(function, context, grads)


def edge_of(vm: Interpreter, tensor: Tensor) -> Edge | None:
    value = vm.recorder.value(tensor)
    return value and Edge(_add(vm, ops.edge, value), value)


def hooks_of(vm: Interpreter, tensor: Tensor, name: str) -> list[Any]:
    """The hooks of one kind that hang on an input."""
    if name == TENSOR_HOOKS and id(tensor) in Backwards.of(vm).had_hooks:  # all are the call's own
        vm.outside.guard(GuardKind.TRUTH, Attribute(vm.outside.paths[id(tensor)], name), False)
        return list(getattr(tensor, name).values())
    hooks = vm.outside.attribute(tensor, name) if vm.recorder.is_input(tensor) else None
    return [] if hooks is None else list(vm.containers.read_all(hooks).values())


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is not torch.strided or TensorType.of(tensor).is_dense


def _laid_out_like(value: Value, grad: Tensor) -> Value:
    """The value, repeated along the axes along which the gradient is, so that its symbolic strides fit."""
    if 0 not in grad.stride():
        return value
    shape = tuple(size if stride else 1 for size, stride in zip(value.shape, grad.stride(), strict=True))
    dense = dense_strides(shape, TensorType.of(grad).order)
    strides = tuple(wanted if stride else 0 for wanted, stride in zip(dense, grad.stride(), strict=True))
    return Value(value.name, evolve(value.tensor, strides=strides))


def _add(vm: Interpreter, op: Op, *args: Argument) -> Value:
    return vm.recorder.builder.add(op, args, [ObjectType()])[0]


class RecordedBackward:
    """One run of torch's engine. If the recording stops meanwhile, the run goes on as in eager."""

    def __init__(self, vm: Interpreter, create_graph: bool) -> None:
        self.vm, self.recorder = vm, vm.recorder
        self.create_graph = create_graph
        self.backwards = Backwards.of(vm)
        self.edges: dict[int, Edge | None] = {}  # of tensors, as they were when it began
        self.leaf_sets = LeafSets()
        self._held: list[Any] = []  # the engine adds in place to a gradient that nobody else holds
        self._lost_modes: list[Any] = []
        self._watch = EngineWatch(vm)
        self._seed_storages: set[object] = set()

    def run(
        self,
        engine: Callable[[], Any],
        roots: Sequence[Tensor],
        seeds: Sequence[Tensor | None],
        targets: Sequence[Tensor],
        accumulates: bool,
    ) -> Any:
        """Call `engine`. It gives the gradients of `targets`, unless it `accumulates` them in `.grad`."""
        vm = self.vm
        self.recorder.goes_backward = True
        retained = list(self.backwards.retained.values())
        self._held += [*roots, *targets]
        self._seed_storages = {storage_of(seed) for seed in seeds if seed is not None}
        # The edges come first, since a view that is older than a write is made again where it is read.
        starts = [self._edge(root) for root in roots]
        self.state = _add(vm, ops.backward, self.create_graph)
        for start, seed in zip(starts, seeds, strict=False):
            self._send(start, seed)
        for tensor in (*targets, *retained):
            self._edge(tensor)
        hooks = {id(tensor): (tensor, hooks_of(vm, tensor, TENSOR_HOOKS)) for tensor in targets}
        with self.recorder.paused(), ExitStack() as undo:
            note_functions(vm, roots)
            before = [tensor.grad if tensor.retains_grad else None for tensor in retained]
            for tensor, found in hooks.values():
                self._intercept(tensor, found, accumulates, undo)
            self.backwards.running.append(self)
            undo.callback(self.backwards.running.pop)
            # A GPU's nodes would run in another thread.
            undo.enter_context(torch.autograd.set_multithreading_enabled(False))
            try:
                with self._watch.switched(on=bool(self.recorder.builder.handles) and not self.create_graph):
                    result = engine()
            finally:
                for mode in self._lost_modes:
                    mode.__enter__()
        for tensor, old in zip(retained, before, strict=True):
            self._retain(tensor, old)
        grads = () if accumulates else result.values() if type(result) is dict else result
        for tensor, grad in zip(targets, grads, strict=False):
            self._require_own_memory(grad)
            self._receive(self._edge(tensor), grad)
        return result

    def _intercept(self, tensor: Tensor, hooks: Sequence[Any], accumulates: bool, undo: ExitStack) -> None:
        if hooks:
            undo.callback(setattr, tensor, TENSOR_HOOKS, getattr(tensor, TENSOR_HOOKS))
            traced = [TracedHook(self.vm, hook, self._edge(tensor)) for hook in hooks]
            setattr(tensor, TENSOR_HOOKS, OrderedDict(enumerate(traced)))
        if accumulates and tensor.is_leaf and tensor.requires_grad:
            self._held.append(accumulator := get_gradient_edge(tensor).node)  # a leaf holds its node only weakly
            undo.enter_context(accumulator.register_prehook(functools.partial(self._accumulate, tensor)))

    @contextmanager
    def _recording(self) -> Iterator[None]:
        """The engine takes off again the mode that a recording leaves when it stops."""
        depth = len(function_modes())
        try:
            with self._watch.switched(on=False), self.recorder.resumed():
                yield
                self.vm.notice_failure()
        finally:
            self._lost_modes += function_modes()[depth:]

    # Gradients that cross between the engine and the graph.

    def _edge(self, tensor: Tensor) -> Edge | None:
        if id(tensor) not in self.edges:
            self.edges[id(tensor)] = edge_of(self.vm, tensor)
        return self.edges[id(tensor)]

    def _send(self, edge: Edge | None, grad: Tensor | None, replaces: bool = False) -> None:
        value = self.recorder.value(grad)
        if edge is None or not self.recorder.builder.is_open:
            return
        if edge.tensor.name in self.recorder.builder.handles:  # the graph has this gradient as the ops that made it
            return self._held.append(grad)
        if is_wrapper_subclass(grad):
            return self.vm.refuse_opaque("the gradient of a plain tensor is a tensor subclass")
        if grad is not None:
            self._held.append(grad)
            symbols = self.recorder.symbols
            for size, wanted in zip(reversed(value.shape), reversed(edge.tensor.shape), strict=False):
                if symbols.hint(size) == symbols.hint(wanted):  # or the engine would raise
                    symbols.specialize(size - wanted)
        self.state = _add(self.vm, ops.send, self.state, edge.value, value, replaces)

    def _receive(self, edge: Edge | None, grad: Tensor | None) -> None:
        """Give the graph a value for a gradient of the engine's, which may be a tensor that it has only passed on."""
        recorder = self.recorder
        if edge is None or grad is None or not recorder.builder.is_open or recorder.knows(grad):
            return
        if edge.tensor.name in recorder.builder.handles:
            return None if is_wrapper_subclass(grad) else self.vm.refuse_opaque("a subclass's gradient is unknown")
        try:
            require_plain(grad)
            require_resolved(grad)
        except Unrecordable as error:
            return recorder.fail(str(error))
        self._held.append(grad)
        with recorder.paused():
            stand_in = grad if grad.grad_fn else grad.detach()  # `materialize_grads` makes leaves
            behind = filter(recorder.knows, self.leaf_sets.leaves(grad)) if grad.grad_fn else ()
        leaves = tuple(found.value for leaf in behind if (found := self._edge(leaf)))
        like = _laid_out_like(edge.tensor, grad)
        (value,) = recorder.append(ops.receive, (self.state, edge.value, leaves), [stand_in], like=[like])
        recorder.bind(grad, value)

    def _require_own_memory(self, grad: Tensor | None) -> None:
        """A gradient that the user gets to keep must be one that the graph could have made."""
        if grad is None or self.recorder.knows(grad):
            return
        if grad.layout is not torch.strided:
            self.vm.refuse_opaque("a gradient is sparse")
        elif storage_of(grad) in self._seed_storages:
            self.vm.refuse_opaque("a gradient is a view of the one that its backward was given")

    # What the engine calls.

    def call_hook(self, hook: Callable[..., Any], edge: Edge, grad: Tensor | None) -> Any:
        with self._recording():
            self._receive(edge, grad)
            result = self.vm.call(hook, (grad,))
            if isinstance(sent := grad if result is None else result, Tensor):  # the hook may have written to it
                self._send(edge, sent, replaces=True)
            return result

    def call_function(self, node: Node, function: Any, context: CustomContext, grads: Sequence[Tensor | None]) -> Any:
        vm, recorder = self.vm, self.recorder
        inputs, results, _, saved, _ = node.args
        tensors = values_in(results)
        with self._recording():
            for tensor, value in () if saves_wrappers(context) else zip(context.saved_tensors, saved, strict=True):
                if tensor is not None and not recorder.knows(tensor):
                    is_result = value in tensors and value not in inputs and tensor.requires_grad
                    recorder.bind(tensor, node.outputs[tensors.index(value)] if is_result else value)
            with recorder.paused():  # a broadcast or a slice would keep the backward's ops from fusing
                are_kept = function is EagerBackward or any(map(is_wrapper_subclass, grads))
                grads = [each if are_kept or each is None or _is_dense(each) else each.clone() for each in grads]
            given = (grad for grad, result in zip(grads, results, strict=True) if result)
            for at, grad in enumerate(given):
                self._receive(Edge(_add(vm, ops.custom_edge, node.outputs[-1], True, at), node.outputs[at]), grad)
            found = vm.call(backward_of, (function, context, tuple(grads)))
            items = vm.items(found) if isinstance(found, tuple) else [found]
            for at, (value, grad) in enumerate(zip(inputs, items, strict=False)):
                if value and value.requires_grad and isinstance(grad, Tensor):
                    self._send(Edge(_add(vm, ops.custom_edge, node.outputs[-1], False, at), value), grad)
            return tuple(items)

    def _accumulate(self, leaf: Tensor, grads: tuple[Tensor | None]) -> tuple[None] | None:
        """Do what the leaf's node would, and leave that no gradient."""
        vm, (grad,), edge = self.vm, grads, self._edge(leaf)
        if grad is None or not vm.recording:
            return None
        with self._recording():
            self._require_own_memory(grad)
            if not vm.recording:
                return None
            old = vm.getattr(leaf, "grad")
            if old is None and (is_wrapper_subclass(leaf) or is_wrapper_subclass(grad)):
                grad = as_accumulated(vm, leaf, grad)
            elif old is None:
                with self.recorder.paused():
                    layout = torch.preserve_format if _is_dense(leaf) else torch.contiguous_format
                    grad = torch.empty_like(leaf, dtype=grad.dtype, memory_format=layout).copy_(grad)
            self._receive(edge, grad)
            if old is None or self.create_graph:
                attributes.put(vm, leaf, "grad", grad if old is None else vm.call(torch.add, (old, grad)))
            else:
                vm.call(Tensor.add_, (old, grad))
            is_recorded = vm.recording and self.recorder.is_input(leaf)
            hooks = (
                hooks_of(vm, leaf, ACCUMULATION_HOOKS)
                if is_recorded
                else (getattr(leaf, ACCUMULATION_HOOKS) or {}).values()
            )
            for hook in list(hooks):
                if vm.call(hook, (leaf,)) is not None:
                    raise RuntimeError("Tensor post accumulate grad hooks should return None.")
        return (None,)

    def _retain(self, tensor: Tensor, old: Tensor | None) -> None:
        """The engine has given `.grad` a new tensor, if a gradient came by."""
        recorder = self.recorder
        if not tensor.retains_grad or (new := tensor.grad) is old:
            return
        self._receive(self._edge(tensor), new)
        if old is not None and (args := recorder.value((old, new, 1))):
            recorder.append(aten.add.Tensor, args, [new], like=[args[1]])
