"""The manual frontend: a graph written by hand, with operators and ATen ops."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from attrs import evolve

from sferic.ir.builder import Builder, normalize
from sferic.ir.errors import IRError, reraise_interruption
from sferic.ir.facts import Condition, consulting
from sferic.ir.graph import Graph, Node, Source
from sferic.ir.inference import call_overload, flatten_results, meta_arguments
from sferic.ir.operators import Op, Packet, prims
from sferic.ir.rewriting import substitute_arguments
from sferic.ir.sizes import Dim, Size, symbols_of
from sferic.ir.types import ScalarType, TensorType, Type, dense_strides, format_type
from sferic.ir.values import Literal, Value, symbols_in
from sferic.ir.verifier import verify

__all__ = ["GraphBuilder"]


class GraphBuilder:
    """Inside `with GraphBuilder() as builder:`, `aten.*` calls and operators on its values add nodes.

    Types are inferred, and a mistake raises an IRError at the line that made it.
    """

    def __init__(self, name: str = "graph") -> None:
        self._builder = _CheckingBuilder(name)
        self._sizes: dict[str, Size] = {}

    def __enter__(self) -> Self:
        self._builder.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._builder.__exit__(*error)

    def input(
        self,
        name: str,
        shape: Sequence[int | str],
        dtype: torch.dtype = torch.float32,
        *,
        device: torch.device | str = "cpu",
        static: bool = False,
    ) -> Value:
        """A tensor input. A string in `shape` names a size that may change from call to call."""
        if not all(isinstance(size, str) or (type(size) is int and size >= 0) for size in shape):
            raise IRError(f"{_caller()}: a size is a name or an int from 0 up, but the shape of {name!r} is {shape}")
        dims: tuple[Dim, ...] = tuple(self._size(size) if isinstance(size, str) else size for size in shape)
        place = torch.device(device)
        place = torch.device(place.type, 0) if place.type == "cuda" and place.index is None else place
        return self._builder.input(TensorType(dtype, dims, dense_strides(dims), place, static=static), name)

    def number(self, name: str, kind: type = float) -> Value:
        """An input that is a Python int, float or bool."""
        if kind not in (int, float, bool):
            raise IRError(f"{_caller()}: a number is an int, a float or a bool, not {kind!r}")
        size = self._builder.fresh_symbol("n") if kind is int else None
        return self._builder.input(ScalarType(kind, size), name)

    def constant(self, tensor: torch.Tensor) -> Value:
        """A copy of the tensor, kept in the graph."""
        value: Value = self._builder.emit(prims.constant, Literal.of(tensor))
        return value

    def finish(self, *outputs: Value) -> Graph:
        """The graph that returns these values."""
        self._builder.require_own(outputs)
        if not all(isinstance(output, Value) for output in outputs):
            raise IRError(f"{_caller()}: each output must be a value of the graph: write finish(a, b)")
        return verify(self._builder.finish(outputs))

    def _size(self, name: str) -> Size:
        if name not in self._sizes:
            self._sizes[name] = self._builder.fresh_symbol("s")
        return self._sizes[name]


class _CheckingBuilder(Builder):
    """Type rules trust their arguments, so a hand-written op is also tried on the meta device."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._own: dict[str, Value] = {}

    def emit(self, op: Op | Packet, /, *args: Any, **kwargs: Any) -> Any:
        self.source = _caller()
        self.require_own(normalize([*args, *kwargs.values()]))
        count, assumed = len(self.nodes), len(self.assumptions)
        try:
            with consulting(self._assume):
                result = super().emit(op, *args, **kwargs)
            self.nodes[-1] = self._try_on_meta(self.nodes[-1])
        except Exception as error:
            reraise_interruption(error)
            del self.nodes[count:], self.assumptions[assumed:]
            described = ", ".join(map(_describe, args))
            raise IRError(f"{self.source}: {op}({described}): {error}") from None
        return result

    def require_own(self, arguments: Sequence[Any]) -> None:
        for argument in arguments:
            if isinstance(argument, tuple):
                self.require_own(argument)
            elif isinstance(argument, torch.Tensor):
                raise IRError(f"{_caller()}: a real tensor can't be an argument: use builder.constant(tensor)")
            elif isinstance(argument, Value) and self._own.get(argument.name) is not argument:
                raise IRError(f"{_caller()}: {argument} belongs to another graph")

    def value(self, kind: Type, name: str) -> Value:
        value = super().value(kind, name)
        self._own[value.name] = value
        return value

    def _examples(self, symbols: Iterable[str]) -> dict[str, int]:
        """Large and distinct, so that sizes with different names are never taken to be equal."""
        return {name: 5040 * (2 + 2 * int(name[1:]) + (name[0] == "n")) for name in symbols}

    def _assume(self, condition: Condition) -> bool:
        answer = condition.holds(self._examples(symbols_of(condition.size)))
        fact = condition if answer else condition.negated()
        if fact not in self.assumptions:
            self.assumptions.append(fact)
        return answer

    def _try_on_meta(self, node: Node) -> Node:
        """The node, sharing memory only if eager would: `reshape` may or may not."""
        assert isinstance(node.op, Op)
        if node.op.is_own or node.symbols - symbols_in(node.args) or not all(v.is_tensor for v in node.outputs):
            return node
        if len({value.device for value in node.inputs if value.is_tensor and value.ndim}) > 1 and not node.writes:
            raise IRError("its tensors are on different devices")
        _require_axis_in_range(node)
        args = meta_arguments(node.op, substitute_arguments(node.args, self._examples(node.symbols)))
        try:
            results = flatten_results(call_overload(node.op, args))
        except NotImplementedError:  # the op has no meta kernel, or needs data
            return node
        storages = {id(arg.untyped_storage()): at for at, arg in enumerate(args) if isinstance(arg, torch.Tensor)}
        aliases = tuple(storages.get(id(result.untyped_storage())) for result in results if node.outputs)
        return evolve(node, aliases=aliases if any(at is not None for at in aliases) else ())


def _require_axis_in_range(node: Node) -> None:
    """Some meta kernels don't look at `dim`."""
    assert isinstance(node.op, Op)
    rank = max([1, *(value.ndim for value in node.inputs + node.outputs if value.is_tensor)])
    for parameter, axis in zip(node.op.schema.parameters, node.args, strict=True):
        if parameter.name == "dim" and isinstance(axis, int) and not -rank <= axis < rank:
            raise IRError(f"dim must lie between {-rank} and {rank - 1}")


def _caller() -> Source:
    """The innermost line outside the `sferic` package."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("sferic."):
        frame = frame.f_back
    return Source(frame.f_code.co_filename, frame.f_lineno)


def _describe(argument: Any) -> str:
    return format_type(argument.type) if isinstance(argument, Value) else repr(argument)
