"""Take back an instruction whose error may be the interpreter's own.

An error that comes from no code of the user's may be Python's answer or our fault, and only Python can tell which.
So the instruction is done again, natively, if its first attempt has left no mark.
"""

from __future__ import annotations

import builtins
import traceback
from types import MethodType
from typing import TYPE_CHECKING, Any

from sferic.frontends.bytecode.frames import is_library
from sferic.ir.errors import SfericError, is_interruption, summary
from sferic.ir.graph import Effect

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter


_SURELY_OURS = (RecursionError, AssertionError, SfericError)
_ENDING_A_PROTOCOL = (AttributeError, LookupError, StopIteration, StopAsyncIteration)
_NOT_REPEATED = ("raise_varargs", "reraise", "cleanup_throw", "end_async_for", "for_iter", "send")


def has_changed_nothing(vm: Interpreter) -> bool:
    """Whether the whole call could be made again from its start, and nobody could tell."""
    outside, recorder = vm.outside, vm.recorder
    if not vm.recording or vm.tentative_refusal or recorder.failure or outside.effects or outside.streams:
        return False
    effects = {node.effect for node in recorder.builder.nodes}
    return not (recorder.input_writes or recorder.state.changes() or effects & {Effect.RANDOM, Effect.EXTERNAL})


def rewind(vm: Interpreter, error: BaseException) -> bool:
    """Stop recording and go back to before the instruction that raised, if the error may be ours."""
    frame = vm.frames[-1]
    before, frame.before = frame.before, None
    if before is None or not vm.recording or vm.recorder.failure or not isinstance(error, Exception):
        return False
    stack, keywords, effects, nodes = before
    if frame.code.decoded.instructions[frame.next - 1][0] in _NOT_REPEATED or is_interruption(error):
        return False
    if not isinstance(error, _SURELY_OURS) and _may_be_caught(vm, error):
        return False
    if not all(is_library(real.f_code.co_filename) for real, _ in traceback.walk_tb(error.__traceback__)):
        return False
    has_acted = any(node.writes or node.effect >= Effect.RANDOM for node in vm.recorder.builder.nodes[nodes:])
    if has_acted or len(vm.outside.effects) != effects or any(map(_is_consumable, stack[len(frame.stack) :])):
        return False
    if not any(other.code.handler(other.next - 1) for other in vm.frames) and has_changed_nothing(vm):
        return False  # the whole call is made again, which gives a debugger real frames
    frame.stack[:], frame.keywords = stack, keywords
    vm.refuse(f"the interpreter raised an error that Python doesn't ({summary(error)})")
    frame.next -= 1
    return True


def _may_be_caught(vm: Interpreter, error: Exception) -> bool:
    """An error that the program catches is most likely part of its normal flow, which must stay compiled."""
    if vm.nesting > 1 and isinstance(error, _ENDING_A_PROTOCOL):
        return True
    others = [name for name, cls in vars(builtins).items() if type(cls) is type and not isinstance(error, cls)]
    if any(frame.code.catches(frame.next - 1, others) for frame in vm.frames):
        return True
    methods = (item.__func__ for frame in vm.frames for item in frame.stack if type(item) is MethodType)
    exits = (method for method in methods if getattr(method, "__name__", "") in ("__exit__", "__aexit__"))
    return any(not str(method.__module__).startswith("torch.") for method in exits)


def _is_consumable(value: Any, depth: int = 2) -> bool:
    """Whether a first attempt may have advanced an iterator in it."""
    cls = type(value)
    if cls is tuple or cls is list or cls is dict:
        return depth > 0 and any(_is_consumable(item, depth - 1) for item in (value.values() if cls is dict else value))
    owner = value.__self__ if cls.__name__ in ("builtin_function_or_method", "method-wrapper") else value
    return any("__next__" in vars(base) or "send" in vars(base) for base in type(owner).__mro__)
