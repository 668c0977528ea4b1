"""The dispatch mode that runs each ATen op for real while it is recorded."""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Self

import torch
from torch.overrides import TorchFunctionMode

from sferic.frontends._torch.dispatcher import COMPOSITE, Interceptor, dispatch_restorer, run_kernel
from sferic.frontends.recording import calls
from sferic.frontends.recording.bindings import BindingCall, unwrap_numbers
from sferic.frontends.recording.building import Unrecordable, nowhere
from sferic.frontends.recording.calls import ObservedCall, OverloadInfo
from sferic.frontends.recording.func_transforms import FuncTransforms
from sferic.frontends.recording.nodes import OpTracker
from sferic.frontends.recording.numbers import concrete
from sferic.frontends.recording.wrappers import is_wrapper_subclass
from sferic.ir._torch import any_autocast, without_autocast
from sferic.ir.errors import is_interruption, reraise_interruption
from sferic.ir.graph import Node, Source
from sferic.ir.ops.autograd import autocast_caches, cached_cast, read_autocast_cache
from sferic.ir.raising import may_raise
from sferic.ir.rewriting import substitute_arguments

log = logging.getLogger("sferic")


class _Active(threading.local):
    recorder: Recorder | None = None


_active = _Active()

Divert = Callable[[OverloadInfo, Sequence[Any], Mapping[str, Any]], Any]  # gives the op's result, or NotImplemented


def _never(*_: Any) -> Any:
    return NotImplemented


class _PlainNumbers(TorchFunctionMode):
    """Keeps the symbolic numbers that outlive a failed recording away from torch's kernels."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*concrete(args), **concrete(kwargs or {}))


class Recorder(OpTracker):
    """Records the ops that run inside `with recorder:`. If that fails, they go on running, and `failure` says why.

    It is a dispatch mode that sees ops before autograd does, so composite ops such as `linear` arrive whole.
    """

    def __init__(
        self,
        discover: Callable[[Any], None],
        locate: Callable[[], Source | None] = nowhere,
        catching: Callable[[], bool] = bool,
    ) -> None:
        super().__init__(discover, locate, catching)
        self.autocast_cache = True  # the user's setting. It is off while we record: a cached cast calls no op
        self.is_in_autocast = False  # the call began inside an autocast block
        self.casts_by_name = False  # the user's own `.to()` is running, which autocast doesn't cache
        self.divided: frozenset[str] = frozenset()  # composite ops whose parts are recorded in their place
        self.divert: Divert = _never  # records the ops that no single node can stand for
        self.transforms = FuncTransforms(weakref.proxy(self))  # a cycle would keep the whole recording
        self._interceptor: Interceptor | None = None
        self._binding: BindingCall | None = None  # the one whose op is awaited
        self._stopped = False
        self._exits = ExitStack()

    @staticmethod
    def is_listening() -> bool:
        """Whether a recorder's mode is on in this thread."""
        return _active.recorder is not None and _active.recorder._interceptor is not None

    def __enter__(self) -> Self:
        self.autocast_cache, self.is_in_autocast = torch.is_autocast_cache_enabled(), any_autocast()
        try:
            if _active.recorder is not None:
                self._exits.enter_context(_active.recorder.paused())
            self._exits.callback(setattr, _active, "recorder", _active.recorder)
            self._exits.callback(dispatch_restorer())
            self._exits.callback(self.transforms.close)
            _active.recorder = self
            torch.set_autocast_cache_enabled(False)
            self._resume()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with self._exits:
            self._switch_off()
        # The callbacks lead to the caller's tensors, which must not wait for the collector.
        self.discover, self.catching, self.builder.locate = lambda _: None, bool, nowhere
        self.divert = _never

    def stop(self) -> None:
        """Give up, and restore torch's state so that the rest of the call can run eagerly."""
        self.fail("the recording was stopped")
        if self._switch_off() and self.symbols.has_numbers:
            self._exits.enter_context(_PlainNumbers())

    def _switch_off(self) -> bool:
        """Returns whether the recorder was still running."""
        was_running, self._stopped = not self._stopped, True
        if self._suspend() or was_running:
            torch.set_autocast_cache_enabled(self.autocast_cache)
        return was_running

    def _resume(self) -> None:
        if not self._stopped:
            self._interceptor = Interceptor(self._handle)
            self._interceptor.__enter__()

    def _suspend(self) -> bool:
        was_on = self._interceptor is not None
        if self._interceptor is not None:
            self._interceptor.__exit__()
            self._interceptor = None
        return was_on

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Run code unrecorded."""
        was_on = self._suspend()
        try:
            yield
        finally:
            if was_on:
                self._resume()

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Record again, inside `paused`."""
        was_off = self._interceptor is None
        if was_off:
            self._resume()
        try:
            yield
        finally:
            if was_off:
                self._suspend()

    def call_binding(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Call one of torch's Python bindings. The symbolic numbers that it only hands to its op stay symbolic."""
        if not self.symbols.has_numbers or self._binding is not None or self.transforms.depth:
            return function(*args, **kwargs)
        binding = self._binding = BindingCall(self.symbols, function, args, kwargs)
        try:
            return function(*args, **kwargs)
        finally:
            self._binding = None
            binding.settle()

    def item(self, tensor: torch.Tensor) -> Any:
        """`tensor.item()`, symbolic if it is an int or a float."""
        self.specialize(self.shape(tensor))
        if is_wrapper_subclass(tensor):
            return unwrap_numbers(torch.ops.aten.item.default(tensor))
        with self.paused():
            number = tensor.item()
        return self._number_in(tensor, number)

    def record(self, overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run and record an op that another mode has got."""
        return self._run(calls.overload_info(overload), args, kwargs)

    def _handle(self, overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        info, outer = calls.overload_info(overload), self.builder.op
        self.builder.op = outer or info.op.packet
        # The dispatcher has taken the mode off for as long as this runs.
        interceptor, self._interceptor = self._interceptor, None
        try:
            # Autocast casts the arguments between a binding and its op.
            if self._binding is not None and not (overload is torch.ops.aten.to.dtype and any_autocast()):
                binding, self._binding = self._binding, None
                with _FailOnError(self):
                    args, kwargs = binding.restore(info, args, kwargs)
                binding.settle()
            if self.transforms.depth and outer is None:
                return self.transforms.run_op(self._run, info, args, kwargs)
            return self._run(info, args, kwargs)
        finally:
            self._interceptor, self.builder.op = interceptor, outer

    def _run(self, info: OverloadInfo, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run one op, and record either it or, if `kernel` gets set, the ops which that kernel of it calls."""
        overload = info.overload
        if self.builder.is_open and (result := self.divert(info, args, kwargs)) is not NotImplemented:
            return result
        device = calls.autocast_device(args) if any_autocast() else None
        cast = device is not None and calls.was_cast(overload, device)
        if device is not None and overload is torch.ops.aten.to.dtype and self._is_cached_cast(*args[:2]):
            return self._cached_cast(*args[:2])
        kernel = call = None
        if self.builder.is_open and info.op.namespace != "profiler":
            with _FailOnError(self):
                if info.op.packet in self.divided:
                    kernel = COMPOSITE
                elif device is not None and not cast:
                    kernel = calls.kernel_that_casts(overload, concrete(args), concrete(kwargs), device)
                call = None if kernel else self._observe(info, args, kwargs)
        with without_autocast() if cast else nullcontext():
            if kernel is None:
                result = self._execute(info, call, args, kwargs)
                with _FailOnError(self):
                    if call is not None and info.op.packet == "aten.item":
                        self.specialize(self.shape(args[0]))
                        return self._number_in(args[0], result)  # C++ passes it on, or specializes it
                    if call is not None and not self._record(info, call, result):
                        kernel = COMPOSITE
            return result if kernel is None else self._record_parts(overload, kernel, args, kwargs)

    def _is_cached_cast(self, tensor: torch.Tensor, dtype: torch.dtype) -> bool:
        """Whether this is autocast's cast of a weight, in a block that outlasts the call."""
        return self.is_in_autocast and not self.casts_by_name and self.autocast_cache and autocast_caches(tensor, dtype)

    def _cached_cast(self, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        torch.set_autocast_cache_enabled(True)
        try:
            cast = read_autocast_cache(weight, dtype)
        finally:
            torch.set_autocast_cache_enabled(False)
        if value := self.value(weight):
            self.append(cached_cast, (value, dtype), [cast], like=[value])
        return cast

    def _execute(
        self, info: OverloadInfo, call: ObservedCall | None, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        try:
            return info.overload(*concrete(args), **concrete(kwargs))
        except Exception as error:
            # The user's code may catch this, and then later calls must be sure to raise it too.
            self.specialize([*args, *kwargs.values()])
            if isinstance(error, torch.OutOfMemoryError | MemoryError) or (call and self._may_depend_on_data(call)):
                self.fail(f"{info.op} raised {type(error).__name__} on this call's data", transient=True)
            raise

    def _may_depend_on_data(self, call: ObservedCall) -> bool:
        """Whether a call that raised might succeed on other data of the same types."""
        try:
            return may_raise(Node(call.info.op, substitute_arguments(call.args, self.symbols.hints), ()))
        except Exception as error:  # the rules refuse these types too
            reraise_interruption(error)
            return False

    def _record_parts(self, overload: Any, kernel: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Record the ops that a kernel calls. It reads the real sizes, so they are specialized."""
        self.specialize([*args, *kwargs.values()])
        with Interceptor(self._handle):
            return run_kernel(overload, kernel, concrete(args), concrete(kwargs))


class _FailOnError:
    """Turns whatever goes wrong in the recorder into a failure of the recording, so that the call goes on."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if not isinstance(error, Exception) or is_interruption(error):
            return False
        if not isinstance(error, Unrecordable):
            log.debug("the recorder failed", exc_info=error)
        self.recorder.fail(str(error) if isinstance(error, Unrecordable) else f"the recorder failed with {error!r}")
        return True
