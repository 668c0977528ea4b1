"""One capture, with the fixed memory that it reads and writes."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch

from sferic.ir.private.cuda import copy_all, holders
from sferic.runtime.cuda_graphs import device as gpu

_BATCHED = (torch.float32, torch.bfloat16, torch.float16, torch.int64)  # one launch copies many tensors of these
ALIGNMENT = 16  # bytes: kernels and libraries choose their loads by it

# The capture that owns each lent address. A tensor there comes back at the same address, so it needs no copy.
lenders: weakref.WeakValueDictionary[int, Capture] = weakref.WeakValueDictionary()


class Capture:
    """A recorded run. Arguments at the positions `copied` pass through fixed buffers; the rest must stay as they are.

    A replay overwrites the outputs of the last one. So the caller gets copies, but for the outputs `lent`, which are
    the capture's own memory: while anything holds one of those, the capture is busy and must not be replayed.
    """

    def __init__(
        self, run: gpu.Run, args: Sequence[Any], copied: Sequence[int], lent: Collection[int], device: torch.device
    ) -> None:
        self._buffers = {at: _aligned_like(args[at]) for at in copied}
        self._copy_in(args)
        self._replay, outputs = gpu.record(run, [self._buffers.get(at, arg) for at, arg in enumerate(args)], device)
        in_place = {
            _memory(arg): at for at, arg in enumerate(args) if isinstance(arg, torch.Tensor) and at not in self._buffers
        }
        self._outputs = list(outputs)
        self._views: list[tuple[int, int, torch.dtype, torch.Size, tuple[int, ...], int]] = []
        self._lent: list[int] = []
        self._cloned: list[int] = []
        for k, output in enumerate(outputs):
            if not isinstance(output, torch.Tensor):
                continue
            if output.numel() and (at := in_place.get(_memory(output))) is not None:
                # Rebuilt on each call, so that the capture keeps no parameter alive.
                self._views.append((k, at, output.dtype, output.shape, output.stride(), output.data_ptr()))
                self._outputs[k] = None
            else:
                (self._lent if k in lent else self._cloned).append(k)
        self._loans = [self._outputs[k].untyped_storage() for k in self._lent]
        self._idle: list[int] | None = None
        lenders.update((self._outputs[k].data_ptr(), self) for k in self._lent)

    @property
    def is_busy(self) -> bool:
        return self._idle is not None and list(map(holders, self._loans)) != self._idle

    def __call__(self, args: Sequence[Any]) -> tuple[Any, ...]:
        if self._idle is None:  # counted late, when all that the recording itself held is gone
            self._idle = list(map(holders, self._loans))
        self._copy_in(args)
        self._replay()
        results = self._outputs.copy()
        for k in self._lent:
            results[k] = results[k].detach()
        for k in self._cloned:
            results[k] = results[k].new_empty_strided(results[k].shape, results[k].stride())
        _copy((results[k], self._outputs[k]) for k in self._cloned)
        for k, at, dtype, shape, strides, address in self._views:
            offset = (address - _memory(args[at])) // dtype.itemsize
            results[k] = args[at].new_empty(0, dtype=dtype).set_(args[at].untyped_storage(), offset, shape, strides)
        return tuple(results)

    def _copy_in(self, args: Sequence[Any]) -> None:
        _copy((buffer, args[at]) for at, buffer in self._buffers.items())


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
