"""Run Python code on real objects, one instruction at a time."""

from __future__ import annotations

import contextlib
import copy
import enum
import functools
import sys
from collections.abc import Callable
from types import MethodType, TracebackType
from typing import TYPE_CHECKING, Any, TypeVar, cast

from attrs import define
from torch.nn import Module

from sferic.frontends.bytecode import calls
from sferic.frontends.bytecode.containers import Containers
from sferic.frontends.bytecode.deferred import Concretizer
from sferic.frontends.bytecode.forecast import Forecast
from sferic.frontends.bytecode.frames import LOOP, Frame, is_users, traceback_frame, without_interpreter
from sferic.frontends.bytecode.outside import Outside, Policy
from sferic.frontends.bytecode.protocols import attributes, iteration
from sferic.frontends.bytecode.rewinding import rewind
from sferic.frontends.bytecode.torch_recorder import TorchRecorder
from sferic.frontends.guards.paths import MISSING, AccessPath, describe
from sferic.ir.errors import is_interruption
from sferic.ir.graph import Source

if TYPE_CHECKING:
    from sferic.frontends.bytecode.driver import Driver, Plan
    from sferic.frontends.bytecode.segments import TracedCode

T = TypeVar("T")

MAX_DEPTH = 400  # interpreted frames
MAX_NESTING = 48  # of those, the ones called by a descriptor, an operator or a builtin, which use Python's own stack
MAX_INSTRUCTIONS = 5_000_000
MAX_NODES = 200_000
MAX_GUARDS = 100_000  # with effects
_CHECK_SPACING = 100  # instructions
_FRAMES_TO_TRACE = 150  # of Python's stack, for the interpreter, the recorder and the passes

_source = functools.lru_cache(maxsize=1024)(Source)  # each node keeps one, and a line makes many


class Opacity(enum.IntEnum):
    """How good a reason a refusal is to split the function there, where it would otherwise fall back."""

    NONE = enum.auto()
    UNKNOWN = enum.auto()  # it is at code that can't be recorded, but can be called for real each time
    REQUIRED = enum.auto()  # the user has asked for that, or the order of effects does
    NEVER = enum.auto()  # more than any refusal has


@define
class Refusal:
    """Why a call can't be recorded."""

    reason: str
    where: Source | None
    transient: bool = False  # another call may well be recorded
    opacity: Opacity = Opacity.NONE


class Interpreter:
    """Runs one call. It records until it meets something that it can't, and from then on only finishes open frames."""

    def __init__(self, policy: Policy, owner: object = None, plan: Plan | None = None) -> None:
        self.owner = owner  # who asked for the recording, so that a rule can recognise a call back to them
        self.recorder = TorchRecorder(lambda value: self.outside.add_input(value), self.locate, self.is_catching)
        self.outside = Outside(self.recorder, policy)
        self.containers = Containers(self.outside)
        self.recording = True
        self.refusal: Refusal | None = None
        self.tentative_refusal: Refusal | None = None  # see `refuse_tentatively`
        self.frames: list[Frame] = []
        self.nesting = 0
        self.deepest = 4  # the nesting for which Python's stack is known to have room
        self.budget = MAX_INSTRUCTIONS
        self.forecast = Forecast()
        self.next_check = MAX_INSTRUCTIONS  # the budget at which the limits are next looked at
        self.class_attributes: dict[int, dict[str | None, Any]] = {}  # what `lookup` has found in each class
        self.namespaces: dict[int, Any] = {}  # the `__dict__` of each outside object
        self.functions: dict[int, Any] = {}  # the outside functions whose code is guarded
        self.families: dict[int, tuple[Any, list[Any]]] = {}  # the rules found for a code object or a C method
        self.module_names: dict[AccessPath, str] = {}
        self.rule_state: dict[Any, Any] = {}  # what rules keep from one call of theirs to the next
        self.finalizers: list[Callable[[], None]] = []  # what rules have left to do once the call has returned
        self.kept_by_torch: list[Any] = []  # fresh objects that torch keeps, though they are neither result nor effect
        self.outside_ids: set[int] = set()  # the objects that were outside when the recording stopped
        self.entered: set[int] = set()  # the ids of the code objects that have had a frame
        self.plan = plan  # where the function is split
        self.segment: TracedCode | None = None  # if this traces a segment, and not a whole function
        self.is_cut = False  # the recording has become new barriers of the plan, and so is no variant
        self.driver: Driver | None = None  # serves the segments of the frames, once nothing is recorded
        self.has_recorded = True  # so that its objects may hold deferred values

    @staticmethod
    def driven(driver: Driver) -> Interpreter:
        """One that never records. Every call of a split function makes one, so they share what stays empty."""
        vm = copy.copy(_stopped())
        vm.frames, vm.class_attributes, vm.rule_state, vm.driver = [], {}, {}, driver
        return vm

    def call(self, function: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None) -> Any:
        """Make a call as the program would, and give its result."""
        if self.nesting > self.deepest:
            self.deepest = self.nesting
            if self.nesting >= MAX_NESTING or not has_stack_room():
                self.refuse(f"its calls through operators and builtins nest more than {self.nesting} deep")
        result = calls.start(self, function, args, kwargs or {})
        return self.run(result) if type(result) is Frame else result

    def getattr(self, owner: Any, name: str, default: Any = MISSING) -> Any:
        if default is MISSING:
            return attributes.get(self, owner, name)
        value = attributes.find(self, owner, name)
        return default if value is MISSING else value

    def items(self, iterable: Any) -> list[Any]:
        return list(iteration.each(self, iterable))

    def state_of(self, make: Callable[[Interpreter], T]) -> T:
        """What `make(vm)` has given in this recording. It is called the first time that a rule asks."""
        if make not in self.rule_state:
            self.rule_state[make] = make(self)
        return cast(T, self.rule_state[make])

    def effect_count(self) -> int:
        """How many effects so far the program itself could notice."""
        return sum(effect.observable for effect in self.outside.effects)

    def run(self, frame: Frame, error: BaseException | None = None) -> Any:
        """Run a frame until it returns or yields, first raising `error` in it. Its callees share this loop."""
        frames = self.frames
        floor = len(frames)
        try:
            self.nesting += 1
            if frames:
                frames[-1].before = None
            frames.append(frame)
            while True:
                try:
                    if error is None:
                        return self._execute(floor)
                except BaseException as raised:
                    error = None if rewind(self, raised) else raised
                if error is not None and not self._unwind(error, floor):
                    raise error
                error = None
        finally:
            error = None  # or this frame and the traceback would keep each other alive
            del frames[floor:]
            self.nesting -= 1

    def _execute(self, floor: int) -> Any:
        frames, effects, builder = self.frames, self.outside.effects, self.recorder.builder
        while True:
            frame = frames[-1]
            signal, count = None, 0
            while signal is None:
                operation, arg = frame.code.instructions[frame.next]
                frame.before = frame.stack[:], frame.keywords, len(effects), len(builder.nodes)
                frame.next += 1
                count += 1
                signal = operation(self, frame, arg)
            self.budget -= count
            frame.before = None
            if self.budget < self.next_check:
                self.check_limits()
            if type(signal) is Frame:
                frames.append(signal)
                if len(frames) >= MAX_DEPTH:
                    self.refuse(f"its calls nest more than {MAX_DEPTH} deep")
            elif signal is LOOP:
                continue
            elif len(frames) == floor + 1:
                return frame.stack.pop()
            else:
                frames.pop()
                frames[-1].stack.append(frame.stack.pop())

    def check_limits(self, more_effects: int = 0) -> None:
        self.next_check = self.budget - _CHECK_SPACING
        nodes = len(self.recorder.builder.nodes)
        self.forecast.update(self.frames, nodes)
        if self.budget < 0:
            self.refuse(f"it runs more than {MAX_INSTRUCTIONS:,} Python instructions")
        elif max(nodes, self.forecast.nodes) > MAX_NODES:
            self.refuse(f"it runs more than {MAX_NODES:,} tensor ops")
        elif len(self.outside.guards) + len(self.outside.effects) + more_effects > MAX_GUARDS:
            self.refuse(f"it reads or writes more than {MAX_GUARDS:,} Python values")

    def _unwind(self, error: BaseException, floor: int) -> bool:
        """Find the handler of an exception, adding each frame that it leaves to its traceback."""
        traceback = error.__traceback__ = without_interpreter(error.__traceback__)
        is_exhaustion = isinstance(error, RecursionError | MemoryError)
        if not isinstance(error, Exception | GeneratorExit) or is_exhaustion or is_interruption(error):
            self.refuse(f"it was stopped by {type(error).__name__}", transient=True)
        if traceback is None:
            self.chain(error)
        while len(self.frames) > floor:
            frame = self.frames[-1]
            if traceback is None or traceback.tb_frame is not frame.traceback_frame:
                frame.traceback_frame = traceback_frame(frame.site)
                traceback = TracebackType(traceback, frame.traceback_frame, -1, frame.line)
            error.__traceback__ = traceback
            if handler := frame.code.handler(frame.next - 1):
                frame.stack[handler.depth :] = [frame.next, error] if handler.pushes_position else [error]
                frame.next, frame.keywords = handler.target, ()
                return True
            frame.is_done = True
            self.frames.pop()
        return False

    def chain(self, error: BaseException) -> None:
        """Give a new exception the one being handled as its context, without making a cycle."""
        handled = link = self.handled()
        if handled is not None and handled is not error:
            seen = set()
            while link is not None and id(link) not in seen:
                seen.add(id(link))
                if link.__context__ is error:
                    link.__context__ = None
                link = link.__context__
            error.__context__ = handled

    def handled(self) -> BaseException | None:
        return next((frame.handled for frame in reversed(self.frames) if frame.handled is not None), None)

    def locate(self) -> Source | None:
        """The line that the user would call the current one."""
        frame = next((frame for frame in reversed(self.frames) if not frame.code.is_library), None)
        frame = frame or (self.frames[-1] if self.frames else None)
        return None if frame is None else _source(frame.code.native.co_filename, frame.line, self._running_module())

    def _running_module(self) -> str:
        """The path of the innermost outside module that has a method running."""
        for frame in reversed(self.frames):
            owner = frame.locals[0] if frame.locals else None
            if issubclass(type(owner), Module) and (path := self.outside.paths.get(id(owner))):
                if path not in self.module_names:
                    self.module_names[path] = describe(path)
                return self.module_names[path]
        return ""

    def users_line(self) -> Source | None:
        """The current line of the innermost frame that belongs to no library, installed ones included."""
        frame = next((frame for frame in reversed(self.frames) if is_users(frame.code.native.co_filename)), None)
        return None if frame is None else _source(frame.code.native.co_filename, frame.line)

    def is_catching(self) -> bool:
        """Whether the program might catch an error that an op raised here."""
        exits = (item for frame in self.frames for item in frame.stack if type(item) is MethodType)
        suppresses = any(method.__func__ is contextlib.suppress.__exit__ for method in exits)
        return suppresses or any(frame.code.catches(frame.next - 1) for frame in self.frames)

    def notice_failure(self, culprit: int | None = None) -> None:
        """Stop if the recorder has met something that it can't record, perhaps at an earlier instruction."""
        if failure := self.recorder.failure:
            opacity = Opacity.UNKNOWN if self.recorder.has_met_native_code else Opacity.NONE
            self.refuse(str(failure), failure.transient, failure.source, opacity, culprit)

    def refuse_tentatively(self, reason: str, opacity: Opacity = Opacity.NONE) -> None:
        """Refuse only if the next call would do the same, which lazy set-up wouldn't. So the recording goes on."""
        if self.segment:
            self.refuse(reason)
        else:
            self.tentative_refusal = self.tentative_refusal or self._refusal(reason, False, None, opacity)

    def _refusal(self, reason: str, transient: bool, where: Source | None, opacity: Opacity) -> Refusal:
        if where is None or not is_users(where.file):
            where = self.users_line() or where or self.locate()
        # A later segment is free to miss, and a transform or a backward can be called as a whole.
        recorder = self.recorder
        can_split = recorder.builder.is_irreversible or recorder.transforms.depth or recorder.goes_backward
        if can_split and not self.is_past_limit():
            opacity = max(opacity, Opacity.UNKNOWN)
        return Refusal(reason, where, transient, opacity)

    def is_past_limit(self) -> bool:
        nodes = max(len(self.recorder.builder.nodes), self.forecast.nodes)
        too_large = nodes > MAX_NODES or len(self.outside.guards) > MAX_GUARDS
        return too_large or self.budget < 0 or len(self.frames) >= MAX_DEPTH

    def refuse_opaque(self, reason: str) -> None:
        """Give up recording, at a call that later calls can make for real, between two segments."""
        self.refuse(reason, opacity=Opacity.UNKNOWN)

    def refuse(
        self,
        reason: str,
        transient: bool = False,
        where: Source | None = None,
        opacity: Opacity = Opacity.NONE,
        culprit: int | None = None,
    ) -> None:
        """Give up recording. The caller goes on, and from here on whatever it asks for is done natively."""
        if self.recording:
            self.refusal = self._refusal(reason, transient, where, opacity)
            self.stop()
            self.is_cut = self.plan is not None and self.plan.cut(self, self.refusal, culprit)
            self.outside.end_rehearsal()

    def stop(self, result: Any = None) -> Any:
        """End the recording, and leave no symbolic value in the result or in anything else that lives on."""
        self.outside_ids.update(self.outside.paths)
        concretize = Concretizer(self.outside_ids)
        try:
            concretize(self.kept_by_torch)
            for effect in self.outside.effects:
                concretize(effect.args)
            for frame in self.frames:
                for part in (frame.locals, frame.stack, frame.namespace):
                    concretize(part)
            return concretize(result)
        finally:
            self.recording = False
            if self.refusal:
                self.recorder.stop()
            self.kept_by_torch, self.finalizers = [], []
            self.outside.close()
            for table in (
                self.containers.shared,
                self.class_attributes,
                self.namespaces,
                self.functions,
                self.rule_state,
            ):
                table.clear()

    def release(self) -> None:
        """Let go of the call's tensors now: this object is part of cycles, which only the collector would free."""
        self.outside.inputs.clear()
        self.outside.guards.clear()
        self.class_attributes.clear()


@functools.cache
def _stopped() -> Interpreter:
    vm = Interpreter(cast(Policy, None))
    vm.recording = vm.has_recorded = vm.outside.is_open = False
    vm.deepest = sys.maxsize
    return vm


def has_stack_room() -> bool:
    """Whether Python's stack has room for a trace."""
    try:
        return _descend(_FRAMES_TO_TRACE)
    except RecursionError:
        return False


def _descend(frames: int) -> bool:
    return not frames or _descend(frames - 1)
