"""The types of IR values."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias

import torch
from attrs import frozen

from sferic.ir.sizes import Dim, Size, evaluate

__all__ = ["NoneType", "ObjectType", "ScalarType", "TensorType", "Type"]

CPU = torch.device("cpu")
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)  # the classes that a TensorType can describe
SHORT_DTYPES = {
    torch.float64: "f64", torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16",
    torch.int64: "i64", torch.int32: "i32", torch.int16: "i16", torch.int8: "i8", torch.uint8: "u8",
    torch.bool: "b8", torch.complex64: "c64", torch.complex128: "c128",
}  # fmt: skip


@frozen(unsafe_hash=False)
class TensorType:
    """A strided tensor. `static` marks an input whose address stays the same from call to call."""

    dtype: torch.dtype
    shape: tuple[Dim, ...]
    strides: tuple[Dim, ...]
    device: torch.device = CPU
    requires_grad: bool = False
    static: bool = False

    @staticmethod
    def dense(
        dtype: torch.dtype, shape: Sequence[Dim], device: torch.device = CPU, order: Sequence[int] | None = None
    ) -> TensorType:
        """A fresh tensor whose axes lie in memory in `order`, outermost first (default: contiguous)."""
        shape = tuple(shape)
        return TensorType(dtype, shape, dense_strides(shape, None if order is None else tuple(order)), device)

    @staticmethod
    def of(tensor: torch.Tensor, static: bool = False) -> TensorType:
        shape = tuple(tensor.shape)
        return TensorType(tensor.dtype, shape, tensor.stride(), tensor.device, tensor.requires_grad, static)

    def __hash__(self) -> int:
        # Devices and dtypes hash by address, which differs between processes.
        return hash((self.shape, self.strides, self.dtype.itemsize))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Dim:
        return math.prod(self.shape)

    @property
    def byte_span(self) -> Dim:
        """The bytes from the start of the first element to the end of the last."""
        return (self.numel if self.is_dense else element_span(self.shape, self.strides)) * self.dtype.itemsize

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from outermost to innermost in memory."""
        return _order(self.shape, self.strides)

    @property
    def is_contiguous(self) -> bool:
        return self.has_strides(dense_strides(self.shape))

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill their memory with no gap or overlap."""
        return self.has_strides(dense_strides(self.shape, self.order))

    @property
    def overlaps_itself(self) -> bool:
        """Whether two elements may evidently lie in one place."""
        axes = [(stride, size) for stride, size in zip(self.strides, self.shape, strict=True) if size not in (0, 1)]
        if any(stride == 0 for stride, _ in axes):
            return True
        reach = 0
        for stride, size in sorted((a, b) for a, b in axes if isinstance(a, int) and isinstance(b, int)):
            if stride <= reach:
                return True
            reach += stride * (size - 1)
        return False

    @property
    def symbols(self) -> frozenset[str]:
        return frozenset().union(*(dim.symbols for dim in self.shape + self.strides if type(dim) is Size))

    def has_strides(self, strides: Sequence[Dim]) -> bool:
        """Whether the layouts agree wherever a stride matters."""
        if self.strides == strides or 0 in self.shape:
            return True
        return all(a == b or size == 1 for a, b, size in zip(self.strides, strides, self.shape, strict=True))


@frozen(unsafe_hash=False)
class ScalarType:
    """A Python number. An int that can take part in shapes has a `size`."""

    kind: type
    size: Dim | None = None

    def __hash__(self) -> int:
        return hash((len(self.kind.__name__), 0 if self.size is None else self.size))

    @property
    def symbols(self) -> frozenset[str]:
        return self.size.symbols if isinstance(self.size, Size) else frozenset()


@frozen
class ObjectType:
    """Something that ops pass on without our looking inside, such as a generator or a process group."""

    symbols: ClassVar[frozenset[str]] = frozenset()


@frozen
class NoneType:
    """An output that the op leaves undefined."""

    symbols: ClassVar[frozenset[str]] = frozenset()


Type: TypeAlias = TensorType | ScalarType | ObjectType | NoneType


def format_type(kind: Type) -> str:
    """A type as printed IR and error messages spell it: `f32[s0, 768] grad`."""
    if isinstance(kind, TensorType):
        dtype = SHORT_DTYPES.get(kind.dtype) or str(kind.dtype).removeprefix("torch.")
        words = [f"{dtype}{list(kind.shape)}"]
        if kind.strides != dense_strides(kind.shape):
            words.append(f"strides{list(kind.strides)}")
        if kind.device != CPU:
            words.append(f"@{kind.device}")
        return " ".join(words + ["grad"] * kind.requires_grad + ["static"] * kind.static)
    if isinstance(kind, ScalarType):
        return kind.kind.__name__ + ("" if kind.size is None else f"({kind.size})")
    return "object" if isinstance(kind, ObjectType) else "none"


@functools.lru_cache(maxsize=4096)
def dense_strides(shape: tuple[Dim, ...], order: tuple[int, ...] | None = None) -> tuple[Dim, ...]:
    strides: list[Dim] = [1] * len(shape)
    step: Dim = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step = step * (1 if shape[axis] == 0 else shape[axis])
    return tuple(strides)


def element_span(shape: Sequence[Dim], strides: Sequence[Dim]) -> Any:
    """How many elements lie from a tensor's first to its last, both included, if it isn't empty. An int for ints."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def byte_span(tensor: torch.Tensor) -> int:
    """The bytes from the start of a tensor's first element to the end of its last."""
    return tensor.nbytes if tensor.is_contiguous() else element_span(tensor.shape, tensor.stride()) * tensor.itemsize


def size_hint(dim: Dim) -> int:
    """A guess at a size, for ordering strides and estimating costs. No result may depend on it."""
    return dim if isinstance(dim, int) else evaluate(dim, dict.fromkeys(dim.symbols, 128))


@functools.lru_cache(maxsize=4096)
def _order(shape: tuple[Dim, ...], strides: tuple[Dim, ...]) -> tuple[int, ...]:
    # Of two axes with one stride, the one of size 1 is the inner.
    return tuple(sorted(range(len(shape)), key=lambda axis: (-size_hint(strides[axis]), shape[axis] == 1)))
