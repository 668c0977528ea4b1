"""Kernels that can read their sizes and addresses from device memory, so that one CUDA graph serves many sizes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from attrs import field, frozen

from sferic.ir.sizes import Dim
from sferic.registry.executor import Kernel


@frozen
class Slot:
    """A position among a node's arguments, followed by its outputs."""

    position: int


@frozen
class IndirectCall:
    """`call(table, *args)` launches kernels that find `words`, of 8 bytes each, at the device address `table`.

    A slot's word is a number, or the address of a tensor whose type has a symbol. Such an address is a multiple of 16.
    The caller allocates the outputs of that kind, and `call` gives tensors without memory in their place.
    """

    call: Callable[..., Any]
    words: tuple[Slot | Dim, ...]


@frozen(eq=False)
class IndirectKernel(Kernel):
    """`indirect(bounds, args)` builds the call for symbols from 0 to their bounds, and tensors aligned as `args`."""

    indirect: Callable[[Mapping[str, int], Sequence[Any]], IndirectCall] = field(kw_only=True)
