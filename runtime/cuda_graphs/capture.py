"""One capture, with the fixed memory that it reads and writes."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch

from sferic.ir.private.autograd import version
from sferic.ir.private.cuda import copy_all
from sferic.runtime.cuda_graphs.device import Record
from sferic.runtime.cuda_graphs.pool import Loan, Pool, lenders

_BATCHED = (torch.float32, torch.bfloat16, torch.float16, torch.int64)  # one launch copies many tensors of these
ALIGNMENT = 16  # bytes: kernels and libraries choose their loads by it


class Capture:
    """A recorded run. Arguments at the positions `copied` pass through fixed buffers; the rest must stay as they are.

    The buffers and the outputs lie in the pool, where the next replay of any capture overwrites them. So the caller
    gets copies, but for the outputs `lent`, which keep the pool busy for as long as anything holds one.
    """

    def __init__(
        self, record: Record, args: Sequence[Any], copied: Sequence[int], lent: Collection[int], pool: Pool
    ) -> None:
        self.pool = pool
        buffers: dict[int, torch.Tensor] = {}

        def arguments() -> list[Any]:
            buffers.update((at, _aligned_like(args[at])) for at in copied)
            return [buffers.get(at, arg) for at, arg in enumerate(args)]

        self._in_place = [at for at, arg in enumerate(args) if isinstance(arg, torch.Tensor) and at not in copied]
        in_place = {_memory(args[at]): at for at in self._in_place}
        versions = {at: version(args[at]) for at in in_place.values()}
        self._graph, outputs = record(arguments)
        pool.graph = pool.graph or self._graph
        # A position for each write that autograd counted. The recording has counted those of the first replay.
        self._writes = [at for at, old in versions.items() for _ in range(version(args[at]) - old)]
        self._is_counted = True
        self._outputs: list[Any] = [None if isinstance(output, torch.Tensor) else output for output in outputs]
        self._views: list[tuple[int, int, torch.dtype, torch.Size, tuple[int, ...], int]] = []
        self._lent: list[int] = []
        self._cloned: list[int] = []
        self._conjugated = [k for k, x in enumerate(outputs) if isinstance(x, torch.Tensor) and x.is_conj()]
        for k, output in enumerate(outputs):
            if not isinstance(output, torch.Tensor):
                continue
            if output.numel() and (at := in_place.get(_memory(output))) is not None:
                # Rebuilt on each call, so that the capture keeps no parameter alive.
                self._views.append((k, at, output.dtype, output.shape, output.stride(), output.data_ptr()))
            else:
                (self._lent if k in lent and output.numel() else self._cloned).append(k)
        made = self._lent + self._cloned
        released = pool.release([*buffers.values(), *(outputs[k] for k in made)])
        self._buffers = dict(zip(buffers, released, strict=False))
        for k, output in zip(made, released[len(buffers) :], strict=True):
            self._outputs[k] = output
        self._loan = Loan([self._outputs[k] for k in self._lent], released) if self._lent else None
        lenders.update((self._outputs[k].data_ptr(), pool) for k in self._lent)
        self._watch(args)

    @property
    def is_orphaned(self) -> bool:
        """Whether a tensor that it uses in place has been freed."""
        return bool(self._freed)

    def __call__(self, args: Sequence[Any]) -> tuple[Any, ...]:
        if self._freed:  # other tensors have come to lie at the same addresses
            self._watch(args)
        _copy((buffer, args[at]) for at, buffer in self._buffers.items())
        self._graph.replay()
        self.pool.loan = self._loan
        if self._writes and not self._is_counted:
            torch.autograd.graph.increment_version([args[at] for at in self._writes])
        self._is_counted = False
        results = self._outputs.copy()
        for k in self._lent:
            results[k] = results[k].detach()
        for k in self._cloned:
            results[k] = results[k].new_empty_strided(results[k].shape, results[k].stride())
        _copy((results[k], self._outputs[k]) for k in self._cloned)
        for k, at, dtype, shape, strides, address in self._views:
            offset = (address - _memory(args[at])) // dtype.itemsize
            results[k] = args[at].new_empty(0, dtype=dtype).set_(args[at].untyped_storage(), offset, shape, strides)
        for k in self._conjugated:  # that is a flag of the tensor, which its memory doesn't show
            results[k] = results[k].conj()
        return tuple(results)

    def _watch(self, args: Sequence[Any]) -> None:
        self._freed: list[object] = []
        self._watched = [weakref.ref(args[at].untyped_storage(), self._freed.append) for at in self._in_place]


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _aligned_like(tensor: torch.Tensor) -> torch.Tensor:
    """Fresh memory with the tensor's strides, expanded axes included, and as far from an aligned address as it is."""
    offset = tensor.data_ptr() % ALIGNMENT // tensor.element_size()
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.new_empty(offset + max(span, 0)).as_strided(tensor.shape, tensor.stride(), offset)


def _copy(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Copy each source to its target, which has the same strides."""
    batches: dict[torch.dtype, tuple[list[torch.Tensor], list[torch.Tensor]]] = defaultdict(lambda: ([], []))
    for target, source in pairs:
        if target.is_contiguous() and target.dtype in _BATCHED:
            batches[target.dtype][0].append(target)
            batches[target.dtype][1].append(source)
        else:  # an expanded axis holds one element, and torch refuses to write it many times
            shape = [
                size if stride else min(size, 1) for size, stride in zip(target.shape, target.stride(), strict=True)
            ]
            target.as_strided(shape, target.stride()).copy_(source.as_strided(shape, source.stride()))
    for targets, sources in batches.values():
        copy_all(targets, sources)
