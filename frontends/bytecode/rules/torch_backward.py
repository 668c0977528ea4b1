"""Rules for `backward()` and `autograd.grad`. A backward that the graph can't hold exactly is an opaque call."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sferic.frontends._torch.state import active_transform
from sferic.frontends._torch.tensors import TENSOR_HOOKS, has_accumulator_hooks
from sferic.frontends.bytecode.backward import Backwards, RecordedBackward, hooks_of
from sferic.frontends.bytecode.calls import DECLINE, call_unrecorded, rule
from sferic.frontends.bytecode.histories import leaves_behind
from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.frontends.bytecode.kinds import TENSORS
from sferic.frontends.bytecode.rules.torch_bindings import run_unrecorded, torch_rule
from sferic.frontends.recording.reach import Reach
from sferic.frontends.recording.wrappers import is_wrapper_subclass
from sferic.ir._torch import any_autocast, has_saved_tensor_hooks, runs_every_node, storage_of
from sferic.ir.values import Value

# The names of the roots and of their gradients.
_PARAMETERS: dict[Any, tuple[str, str]] = {
    Tensor.backward: ("self", "gradient"),
    torch.autograd.backward: ("tensors", "grad_tensors"),
    torch.autograd.grad: ("outputs", "grad_outputs"),
}
_signature = functools.cache(inspect.signature)

torch_rule(runs_every_node)(run_unrecorded)


@rule(*_PARAMETERS)
def _go_backward(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        bound = _signature(function).bind(*args, **kwargs)
    except TypeError:
        return DECLINE
    given, names = bound.arguments, (*_PARAMETERS[function], "inputs")
    for name, value in given.items():
        given[name] = _listed(vm, value) if name in names else vm.outside.specialize(value)
    roots, seeds, inputs = (_tensors_in(given.get(name)) for name in names)
    accumulates, create_graph = function is not torch.autograd.grad, bool(given.get("create_graph"))
    reason: str | None
    if given.get("is_grads_batched") or given.get("grad_variables") is not None:
        reason = "its gradients are batched, or given as `grad_variables`"
    else:
        reason = _why_not_plain(vm, roots, seeds, inputs) or _why_inexact(vm, roots, inputs, accumulates, create_graph)
    if not reason:
        with vm.recorder.paused():
            targets = inputs or leaves_behind(roots)
        reason = _why_unwatchable(vm, targets, accumulates)
    if reason:
        vm.refuse_opaque(f"`{function.__name__}` can't be recorded: {reason}")
    if not vm.recording:
        return call_unrecorded(vm, function, bound.args, bound.kwargs)
    for tensor in inputs if accumulates else ():
        if tensor.grad_fn:
            vm.call(Tensor.retain_grad, (tensor,))  # as the engine would
    engine = functools.partial(function, *bound.args, **bound.kwargs)
    try:
        return RecordedBackward(vm, create_graph).run(engine, roots, seeds or [None] * len(roots), targets, accumulates)
    except Exception as error:
        vm.refuse_opaque(f"`{function.__name__}` raises {type(error).__name__}")
        raise
    finally:
        vm.notice_failure()


def _listed(vm: Interpreter, given: Any) -> Any:
    """An argument with its iterable read through the interpreter."""
    if type(given) is dict:
        return dict(vm.containers.read_all(given))
    is_iterable = not isinstance(given, Tensor | dict | torch.autograd.graph.GradientEdge) and hasattr(
        given, "__iter__"
    )
    return tuple(vm.items(given)) if is_iterable else given


def _tensors_in(given: Any) -> list[Any]:
    if given is None:
        return []
    if type(given) is dict:
        return [*given.values()]
    return [*given] if type(given) is tuple else [given]


def _inputs(vm: Interpreter) -> list[tuple[Value, Tensor]]:
    pairs = zip(vm.recorder.builder.inputs, vm.outside.inputs, strict=True)
    return [(value, real) for value, (_, real) in pairs if value.is_tensor]


def _why_not_plain(vm: Interpreter, roots: Sequence[Any], seeds: Sequence[Any], inputs: Sequence[Any]) -> str | None:
    tensors = [*roots, *(seed for seed in seeds if seed is not None), *inputs]
    if vm.plan and vm.plan.why_backward_is_opaque:
        return vm.plan.why_backward_is_opaque
    if transform := active_transform():
        return f"{transform} is active"
    if not all(type(tensor) in TENSORS or is_wrapper_subclass(tensor) for tensor in tensors):
        return "it is given something other than plain tensors"
    if vm.recorder.state.read(torch.is_anomaly_enabled, ()):
        return "anomaly mode is on"
    if vm.recorder.state.read(has_saved_tensor_hooks, ()):
        return "hooks see the tensors that are saved"
    if vm.recorder.value(tensors) is None:
        return str(vm.recorder.failure)
    return None


def _why_inexact(
    vm: Interpreter, roots: Sequence[Tensor], inputs: Sequence[Tensor], accumulates: bool, create_graph: bool
) -> str | None:
    recorder, outside = vm.recorder, vm.outside
    reach = Reach(recorder.builder.nodes, recorder.value(roots))
    pairs = _inputs(vm)
    reached = [real for value, real in pairs if value in reach.values and value.requires_grad]
    # Any input that is asked for may lie behind one that has a history.
    asked = {id(tensor) for tensor in inputs if recorder.is_input(tensor)}
    for tensor in reached:
        is_end = bool(inputs) and (not asked or (asked == {id(tensor)} and not accumulates))
        if not is_end and not outside.attribute(tensor, "is_leaf"):
            return "it reaches a history from before the call"
    if create_graph and any(value.name in recorder.builder.handles for value in reach.values):
        return "`create_graph` meets a tensor subclass"
    if reach.has_sparse_gradient():
        return "a gradient is sparse"
    if any_autocast() and reach.is_narrowed_by_autocast():
        return "autocast would narrow its matrix products"
    if create_graph and reach.has_reentrant_checkpoint():
        return "`create_graph` meets a reentrant checkpoint"
    if create_graph and reach.may_give_a_constant():
        return "its gradient's history can't be foreseen"
    if reach.sees_later_write({value: storage_of(real) for value, real in pairs}):
        return "it would see a write that came after the forward"
    return None


def _why_unwatchable(vm: Interpreter, targets: Sequence[Tensor], accumulates: bool) -> str | None:
    """Why the recording might miss something that happens to the gradients of these tensors."""
    recorder, outside = vm.recorder, vm.outside
    if not all(map(recorder.knows, targets)):
        return "it reaches a tensor of unknown origin"
    inputs = list(filter(recorder.is_input, targets))
    if any(map(recorder.is_input, Backwards.of(vm).retained.values())):
        return "an input that is no leaf keeps its gradient"
    made_to_require_grad = {id(real) for value, real in _inputs(vm) if not value.requires_grad}
    for tensor in inputs:
        if Backwards.of(vm).had_hooks.get(id(tensor)):
            return "the call adds to the hooks of a tensor from outside it"
        if tensor.grad_fn and id(tensor) in made_to_require_grad and not accumulates:
            continue
        if not outside.attribute(tensor, "is_leaf"):
            if accumulates or outside.attribute(tensor, "retains_grad") or hooks_of(vm, tensor, TENSOR_HOOKS):
                return "it reaches a history from before the call"
        elif hasattr(Tensor, "grad_dtype") and outside.attribute(tensor, "grad_dtype") is not tensor.dtype:
            return "a tensor has a `grad_dtype` of its own"
        elif accumulates and tensor.grad is not None and tensor.grad.layout is not torch.strided:
            return "a gradient is sparse"
    if accumulates and inputs and outside.guarded_call(has_accumulator_hooks, *inputs):
        return "a hook hangs on the node that accumulates a gradient"
    return None
