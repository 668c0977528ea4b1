"""The memory that captures share."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Hashable, Sequence

import torch

from sferic.ir.private.cuda import holders, raw_stream, storage_at

MOST_SHAPES = 32  # each may enlarge a pool, which shrinks only when its last capture is gone

_pools: weakref.WeakValueDictionary[int, Pool] = weakref.WeakValueDictionary()
_numbers = itertools.count()

# The pool at each address that has been lent. A tensor there comes back at the same address, so it needs no copy.
lenders: weakref.WeakValueDictionary[int, Pool] = weakref.WeakValueDictionary()


class Loan:
    """Outputs that the caller gets without a copy."""

    def __init__(self, lent: Sequence[torch.Tensor], own: Sequence[torch.Tensor]) -> None:
        self._own = own  # the capture's tensors are counted as holders, so they must live as long as the loan
        self._storages = [tensor.untyped_storage() for tensor in lent]
        self._idle = list(map(holders, self._storages))

    @property
    def is_out(self) -> bool:
        return list(map(holders, self._storages)) != self._idle


class Pool:
    """Memory for captures that replay on one stream. Each takes all of it for its own, and keeps nothing in it.

    So they may replay in any order, but for one rule: while an output of the last replay is on loan, none may.
    """

    def __init__(self, stream: tuple[torch.device, int]) -> None:
        self.stream = stream
        self.graph: torch.cuda.CUDAGraph | None = None  # torch keeps a pool for as long as one of its graphs
        self.shapes: set[Hashable] = set()
        self.loan: Loan | None = None

    @classmethod
    def for_capture(cls, device: torch.device, shape: Hashable) -> Pool:
        """The oldest pool that is free on the current stream, or a new one."""
        stream = device, raw_stream(device.index)
        for pool in _pools.values():
            if pool.stream == stream and (shape in pool.shapes or len(pool.shapes) < MOST_SHAPES) and not pool.is_busy:
                return pool
        pool = _pools[next(_numbers)] = cls(stream)
        return pool

    @property
    def is_busy(self) -> bool:
        return self.loan is not None and self.loan.is_out

    def release(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Tensors at the same addresses that don't own them, so that later captures can use this memory too."""
        storages: dict[int, torch.UntypedStorage] = {}
        released = []
        for tensor in tensors:
            owner = tensor.untyped_storage()
            if (storage := storages.get(owner.data_ptr())) is None:
                storage = storages[owner.data_ptr()] = storage_at(owner.data_ptr(), owner.nbytes(), owner.device)
                vars(storage)["graph"] = self.graph  # a lent tensor may outlive every capture
            released.append(tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride()))
        return released
