"""Deciding, call by call, whether a region warms up, is captured, is replayed or just runs."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from sferic.ir.errors import SfericError, SfericWarning
from sferic.ir.graph import Node, Region
from sferic.ir.values import argument_key
from sferic.runtime.cuda_graphs import device as gpu
from sferic.runtime.cuda_graphs.capture import Capture, lenders

MOST_CAPTURES = 8  # each keeps the memory of all its intermediate tensors
MOST_REMEMBERED = 256  # warm-ups that wait for a second call


class CapturedRegion:
    """Runs a `cuda_graph` node, given `run`, which runs its graph.

    A replay runs no Python, so a capture serves only calls with the same key: sizes, scalars, stream, and the
    addresses of the tensors that are not copied. The first call with a key is the warm-up. It is a real call, so no
    write or random draw happens twice, and sizes that never come back are never captured.
    """

    def __init__(self, node: Node, run: gpu.Run, complain: Callable[[str, str], None] | None = None) -> None:
        assert isinstance(node.op, Region)
        inputs = node.op.graph.inputs
        tensors = [value for inner in node.op.graph.nodes for value in (*inner.inputs, *inner.outputs)]
        self.device = next(value.device for value in tensors if value.is_tensor)
        self.replays = 0
        self.refusal: str | None = None  # why no further capture is made
        self._run = run
        self._complain = complain or _warn
        self._source = node.source
        self._written = node.writes
        self._lent = frozenset(node.op.option("lent", ()))
        self._scalars = [at for at, value in enumerate(inputs) if not value.is_tensor]
        self._static = [at for at, v in enumerate(inputs) if v.is_tensor and (v.tensor.static or at in node.writes)]
        self._ordinary = sorted(set(range(len(inputs))) - {*self._scalars, *self._static})
        self._captures: dict[Hashable, list[Capture]] = {}
        self._warmed: set[Hashable] = set()
        self._lock = threading.Lock()

    @property
    def captures(self) -> int:
        return sum(map(len, self._captures.values()))

    def report(self) -> str:
        counts = f"{self.captures} captures, {self.replays} replays"
        return f"{counts}; {self.refusal}" if self.refusal else counts

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        context = gpu.context(self.device)
        # Outside a capture, attention leaves its seed on the host, where a replay of its backward couldn't read it.
        if context is None or any(getattr(args[at], "device", None) != self.device for at in self._ordinary):
            return self._run(*args)
        borrowed = {at: address for at in self._ordinary if (address := args[at].data_ptr()) in lenders}
        key = (
            context,
            torch.is_inference_mode_enabled(),
            argument_key(tuple([args[at] for at in self._scalars])),
            tuple([args[at].data_ptr() for at in self._static]),
            tuple([(args[at].stride(), borrowed.get(at)) for at in self._ordinary]),
        )
        with self._lock, torch.no_grad():
            capture = next((capture for capture in self._captures.get(key, ()) if not capture.is_busy), None)
            if capture is None and self.refusal is None:
                if self._is_cold(key):
                    return gpu.warm_up(self._run, args, self.device)
                capture = self._capture(key, args, [at for at in self._ordinary if at not in borrowed])
            if capture is None:
                return self._run(*args)
            self.replays += 1
            outputs = capture(args)
        if self._written:
            torch.autograd.graph.increment_version([args[at] for at in self._written])
        return outputs

    def _is_cold(self, key: Hashable) -> bool:
        """Whether this thread meets the key for the first time. cuBLAS and cuDNN make their handles per thread."""
        if len(self._warmed) > MOST_REMEMBERED:
            self._warmed.clear()
        known = len(self._warmed)
        self._warmed.add((key, threading.get_ident()))
        return len(self._warmed) > known

    def _capture(self, key: Hashable, args: Sequence[Any], copied: Sequence[int]) -> Capture | None:
        if self.captures >= MOST_CAPTURES:
            self._refuse(f"it has {MOST_CAPTURES} captures already, for other sizes, scalars or static addresses")
            return None
        try:
            capture = Capture(self._run, args, copied, self._lent, self.device)
        except (RuntimeError, SfericError) as error:
            self._refuse(f"the capture failed: {(str(error) or repr(error)).splitlines()[0]}")
            return None
        self._captures.setdefault(key, []).append(capture)
        return capture

    def _refuse(self, reason: str) -> None:
        self.refusal = reason
        where = f" that ends at {self._source}" if self._source else ""
        self._complain(f"the region{where} gets no CUDA graph, because {reason}", "Its kernels are launched one by one")


def _warn(problem: str, remedy: str) -> None:
    warnings.warn(f"sferic: {problem}. {remedy}.", SfericWarning, stacklevel=2)
