"""Lending a capture's large outputs to the caller, in place of copies.

They lie outside the shared pool, in memory that no other capture uses. So while the caller holds one, only this capture
must wait, and another one of the same region serves the call.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from attrs import evolve

from sferic.ir import traits
from sferic.ir.graph import Graph, bindings
from sferic.ir.sizes import evaluate
from sferic.ir.storage import storages
from sferic.ir.values import Value
from sferic.registry.executor import Kernel
from sferic.runtime._torch import allocating_in, any_sent, before_record_stream, references, release_pool

LEAST_LENT = 1 << 20  # bytes; a smaller output is quickly copied, and more likely to be kept, as a loss is
MOST_LENDERS = 2  # in a region: a loop still holds its last result while it computes the next

_loans: "weakref.WeakValueDictionary[int, Loan]" = weakref.WeakValueDictionary()  # by the address of a storage


def makers_of(graph: Graph, outputs: Iterable[Value], args: Sequence[Any]) -> frozenset[int]:
    """The positions of the nodes that allocate those of the outputs which are worth lending, for these arguments."""
    if torch.cuda.get_allocator_backend() != "native":  # the others have no pools within a capture
        return frozenset()
    roots, given = storages(graph), dict(zip(graph.inputs, args, strict=True))
    sizes = {
        name: given[value] if part == "value" else getattr(given[value], part)(axis)
        for name, value, part, axis in bindings(graph.inputs, set())
    }
    tensors = (value for value in outputs if value.is_tensor and value.type.symbols <= sizes.keys())
    large = {roots.get(x, x) for x in tensors if evaluate(x.tensor.numel, sizes) * x.dtype.itemsize >= LEAST_LENT}
    return frozenset(at for at, node in enumerate(graph.nodes) if not large.isdisjoint(node.outputs))


class OwnMemory:
    """A pool of one capture alone, in which the nodes at `makers` allocate."""

    def __init__(self, graph: Graph, makers: frozenset[int], device: torch.device) -> None:
        self._makers, self._device = makers, device
        self._id = torch.cuda.graph_pool_handle()
        self._multiplies = any(graph.nodes[at].op in traits.multiplies_matrices for at in makers)
        with allocating_in(self._id, device, keep=True):
            weakref.finalize(self, release_pool, self._id, device).atexit = False
        if self._multiplies:
            with torch.cuda.device(device):
                torch.cuda.current_blas_handle()  # a capture couldn't make it

    def adapt(self, kernels: Sequence[Kernel]) -> list[Kernel]:
        """The kernels to capture."""
        return [
            evolve(kernel, call=functools.partial(self._call, kernel.call)) if at in self._makers else kernel
            for at, kernel in enumerate(kernels)
        ]

    def _call(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._multiplies:
            torch.cuda.current_blas_handle()  # its workspace, of many megabytes, goes to the shared pool
        with allocating_in(self._id, self._device):
            return call(*args, **kwargs)

    def holds(self) -> Callable[[torch.Tensor], bool]:
        """The test for whether a tensor lies here. An op may have returned other memory than was foreseen."""
        segments = [each for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] == self._id]
        spans = [range(each["address"], each["address"] + each["total_size"]) for each in segments]
        return lambda tensor: any(tensor.data_ptr() in span for span in spans)


class Loan:
    """Outputs that the caller gets without a copy. Reference counts tell whether it still holds one."""

    def __init__(self, lent: Sequence[torch.Tensor]) -> None:
        self._storages = list({storage.data_ptr(): storage for storage in (x.untyped_storage() for x in lent)}.values())
        self._addresses = self._present_addresses()
        self._idle = list(map(references, self._storages))
        self.readers: set[torch.Stream] = set()
        _loans.update(dict.fromkeys(self._addresses, self))
        _follow_record_stream()

    @property
    def is_out(self) -> bool:
        return list(map(references, self._storages)) != self._idle or self.is_lost

    @property
    def is_lost(self) -> bool:
        """Whether the caller has moved a storage by resizing it, or sent it to another process."""
        return self._present_addresses() != self._addresses or any_sent(self._storages)

    def wait_for_readers(self) -> None:
        """Order the next replay after the other streams that `record_stream` has named, as the allocator would."""
        while self.readers:
            reader = self.readers.pop()
            torch.cuda.current_stream(self._storages[0].device).wait_event(reader.record_event())

    def _present_addresses(self) -> list[int]:
        return [storage.data_ptr() for storage in self._storages]


@functools.cache
def _follow_record_stream() -> object:
    def note(tensor: torch.Tensor, stream: torch.Stream) -> None:
        if tensor.layout is torch.strided and (loan := _loans.get(tensor.untyped_storage().data_ptr())):
            loan.readers.add(stream)

    return before_record_stream(note)
