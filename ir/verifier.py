"""The rules that every graph obeys."""

from __future__ import annotations

import torch

from sferic.ir.builder import legal_name, strongest_effect
from sferic.ir.definitions import implementation
from sferic.ir.errors import IRError
from sferic.ir.graph import Graph, Node, Region, bindings
from sferic.ir.sizes import Size, symbols_of
from sferic.ir.types import ScalarType, TensorType, Type
from sferic.ir.values import Argument, Literal, Value, values_in

__all__ = ["verify"]

_LEAVES = (
    Value, Size, Literal, int, float, bool, complex, str, type(None),
    torch.dtype, torch.device, torch.layout, torch.memory_format,
)  # fmt: skip


def verify(graph: Graph) -> Graph:
    """Raise an IRError that names the first broken rule; else give the graph back."""
    pending = [graph]
    while pending:
        current = pending.pop()
        _verify_flat(current)
        pending += [inner for node in current.nodes if isinstance(node.op, Region) for inner in node.op.graphs]
    return graph


def _verify_flat(graph: Graph) -> None:
    defined: dict[str, Value] = {}
    bound: set[str] = set()
    where: object = "its inputs"
    try:
        _define(graph.inputs, defined, bound)
        for node in graph.nodes:
            where = node
            _require_defined(node.inputs, defined)
            _verify_node(node)
            _define(node.outputs, defined, bound)
            _require(node.symbols <= bound, f"nothing binds {', '.join(sorted(node.symbols - bound))}")
        where = "its outputs"
        _require(all(isinstance(output, Value) for output in graph.outputs), "an output is not a value")
        _require_defined(graph.outputs, defined)
        where = "its assumptions"
        for fact in graph.assumptions:
            _require(symbols_of(fact.size) <= bound, f"nothing binds the symbols of `{fact}`")
    except IRError as error:
        place = f"`{str(where).splitlines()[0]}`" if isinstance(where, Node) else where
        raise IRError(f"graph {graph.name} is ill-formed at {place}: {error}") from None


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise IRError(message)


def _define(values: tuple[Value, ...], defined: dict[str, Value], bound: set[str]) -> None:
    bindings(values, bound)
    for value in values:
        _require(value.name not in defined, f"{value} is defined twice")
        _require(value.name == legal_name(value.name), f"{value.name!r} is not a legal name")
        _require(value.type.symbols <= bound, f"nothing binds a symbol in the type of {value}")
        if isinstance(value.type, TensorType):
            _require(len(value.shape) == len(value.strides), f"{value} needs one stride for each axis")
            dims = value.shape + value.strides
            _require(all(type(dim) in (int, Size) for dim in dims), f"{value} has a size that is not an int or a Size")
            _require(all(isinstance(dim, Size) or dim >= 0 for dim in dims), f"{value} has a negative size or stride")
        defined[value.name] = value


def _require_defined(values: tuple[Value, ...], defined: dict[str, Value]) -> None:
    for value in values:
        _require(value.name in defined, f"{value} is used before it is defined")
        _require(defined[value.name] == value, f"{value} is used with another type than it was defined with")


def _verify_node(node: Node) -> None:
    _verify_argument(node.args)
    for value in node.outputs:
        _require(not (isinstance(value.type, TensorType) and value.type.static), f"{value} is static, but no input")
    _require(len(node.aliases) in (0, len(node.outputs)), "`aliases` needs one entry for each output")
    for position in (*node.writes, *node.aliases):
        if position is not None:
            _require(0 <= position < len(node.args), f"there is no argument {position} to write to or alias")
    _require(all(v.is_tensor for v in values_in(node.args[at] for at in node.writes)), "only tensors can be written to")
    if isinstance(node.op, Region):
        _verify_region(node, node.op)
    elif node.op.is_own:
        _require(implementation.find(node.op) is not None, f"there is no op called {node.op}")
    else:
        try:
            count = len(node.op.schema.parameters)
        except (AttributeError, ValueError):
            raise IRError(f"torch has no op called {node.op}") from None
        _require(len(node.args) == count, f"{node.op} takes {count} arguments, not {len(node.args)}")


def _verify_argument(argument: Argument) -> None:
    if type(argument) is tuple:
        for item in argument:
            _verify_argument(item)
    else:
        _require(type(argument) in _LEAVES, f"an argument can't be a {type(argument).__name__}")


def _verify_region(node: Node, region: Region) -> None:
    _require(bool(region.graphs), "a region needs a graph")
    inner = region.graph
    _require(len(node.args) == len(inner.inputs), "the arguments don't match the region's inputs")
    _require(len(node.outputs) == len(inner.outputs), "the outputs don't match the region's")
    _require(node.effect >= strongest_effect(inner.nodes), "the region hides an effect")
    for outer, value in (*zip(node.args, inner.inputs, strict=True), *zip(node.outputs, inner.outputs, strict=True)):
        if isinstance(outer, Value):
            _require(_agree(outer.type, value.type), f"{outer} and the region's {value} differ in type")
        else:
            _require(not value.is_tensor, f"the region's {value} needs a tensor")
    for outer, value in zip(node.args, inner.inputs, strict=True):
        if value.is_tensor and value.tensor.static:
            _require(outer.tensor.static, f"the region's {value} is static, but {outer} is not")


def _agree(outer: Type, inner: Type) -> bool:
    if isinstance(outer, TensorType) and isinstance(inner, TensorType):
        if (outer.dtype, outer.device, outer.ndim) != (inner.dtype, inner.device, inner.ndim):
            return False
        # Two expressions may be equal only under the assumptions.
        return all(a == b or Size in (type(a), type(b)) for a, b in zip(outer.shape, inner.shape, strict=True))
    if isinstance(outer, ScalarType) and isinstance(inner, ScalarType):
        return outer.kind is inner.kind
    return type(outer) is type(inner)
