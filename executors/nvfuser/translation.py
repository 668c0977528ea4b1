"""Turning a fusion's graph of primitives into an nvFuser definition."""

from typing import Any

import torch

from sferic.executors.fusion.lowering import operand_dtypes
from sferic.executors.fusion.primitives import name_of, reduced_dims
from sferic.ir.graph import Graph, Node
from sferic.ir.sizes import Dim, Size, evaluate
from sferic.ir.types import ScalarType, TensorType
from sferic.ir.values import Value

DTYPES = {
    torch.bool: "Bool",
    torch.int32: "Int32",
    torch.int64: "Int",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float32: "Float",
    torch.float64: "Double",
}
_SCALARS = {bool: "Bool", int: "Int", float: "Double"}
_SAME_NAME = (
    *("neg", "abs", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "sqrt", "rsqrt"),
    *("floor", "ceil", "trunc", "round", "add", "sub", "mul", "div", "pow", "maximum", "minimum"),
    *("eq", "ne", "lt", "le", "gt", "ge", "where"),
)
_BITWISE = {"invert": "not", "bit_and": "and", "bit_or": "or", "bit_xor": "xor"}
ELEMENTWISE = {name: name for name in _SAME_NAME} | {name: f"bitwise_{op}" for name, op in _BITWISE.items()}
REDUCTIONS = {"sum": "sum", "amax": "max", "amin": "min"}
# Not `take`: nvFuser's gathers read whatever an index out of range points to.
OPS = frozenset(
    {*ELEMENTWISE, *REDUCTIONS, "cast", "copy", "full", "iota", "broadcast", "reshape", "permute", "slice", "cat"}
)


class Translation:
    """`definition` takes the graph's inputs, and then the value of each of `dims`."""

    def __init__(self, graph: Graph) -> None:
        import nvfuser_direct

        self.library = nvfuser_direct
        self.ops = nvfuser_direct.ops
        self.dims: dict[Size, Any] = {}
        self.values: dict[Value, Any] = {}
        with nvfuser_direct.FusionDefinition() as self.definition:
            for value in graph.inputs:
                self.values[value] = self._input(value)
            for node in graph.nodes:
                self.values[node.output] = self._typed(self._translate(node), node.output.dtype)
            for output in graph.outputs:
                self.definition.add_output(self._laid_out(self.values[output], output.tensor))

    def _input(self, value: Value) -> Any:
        if isinstance(value.type, ScalarType):
            return self.definition.define_scalar(None, getattr(self.library.DataType, _SCALARS[value.type.kind]))
        # Unrelated numbers for the symbols, so that only what is contiguous for all sizes seems so.
        sizes = {name: 1009 + 210 * at for at, name in enumerate(sorted(value.type.symbols))}
        layout = ([evaluate(dim, sizes) for dim in dims] for dims in (value.shape, value.strides))
        contiguity, order = self.library.compute_tensor_descriptor(*layout)
        shape = [dim if isinstance(dim, int) else -1 for dim in value.shape]
        return self.definition.define_tensor(shape, contiguity, self._dtype(value.dtype), False, order)

    def _translate(self, node: Node) -> Any:
        name, ops, shape = name_of(node), self.ops, node.output.shape
        if name in ELEMENTWISE:
            dtypes = operand_dtypes(node)
            operands = [self._operand(arg, dtype, len(shape)) for arg, dtype in zip(node.args, dtypes, strict=True)]
            return getattr(ops, ELEMENTWISE[name])(*operands)
        if name == "full":
            dtype = node.output.dtype
            return ops.full(self._shape(shape), self._operand(node.args[1], dtype), self._dtype(dtype))
        if name == "iota":
            return ops.iota(self._size(shape[0]), self._size(0), self._size(1), self._dtype(torch.int64))
        if name == "cat":
            parts = [self.values[part] for part in node.args[0] if part.tensor.numel != 0]
            return ops.cat(parts, node.args[1] % len(shape))
        source = node.args[0]
        x = self.values[source]
        match name:
            case "broadcast":
                return ops.broadcast_in_dim(x, self._shape(shape), list(range(len(shape) - source.ndim, len(shape))))
            case "reshape":
                return self._reshape(x, source.shape, shape)
            case "permute" if len(shape) > 1:
                return ops.permute(x, [dim % len(shape) for dim in node.args[1]])
            case "slice":
                dim, start = node.args[1] % len(shape), node.args[2]
                starts = [start if axis == dim else 0 for axis in range(len(shape))]
                ends = [begin + size for begin, size in zip(starts, shape, strict=True)]
                return ops.slice(x, self._shape(starts), self._shape(ends), None, manual_normalization=True)
            case "sum" | "amax" | "amin" if dims := sorted(reduced_dims(node)):
                return getattr(ops, REDUCTIONS[name])(x, dims, keepdim=True)
        return x  # a cast is made by the caller, and a layout matters only at an output

    def _reshape(self, x: Any, before: tuple[Dim, ...], after: tuple[Dim, ...]) -> Any:
        """Axes of size 1 come and go by broadcasts, which nvFuser's schedulers see through."""
        if [size for size in before if size != 1] != [size for size in after if size != 1]:
            return self.ops.reshape(x, self._shape(after))
        if 1 in before:
            x = self.ops.squeeze(x, [axis for axis, size in enumerate(before) if size == 1])
        return self.ops.broadcast(x, [size == 1 for size in after]) if 1 in after else x

    def _operand(self, arg: Any, dtype: torch.dtype, rank: int = 0) -> Any:
        if isinstance(arg, Value) and arg.is_tensor:
            x = self.values[arg]
            return self.ops.broadcast(x, [axis < rank - arg.ndim for axis in range(rank)]) if arg.ndim < rank else x
        if isinstance(arg, Value | Size):
            return self._typed(self.values[arg] if isinstance(arg, Value) else self._size(arg), dtype)
        number = float(arg) if dtype.is_floating_point else bool(arg) if dtype == torch.bool else int(arg)
        return self.definition.define_scalar(number, self._dtype(dtype))

    def _typed(self, x: Any, dtype: torch.dtype) -> Any:
        return self.ops.cast(x, self._dtype(dtype))

    def _laid_out(self, x: Any, kind: TensorType) -> Any:
        """Left alone, nvFuser would choose the layout itself."""
        places = [kind.ndim - 1 - kind.order.index(axis) for axis in range(kind.ndim)]
        return self.ops.stride_order(x, places) if places else self.ops.set(x)

    def _shape(self, dims: Any) -> list[Any]:
        return [self._size(dim) for dim in dims]

    def _size(self, dim: Dim) -> Any:
        if isinstance(dim, int):
            return self.definition.define_scalar(dim, self.library.DataType.Int)
        if dim not in self.dims:
            self.dims[dim] = self.definition.define_scalar(None, self.library.DataType.Int)
        return self.dims[dim]

    def _dtype(self, dtype: torch.dtype) -> Any:
        return getattr(self.library.DataType, DTYPES[dtype])
