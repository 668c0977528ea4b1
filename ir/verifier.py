"""The rules that every graph obeys."""

from __future__ import annotations

import torch

from sferic.ir.builder import legal_name, strongest_effect
from sferic.ir.definitions import implementation
from sferic.ir.errors import IRError, require
from sferic.ir.facts import Condition
from sferic.ir.graph import Graph, Node, bindings
from sferic.ir.operators import Op
from sferic.ir.regions import Region, check_field_types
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
    scope = Scope()
    where: object = "its inputs"
    try:
        scope.define(graph.inputs)
        for node in graph.nodes:
            where = node
            scope.add(node)
        where = "its outputs"
        require(all(isinstance(output, Value) for output in graph.outputs), "an output is not a value")
        scope.use(graph.outputs)
        where = "its assumptions"
        for fact in graph.assumptions:
            scope.assume(fact)
    except IRError as error:
        place = f"`{str(where).splitlines()[0]}`" if isinstance(where, Node) else where
        raise IRError(f"graph {graph.name} is ill-formed at {place}: {error}") from None


class Scope:
    """The values and symbols of one graph so far."""

    def __init__(self) -> None:
        self.defined: dict[str, Value] = {}
        self.bound: set[str] = set()

    def add(self, node: Node) -> None:
        self.use(node.inputs)
        _verify_node(node)
        self.define(node.outputs)
        if unbound := node.symbols - self.bound:
            raise IRError(f"nothing binds {', '.join(sorted(unbound))}")

    def assume(self, fact: Condition) -> None:
        require(symbols_of(fact.size) <= self.bound, f"nothing binds the symbols of `{fact}`")

    def define(self, values: tuple[Value, ...]) -> None:
        bindings(values, self.bound)
        for value in values:
            require(value.name not in self.defined, f"{value} is defined twice")
            require(value.name == legal_name(value.name), f"{value.name!r} is not a legal name")
            require(value.type.symbols <= self.bound, f"nothing binds a symbol in the type of {value}")
            if isinstance(value.type, TensorType):
                require(len(value.shape) == len(value.strides), f"{value} needs one stride for each axis")
                valid = all(type(dim) is Size or (type(dim) is int and dim >= 0) for dim in value.shape + value.strides)
                require(valid, f"{value} has a size or stride that is neither a Size nor an int from 0 up")
            self.defined[value.name] = value

    def use(self, values: tuple[Value, ...]) -> None:
        for value in values:
            require(value.name in self.defined, f"{value} is used before it is defined")
            require(self.defined[value.name] == value, f"{value} is used with another type than it was defined with")


def require_known(op: Op) -> None:
    if op.is_own:
        require(implementation.find(op) is not None, f"there is no op called {op}")
        return
    try:
        op.schema  # noqa: B018
    except (AttributeError, ValueError, RuntimeError):
        raise IRError(f"torch has no op called {op}. If it is a custom op, import its library first") from None


def _verify_node(node: Node) -> None:
    _verify_argument(node.args)
    for value in node.outputs:
        require(not (isinstance(value.type, TensorType) and value.type.static), f"{value} is static, but no input")
    require(len(node.aliases) in (0, len(node.outputs)), "`aliases` needs one entry for each output")
    for position in (*node.writes, *node.aliases):
        if position is not None:
            require(0 <= position < len(node.args), f"there is no argument {position} to write to or alias")
    require(all(v.is_tensor for v in values_in(node.args[at] for at in node.writes)), "only tensors can be written to")
    if isinstance(node.op, Region):
        _verify_region(node, node.op)
        return
    require_known(node.op)
    if not node.op.is_own:
        count = len(node.op.schema.parameters)
        require(len(node.args) == count, f"{node.op} takes {count} arguments, not {len(node.args)}")


def _verify_argument(argument: Argument) -> None:
    if type(argument) is tuple:
        for item in argument:
            _verify_argument(item)
    else:
        require(type(argument) in _LEAVES, f"an argument can't be a {type(argument).__name__}")


def _verify_region(node: Node, region: Region) -> None:
    check_field_types(region)
    region.verify(node)
    inner = region.graph
    require(len(node.args) == len(inner.inputs), "the arguments don't match the region's inputs")
    require(len(node.outputs) == len(inner.outputs), "the outputs don't match the region's")
    require(node.effect >= strongest_effect(inner.nodes), "the region hides an effect")
    for outer, value in (*zip(node.args, inner.inputs, strict=True), *zip(node.outputs, inner.outputs, strict=True)):
        if isinstance(outer, Value):
            require(_agree(outer.type, value.type), f"{outer} and the region's {value} differ in type")
        else:
            require(not value.is_tensor, f"the region's {value} needs a tensor")
    for outer, value in zip(node.args, inner.inputs, strict=True):
        if value.is_tensor and value.tensor.static:
            require(outer.tensor.static, f"the region's {value} is static, but {outer} is not")


def _agree(outer: Type, inner: Type) -> bool:
    if isinstance(outer, TensorType) and isinstance(inner, TensorType):
        if (outer.dtype, outer.device, outer.ndim) != (inner.dtype, inner.device, inner.ndim):
            return False
        # Two expressions may be equal only under the assumptions.
        return all(a == b or Size in (type(a), type(b)) for a, b in zip(outer.shape, inner.shape, strict=True))
    if isinstance(outer, ScalarType) and isinstance(inner, ScalarType):
        return outer.kind is inner.kind
    return type(outer) is type(inner)
