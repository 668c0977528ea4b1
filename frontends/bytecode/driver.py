"""Run a function that makes opaque calls: its barriers for real, and what lies between them as compiled segments.

The frames that lead to an opaque call are kept as the interpreter's frames, with real values, and nothing is recorded.
So a segment that misses has nothing earlier to undo, and an exception finds its handler as in any frame.
"""

from __future__ import annotations

import inspect
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType
from typing import Any, Protocol

import torch
from attrs import define

from sferic.frontends._torch.callables import MODULE_CALL, MODULE_INNER_CALL, call_module
from sferic.frontends.bytecode import calls
from sferic.frontends.bytecode.calls import RULES, Args, Kwargs
from sferic.frontends.bytecode.deferred import Concretizer
from sferic.frontends.bytecode.frames import Frame, PreparedCode, is_library, is_users, without_interpreter
from sferic.frontends.bytecode.interpreter import MAX_INSTRUCTIONS, Interpreter, Opacity, Refusal
from sferic.frontends.bytecode.segments import UNCOMPILED, Segment, SplitCode, TracedCode
from sferic.ir.graph import Source

MAX_DRIVEN_DEPTH = 100  # frames, past which calls are native, and so meet Python's own recursion limit
_IDLE_CALLS = 3  # after so many calls with no tensor op, a function is called natively...
_IDLE_SPACING = 64  # ...but for one call in so many, since another branch may have some
_FUTILE_TRACES = 3
# Python outside segments is interpreted. A function in which that takes much of the time is better off as a fallback.
_MANY_INSTRUCTIONS = 20_000
_INSTRUCTION_SECONDS = 5e-7
_MOST_INTERPRETED = 0.1  # of a call's time
_SLOW_CALLS = 4  # in a row

_ASYNCHRONOUS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE
_STACK_READERS = frozenset(map(id, (sys._getframe, inspect.currentframe, inspect.stack)))
_TORCH_CALLERS = tuple(
    os.path.dirname(str(part.__file__)) for part in (torch.nn.modules, torch.nn.parallel, torch.optim)
)

# Given a segment, the function that serves it. That takes the driver and the arguments, and gives the result.
Compiler = Callable[["Plan", Segment], Callable[["Driver", Args], Any]]


@define
class OpaqueCall:
    """Why a function is split, and the user's line that leads there."""

    reason: str
    where: Source | None


class EarlierPlan(Protocol):
    """What another process has learnt of the same function."""

    def restore(self, plan: Plan, split: SplitCode) -> None: ...

    def may_be_busy(self, code: CodeType) -> bool: ...


class Plan:
    """What the traces of one compiled function have shown: its barriers, and the segments between them."""

    def __init__(self, compile_segment: Compiler, accepted: Opacity, opaque_calls: list[OpaqueCall]) -> None:
        self.compile_segment = compile_segment
        self.accepted = accepted  # the least that a refusal must be for it to split the function
        self.opaque_calls = opaque_calls
        self.why_backward_is_opaque: str | None = None  # once a graph with a backward inside it has failed
        self.splits: dict[int, SplitCode] = {}  # all by the id of a code object
        self.busy: set[int] = set()  # the functions under which a tensor op has run
        self.idle_calls: Counter[int] = Counter()
        self.segments: dict[tuple[SplitCode, int, int], tuple[Segment, Callable[[Driver, Args], Any]]] = {}
        self.saved: EarlierPlan | None = None
        self.slow_calls = 0
        self.refusal: Refusal | None = None  # why the function is split no longer

    def note_cost(self, instructions: int, seconds: float) -> None:
        is_slow = instructions > max(_MANY_INSTRUCTIONS, _MOST_INTERPRETED * seconds / _INSTRUCTION_SECONDS)
        self.slow_calls = self.slow_calls + 1 if is_slow else 0
        if self.slow_calls >= _SLOW_CALLS and self.accepted is Opacity.UNKNOWN:
            reason = "it runs a long Python loop beside an opaque call. Give the loop a function of its own"
            self.refusal = Refusal(reason, next((call.where for call in self.opaque_calls), None))

    def split(self, code: PreparedCode) -> SplitCode:
        key = id(code.native)
        if key not in self.splits:
            split = SplitCode(code, _serve)
            if self.saved:
                self.saved.restore(self, split)
            self.splits.setdefault(key, split)
        return self.splits[key]

    def note(self, reason: str, where: Source | None) -> None:
        if (call := OpaqueCall(reason, where)) not in self.opaque_calls:
            self.opaque_calls.append(call)

    def place(self, where: Source | None) -> None:
        """Give a line to the opaque calls that have none, since no frame of their trace was the user's."""
        for call in [call for call in self.opaque_calls if call.where is None and where]:
            self.opaque_calls[:] = [other for other in self.opaque_calls if other is not call]
            self.note(call.reason, where)

    def cut(self, vm: Interpreter, refusal: Refusal, culprit: int | None) -> bool:
        """A recording has just stopped. If that is no reason to fall back, put a barrier in each open frame."""
        traced = vm.segment
        opacity = max(refusal.opacity, Opacity.UNKNOWN) if traced and not vm.is_past_limit() else refusal.opacity
        if traced and not vm.frames and opacity is Opacity.UNKNOWN:  # an object that lives across an accepted barrier
            opacity = Opacity.REQUIRED
        if refusal.transient or opacity < self.accepted:
            return False
        self._note_work(vm)
        if traced and not vm.frames:
            return traced.segment.split.mark(traced.makers())
        self.note(refusal.reason, vm.users_line())
        # Torch is kept from symbolic numbers by a mode. Nothing can be traced under that, or under a transform.
        goes_on = not (vm.recorder.symbols.has_numbers or vm.recorder.transforms.depth)
        for frame in vm.frames:
            if traced and frame.code is traced:
                traced.segment.split.mark([frame.next - 1 if culprit is None else culprit])
                traced.is_over = True
            elif frame.namespace is None and not frame.code.native.co_flags & _ASYNCHRONOUS:
                split = self.split(frame.code)
                split.mark([max(frame.next - 1, 0)])
                if goes_on and not _is_foreign(frame.code.native, frame.globals):
                    frame.code = split.served
        vm.driver = Driver(self) if goes_on else None
        return True

    def discards(self, vm: Interpreter, traced: TracedCode) -> bool:
        """A segment's trace has ended. If it raised, or ran no tensor op, those instructions become barriers.

        So do the margins of one that is traced on every call, since they may only pass a changing value along.
        And so does the largest call in one that is traced often, so that what lies around it fixes none of its sizes.
        """
        segment = traced.segment
        if traced.raised_at is not None:
            segment.split.mark([traced.raised_at])
            return True
        if not vm.recording:
            return False
        if self._note_work(vm):
            segment.traces += 1
            margins = traced.margins() if segment.traces_in_a_row >= _FUTILE_TRACES else []
            largest = traced.largest_call() if segment.traces > _FUTILE_TRACES and segment.start else []
            is_trimmed = segment.split.mark(margins + largest)
            if is_trimmed:  # it reads fewer variables now
                self.segments.pop((segment.split, segment.start, id(segment.globals)), None)
            return is_trimmed
        self.idle_calls.update(dict.fromkeys(vm.entered, _IDLE_CALLS))
        segment.split.mark(traced.visited)
        return True

    def _note_work(self, vm: Interpreter) -> bool:
        has_work = vm.recorder.has_tensor_ops()
        if has_work:
            self.busy.update(id(frame.code.native) for frame in vm.frames)
            if vm.segment:
                self.busy.add(id(vm.segment.native))
        return has_work


class Driver:
    """One call of a split function."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.traced = self.fell_back = False  # some segment was, or did
        self.program: Any = None  # of the last segment
        self.warning: Any = None  # of a segment that fell back, to be given if the call returns

    def run(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        vm, start = Interpreter.driven(self), time.thread_time()
        try:
            return vm.call(function, args, kwargs)
        except BaseException as error:
            error.__traceback__ = without_interpreter(error.__traceback__)
            raise
        finally:
            self.plan.note_cost(MAX_INSTRUCTIONS - vm.budget, time.thread_time() - start)

    def start(self, vm: Interpreter, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """Make a call at a barrier: a Python function that may lead to tensor ops gets a frame, with segments."""
        if id(function) in _STACK_READERS:  # only real frames can answer it
            self.plan.accepted = Opacity.NEVER
        callee, given, named = _python_function(function, args, kwargs)
        if callee is MODULE_CALL or callee is call_module:
            return RULES[id(callee)](vm, callee, *given, **named)
        if id(callee) in calls.AT_BARRIERS:
            result = calls.apply_rule(vm, RULES[id(callee)], callee, given, named)
            if result is not calls.DECLINE:
                return result
        if callee is None or not self._enters(vm, callee):
            return calls.call_unrecorded(vm, function, args, kwargs)
        if callee.__code__.co_flags & inspect.CO_GENERATOR and not vm.has_recorded:
            vm = Interpreter.driven(self)  # another thread may be the one to resume it
        return calls.enter(vm, callee, given, named)

    def _enters(self, vm: Interpreter, function: FunctionType) -> bool:
        plan, code = self.plan, function.__code__
        if code.co_flags & _ASYNCHRONOUS or len(vm.frames) >= MAX_DRIVEN_DEPTH or calls.has_rule(vm, function):
            return False
        if id(code) not in plan.busy and code.co_name not in ("forward", MODULE_INNER_CALL.__name__):
            if plan.saved and vm.frames and id(code) not in plan.idle_calls and not plan.saved.may_be_busy(code):
                plan.idle_calls[id(code)] = _IDLE_CALLS
            plan.idle_calls[id(code)] += 1
            if plan.idle_calls[id(code)] > _IDLE_CALLS and plan.idle_calls[id(code)] % _IDLE_SPACING:
                return False
        if not vm.frames:
            return True
        wrapped = inspect.unwrap(function) if "__wrapped__" in vars(function) else function
        return type(wrapped) is not FunctionType or not _is_foreign(wrapped.__code__, wrapped.__globals__)


def _serve(vm: Interpreter, frame: Frame, split: SplitCode) -> None:
    """The instruction that stands for the segment which starts there."""
    driver, start = vm.driver, frame.next - 1
    assert driver is not None
    plan = driver.plan
    if frame.handled is None:
        key = split, start, id(frame.globals)
        if key not in plan.segments:
            segment = Segment(split, frame, start)
            plan.segments[key] = segment, plan.compile_segment(plan, segment)
        segment, serve = plan.segments[key]
        if vm.has_recorded:
            Concretizer(vm.outside_ids)((frame.locals, frame.stack))
        args = (*[frame.locals[slot] for slot in segment.reads], *frame.stack)
        result = calls.call_while_handling(vm, serve, (driver, args), {})
        if driver.traced:
            _learn(plan, vm, split)
        if result is not UNCOMPILED:
            return segment.apply(frame, result)
    frame.code = split.plain
    operation, arg = split.code.instructions[start]
    return operation(vm, frame, arg)  # type: ignore[no-any-return]


def _learn(plan: Plan, vm: Interpreter, split: SplitCode) -> None:
    """Tell the plan what a segment's trace couldn't see, since it lacks the frames above its own."""
    if id(split.code.native) in plan.busy:
        plan.busy.update(id(frame.code.native) for frame in vm.frames)
    plan.place(vm.users_line())


def _python_function(function: Any, args: Args, kwargs: Kwargs) -> tuple[FunctionType | None, Args, Kwargs]:
    """The Python function that a call leads straight to, if any, with its arguments."""
    while type(function) is not FunctionType:
        if type(function) is MethodType:
            function, args = function.__func__, (function.__self__, *args)
        elif type(function) is partial:
            function, args, kwargs = function.func, (*function.args, *args), function.keywords | kwargs
        else:
            method = next((vars(cls)["__call__"] for cls in type(function).__mro__ if "__call__" in vars(cls)), None)
            return method if type(method) is FunctionType else None, (function, *args), kwargs
    return function, args, kwargs


def _is_foreign(code: CodeType, globals_: dict[str, Any]) -> bool:
    """Whether this is library code that isn't expected to call a model. It is opaque as a whole."""
    return _is_foreign_file(code.co_filename, str(globals_.get("__name__")).partition(".")[0])


@lru_cache(maxsize=4096)
def _is_foreign_file(filename: str, package: str) -> bool:
    if is_library(filename):
        return not filename.startswith(_TORCH_CALLERS)
    if is_users(filename):
        return False
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package]
    return not any(getattr(module, "__dict__", {}).get("torch") is torch for module in modules)


@calls.family
def _segments(function: Any) -> Any:
    return (lambda vm, segment, *values: segment.enter(vm, values)) if type(function) is Segment else None
