"""What an op takes as arguments: SSA values, constant tensors and plain constants."""

from __future__ import annotations

import ctypes
import struct
import zlib
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeAlias

import torch
from attrs import field, frozen

from sferic.ir.errors import IRError
from sferic.ir.operators import aten, scalar
from sferic.ir.sizes import Dim, Size
from sferic.ir.types import CPU, TensorType, Type

__all__ = ["Argument", "Literal", "Value", "argument_key", "map_values", "values_in"]

# A Value, Size, Literal, Op, number, string, None, dtype, device, layout or memory format, or a tuple of these.
Argument: TypeAlias = Any


def _binary(tensor_op: str, scalar_op: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        if self.is_tensor or (isinstance(other, Value) and other.is_tensor):
            op = getattr(aten, tensor_op)
        else:
            op = getattr(scalar, scalar_op)
        result: Value = op(other, self) if reflected else op(self, other)
        return result

    return method


def _unary(tensor_op: str, scalar_op: str) -> Callable[[Value], Value]:
    def method(self: Value) -> Value:
        result: Value = (getattr(aten, tensor_op) if self.is_tensor else getattr(scalar, scalar_op))(self)
        return result

    return method


@frozen(eq=False, repr=False)
class Value:
    """A graph input or a node's output. Python's operators add ops to the active builder, but `==` is structural."""

    name: str
    type: Type
    _hash: int = field(init=False)

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "_hash", zlib.crc32(self.name.encode()))

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is Value and self.name == other.name and self.type == other.type)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"%{self.name}"

    @property
    def is_tensor(self) -> bool:
        return type(self.type) is TensorType

    @property
    def tensor(self) -> TensorType:
        """The type, which must be a tensor's."""
        if not isinstance(self.type, TensorType):
            raise IRError(f"{self} is not a tensor")
        return self.type

    @property
    def shape(self) -> tuple[Dim, ...]:
        return self.tensor.shape

    @property
    def strides(self) -> tuple[Dim, ...]:
        return self.tensor.strides

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    @property
    def device(self) -> torch.device:
        return self.tensor.device

    @property
    def ndim(self) -> int:
        return len(self.tensor.shape)

    @property
    def requires_grad(self) -> bool:
        return isinstance(self.type, TensorType) and self.type.requires_grad

    def __rsub__(self, other: Any) -> Value:
        result: Value = aten.rsub(self, other) if self.is_tensor else scalar.sub(other, self)
        return result

    def __rtruediv__(self, other: Any) -> Value:
        result: Value = aten.reciprocal(self) * other if self.is_tensor else scalar.truediv(other, self)
        return result

    __add__ = __radd__ = _binary("add", "add")
    __sub__ = _binary("sub", "sub")
    __mul__ = __rmul__ = _binary("mul", "mul")
    __truediv__ = _binary("div", "truediv")
    __floordiv__ = _binary("floor_divide", "floordiv")
    __mod__ = _binary("remainder", "mod")
    __pow__ = _binary("pow", "pow")
    __rpow__ = _binary("pow", "pow", reflected=True)
    __matmul__ = _binary("matmul", "mul")
    __lt__ = _binary("lt", "lt")
    __le__ = _binary("le", "le")
    __gt__ = _binary("gt", "gt")
    __ge__ = _binary("ge", "ge")
    __and__ = _binary("bitwise_and", "and_")
    __or__ = _binary("bitwise_or", "or_")
    __xor__ = _binary("bitwise_xor", "ne")
    __neg__ = _unary("neg", "neg")
    __abs__ = _unary("abs", "abs")
    __invert__ = _unary("bitwise_not", "not_")


@frozen(eq=True, unsafe_hash=False, repr=False)
class Literal:
    """A constant tensor, held as its contiguous bytes."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    data: bytes
    device: torch.device = CPU

    @staticmethod
    def of(tensor: torch.Tensor) -> Literal:
        plain = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
        data = ctypes.string_at(plain.data_ptr(), plain.nbytes) if plain.numel() else b""
        return Literal(tensor.dtype, tuple(tensor.shape), data, tensor.device)

    @property
    def type(self) -> TensorType:
        return TensorType.dense(self.dtype, self.shape, self.device)

    def to_tensor(self) -> torch.Tensor:
        """A fresh tensor with these contents."""
        tensor = torch.empty(self.shape, dtype=self.dtype, device=CPU)
        if self.data:
            ctypes.memmove(tensor.data_ptr(), self.data, tensor.nbytes)
        return tensor.to(self.device)

    def __attrs_post_init__(self) -> None:
        if len(self.data) != torch.Size(self.shape).numel() * self.dtype.itemsize:
            raise IRError(f"{len(self.data)} bytes don't fill a {self.dtype} tensor of shape {list(self.shape)}")

    def __hash__(self) -> int:
        return hash((self.shape, zlib.crc32(self.data[:4096])))

    def __repr__(self) -> str:
        return f"Literal({self.dtype}, {list(self.shape)})"


def argument_key(argument: Argument) -> Hashable:
    """A key that tells apart what `==` confuses (1, 1.0 and True; 0.0 and -0.0), and on which NaN equals NaN."""
    kind = type(argument)
    if kind is tuple:
        return (tuple, *map(argument_key, argument))
    if kind is float:
        return (float, struct.pack("d", argument) if argument == argument else None)
    if kind is complex:
        return (complex, argument_key(argument.real), argument_key(argument.imag))
    return (bool, argument) if kind is bool else argument


def values_in(arguments: Iterable[Argument]) -> list[Value]:
    found = []
    for argument in arguments:
        if type(argument) is Value:
            found.append(argument)
        elif type(argument) is tuple:
            found += values_in(argument)
    return found


def symbols_in(arguments: Iterable[Argument]) -> set[str]:
    """The symbols in Sizes and in the types of Values."""
    found: set[str] = set()
    for argument in arguments:
        if type(argument) is Value:
            found |= argument.type.symbols
        elif type(argument) is Size:
            found |= argument.symbols
        elif type(argument) is tuple:
            found |= symbols_in(argument)
    return found


def map_values(arguments: Iterable[Argument], replace: Callable[[Value], Any]) -> tuple[Argument, ...]:
    return tuple(
        [replace(a) if type(a) is Value else map_values(a, replace) if type(a) is tuple else a for a in arguments]
    )
