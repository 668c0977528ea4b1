"""Record a call on wrapper subclasses as the ops that it runs on their inner tensors.

The call goes down through autograd as in eager, and arrives in the parts that the subclass would get. The class's
`__torch_dispatch__` is then interpreted, so that what it reads is guarded and what it changes is changed again.
Torch's own classes dispatch natively, under guards of their own. The gradient is eager's: see `recording/formulas.py`.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from sferic.frontends._torch.subclasses import BelowAutograd, without_subclass_overrides
from sferic.frontends.bytecode.calls import DECLINE, rule
from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.frontends.bytecode.protocols import overrides
from sferic.frontends.bytecode.rules.torch_autograd import attach
from sferic.frontends.bytecode.shared_memory import SharedMemory
from sferic.frontends.guards.paths import Constant
from sferic.frontends.recording import concrete, is_symbolic, wrappers
from sferic.frontends.recording.bindings import unwrap_numbers
from sferic.frontends.recording.calls import OverloadInfo, overload_info
from sferic.frontends.recording.formulas import EagerBackward, EagerFormula
from sferic.frontends.recording.numbers import symbolic_in
from sferic.frontends.recording.wrappers import is_wrapper_subclass, parts_of, tensors_in
from sferic.ir import traits
from sferic.ir._torch import base_of
from sferic.ir.builder import bind

aten = torch.ops.aten

Args = Sequence[Any]
Kwargs = Mapping[str, Any]

# By an op's packet or namespace: `record(vm, info, args, kwargs)` gives its result, or NotImplemented.
OPS: dict[str, Callable[[Interpreter, OverloadInfo, Args, Kwargs], Any]] = {}
# By the name of one of torch's classes: `guard(vm, wrapper, op)` guards what its dispatch reads. The op may be None.
NATIVE: dict[str, Callable[[Interpreter, Any, OverloadInfo | None], None]] = {}

_PRODUCTS = (aten.linear.default, aten.matmul.default)


def divert(vm: Interpreter, info: OverloadInfo, args: Args, kwargs: Kwargs) -> Any:
    """The result of an op that no single node can stand for; NotImplemented for any other."""
    if any(map(is_wrapper_subclass, tensors_in(args, kwargs))):
        if info.changes_metadata:
            vm.recorder.fail(f"{info.op} changes the shape or the memory of a tensor subclass")
            return NotImplemented
        if info.overload in _PRODUCTS and _can_fold(vm, *args[:2]):
            return _folded(vm, info, *args)
        return record_call(vm, info.overload, args, kwargs, info)
    record = OPS.get(info.op.packet) or OPS.get(info.op.namespace)
    return record(vm, info, args, kwargs) if record else NotImplemented


def _can_fold(vm: Interpreter, x: Tensor, weight: Tensor) -> bool:
    if is_wrapper_subclass(x) or x.ndim < 3 or torch.is_inference_mode_enabled():
        return False
    return len(vm.recorder.shape(weight)) == 2 and bool(symbolic_in(vm.recorder.shape(x))) and x.is_contiguous()


def _folded(vm: Interpreter, info: OverloadInfo, x: Tensor, *rest: Any) -> Any:
    """Torch makes one matrix of a batch. Doing that here keeps the batch's sizes symbolic."""
    *batch, width = vm.recorder.shape(x)
    with vm.recorder.resumed():
        product = info.overload(aten.reshape.default(x, [-1, width]), *rest)
        return aten._unsafe_view.default(product, [*batch, vm.recorder.shape(product)[1]])


def record_call(vm: Interpreter, function: Any, args: Args, kwargs: Kwargs, info: OverloadInfo | None = None) -> Any:
    """Make and record a call of an op, or with no `info` of a native function that only calls ops."""
    recorder, tensors = vm.recorder, tensors_in(args, kwargs)
    recorder.value(tensors)
    if recorder.transforms.depth:
        recorder.fail("a tensor subclass or a collective is used inside a torch.func transform")
    with recorder.paused(), ExitStack() as state:
        if overrides.are_involved(vm, tensors):  # they have been asked already, or native code is the caller
            state.enter_context(without_subclass_overrides())
        call = _SubclassCall(vm, function, args, kwargs, info)
        stops_gradient = info is not None and (info.op in traits.detaches or info.op in traits.stops_gradient)
        is_tracked = torch.is_grad_enabled() and not stops_gradient and any(t.requires_grad for t in tensors)
        result = call.run_tracked() if is_tracked and vm.recording else call.run(args, kwargs)
        vm.state_of(SharedMemory).note_views(tensors, tensors_in([result]))
    return result


@rule(EagerBackward.backward)
def _run_formula(vm: Interpreter, function: Any, context: Any, /, *grads: Any) -> Any:
    """In a backward inside the call, the gradients' classes are known, so the formula's own ops can be recorded."""
    if torch.is_grad_enabled():
        return DECLINE
    context.saved_tensors = vm.rule_state[context.formula]  # torch has unpacked copies of some
    return record_call(vm, functools.partial(function, context), grads, {})


def _native_guard(cls: type) -> Callable[[Interpreter, Any, OverloadInfo | None], None] | None:
    return NATIVE.get(cls.__name__) if cls.__module__.startswith("torch.") else None


def guard_native(vm: Interpreter, tensor: Tensor, info: OverloadInfo | None = None) -> None:
    if guard := _native_guard(type(tensor)):
        guard(vm, tensor, info)


class _SubclassCall:
    def __init__(self, vm: Interpreter, function: Any, args: Args, kwargs: Kwargs, info: OverloadInfo | None) -> None:
        self.vm, self.recorder = vm, vm.recorder
        self.function, self.info = function, info
        self.args, self.kwargs = unwrap_numbers(tuple(args)), unwrap_numbers(dict(kwargs))
        self.tensors = tensors_in(args, kwargs)
        self.originals: dict[int, tuple[Tensor, Tensor]] = {}  # each isolated tensor by its id, with its argument
        self.numbers = symbolic_in((self.args, self.kwargs))  # those that no part of the call has been given yet
        self.fixes_sizes = not self._is_blind_to_sizes()
        self.read: list[Any] = []  # the symbolic numbers that its parts have read from tensors

    def _is_blind_to_sizes(self) -> bool:
        """Whether the call's parts, and their arguments, are the same at any sizes."""
        if self.info is None or self.function in _PRODUCTS:
            return self.info is not None and all(tensor.ndim == 2 for tensor in self.args[:2])
        return self.info.op in traits.blind_to_sizes or torch.Tag.pointwise in self.function.tags

    def run(self, args: Args, kwargs: Kwargs) -> Any:
        recorder = self.recorder
        for tensor in self.tensors if self.info is None else ():
            for part in parts_of(tensor):
                guard_native(self.vm, part)
        with BelowAutograd(self._part):
            result = self.function(*concrete(args), **concrete(kwargs))
        if self.fixes_sizes:
            recorder.specialize(self.tensors)
        if len(self.read) == 1 and self.function is aten.item.default and concrete(self.read[0]) == result:
            return self.read[0]
        recorder.specialize(self.numbers + self.read)
        self._note_metadata([*tensors_in([result]), *self.tensors])
        return result

    def _part(self, overload: Any, classes: Sequence[type], args: Args, kwargs: Kwargs) -> Any:
        """Record one op below autograd. NotImplemented has torch dispatch it, and its ops then arrive here in turn."""
        vm, recorder, info = self.vm, self.recorder, overload_info(overload)
        vm.notice_failure()
        if not vm.recording:
            return NotImplemented if classes else overload(*args, **kwargs)
        if not classes:
            return self._plain_part(info, args, kwargs)
        tensors = tensors_in(args, kwargs)
        recorder.value([self._original(tensor) for tensor in tensors])
        for cls in classes:
            if _native_guard(cls):
                recorder.specialize([self._original(tensor) for tensor in tensors])
                for tensor in tensors:
                    guard_native(vm, self._original(tensor), info)
                return NotImplemented
            if overload is self.function:
                args, kwargs, self.numbers, self.fixes_sizes = self.args, self.kwargs, [], False
            given = _replaced(tuple(args), self._original), _replaced(dict(kwargs), self._original)
            with recorder.resumed():
                method = vm.getattr(cls, "__torch_dispatch__")
                result = overrides.call_subclass(vm, method, (overload, tuple(classes), *given))
            if result is not NotImplemented:
                self.read += symbolic_in(result)
                return _replaced(concrete(result), self._isolated)
        return NotImplemented

    def _plain_part(self, info: OverloadInfo, args: Args, kwargs: Kwargs) -> Any:
        if info.overload is aten._local_scalar_dense.default:
            self.read.append(self.recorder.item(args[0]))
            return concrete(self.read[-1])
        is_elementwise = torch.Tag.pointwise in info.overload.tags or info.op in traits.maps_over_lists
        if self.numbers and info.overload is self.function and is_elementwise:
            # A learning rate only passes through torch's own classes.
            given, arrived = bind(info.op, self.args, self.kwargs), bind(info.op, args, kwargs)
            if all(concrete(mine) == theirs for mine, theirs in zip(given, arrived, strict=True) if symbolic_in(mine)):
                self.numbers, parameters = [], info.op.schema.parameters
                merged = [mine if symbolic_in(mine) else theirs for mine, theirs in zip(given, arrived, strict=True)]
                args = [each for each, place in zip(merged, parameters, strict=True) if not place.keyword_only]
                kwargs = {
                    place.name: each for each, place in zip(merged, parameters, strict=True) if place.keyword_only
                }
        return self.recorder.record(info.overload, args, kwargs)

    def _note_metadata(self, tensors: Sequence[Tensor]) -> None:
        """What torch's own classes put in their attributes follows from what is guarded, and so is a constant."""
        outside = self.vm.outside
        for wrapper in (part for tensor in tensors for part in parts_of(tensor) if _native_guard(type(part))):
            for value in () if id(wrapper) in outside.paths else wrappers.state_of(wrapper).values():
                if not (isinstance(value, Tensor) or is_symbolic(value) or outside.operand(value)):
                    outside.register(Constant(value), value)

    # Under autograd.

    def _original(self, tensor: Tensor) -> Tensor:
        return self.originals[id(tensor)][1] if id(tensor) in self.originals else tensor

    def _isolated(self, tensor: Tensor) -> Tensor:
        return next((isolated for isolated, original in self.originals.values() if original is tensor), tensor)

    def run_tracked(self) -> Any:
        vm, recorder, formula = self.vm, self.recorder, EagerFormula()
        self.args, self.kwargs = recorder.specialize(self.args), recorder.specialize(self.kwargs)
        recorder.specialize(self.tensors)  # autograd's nodes keep sizes
        targets = self._targets()
        if any(is_wrapper_subclass(target) and not vm.state_of(SharedMemory).is_alone(target) for target in targets):
            recorder.has_met_native_code = True
            recorder.fail("a tensor subclass that has views, or is an input, is written to under autograd")
            return self.function(*self.args, **self.kwargs)
        inputs = [tensor for tensor in self.tensors if tensor.requires_grad]
        for tensor in {id(each): each for each in (*inputs, *targets)}.values():
            self._isolate(formula, tensor, any(tensor is target for target in targets))
        saved: list[Tensor] = []
        with formula.saving(saved):
            result = self.run(_replaced(self.args, self._isolated), _replaced(self.kwargs, self._isolated))
        written = [self._isolated(target) for target in targets]
        made = [tensor for tensor in tensors_in([result]) if id(tensor) not in self.originals]
        results = [tensor for tensor in (*made, *written) if tensor.requires_grad]
        attached = dict(zip(map(id, results), self._attach(formula, inputs, results, saved), strict=True))
        for tensor in made:
            vm.state_of(SharedMemory).note_result(self.tensors, tensor, attached.get(id(tensor)))
        for target, isolated in zip(targets, written, strict=True):
            self._write_back(target, attached.get(id(isolated), isolated))
        return _replaced(result, lambda t: self._original(t) if id(t) in self.originals else attached.get(id(t), t))

    def _targets(self) -> list[Tensor]:
        given = bind(self.info.op, self.args, self.kwargs) if self.info and self.info.writes else ()
        return tensors_in([given[at] for at in self.info.writes]) if self.info and given else []

    def _isolate(self, formula: EagerFormula, tensor: Tensor, is_written: bool) -> None:
        """A plain tensor is written to as a copy, since only the graph's own ops can give it a new history."""
        recorder, data = self.recorder, tensor
        if not is_wrapper_subclass(tensor):
            with recorder.resumed():
                data = tensor.detach().clone() if is_written else tensor.detach()
        isolated = formula.isolate(data) if tensor.requires_grad else data
        if isolated is not data and not is_wrapper_subclass(tensor) and (value := recorder.value(data)):
            recorder.bind(isolated, value)
        self.originals[id(isolated)] = isolated, tensor

    def _attach(
        self, formula: EagerFormula, inputs: list[Tensor], results: list[Tensor], saved: list[Tensor]
    ) -> list[Any]:
        if not results:
            return []
        formula.finish(results)
        needed = formula.leaves_behind(saved)
        edges = [tensor if at in needed else None for at, tensor in enumerate(inputs)]
        # The wrappers that backward reads are saved too, for their versions.
        bases = [tensor if base_of(tensor) is None else base_of(tensor) for tensor in saved]
        edges += [each for each in bases if is_wrapper_subclass(each) and id(each) in self.vm.outside.paths]
        kept = {id(tensor) for tensor in results}
        saved = [self._original(each) if is_wrapper_subclass(each) and id(each) not in kept else each for each in saved]
        for wrapper in filter(is_wrapper_subclass, results):
            for name, inner in wrappers.state_of(wrapper).items():
                if id(inner) in self.originals:  # it keeps its argument, with that one's history
                    setattr(wrapper, name, self._original(inner))
        self._note_metadata(saved)
        self.vm.outside.register(Constant(formula, "a formula of torch's"), formula)
        self.vm.rule_state[formula] = saved
        attributes = {"formula": formula, "edges": edges, "to_save": saved, "materialize_grads": False}
        return attach(self.vm, EagerBackward, attributes, inputs, results)

    def _write_back(self, target: Tensor, new: Tensor) -> None:
        if not is_wrapper_subclass(target):
            with self.recorder.resumed():
                target.copy_(new)
            return
        for name, value in wrappers.state_of(new).items():
            setattr(target, name, value)
        torch.autograd.graph.increment_version(list(parts_of(target)))
        if new is not target and (handle := self.recorder.value(new)):
            self.recorder.bind(target, handle)
        wrappers.with_history(target, wrappers.handle_of(new))


def _replaced(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Arguments or results, with other tensors."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) is dict:
        return {name: _replaced(item, function) for name, item in value.items()}
    return type(value)([_replaced(item, function) for item in value]) if type(value) in (list, tuple) else value
