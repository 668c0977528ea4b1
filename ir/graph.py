"""Nodes and graphs, with the questions about their structure that passes ask.

A graph is flat, typed, immutable SSA. Its `repr` is the printed form, which `ir/text` supplies.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

from attrs import field, frozen

from sferic.ir.facts import Condition
from sferic.ir.operators import Op
from sferic.ir.sizes import Size
from sferic.ir.types import ScalarType, TensorType
from sferic.ir.values import Argument, Value, argument_key, symbols_in, values_in

if TYPE_CHECKING:
    from sferic.ir.regions import Region
    from sferic.ir.saves import SavedTensor


class Effect(enum.IntEnum):
    """Why a node must run once, and in its place among the other nodes that have an effect."""

    NONE = 0
    RANDOM = 1  # it advances a random generator
    CHECK = 2  # it may raise
    SYNC = 3  # it orders the host and the GPU's streams. Nothing moves across it, but it can be repeated
    EXTERNAL = 4  # it acts outside the graph, as a collective does. Nothing moves across it


class GraphRole(enum.Enum):
    """What a graph is for, where that changes how it is best compiled. The region that holds the graph sets it."""

    PLAIN = enum.auto()
    BACKWARD = enum.auto()  # its caller gives up the inputs, so each is freed after its last use
    BLOCK = enum.auto()  # the body of a loop over blocks of rows
    CUDA_GRAPH = enum.auto()


@frozen
class Source:
    """The line of the user's code that a node comes from."""

    file: str
    line: int
    module: str = field(default="", eq=False)  # the path of the `nn.Module` that was running, if any

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@frozen(unsafe_hash=False, repr=False)
class Node:
    """One application of an op.

    `args` are all positional, in schema order, with defaults filled in. `writes` holds the positions of the arguments
    that are written to. `aliases` is empty, or gives for each output the position of the argument whose memory it may
    share. `executor` is set by claiming. `saves` is what eager was seen to save for backward, if that is known.
    """

    op: Op | Region
    args: tuple[Argument, ...] = field(eq=argument_key)
    outputs: tuple[Value, ...]
    source: Source | None = field(default=None, eq=False)
    effect: Effect = Effect.NONE
    writes: tuple[int, ...] = ()
    aliases: tuple[int | None, ...] = ()
    executor: str | None = None
    saves: tuple[SavedTensor, ...] | None = field(default=None, eq=False)
    inputs: tuple[Value, ...] = field(init=False, eq=False)

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "inputs", tuple(values_in(self.args)))

    def __hash__(self) -> int:
        return hash(self.outputs or self.inputs)

    @property
    def output(self) -> Value:
        (output,) = self.outputs
        return output

    @property
    def has_effect(self) -> bool:
        return bool(self.effect or self.writes)

    @property
    def is_barrier(self) -> bool:
        """Whether no other node may move across this one."""
        return bool(self.writes) or self.effect >= Effect.SYNC

    @property
    def symbols(self) -> set[str]:
        """The symbols that the arguments and outputs mention."""
        return symbols_in(self.args + self.outputs)

    def argument(self, name: str) -> Argument:
        """The argument that the op's schema calls `name`."""
        assert isinstance(self.op, Op)
        return self.args[[parameter.name for parameter in self.op.schema.parameters].index(name)]


@frozen(unsafe_hash=False, repr=False)
class Graph:
    """A function of tensors and scalars, valid for the sizes that meet its `assumptions`."""

    name: str
    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    assumptions: tuple[Condition, ...] = ()
    role: GraphRole = field(default=GraphRole.PLAIN, eq=False)

    def __hash__(self) -> int:
        return hash((self.inputs, self.nodes, self.outputs))

    def walk(self) -> Iterator[Node]:
        """Every node, each followed by those that are compiled inside it."""
        pending = [iter(self.nodes)]
        while pending:
            node = next(pending[-1], None)
            if node is None:
                pending.pop()
                continue
            yield node
            if not isinstance(node.op, Op):
                pending += [iter(graph.nodes) for graph in reversed(node.op.compiled_graphs)]


class Binding(NamedTuple):
    """Where a symbol gets its value: from a tensor's size or stride along `axis`, or from an int."""

    symbol: str
    value: Value
    part: Literal["size", "stride", "value"]
    axis: int


def bindings(values: Iterable[Value], bound: set[str]) -> list[Binding]:
    """The symbols that `values` bind for the first time, which are added to `bound`. A stride is the last resort."""
    found = []
    for binding in sorted(_possible_bindings(values), key=lambda binding: binding.part == "stride"):
        if binding.symbol not in bound:
            bound.add(binding.symbol)
            found.append(binding)
    return found


def _possible_bindings(values: Iterable[Value]) -> Iterator[Binding]:
    """Each place where a symbol stands alone in a type."""
    for value in values:
        kind = value.type
        if isinstance(kind, TensorType):
            for axis, dim in enumerate(kind.shape):
                if type(dim) is Size and dim.is_symbol:
                    yield Binding(dim.text, value, "size", axis)
            for axis, dim in enumerate(kind.strides):
                if type(dim) is Size and dim.is_symbol:
                    yield Binding(dim.text, value, "stride", axis)
        elif isinstance(kind, ScalarType) and isinstance(kind.size, Size) and kind.size.is_symbol:
            yield Binding(kind.size.text, value, "value", 0)


def producers(graph: Graph) -> dict[Value, Node]:
    """The node that defines each value, inputs aside."""
    return {output: node for node in graph.nodes for output in node.outputs}


def producer_positions(graph: Graph) -> dict[Value, int]:
    """The position of the node that defines each value, inputs aside."""
    return {output: position for position, node in enumerate(graph.nodes) for output in node.outputs}


def users(graph: Graph) -> dict[Value, list[int]]:
    """The positions of the nodes that read each value. A graph output is read at position `len(graph.nodes)`."""
    found: dict[Value, list[int]] = {value: [] for value in graph.inputs}
    for position, node in enumerate(graph.nodes):
        for value in dict.fromkeys(node.inputs):
            found[value].append(position)
        for value in node.outputs:
            found[value] = []
    for value in dict.fromkeys(graph.outputs):
        found[value].append(len(graph.nodes))
    return found


def binders(graph: Graph) -> dict[str, int]:
    """For each symbol that depends on data, the position of the node that binds it."""
    bound: set[str] = set()
    bindings(graph.inputs, bound)
    return {each.symbol: at for at, node in enumerate(graph.nodes) for each in bindings(node.outputs, bound)}


def dependencies(graph: Graph) -> list[set[int]]:
    """For each node, the positions of the nodes that must run before it.

    Besides values and symbols: effects keep their order, nothing moves above a check, and nothing crosses a barrier.
    """
    bound_at = binders(graph)
    defined_at: dict[Value, int] = {}
    result = []
    last_effect = last_check = last_barrier = -1
    for position, node in enumerate(graph.nodes):
        before = {defined_at.get(value, -1) for value in node.inputs} | {last_check, last_barrier}
        if bound_at:
            before.update(bound_at.get(name, -1) for name in node.symbols)
        if node.effect:
            before.add(last_effect)
            last_effect = position
        if node.effect >= Effect.CHECK:
            last_check = position
        if node.is_barrier:
            before.update(range(last_barrier + 1, position))
            last_barrier = position
        result.append(before - {-1, position})
        defined_at.update(dict.fromkeys(node.outputs, position))
    return result


def tracks_gradients(functional: Graph) -> bool:
    """Whether a gradient can flow into something that the caller sees afterwards."""
    inputs = set(functional.inputs)
    if any(output.requires_grad and output not in inputs for output in functional.outputs):
        return True
    writes = (node for node in functional.walk() if node.writes and isinstance(node.op, Op))
    return any(value.requires_grad for node in writes for value in node.inputs)
