"""Rules for CUDA's streams and events. The guards fetch or make them anew, and each wait or switch is a node."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch

from sferic.frontends._torch.tensors import TensorBase
from sferic.frontends.bytecode.calls import DECLINE, members, rule
from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.frontends.guards.paths import CallResult, Constant
from sferic.ir.graph import Effect
from sferic.ir.operators import Op, aten
from sferic.ir.ops import streams

_STREAMS = (torch.cuda.Stream, torch.Stream)
_EVENTS = (torch.cuda.Event, torch.Event)
_KNOWN = (*_STREAMS, torch.cuda.ExternalStream, *_EVENTS)


class _StreamUse:
    """What one call has done with streams and events."""

    def __init__(self, vm: Interpreter) -> None:
        self.vm = vm
        self.device = vm.recorder.state.first_device()
        self.switched: Any = None  # the current stream of that device, once the call has set it
        self.entered: list[Any] = []  # what each open `with stream:` goes back to
        self.followers: dict[int, Any] = {}  # the streams that the call has made wait, or work
        self.originals: dict[int, Any] = {}  # for a stream that was asked for as another class, the stream itself
        self.has_signalled_writes = False
        vm.finalizers.append(self.close)

    def at_entry(self, index: int) -> Any:
        return self.vm.outside.guarded_call(torch.cuda.current_stream, index)

    def current(self, device: Any = None) -> Any:
        index = _index(device)
        return self.at_entry(index) if self.switched is None or index != self.device else self.switched

    def add(self, op: Op, *args: Any) -> None:
        """Add a node, for what the caller has done or is about to do."""
        vm = self.vm
        if vm.recorder.state.read(torch.cuda.is_current_stream_capturing, ()):
            vm.refuse("it orders streams while a CUDA graph is being captured")
            return
        args = tuple([self.originals.get(id(arg), arg) for arg in args])
        for arg in args:
            if type(arg) in _KNOWN and not vm.recorder.knows(arg):
                vm.outside.add_input(arg)
        if (values := vm.recorder.value(args)) is not None:
            vm.recorder.append(op, values, (), Effect.SYNC)
        if op in (streams.record, streams.synchronize):
            self.has_signalled_writes |= bool(vm.recorder.input_writes)
        else:
            self.followers[id(args[0])] = args[0]

    def switch(self, stream: Any) -> None:
        if not self.vm.getattr(stream, "device_index") == self.device == _index(None):
            self.vm.refuse("it works on a stream of another GPU than the current one")
        else:
            self.add(streams.switch, stream, self.current())
            self.switched = self.originals.get(id(stream), stream)

    def close(self) -> None:
        """The graph writes to its inputs last, so whatever should come after a write is repeated after the graph."""
        vm, left_on = self.vm, self.switched
        is_away = left_on is not None and left_on is not self.at_entry(self.device)
        if is_away:
            self.add(streams.switch, self.at_entry(self.device), left_on)
        written = {vm.recorder.builder.inputs[position].device for position in vm.recorder.written}
        for device in (device for device in written if device.type == "cuda"):
            if self.has_signalled_writes:
                vm.outside.add_effect(torch.cuda.synchronize, device, observable=False)
                continue
            for stream in self.followers.values():
                vm.outside.add_effect(_follow, stream, device, observable=False)
        if is_away:
            vm.outside.add_effect(torch.cuda.set_stream, left_on, observable=False)


def _follow(stream: Any, device: torch.device) -> None:
    stream.wait_stream(torch.cuda.current_stream(device))


def _index(device: Any) -> int:
    index = device if device is None or type(device) is int else torch.device(device).index
    return torch.cuda.current_device() if index is None or index < 0 else index


def _as_kind(kind: type, stream: Any) -> Any:
    return kind(stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type)


def _are_recordable(vm: Interpreter, *things: Any) -> bool:
    """Whether these are CUDA's own, with no overridden methods, and found again by the guards."""
    known = all(type(thing) in _KNOWN and id(thing) in vm.outside.paths for thing in things)
    generic = [thing for thing in things if type(thing) in (torch.Stream, torch.Event)]
    return known and torch.cuda.is_available() and all(thing.device.type == "cuda" for thing in generic)


@rule(*_STREAMS, *_EVENTS)
def _make(vm: Interpreter, kind: type, /, *args: Any, **kwargs: Any) -> Any:
    args, values = vm.outside.specialize(args), vm.outside.specialize(tuple(kwargs.values()))
    if not torch.cuda.is_available() or not vm.outside.is_constant((args, values)):
        return DECLINE
    if vm.state_of(_StreamUse).device != _index(None):  # the guards run on the caller's device
        return DECLINE
    make = functools.partial(kind, **dict(zip(kwargs, values, strict=True)))
    return vm.outside.read(CallResult(make, tuple(map(Constant, args)), serial=len(vm.outside.guards)), make(*args))


@rule(torch.cuda.current_stream, torch.accelerator.current_stream)
def _current_stream(vm: Interpreter, function: Any, /, device: Any = None) -> Any:
    if not torch.cuda.is_available():
        return DECLINE
    device = vm.outside.specialize(device)
    kind, state = type(function(device)), vm.state_of(_StreamUse)
    stream = state.current(device)
    if type(stream) is kind:
        return stream
    converted = vm.outside.guarded_call(_as_kind, kind, stream)
    state.originals[id(converted)] = stream
    return converted


@rule(torch.cuda.default_stream)
def _default_stream(vm: Interpreter, callee: Any, /, device: Any = None) -> Any:
    if not torch.cuda.is_available():
        return DECLINE
    vm.recorder.state.first_device()
    return vm.outside.guarded_call(torch.cuda.default_stream, _index(vm.outside.specialize(device)))


@rule(torch.cuda.set_stream, torch.accelerator.set_stream)
def _set_stream(vm: Interpreter, function: Any, /, stream: Any) -> Any:
    if not _are_recordable(vm, stream):
        return DECLINE
    vm.state_of(_StreamUse).switch(stream)
    return function(stream)


@rule(*members(torch.Stream, "__enter__"))
def _enter(vm: Interpreter, callee: Any, stream: Any, /) -> Any:
    if not _are_recordable(vm, stream):
        return DECLINE
    state = vm.state_of(_StreamUse)
    state.entered.append(state.current())
    state.switch(stream)
    return stream.__enter__()


@rule(*members(torch.Stream, "__exit__"))
def _exit(vm: Interpreter, callee: Any, stream: Any, /, *error: Any) -> Any:
    if not _are_recordable(vm, stream) or not (state := vm.state_of(_StreamUse)).entered:
        return DECLINE
    state.switch(state.entered.pop())
    return stream.__exit__(*error)


@rule(*members(_STREAMS, "__eq__ __ne__"))
def _compare(vm: Interpreter, method: Any, stream: Any, other: Any, /) -> Any:
    if not _are_recordable(vm, stream, other):
        return DECLINE
    return vm.outside.guarded_call(getattr(operator, method.__name__), stream, other)


@rule(torch.cuda.synchronize, torch.accelerator.synchronize)
def _synchronize_device(vm: Interpreter, function: Any, /, device: Any = None) -> Any:
    if not torch.cuda.is_available():
        return DECLINE
    state, device = vm.state_of(_StreamUse), vm.outside.specialize(device)
    function(device)
    return state.add(streams.synchronize, torch.device("cuda", _index(device)))


@rule(*members((*_STREAMS, *_EVENTS), "synchronize"))
def _synchronize(vm: Interpreter, callee: Any, target: Any, /) -> Any:
    if not _are_recordable(vm, target):
        return DECLINE
    target.synchronize()
    return vm.state_of(_StreamUse).add(streams.synchronize, target)


@rule(*members(_STREAMS, "wait_stream"))
def _wait_stream(vm: Interpreter, callee: Any, waiting: Any, /, stream: Any) -> Any:
    if not _are_recordable(vm, waiting, stream):
        return DECLINE
    waiting.wait_stream(stream)
    return vm.state_of(_StreamUse).add(streams.wait_stream, waiting, stream)


@rule(*members(_EVENTS, "record wait"))
def _use_event(vm: Interpreter, method: Any, event: Any, /, stream: Any = None) -> Any:
    given = (event,) if stream is None else (event, stream)
    if not _are_recordable(vm, *given):
        return DECLINE
    state = vm.state_of(_StreamUse)
    stream = state.current() if stream is None else stream
    method(event, stream)
    if method.__name__ == "record":
        return state.add(streams.record, event, stream)
    return state.add(streams.wait_event, stream, event)


@rule(torch.Stream.wait_event)
def _wait_event(vm: Interpreter, callee: Any, stream: Any, /, event: Any) -> Any:
    return vm.call(vm.getattr(event, "wait"), (stream,))


@rule(torch.Stream.record_event)
def _record_event(vm: Interpreter, callee: Any, stream: Any, /, event: Any = None) -> Any:
    event = vm.call(torch.Event, (vm.getattr(stream, "device"),)) if event is None else event
    vm.call(vm.getattr(event, "record"), (stream,))
    return event


@rule(TensorBase.record_stream, torch.cuda.empty_cache, *members(torch.accelerator, "empty_cache"))
def _call_allocator(vm: Interpreter, function: Any, /, *args: Any) -> Any:
    """The graph manages its own memory, so later calls make these calls only after it has run."""
    if args and not _are_recordable(vm, *args[1:]):
        return DECLINE
    with vm.recorder.paused():
        function(*args)
    return vm.outside.add_effect(function, *args, observable=False)


@rule(TensorBase.is_pinned)
def _is_pinned(vm: Interpreter, callee: Any, tensor: torch.Tensor, /) -> Any:
    value = vm.recorder.value(tensor)
    if value is None:
        return DECLINE
    position = vm.recorder.builder.origins.get(value.name)
    if position is not None:
        return vm.outside.guarded_call(TensorBase.is_pinned, vm.outside.inputs[position][1])
    with vm.recorder.paused():
        return tensor.is_pinned()


@rule(TensorBase.pin_memory)
def _pin_memory(vm: Interpreter, callee: Any, tensor: torch.Tensor, /) -> Any:
    """Whether it copies depends on where the tensor lies, which its type doesn't say."""
    is_pinned = _is_pinned(vm, TensorBase.is_pinned, tensor)
    if is_pinned is DECLINE:
        return DECLINE
    return tensor if is_pinned else aten._pin_memory.default.overload(tensor)
