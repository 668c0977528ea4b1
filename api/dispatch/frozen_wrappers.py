"""With `freeze=True`, noticing a write to a wrapper subclass, which advances no version of the tensors inside it."""

import weakref

from attrs import evolve
from torch import Tensor

from sferic.frontends._torch.subclasses import without_subclass_overrides
from sferic.frontends.bytecode import CapturedCall
from sferic.frontends.guards.boundary import Guard, GuardKind
from sferic.frontends.guards.paths import CallResult
from sferic.frontends.recording.wrappers import is_wrapper_subclass, parts_of
from sferic.runtime import frozen
from sferic.runtime._torch import weight_version

_versions: dict[int, int | None] = {}  # as last seen, by the id of the wrapper


def watching_wrappers(captured: CapturedCall) -> CapturedCall:
    """The call with one more guard, which looks at the wrappers that the others have met, and always passes."""
    guards = captured.boundary.guards
    typed = (guard for guard in guards if guard.kind is GuardKind.TYPE and issubclass(guard.expected, Tensor))
    wrappers = tuple(guard.path for guard in typed if hasattr(guard.expected, "__tensor_flatten__"))
    if not (captured.graph and wrappers):
        return captured
    watch = Guard(GuardKind.IS, CallResult(forget_written, wrappers), None)
    return evolve(captured, boundary=evolve(captured.boundary, guards=(*guards, watch)))


def forget_written(*wrappers: Tensor) -> None:
    with without_subclass_overrides():
        for wrapper in wrappers:
            if (version := weight_version(wrapper)) != _versions.get(id(wrapper), -1):
                frozen.forget(part for part in parts_of(wrapper) if not is_wrapper_subclass(part))
                if id(wrapper) not in _versions:
                    weakref.finalize(wrapper, _versions.pop, id(wrapper), None).atexit = False
                _versions[id(wrapper)] = version
