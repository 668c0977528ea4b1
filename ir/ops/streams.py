"""Ops that order the host and the GPU's streams. Their streams and events are inputs of the graph."""

from typing import Any

import torch

from sferic.ir.definitions import effect_rule, implementation, type_rule
from sferic.ir.graph import Effect
from sferic.ir.operators import Op

switch = Op("stream.switch")
"""`switch(new, old)`: the nodes that follow launch on `new`. A graph ends on the stream on which it began."""

synchronize = Op("stream.synchronize")
"""`synchronize(target)`: the host waits for a device, a stream or an event."""

record = Op("stream.record")
"""`record(event, stream)`: the event stands for the stream's work so far."""

wait_event = Op("stream.wait_event")
"""`wait_event(stream, event)`: the stream's later work waits for the event."""

wait_stream = Op("stream.wait_stream")
"""`wait_stream(stream, other)`: the stream's later work waits for the other's work so far."""

uses = Op("stream.uses")
"""`uses(stream, tensor)`: once freed, the tensor's memory isn't reused until the stream has caught up."""

_OPS = (switch, synchronize, record, wait_event, wait_stream, uses)
type_rule(*_OPS)(lambda *_: ())
effect_rule(*_OPS)(lambda *_: Effect.SYNC)


@implementation(switch)
def _(new: Any, old: Any) -> None:
    torch.cuda.set_stream(new)


@implementation(synchronize)
def _(target: Any) -> None:
    if isinstance(target, torch.device):
        torch.cuda.synchronize(target)
    else:
        target.synchronize()


@implementation(record)
def _(event: Any, stream: Any) -> None:
    event.record(stream)


@implementation(wait_event)
def _(stream: Any, event: Any) -> None:
    event.wait(stream)


@implementation(wait_stream)
def _(stream: Any, other: Any) -> None:
    stream.wait_stream(other)


@implementation(uses)
def _(stream: Any, tensor: torch.Tensor) -> None:
    tensor.record_stream(stream)
