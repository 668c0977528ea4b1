"""Activation checkpointing of both kinds: the function is recorded between two markers for the partitioner."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, noop_context_fn

from sferic.frontends._torch import checkpoint_decorators, leaves_of
from sferic.frontends.bytecode.calls import natively
from sferic.frontends.bytecode.deferred import current
from sferic.frontends.bytecode.gradients.functions import apply_function
from sferic.frontends.bytecode.intercepts import DECLINE, intercept
from sferic.ir._torch import runs_every_node
from sferic.ir.autograd import begin_checkpoint, end_checkpoint
from sferic.ir.graph import Effect

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter

_OPTIONS = (
    "preserve_rng_state",
    "context_fn",
    "determinism_check",
    "debug",
    "early_stop",
    "respect_saved_tensors_hooks",
)


class _Segment:
    """What torch's checkpoint runs in the recorded call: first the interpreter, then in backward the function."""

    def __init__(self, function: Callable[..., Any], kwargs: dict[str, Any], first: Callable[[], Any]) -> None:
        self.function = function
        self.kwargs = kwargs
        self.first: Callable[[], Any] | None = first

    def __call__(self, *args: Any) -> Any:
        first, self.first = self.first, None
        return first() if first else self.function(*args, **self.kwargs)


@intercept(checkpoint)
def _checkpoint(vm: Interpreter, function: Any = None, /, *args: Any, **given: Any) -> Any:
    kwargs = dict(given)
    is_reentrant = kwargs.pop("use_reentrant", None) in (None, True)
    options = {name: kwargs.pop(name) for name in _OPTIONS if name in kwargs}
    if function is None or (is_reentrant and kwargs):
        return DECLINE
    if not torch.is_grad_enabled():
        return vm.call(function, args, kwargs)
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    vm.recorder.value(tensors)  # so that `requires_grad` is guarded
    if options.get("context_fn", noop_context_fn) is not noop_context_fn:
        vm.refuse("it gives a checkpoint a `context_fn`")
    elif is_reentrant and not any(tensor.requires_grad for tensor in tensors):
        vm.refuse("it gives a reentrant checkpoint no argument that requires grad")
    if not vm.recording:
        return natively(vm, checkpoint, (function, *args), given)
    draws_again = not options.get("preserve_rng_state", True)
    segment = _Segment(function, kwargs, lambda: _record(vm, function, args, kwargs, draws_again))
    vm.survivors.append(segment)
    with vm.recorder.paused():
        result = checkpoint(segment, *[current(arg, copy=True) for arg in args], use_reentrant=False, **options)
    return _as_reentrant(vm, result) if is_reentrant else result


class _Reentrant(torch.autograd.Function):
    """What sets a reentrant checkpoint apart: its results go backward together, and only in a whole `backward()`."""

    @staticmethod
    def forward(ctx: Any, *results: Tensor) -> tuple[Tensor, ...]:
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        if not runs_every_node():
            raise RuntimeError(
                "When use_reentrant=True, torch.utils.checkpoint is incompatible with .grad() or passing an `inputs` "
                "parameter to .backward(). Set use_reentrant=False, or call .backward() without `inputs`."
            )
        return grads


def _as_reentrant(vm: Interpreter, result: Any) -> Any:
    items = vm.items(result) if isinstance(result, tuple) else [result]
    tensors = [item for item in items if isinstance(item, Tensor)]
    nested = leaves_of([item for item in items if not isinstance(item, Tensor)])
    if any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in nested):
        vm.refuse("a reentrant checkpoint returns tensors in a container, and torch gives those no gradient")
    passed = iter(apply_function(vm, _Reentrant, *tensors) if tensors else ())
    items = [next(passed) if isinstance(item, Tensor) else item for item in items]
    return tuple(items) if isinstance(result, tuple) else items[0]


@intercept(*checkpoint_decorators())
def _decorated(vm: Interpreter, function: Any, args: Any, kwargs: Any, /, **options: Any) -> Any:
    return _checkpoint(vm, function, *args, **options, **kwargs)


def _record(vm: Interpreter, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], draws_again: bool) -> Any:
    recorder = vm.recorder
    writes, effects, nodes = recorder.input_writes, vm.effect_count(), len(recorder.builder.nodes)
    with recorder.resumed():
        recorder.append(
            begin_checkpoint, recorder.value([a for a in args if isinstance(a, Tensor)]) or (), (), Effect.CHECK
        )
        try:
            result = vm.call(function, args, dict(kwargs))
        finally:
            recorder.append(end_checkpoint, (), (), Effect.CHECK)
        if (
            recorder.input_writes > writes
            or vm.effect_count() > effects
            or any(node.effect is Effect.EXTERNAL for node in recorder.builder.nodes[nodes:])
        ):
            vm.refuse("a checkpointed function changes state outside itself, which eager does again in backward")
        elif draws_again and any(node.effect is Effect.RANDOM for node in recorder.builder.nodes[nodes:]):
            vm.refuse("a checkpoint with `preserve_rng_state=False` draws random numbers, and others in backward")
    return result
