"""Rules for `torch.utils.checkpoint`. The function is recorded between two markers for the partitioner."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import checkpoint as checkpointing
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

from sferic.frontends._torch.tensors import EARLY_STOP, checkpoint_decorators, leaves_of, nodes_since
from sferic.frontends.bytecode.calls import DECLINE, call_unrecorded, rule
from sferic.frontends.bytecode.deferred import current_value
from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.frontends.bytecode.kinds import from_parts
from sferic.frontends.bytecode.rules.torch_autograd import apply_function
from sferic.frontends.bytecode.rules.torch_bindings import call_torch, run_directly
from sferic.frontends.bytecode.save_policy import SavePolicy, selective_policy
from sferic.ir._torch import runs_every_node
from sferic.ir.graph import Effect, Node
from sferic.ir.operators import aten
from sferic.ir.ops import autograd

_OPTIONS = (
    "preserve_rng_state",
    "context_fn",
    "determinism_check",
    "debug",
    "early_stop",
    "respect_saved_tensors_hooks",
)


class _Update(NamedTuple):
    """A write that eager does again when it recomputes: `tensor = tensor * decay + shift`."""

    position: int  # it is done if the node there, or a later one, saves a tensor
    tensor: Tensor
    decay: Any
    shift: Any


class _CheckpointedFunction:
    """What torch's checkpoint runs in the recorded call: first the interpreter, then in backward the function."""

    def __init__(self, function: Callable[..., Any], kwargs: dict[str, Any]) -> None:
        self.function = function
        self.kwargs = kwargs
        self.first: Callable[[], Any] | None = None
        self.updated: list[Tensor] = []  # those that `_RepeatsUpdates` writes to in the function's place

    def __call__(self, *args: Any) -> Any:
        first, self.first = self.first, None
        if first:
            return first()
        before = [tensor.clone() for tensor in self.updated]
        try:
            return self.function(*args, **self.kwargs)
        finally:
            for tensor, old in zip(self.updated, before, strict=True):
                tensor.data.copy_(old)


@rule(checkpoint)
def _checkpoint(vm: Interpreter, callee: Any, function: Any = None, /, *args: Any, **given: Any) -> Any:
    kwargs = dict(given)
    is_reentrant = kwargs.pop("use_reentrant", None) in (None, True)
    options = {name: kwargs.pop(name) for name in _OPTIONS if name in kwargs}
    make_contexts = options.pop("context_fn", noop_context_fn)
    has_contexts = make_contexts is not noop_context_fn
    if function is None or (is_reentrant and kwargs) or (has_contexts and (is_reentrant or options.get("debug"))):
        return DECLINE
    if not torch.is_grad_enabled():
        return vm.call(function, args, kwargs)
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    vm.recorder.value(tensors)  # so that `requires_grad` is guarded
    contexts = vm.items(vm.call(make_contexts)) if has_contexts else []
    policy = selective_policy(contexts)
    if vm.recorder.transforms.depth:
        vm.refuse("it has a checkpoint inside a torch.func transform")
    elif not policy and any(type(context) is not contextlib.nullcontext for context in contexts):
        vm.refuse("its checkpoint has a `context_fn`, which may change what backward computes")
    elif is_reentrant and not any(tensor.requires_grad for tensor in tensors):
        vm.refuse("it gives a reentrant checkpoint no argument that requires grad")
    if not vm.recording:
        given |= {"context_fn": lambda: contexts} if has_contexts else {}
        return call_unrecorded(vm, checkpoint, (function, *args), given)
    checkpointed, recorded = _CheckpointedFunction(function, kwargs), _RecordedCheckpoint(vm, options, is_reentrant)
    checkpointed.first = functools.partial(recorded.record, function, args, kwargs, policy)
    vm.kept_by_torch.append(checkpointed)
    with vm.recorder.paused():
        mark = torch.empty((), requires_grad=True).view(())  # older than every autograd node of the checkpoint
        result = checkpoint(
            checkpointed, *[current_value(arg, copy=True) for arg in args], use_reentrant=False, **options
        )
    if is_reentrant:
        result = _as_reentrant(vm, result, mark)
    if recorded.updates and vm.recording:
        checkpointed.updated = [update.tensor for update in recorded.updates]
        result = _through(vm, result, _RepeatsUpdates, [update[1:] for update in recorded.repeated()])
    return result


@rule(*checkpoint_decorators())
def _decorated(vm: Interpreter, callee: Any, function: Any, args: Any, kwargs: Any, /, **options: Any) -> Any:
    return _checkpoint(vm, checkpoint, function, *args, **options, **kwargs)


@rule(create_selective_checkpoint_contexts)
def _selective_contexts(vm: Interpreter, function: Any, /, policy_fn_or_list: Any, *args: Any, **kwargs: Any) -> Any:
    """What a policy reads isn't guarded, since it changes no result."""
    if isinstance(policy_fn_or_list, list):
        vm.containers.read_all(policy_fn_or_list)
    with vm.recorder.paused():
        return function(policy_fn_or_list, *args, **kwargs)


class _RecordedCheckpoint:
    """The nodes of one checkpoint."""

    def __init__(self, vm: Interpreter, options: dict[str, Any], is_reentrant: bool) -> None:
        self.vm, self.options, self.is_reentrant = vm, options, is_reentrant
        self.nodes = vm.recorder.builder.nodes
        self.start = len(self.nodes)
        self.updates: list[_Update] = []

    def record(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], policy: SavePolicy | None) -> Any:
        vm, recorder = self.vm, self.vm.recorder
        writes, effects = recorder.input_writes, vm.effect_count()
        outer = vm.rule_state.get(_RecordedCheckpoint), recorder.save_policy
        with recorder.resumed():
            tensors = recorder.value([arg for arg in args if isinstance(arg, Tensor)])
            recorder.append(autograd.begin_checkpoint, tensors or (), (), Effect.CHECK)
            vm.rule_state[_RecordedCheckpoint], recorder.save_policy = self, policy or recorder.save_policy
            try:
                result = vm.call(function, args, dict(kwargs))
            finally:
                vm.rule_state[_RecordedCheckpoint], recorder.save_policy = outer
                recorder.append(autograd.end_checkpoint, (True,) if self.is_reentrant else (), (), Effect.CHECK)
            nodes = self.nodes[self.start :]
            if self.updates and vm.recording:
                self._note_counters(result)
            if (
                recorder.input_writes - writes != len(self.updates)
                or vm.effect_count() > effects
                or any(node.effect is Effect.EXTERNAL for node in nodes)
            ):
                vm.refuse("a checkpointed function changes state outside itself, which eager does again in backward")
            elif not self.options.get("preserve_rng_state", True) and any(n.effect is Effect.RANDOM for n in nodes):
                vm.refuse("a checkpoint with `preserve_rng_state=False` draws random numbers, and others in backward")
        return result

    def _note_counters(self, result: Any) -> None:
        """Add the batch norms' counters to the updates, unless what they hold or the result rules that out."""
        vm, origins = self.vm, self.vm.recorder.builder.origins
        if _has_nested_history(vm, result) or any(node.op == aten.item.default for node in self.nodes[self.start :]):
            self.updates.clear()  # with `momentum=None`, a norm reads its counter, and the second update differs
            return
        for position, node in enumerate(self.nodes[self.start :], self.start):
            is_count = node.op == aten.add_.Tensor and node.args[1:] == (1, 1) and not node.args[0].ndim
            if is_count and node.args[0].dtype is torch.int64 and node.args[0].name in origins:
                counter = vm.outside.inputs[origins[node.args[0].name]][1]
                if not counter.ndim:
                    self.updates.append(_Update(position, counter, 1, 1))

    def repeated(self) -> list[_Update]:
        """Torch stops recomputing once it has all the tensors that were saved."""
        stops_early = self.vm.getattr(checkpointing, EARLY_STOP, None)
        stops_early = self.options.get("early_stop", True) if stops_early is None else stops_early
        last = max((at for at, node in enumerate(self.nodes[self.start :], self.start) if _saves(node)), default=-1)
        is_whole = self.is_reentrant or (last >= 0 and not stops_early)
        return [update for update in self.updates if is_whole or update.position <= last]


def _saves(node: Node) -> bool:
    return bool(node.saves) or (node.op == autograd.custom and any(node.args[3]))


@rule(torch.batch_norm, torch.instance_norm)
def _norm(vm: Interpreter, function: Any, /, *args: Any) -> Any:
    """Inside a checkpoint, note how the running statistics change."""
    recorded = vm.rule_state.get(_RecordedCheckpoint)
    statistics = [tensor for tensor in args[3:5] if isinstance(tensor, Tensor)]
    if recorded is None or len(args) < 7 or not args[5] or not statistics:
        return DECLINE
    vm.recorder.value(statistics)
    if not all(map(vm.recorder.is_input, statistics)):
        return DECLINE
    decay = 1.0 - args[6]
    decayed = [tensor * decay for tensor in statistics]
    result = call_torch(vm, run_directly, function, *args)
    position = len(recorded.nodes) - (function is torch.batch_norm)  # instance norm writes only after it has saved
    recorded.updates += [_Update(position, new, decay, new - old) for new, old in zip(statistics, decayed, strict=True)]
    return result


class _RepeatsUpdates(torch.autograd.Function):
    """Updates running statistics a second time, as eager does when a gradient reaches the checkpoint."""

    @staticmethod
    def forward(ctx: Any, updates: Sequence[tuple[Tensor, Any, Any]], *results: Tensor) -> tuple[Tensor, ...]:
        ctx.updates = updates
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        for tensor, decay, shift in ctx.updates if any(grad is not None for grad in grads) else ():
            tensor.data.mul_(decay).add_(shift)
        return None, *grads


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


def _as_reentrant(vm: Interpreter, result: Any, mark: Tensor) -> Any:
    if _has_nested_history(vm, result):
        vm.refuse("a reentrant checkpoint returns tensors in a container, and torch gives those no gradient")
    for node in nodes_since(mark, [item for item in _items(vm, result) if isinstance(item, Tensor)]):
        autograd.make_first_order(node)
    return _through(vm, result, _Reentrant)


def _items(vm: Interpreter, result: Any) -> list[Any]:
    return vm.items(result) if isinstance(result, tuple) else [result]


def _has_nested_history(vm: Interpreter, result: Any) -> bool:
    nested = leaves_of([item for item in _items(vm, result) if not isinstance(item, Tensor)])
    return any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in nested)


def _through(vm: Interpreter, result: Any, function: type, *args: Any) -> Any:
    """The result, with its tensors passed through a `Function`. `_Reentrant` takes those without grad too."""
    items = _items(vm, result)
    chosen = [isinstance(item, Tensor) and (item.requires_grad or function is _Reentrant) for item in items]
    tensors = [item for item, is_chosen in zip(items, chosen, strict=True) if is_chosen]
    passed = iter(apply_function(vm, function, *args, *tensors) if tensors else ())
    items = [next(passed) if is_chosen else item for item, is_chosen in zip(items, chosen, strict=True)]
    if not isinstance(result, tuple):
        return items[0]
    return tuple(items) if function is _Reentrant else from_parts(type(result), *items)
