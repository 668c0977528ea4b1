"""Whether a node may raise on some later call, although it didn't when it was recorded."""

import itertools
from typing import Any

import torch

from sferic.ir import traits
from sferic.ir.builder import Builder
from sferic.ir.definitions import decomposition, error_rule, index_rule, type_rule
from sferic.ir.errors import IRError
from sferic.ir.facts import Condition, assuming
from sferic.ir.graph import Effect, Graph, Node
from sferic.ir.inference import is_untyped, out_of_place
from sferic.ir.operators import Op
from sferic.ir.regions import CudaGraphRegion, Region
from sferic.ir.rewriting import fitted_arguments
from sferic.ir.sizes import Dim, Size
from sferic.ir.types import CPU, ScalarType
from sferic.ir.values import Argument, Value, symbols_in, values_in

__all__ = ["LateNodes", "has_unknown_results", "may_raise", "misses", "raises_too_late"]

# The error rules that most ops use.


def never(*_: Argument) -> bool:
    """The op can't raise on arguments that its type rule accepts."""
    return False


def always(*_: Argument) -> bool:
    return True


def on_indices(*_: Argument) -> bool:
    """An index may be out of range. On a GPU that fails an assertion, from which no call can recover."""
    return True


def on_numbers(*args: Argument) -> bool:
    """The op may refuse a number that is known only at run time."""
    return any(map(_varies, args))


def on_sizes(*args: Argument) -> bool:
    """The op may refuse such a number, or sizes that its type rule lets pass."""
    return on_numbers(*args) or bool(symbols_in(args))


def _varies(argument: Argument) -> bool:
    if type(argument) is tuple:
        return on_numbers(*argument)
    return type(argument) is Size or (type(argument) is Value and type(argument.type) is ScalarType)


def may_raise(node: Node, assumptions: tuple[Condition, ...] = ()) -> bool:
    """Whether the node can fail on inputs that pass the guards.

    An ATen op that decomposes can if one of its parts can. Any other op of torch's can, unless its error rule says no.
    """
    with assuming(assumptions):
        return _may_raise(node, counts_gpu_asserts=True)


def misses(graph: Graph) -> list[int]:
    """The positions of the nodes whose failure undoes the call. That is impossible after an external effect."""
    nodes = itertools.takewhile(lambda node: node.effect is not Effect.EXTERNAL, graph.nodes)
    with assuming(graph.assumptions):
        return [at for at, node in enumerate(nodes) if node.effect is Effect.CHECK or _may_raise(node)]


def raises_too_late(graph: Graph) -> Node | None:
    """The first node that may raise after an external effect, when the call can't be undone."""
    tracker = LateNodes()
    late = [node for node in graph.nodes if tracker.follow(node) and not tracker.early_indices(node)]
    with assuming(graph.assumptions):
        return next(filter(_may_raise_on_data, late[1:]), None)


class LateNodes:
    """Follows a graph's nodes in order, to find those that can't be moved ahead of its first external effect."""

    def __init__(self) -> None:
        self._roots: dict[str, str] = {}
        self._late: set[str] = set()  # the roots that hold a late result, and the symbols that late nodes bind
        self._symbols: set[str] = set()
        self._has_begun = False

    def follow(self, node: Node) -> bool:
        for output, at in zip(node.outputs, node.aliases, strict=False):
            if at is not None and type(node.args[at]) is Value:
                self._roots[output.name] = self._root(node.args[at])
        self._has_begun |= node.effect is Effect.EXTERNAL
        read = symbols_in(node.args)
        bound = symbols_in(node.outputs) - read - self._symbols
        self._symbols |= read | bound
        is_tied = node.effect not in (Effect.NONE, Effect.CHECK)
        if not self._has_begun or not (is_tied or self.has_late(*node.inputs) or read & self._late):
            return False
        self._late |= {*bound, *map(self._root, (*node.outputs, *values_in(node.args[at] for at in node.writes)))}
        return True

    def early_indices(self, node: Node) -> tuple[Value, Dim, Any] | None:
        """The indices for which a late node may raise, with their bounds, if those can be checked in time."""
        rule = None if node.writes else index_rule.find(node.op)
        found = rule(*node.args) if rule else None
        return None if found is None or found[0].dtype.is_floating_point or self.has_late(found[0]) else found

    def has_late(self, *values: Value) -> bool:
        return not self._late.isdisjoint(map(self._root, values))

    def _root(self, value: Value) -> str:
        return self._roots.get(value.name, f"%{value.name}")


def _may_raise_on_data(node: Node) -> bool:
    """As `_may_raise`, but not only for a number that is too large for a float tensor, as a learning rate never is."""
    op, tensors = node.op, [value for value in node.inputs if value.is_tensor]
    is_pointwise = isinstance(op, Op) and op.namespace == "aten" and torch.Tag.pointwise in op.overload.tags
    is_arithmetic = is_pointwise or op in traits.steps_optimizer
    on_floats = bool(tensors) and all(value.dtype.is_floating_point and not value.type.symbols for value in tensors)
    return not (on_floats and (is_arithmetic or op in traits.maps_over_lists)) and _may_raise(node)


def has_unknown_results(node: Node, assumptions: tuple[Condition, ...] = ()) -> bool:
    """Whether no rule guarantees the types of the node's results, so that the program must check them."""
    op = node.op
    if isinstance(op, Region) or op.is_own:
        return isinstance(op, Op) and type_rule.find(op) is None
    if op.namespace != "aten" or type_rule.find(out_of_place(op) or op) is None or is_untyped(node):
        return True
    if any("float" in each.type and _varies(arg) for each, arg in zip(op.schema.parameters, node.args, strict=True)):
        return True  # the rule may have declined
    return bool(node.symbols) and may_raise(node, assumptions)


def _may_raise(node: Node, counts_gpu_asserts: bool = False) -> bool:
    op = node.op
    if isinstance(op, Region):  # a CUDA graph's replay runs no code that could raise
        inner = () if isinstance(op, CudaGraphRegion) else op.graph.nodes
        return any(_may_raise(part, counts_gpu_asserts) for part in inner)
    if is_untyped(node):
        return True
    if op.namespace == "aten":
        op = out_of_place(op) or op
        if (parts := _parts(node, op)) is not None:
            return any(_may_raise(part, counts_gpu_asserts) for part in parts)
    rule = error_rule.find(op)
    if rule is None:
        return not op.is_own
    if rule is on_indices and not counts_gpu_asserts:
        return bool(node.args[0].device == CPU)
    return bool(rule(*node.args))


def _parts(node: Node, op: Op) -> list[Node] | None:
    rule: Any = decomposition.find(op)
    if rule is None:
        return None
    with Builder() as scratch:
        scratch.reserve(node.inputs)
        try:
            return None if rule(*fitted_arguments(node)) is NotImplemented else scratch.nodes
        except IRError:
            if not node.symbols:
                raise
            return None
