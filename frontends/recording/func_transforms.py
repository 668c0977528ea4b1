"""Recording beneath `torch.func`'s transforms.

Torch does the transforming. The program computes with *wrappers*, such as a batched tensor, and the recorder sees the
ops that those cause on the plain tensors inside. So the graph holds ordinary ops, which autograd can go through.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from sferic.frontends._torch import functorch
from sferic.frontends.recording.calls import OverloadInfo, overload_info
from sferic.frontends.recording.numbers import concrete, python_type
from sferic.frontends.recording.probing import Probe
from sferic.ir.errors import reraise_interruption
from sferic.ir.inference import flatten_results
from sferic.ir.types import CPU

if TYPE_CHECKING:
    from sferic.frontends.recording.recorder import Recorder

log = logging.getLogger("sferic")
aten = torch.ops.aten

Run = Callable[[OverloadInfo, Sequence[Any], Mapping[str, Any]], Any]

# The calls that hand no size to an op, and the attributes that are ops.
_QUESTIONS = frozenset(
    ["size", "stride", "dim", "numel", "element_size", "untyped_storage", "equal", "allclose", "__bool__", "__len__"]
)
_VIEWS = frozenset(["T", "mT", "H", "mH", "real", "imag", "data"])
_CASTS = ("aten.to", "aten._to_copy")
_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


class FuncTransforms(TorchFunctionMode):
    """The transforms that a recording is inside. As a function mode, it sees each call before they do."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.depth = 0
        self._probe: Probe | None = None
        self._has_begun = False
        self._is_probed = False  # the call that is running has been made on the twins

    def begin(self, may_vary: bool) -> None:
        """Unless sizes or numbers `may_vary`, no twins are worth making, and each symbol is fixed."""
        if may_vary and not self._has_begun:
            self._probe = Probe(self.recorder)
        if not self.depth:
            self.__enter__()  # type: ignore[no-untyped-call]
        self.depth, self._has_begun = self.depth + 1, True

    def end(self) -> None:
        self.depth -= 1
        if not self.depth:
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def close(self) -> None:
        """The recording is over. If it failed inside a transform, nobody has called `end`."""
        self._probe = None
        while self.depth:
            self.end()

    def begin_vmap(self, batch_size: Any, randomness: str) -> None:
        with self._probing() as probe:
            if probe:
                probe.prepare_vmap(batch_size, randomness)
        if not self._probe:
            self.recorder.specialize(batch_size)

    def stop_probing(self) -> None:
        """From here on, each size and number that a transform can read is fixed."""
        probe, self._probe, self._is_probed = self._probe, None, False
        if probe:
            probe.specialize()

    @contextmanager
    def _probing(self) -> Iterator[Probe | None]:
        """Whatever goes wrong with the twins costs only the symbols."""
        try:
            yield self._probe
        except Exception as error:
            reraise_interruption(error)
            log.debug("sizes are fixed under torch.func: %r", error)
            self.stop_probing()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        is_question = name in _QUESTIONS or name.startswith(("is_", "_is_"))
        if name == "__get__":
            is_question = getattr(function.__self__, "__name__", "") not in _VIEWS
        if is_question or not self.recorder.is_listening():
            return function(*concrete(args), **concrete(kwargs or {}))
        if function is scaled_dot_product_attention and _loops_over_attention(args):
            with sdpa_kernel(SDPBackend.MATH):
                return self.call(function, args, kwargs or {})
        return self.call(function, args, kwargs or {})

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Call a function of torch's, whose C++ reads the real sizes of its arguments."""
        recorder, given, twin = self.recorder, [*args, *kwargs.values()], None
        with functorch.hiding_mode(self):
            recorder.value([item for item in flatten_results(given) if isinstance(item, torch.Tensor)])
            with self._probing() as probe, recorder.paused():
                twin = probe and probe.run(function, args, kwargs)
            if not self._probe:
                recorder.specialize(given)
            self._is_probed = self._probe is not None
            try:
                result = function(*concrete(args), **concrete(kwargs))
            except BaseException:
                self.stop_probing()
                raise
            finally:
                self._is_probed = False
            with self._probing() as probe:
                if probe:
                    probe.pair(result, twin)
        return result

    def run_op(self, run: Run, info: OverloadInfo, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Have `run` run and record an op that a transform has given the plain tensors."""
        overload = info.overload
        tensors = [item for item in flatten_results([args, *kwargs.values()]) if isinstance(item, torch.Tensor)]
        if functorch.is_bookkeeping(overload, tensors, kwargs):
            return overload(*args, **kwargs)
        with self._probing() as probe:
            if probe and self._is_probed:
                args, kwargs = probe.generalize(overload, args, kwargs)
        if not self._is_probed:
            self.recorder.specialize(list(filter(self.recorder.knows, tensors)))
        with functorch.allowing_saved_tensor_hooks():  # by which the recorder sees what an op saves
            result = self._run_plainly(run, info, args, kwargs)
        with self._probing() as probe:
            if probe and self._is_probed:
                probe.relate(result)
        return result

    def _run_plainly(self, run: Run, info: OverloadInfo, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Record ordinary tensors in place of the two kinds that only torch's C++ makes."""
        if info.overload is functorch.LAZY_ZEROS:  # an absent tangent has no memory, which a kernel would need
            value = self.recorder.value(run(overload_info(aten.zeros.default), args, kwargs))
            zeros = info.overload(*concrete(args), **kwargs)
            if value is not None:
                self.recorder.bind(zeros, value)
            return zeros
        if info.op.packet in _CASTS and not isinstance(args[0], torch.Tensor):  # a number that stands for a tensor
            options = {"dtype": _WIDEST[python_type(args[0])], "device": CPU}
            args = run(overload_info(aten.scalar_tensor.default), args[:1], options), *args[1:]
        return run(info, args, kwargs)


def _loops_over_attention(args: Sequence[Any]) -> bool:
    """The CPU's fused attention has no batching rule, so `vmap` would call it for each sample in turn."""
    is_on_cpu = any(isinstance(arg, torch.Tensor) and arg.is_cpu for arg in args)
    return is_on_cpu and functorch.is_in_vmap() and torch.backends.cuda.math_sdp_enabled()
