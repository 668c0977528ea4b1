"""Nodes and graphs: flat, typed, immutable SSA. Their `repr` is the printed form, which `ir/text` supplies."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from attrs import field, frozen

from sferic.ir.facts import Condition
from sferic.ir.operators import Op
from sferic.ir.sizes import Size
from sferic.ir.types import ScalarType, TensorType
from sferic.ir.values import Argument, Value, argument_key, symbols_in, values_in

if TYPE_CHECKING:
    from sferic.ir.regions import Region
    from sferic.ir.saves import SavedTensor

__all__ = ["Effect", "Graph", "Node", "Source"]


class Effect(enum.IntEnum):
    """Why a node must run once, and in its place among the other nodes that have an effect."""

    NONE = 0
    RANDOM = 1
    CHECK = 2
    SYNC = 3  # it orders the host and the GPU's streams. Nothing moves across it, but it can be repeated
    EXTERNAL = 4


@frozen
class Source:
    """The line of the user's code that a node comes from."""

    file: str
    line: int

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


def _bare_symbols(values: Iterable[Value]) -> Iterator[tuple[str, Value, str, int]]:
    """Where a symbol can be read off a value: (symbol, value, "size" or "stride" or "value", axis)."""
    for value in values:
        kind = value.type
        if isinstance(kind, TensorType):
            for part, dims in (("size", kind.shape), ("stride", kind.strides)):
                for axis, dim in enumerate(dims):
                    if type(dim) is Size and dim.is_symbol:
                        yield dim.text, value, part, axis
        elif isinstance(kind, ScalarType) and isinstance(kind.size, Size) and kind.size.is_symbol:
            yield kind.size.text, value, "value", 0


def bindings(values: Iterable[Value], bound: set[str]) -> list[tuple[str, Value, str, int]]:
    """The symbols that `values` bind for the first time, which are added to `bound`. A stride is the last resort."""
    found = []
    for place in sorted(_bare_symbols(values), key=lambda place: place[2] == "stride"):
        if place[0] not in bound:
            bound.add(place[0])
            found.append(place)
    return found
