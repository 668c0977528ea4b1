"""What surrounds a recorded graph, as data: the guards before it, its inputs, and the epilogue after it.

The epilogue is the list of calls that repeat the function's Python side effects and rebuild the objects that it made.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from enum import Enum
from typing import Any

import torch
from attrs import Factory, field, frozen

from sferic.frontends.guards.paths import AccessPath, Constant, describe, show, with_names
from sferic.ir.facts import Condition
from sferic.ir.graph import Source
from sferic.ir.sizes import Dim, Size
from sferic.ir.types import PLAIN_TENSORS, byte_span


class GuardKind(Enum):
    """What a guard checks of the value at a path. Each member holds the wording that messages use."""

    IS = "{path} is {expected}"
    EQUALS = "{path} == {expected}"
    TYPE = "type({path}) is {expected}"
    LENGTH = "len({path}) == {expected}"
    TRUTH = "bool({path}) is {expected}"
    HAS = "{expected} in {path}"
    LACKS = "{expected} not in {path}"
    SAME = "{path} is the same object as {expected}"
    DISTINCT = "{path} and {expected} are distinct objects"


@frozen(weakref_slot=False)
class Guard:
    """One condition that a later call must meet.

    `expected` is a path for SAME, a key or its path for HAS and LACKS, paths for DISTINCT, and otherwise a value.
    """

    kind: GuardKind
    path: AccessPath
    expected: Any
    where: Source | None = field(default=None, eq=False)  # the line that read the value

    def __str__(self) -> str:
        if self.kind is GuardKind.DISTINCT:
            expected = ", ".join(map(describe, self.expected[:3])) + (", ..." if self.expected[3:] else "")
        else:
            expected = describe(self.expected) if isinstance(self.expected, AccessPath) else show(self.expected)
        return self.kind.value.format(path=describe(self.path) or "globals()", expected=expected)


@frozen
class GraphOutput:
    """An output of the graph."""

    position: int


@frozen
class EpilogueResult:
    """What an earlier call of the epilogue returned."""

    position: int


Operand = AccessPath | GraphOutput | EpilogueResult


@frozen
class EpilogueCall:
    """One call after the graph. Its paths give the values that they had when the compiled function was entered."""

    function: Callable[..., Any]
    args: tuple[Operand, ...]


_NOTHING = Constant(None)


@frozen
class RandomStream:
    """A random generator that the guards draw from. Its state is restored if the entry turns the call down."""

    save: Callable[[], Any]
    restore: Callable[[Any], Any]


@frozen
class Boundary:
    """If the guards hold, the call is the same as: run the graph on the inputs, run the epilogue, return the result."""

    positional: int  # how many positional arguments the call has
    keywords: tuple[str, ...]
    guards: tuple[Guard, ...]
    streams: tuple[RandomStream, ...] = ()
    inputs: tuple[AccessPath, ...] = ()
    conditions: tuple[Condition, ...] = ()  # on the symbols in the inputs' types; each prints as Python
    written: tuple[int, ...] = ()  # the inputs whose memory the graph writes to
    thawed: tuple[int, ...] = ()  # the inputs that are made to require grad before the graph runs
    overlaps: tuple[tuple[int, ...], ...] = ()  # groups of inputs that share memory with a written one
    tracks_gradients: bool = False  # if so, inputs overlap as soon as they share a storage
    autocast: tuple[str, ...] = ()  # the device types whose autocast is on at entry
    epilogue: tuple[EpilogueCall, ...] = ()
    result: Operand = _NOTHING
    # Why it holds, for messages: by condition, check's message, fixed value (`x.shape[0]`) or op with a fixed result.
    causes: Mapping[str | Condition, str] = Factory(dict)


# Epilogue calls that the entry writes as literals.


def make_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def make_list(*items: Any) -> list[Any]:
    return list(items)


def make_dict(*keys_and_values: Any) -> dict[Any, Any]:
    return dict(zip(keys_and_values[::2], keys_and_values[1::2], strict=True))


def spell_condition(condition: Condition, names: Mapping[str, str]) -> str:
    """`x.shape[0] == 26` for `s0 - 26 == 0`."""
    size, relation = condition.size, str(condition.relation)
    if not isinstance(size, Size):
        return str(condition)
    right: Dim = sum(Size(((term, -factor),)) if term else -factor for term, factor in size.terms if factor < 0)
    left = size + right
    if not isinstance(left, Size):
        left, right, relation = right, left, relation.replace(">", "<")
    return with_names(f"{left} {relation} {right}", names)


def same_value(a: Any, b: Any) -> bool:
    """Whether no program can tell two immutable values apart: `1` isn't `True`, nor `0.0` `-0.0`, but NaN is NaN."""
    if type(a) is not type(b):
        return False
    if isinstance(a, tuple):
        return len(a) == len(b) and all(x is y or same_value(x, y) for x, y in zip(a, b, strict=True))
    if isinstance(a, frozenset):
        return same_value(tuple(a), tuple(b))
    if isinstance(a, slice | range):
        return same_value((a.start, a.stop, a.step), (b.start, b.stop, b.step))
    if a == b:
        return isinstance(a, int | str) or (bool(a) and isinstance(a, float)) or repr(a) == repr(b)
    return bool(a != a and b != b)


def overlap_groups(
    inputs: Sequence[Any], written: Collection[int], whole_storages: bool = False
) -> tuple[tuple[int, ...], ...]:
    """The groups of inputs, by position, that overlap in memory and include one that is written to.

    With `whole_storages`, disjoint views of one tensor count too, since backward checks their shared version counter.
    """
    spans = sorted(
        (*_span(tensor, whole_storages), position)
        for position, tensor in enumerate(inputs)
        if type(tensor) in PLAIN_TENSORS and (whole_storages or tensor.numel()) and not tensor.is_meta
    )
    groups: list[list[int]] = []
    end = 0
    for start, extent, position in spans:
        if start >= end:
            groups.append([])
        groups[-1].append(position)
        end = max(end, start + extent)
    return tuple(sorted(tuple(sorted(group)) for group in groups if group[1:] and any(p in written for p in group)))


def _span(tensor: torch.Tensor, whole_storage: bool) -> tuple[int, int]:
    if whole_storage:
        return tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
    return tensor.data_ptr(), byte_span(tensor)
