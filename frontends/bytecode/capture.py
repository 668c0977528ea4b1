"""Run one call in the interpreter, and assemble its graph, guards and effects."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from attrs import evolve, frozen

from sferic.frontends.bytecode.causes import explain_recording
from sferic.frontends.bytecode.driver import Plan
from sferic.frontends.bytecode.frames import without_interpreter
from sferic.frontends.bytecode.histories import Histories
from sferic.frontends.bytecode.interpreter import Interpreter, Refusal
from sferic.frontends.bytecode.outside import Policy
from sferic.frontends.bytecode.recipes import CannotRebuild, Recipes
from sferic.frontends.bytecode.rehearsal import Rehearsal
from sferic.frontends.bytecode.rewinding import has_changed_nothing
from sferic.frontends.bytecode.rules.torch_dispatch import divert
from sferic.frontends.bytecode.segments import Segment
from sferic.frontends.guards.boundary import Boundary, Guard, GuardKind, overlap_groups
from sferic.frontends.guards.paths import AccessPath, Attribute, CallArgument, CallResult, Constant
from sferic.frontends.recording import Unrecordable
from sferic.ir._torch import saved_tensor_hooks
from sferic.ir.errors import is_interruption, reraise_interruption, summary
from sferic.ir.graph import Effect, Graph
from sferic.ir.raising import raises_too_late
from sferic.ir.storage import returns_history

_GUARDS_OF_A_REFUSAL = 5_000


class Repeatable(Exception):
    """The call raised this error before it had changed anything, so it can be made again, natively."""


@frozen(eq=False)
class CapturedCall:
    """A call's result, with a graph or a refusal. A refusal's guards only recognise the calls that would meet it."""

    result: Any
    boundary: Boundary
    graph: Graph | None
    examples: tuple[Any, ...]  # this call's inputs
    refusal: Refusal | None
    is_tentative: bool = False  # the refusal stands only if the next call would do the same
    is_cut: bool = False  # the trace has put new barriers in the plan, and leaves no variant


def capture(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    policy: Policy,
    name: str,
    owner: object = None,
    rehearse: bool = False,
    plan: Plan | None = None,
) -> CapturedCall:
    """The call really runs, whether or not it can be recorded. What it raises comes through, or as `Repeatable`.

    With `rehearse`, a call that gives a graph is then taken back.
    """
    vm = Interpreter(policy, owner, plan)
    vm.recorder.divert = partial(divert, vm)
    vm.recorder.rehearsal = vm.outside.rehearsal = rehearsal = Rehearsal() if rehearse else None
    try:
        with ExitStack() as exits:
            if rehearsal and saved_tensor_hooks(True):  # a checkpoint around the call counts what is saved
                exits.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved))
            try:
                exits.enter_context(vm.recorder)
            except Exception as error:
                reraise_interruption(error)
                raise Repeatable(summary(error)) from None
            result, boundary, graph = _run(vm, function, args, kwargs, name)
        captured = _captured(vm, result, boundary, graph)
        if rehearsal and captured.graph:
            vm.recorder.state.restore()
            rehearsal.undo()
        return captured
    except BaseException as error:
        error.__traceback__ = without_interpreter(error.__traceback__)
        raise
    finally:
        vm.release()
        vm.outside.end_rehearsal()


def _run(
    vm: Interpreter, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], name: str
) -> tuple[Any, Boundary, Graph | None]:
    outside = vm.outside
    try:
        labels = _parameter_names(function, len(args))
        if not outside.is_constant(function):
            outside.register(Constant(function, "self" if isinstance(function, MethodType) else name), function)
        positional = tuple(outside.read(CallArgument(at, labels[at]), arg) for at, arg in enumerate(args))
        keywords = {key: outside.read(CallArgument(key, str.__str__(key)), arg) for key, arg in kwargs.items()}
        result = vm.call(function, positional, keywords)
        vm.notice_failure()
        boundary, graph = Boundary(len(args), tuple(kwargs), (), tuple(outside.streams.values())), None
        if vm.plan and vm.segment and vm.plan.discards(vm, vm.segment):
            vm.is_cut = True
        elif vm.recording:
            boundary, graph = _finish(vm, boundary, result, name)
    except BaseException as error:
        is_repeatable = has_changed_nothing(vm) and not is_interruption(error)
        vm.stop(error)
        if is_repeatable:
            raise Repeatable(summary(error)) from None
        raise
    return vm.stop(result), boundary, graph


def _captured(vm: Interpreter, result: Any, boundary: Boundary, graph: Graph | None) -> CapturedCall:
    outside = vm.outside
    state = [
        Guard(GuardKind.EQUALS, CallResult(f, tuple(map(Constant, a))), value)
        for (f, a), value in vm.recorder.state.at_entry.items()
    ]
    if graph is None or vm.tentative_refusal:
        guards = (*state, *outside.guards[:_GUARDS_OF_A_REFUSAL], *_rough_guards(outside.inputs))
        boundary = Boundary(boundary.positional, boundary.keywords, guards, boundary.streams)
        refusal = vm.refusal or vm.tentative_refusal
        return CapturedCall(result, boundary, None, (), refusal, is_tentative=vm.refusal is None, is_cut=vm.is_cut)
    examples = tuple(value for _, value in outside.inputs)
    return CapturedCall(result, evolve(boundary, guards=(*state, *outside.guards)), graph, examples, None)


def _finish(vm: Interpreter, boundary: Boundary, result: Any, name: str) -> tuple[Boundary, Graph | None]:
    """The function has run, so whatever goes wrong here costs only the recording."""
    try:
        whole, graph = _describe(vm, boundary, result, name)
    except (CannotRebuild, Unrecordable) as error:
        vm.notice_failure()
        vm.refuse(str(error))
    except RecursionError:
        vm.refuse("it makes objects that are nested too deeply to be made again")
    except Exception as error:
        reraise_interruption(error)
        vm.refuse(f"its recording can't be finished ({summary(error)})")
    else:
        vm.check_limits(more_effects=len(whole.epilogue) - len(vm.outside.effects))
        if vm.recording:
            return whole, graph
    return boundary, None


def _describe(vm: Interpreter, boundary: Boundary, result: Any, name: str) -> tuple[Boundary, Graph]:
    outside, recorder = vm.outside, vm.recorder
    recipes = Recipes(outside)
    for close in vm.finalizers:
        close()
    outside.repeat_versions()
    histories = Histories(vm)
    for function, args, _ in vm.containers.lasting_effects():
        recipes.step(function, *args)
    operand = recipes.operand(result)
    histories.describe(recipes)
    outside.guard_aliases()
    vm.containers.guard_aliases()
    vm.containers.shared.clear()  # it makes room for the graph's copy
    graph, operand = histories.settle(recorder.finish(name), recipes, operand)
    graph, causes = explain_recording(graph, recorder.symbols, [path for path, _ in outside.inputs])
    for function, args in recorder.state.changes():
        recipes.step(function, *args)
    written = tuple(sorted(recorder.written))
    if vm.segment and recorder.open_blocks:
        raise Unrecordable("a block of torch's, such as autocast, is open across an opaque call")
    if (vm.segment or written or vm.effect_count() or recorder.state.changes()) and (node := raises_too_late(graph)):
        raise Unrecordable(f"an error of {node.op} would lose the call's writes, after an op that can't be undone")
    if outside.rehearsal and (node := next((n for n in graph.nodes if n.effect is Effect.EXTERNAL), None)):
        raise Unrecordable(f"it would have to run {node.op} twice, whose effect can't be undone")
    if outside.rehearsal and outside.rehearsal.rewrites_history():
        raise Unrecordable("it writes to an input that has an autograd history, which can't be undone")
    tracked = returns_history(graph) and any(output.requires_grad for node in graph.nodes for output in node.outputs)
    with recorder.paused():
        overlaps = overlap_groups([value for _, value in outside.inputs], written, tracked) if written else ()
    whole = evolve(
        boundary,
        inputs=tuple(path for path, _ in outside.inputs),
        conditions=tuple(recorder.conditions),
        written=written,
        thawed=recorder.thawed,
        overlaps=overlaps,
        tracks_gradients=tracked,
        autocast=recorder.state.autocast,
        epilogue=tuple(recipes.steps),
        result=operand,
        causes=causes,
    )
    return whole, graph


def _rough_guards(inputs: Sequence[tuple[AccessPath, Any]]) -> list[Guard]:
    """Guards of a refusal, with which a call on another kind of tensor is still traced."""
    return [
        Guard(GuardKind.IS, Attribute(path, name), getattr(value, name))
        for path, value in inputs
        if isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter)
        for name in ("dtype", "layout", "is_nested", "ndim")
    ]


def _parameter_names(function: Any, count: int) -> list[str]:
    if type(function) is Segment:
        return function.labels + ["a temporary"] * count
    skipped = 0
    for _ in range(16):  # a chain of wrappers may be a cycle
        if isinstance(function, MethodType):
            function, skipped = function.__func__, skipped + 1
        elif isinstance(function, FunctionType) and "__wrapped__" in vars(function):
            function = vars(function)["__wrapped__"]
    code = function.__code__ if isinstance(function, FunctionType) else None
    names = list(code.co_varnames[skipped : code.co_argcount]) if code else []
    return names + [f"args[{at}]" for at in range(len(names), count)]
