"""Cut one function's code into segments.

A *barrier* is an instruction that is run for real on every call: an opaque call, or a call that leads to one. A
*segment* is all that a frame does from one instruction up to its next barrier, with the functions that it calls. It
maps the frame's values to new ones, and is traced, guarded and compiled like any function.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from sferic.frontends.bytecode.decoder import JUMPS, Handler
from sferic.frontends.bytecode.frames import LEAVE, Frame, PreparedCode
from sferic.frontends.bytecode.loops import Turns
from sferic.frontends.guards.paths import MISSING, Constant, Marker

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter

UNCOMPILED = Marker("UNCOMPILED")  # from a segment that falls back: the frame must run those instructions itself
_UNREAD = Marker("UNREAD")  # in a segment's frame, a variable that stays behind in the real one

_LARGE_CALL = 50  # nodes
_LEAVING = ("return_value", "yield_value", "get_yield_from_iter", "send")
_HANDLING = ("push_exc_info", "reraise")  # no segment starts with an exception on its way
_WITHOUT_NEXT = ("jump", "raise_varargs", "reraise")
_CALLS = ("call", "call_unpacked")
_WRITING = ("store_fast", "delete_fast", "load_fast_and_clear", "make_cell")
_READING = ("load_fast", *_WRITING[1:], "load_deref", "store_deref", "delete_deref")
_FRAME_READERS = frozenset({"locals", "vars", "dir", "eval", "exec"})


class SplitCode:
    """A function's code with its barriers, in two forms for a frame to run.

    In `served`, any instruction but a barrier starts a segment, by `serve`. In `plain`, the instructions are the
    function's own, and the next barrier leads back to `served`.
    """

    def __init__(self, code: PreparedCode, serve: Callable[..., Any]) -> None:
        self.code = code
        self.decoded = code.decoded.instructions
        self.barriers: set[int] = set()
        self.served, self.plain = copy.copy(code), copy.copy(code)
        named = [(name, own) for (name, _), own in zip(self.decoded, code.instructions, strict=True)]
        self.served.instructions = [own if name in _HANDLING else (serve, self) for name, own in named]
        self.plain.instructions = [(_rejoin, self) if name == "pop_except" else own for name, own in named]
        self._add(at for at, (name, _) in enumerate(self.decoded) if name in _LEAVING)

    def mark(self, indices: Iterable[int]) -> bool:
        """Make barriers of these instructions and of those that they need. Gives whether any was new."""
        new = waiting = set(indices) - self.barriers
        while waiting:
            self._add(waiting)
            waiting = {needed for at in waiting for needed in self._blocks_around(at)} - self.barriers
        return bool(new)

    def _add(self, indices: Iterable[int]) -> None:
        for at in indices:
            self.barriers.add(at)
            self.served.instructions[at], self.plain.instructions[at] = self.code.instructions[at], (_rejoin, self)

    def _blocks_around(self, index: int) -> Iterator[int]:
        """No segment can rebuild an iterator or leave a `with` open, so the blocks around a barrier run for real."""
        for at, (name, end) in enumerate(self.decoded):
            if name == "for_iter" and at <= index < end:
                yield from self._header(at)
        if self.decoded[index][0] == "call" and self.decoded[index - 1][0] == "get_iter":  # a comprehension
            yield from self._header(index)
        if any(self.decoded[handler.target + 1][0] == "exit_with_error" for handler in self._handlers(index)):
            for at, (name, arg) in enumerate(self.decoded):
                if name == "enter":
                    yield from self._header(at)
                elif name == "load_special" and "enter" in arg:
                    yield from self._header(
                        next(i for i in range(at, len(self.decoded)) if self.decoded[i][0] == "call")
                    )
                elif name == "exit_with_error" or (name == "call" and self._follows_nones(at)):
                    yield at

    def _follows_nones(self, index: int) -> bool:
        """As the call of `__exit__` does."""
        return index > 2 and all(name == "push" and arg is None for name, arg in self.decoded[index - 3 : index])

    def _header(self, index: int) -> Iterator[int]:
        """An instruction that opens a block, and the calls on its line that make the iterator or the manager."""
        yield index
        last = max(index - 1, 0)
        for at in range(last, -1, -1):
            if self.code.line(at) < self.code.line(last) or self.decoded[at][0] in ("store_fast", "pop"):
                break
            if self.decoded[at][0] in (*_CALLS, "get_iter"):
                yield at

    def _handlers(self, index: int) -> set[Handler]:
        found: set[Handler] = set()
        while (handler := self.code.handler(index)) and handler not in found:
            found.add(handler)
            index = handler.target
        return {handler for handler in found if handler.target + 1 < len(self.decoded)}

    def reach(self, start: int) -> list[tuple[str, Any]]:
        """The instructions that may run between this one and a barrier."""
        seen, waiting = set(), [start]
        while waiting:
            at = waiting.pop()
            if at in seen or at == len(self.decoded):
                continue
            if at == start or at not in self.barriers or self.decoded[at][0] == "for_iter":
                seen.add(at)
                name, target = self.decoded[at]
                if name not in _WITHOUT_NEXT:
                    waiting.append(at + 1)
                if name in JUMPS:
                    waiting.append(target)
                if handler := self.code.handler(at):
                    waiting.append(handler.target)
        return [self.decoded[at] for at in seen]


def _rejoin(vm: Interpreter, frame: Frame, split: SplitCode) -> Any:
    frame.code = split.served
    operation, arg = split.code.instructions[frame.next - 1]
    return operation(vm, frame, arg)


class Segment:
    """A function of the variables in `reads` and of the stack. `apply` gives its result to the real frame."""

    def __init__(self, split: SplitCode, frame: Frame, start: int) -> None:
        self.split, self.start = split, start
        self.globals, self.builtins = frame.globals, frame.builtins
        self.keywords = frame.keywords  # it may start at a call whose keywords a barrier has named
        reach, slots, names = split.reach(start), split.code.slots, split.code.native.co_names
        reads = {slot for name, slot in reach if name in _READING}
        if not _FRAME_READERS.isdisjoint(names):
            reads = set(range(len(slots)))
        elif "__class__" in slots:  # for `super()`
            reads |= {0, slots.index("__class__")}
        self.reads = sorted(reads)
        self.writes = sorted({slot for name, slot in reach if name in _WRITING})
        self.traces = self.traces_in_a_row = 0
        self.labels = [slots[slot] for slot in self.reads]

    def __call__(self, *_: Any) -> Any:
        return UNCOMPILED

    def enter(self, vm: Interpreter, values: tuple[Any, ...]) -> Frame:
        """The frame that traces it."""
        for namespace in (self.globals, self.builtins):
            vm.outside.register(Constant(namespace, ""), namespace)
        vm.segment = code = TracedCode(self)
        frame = Frame(code, [_UNREAD] * len(code.slots), self.globals, self.builtins)
        for slot, value in zip(self.reads, values, strict=False):
            frame.locals[slot] = value
        frame.stack, frame.next, frame.keywords = list(values[len(self.reads) :]), self.start, self.keywords
        return frame

    def apply(self, frame: Frame, result: tuple[Any, ...]) -> None:
        frame.next, frame.keywords, frame.handled, error, values, frame.stack = result
        for slot, value in zip(self.writes, values, strict=True):
            if value is not _UNREAD:
                frame.locals[slot] = value
        if error is not None:  # it has passed this frame's handlers, and has this frame in its traceback
            frame.traceback_frame = error.__traceback__.tb_frame
            raise error


class TracedCode(PreparedCode):
    """The code of one trace of a segment. It returns the frame's values at a barrier, or when an error leaves it."""

    def __init__(self, segment: Segment) -> None:
        vars(self).update(vars(segment.split.code))
        self.segment = segment
        self.visited: dict[int, bool] = {}  # each instruction that has run, and whether it gave a tensor
        self.previous = segment.start
        self.turns = Turns()
        self.working: Counter[int] = Counter()  # the instructions that have run tensor ops, with their nodes
        self.nodes_seen = 0
        self.raising: list[int] = []  # the instructions whose errors its own handlers have taken
        self.raised_at: int | None = None
        self.is_over = False  # the recording has stopped, and so the segment ends with the present instruction
        self.end = len(self.instructions)
        self.instructions = [(_step, self)] * self.end + [(_leave_with_error, self)]

    def handler(self, index: int) -> Handler | None:
        if index == self.end:
            return None
        return super().handler(index) or Handler(index, index + 1, self.end, 0, True)

    def catches(self, index: int, *harmless: Container[str]) -> bool:
        return index < self.end and self.segment.split.code.catches(index, *harmless)

    def line(self, index: int) -> int:
        return self.segment.split.code.line(min(index, self.end - 1))

    def margins(self) -> list[int]:
        """The instructions before its first tensor op and after its last."""
        first, last = min(self.working, default=0), max(self.working, default=self.end)
        return [at for at in self.visited if not first <= at <= last]

    def largest_call(self) -> list[int]:
        """The call with the most nodes, if they are many and not all."""
        largest = self.working.most_common(1) if len(self.working) > 1 else []
        return [at for at, nodes in largest if nodes >= _LARGE_CALL and self.decoded.instructions[at][0] in _CALLS]

    def makers(self) -> list[int]:
        """The instructions that may have made an object which can't be rebuilt."""
        names, decoded = (*_CALLS, "get_iter", "enter"), self.decoded.instructions
        calls = [at for at, gave_tensor in self.visited.items() if decoded[at][0] in names and not gave_tensor]
        return calls + self.raising


def _step(vm: Interpreter, frame: Frame, code: TracedCode) -> Any:
    index, split = frame.next - 1, code.segment.split
    if code.visited:
        code.visited[code.previous] = bool(frame.stack) and issubclass(type(frame.stack[-1]), torch.Tensor)
        if vm.recorder.has_tensor_ops(since=code.nodes_seen):
            code.working[code.previous] += len(vm.recorder.builder.nodes) - code.nodes_seen
        code.nodes_seen = len(vm.recorder.builder.nodes)
        if split.decoded[index][0] == "push_exc_info":
            code.raising.append(code.previous)
        vm.notice_failure(code.previous)
        if code.is_over:
            return _leave(frame, code, index, None)
        if index in split.barriers:
            name, end = split.decoded[index]
            if name != "for_iter" or not code.turns.can_take(vm, frame.stack[-1]):
                return _leave(frame, code, index, None)
            code.previous = index
            return _take_turn(frame, code.turns.take(vm), end)
    code.previous, code.visited[index] = index, False
    operation, arg = split.code.instructions[index]
    return operation(vm, frame, arg)


def _take_turn(frame: Frame, item: Any, end: int) -> None:
    if item is MISSING:
        frame.stack.pop()
        frame.next = end
    else:
        frame.stack.append(item)


def _leave_with_error(vm: Interpreter, frame: Frame, code: TracedCode) -> Any:
    following, error = frame.take(2)
    code.raised_at = code.previous
    return _leave(frame, code, following, error)


def _leave(frame: Frame, code: TracedCode, following: int, error: BaseException | None) -> Any:
    code.turns = Turns()  # which lets go of the iterator
    values = tuple([frame.locals[slot] for slot in code.segment.writes])
    frame.stack = [(following, frame.keywords, frame.handled, error, values, frame.stack)]
    return LEAVE
