"""Walking and checking a region by its fields' annotations, so that no kind of region needs code for that."""

from __future__ import annotations

import functools
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from sferic.ir.errors import IRError, require
from sferic.ir.graph import Graph
from sferic.ir.operators import Op
from sferic.ir.sizes import Size
from sferic.ir.values import Literal, Value

T = typing.TypeVar("T")

# Field metadata for graphs that only say what a region means. Passes leave them alone, and no kernel is built for them.
UNCOMPILED = {"compiled": False}


_LEAVES = (Graph, Literal, Op, Size, Value)


def is_record(value: object) -> bool:
    """Whether a value is a region, or a record in one of its fields. The IR's other attrs classes are leaves."""
    return attrs.has(type(value)) and not isinstance(value, _LEAVES)


def make_record(record: type[T], values: dict[str, Any]) -> T:
    """`record(**values)`, with an IRError for a field that is unknown or missing."""
    fields = attrs.fields_dict(typing.cast(Any, record))
    for name in values:
        require(name in fields, f"{record.__name__} has no field `{name}`")
    for name, each in fields.items():
        require(name in values or each.default is not attrs.NOTHING, f"{record.__name__} needs the field `{name}`")
    return record(**values)


def graphs_in(value: Any, compiled_only: bool = False) -> Iterator[Graph]:
    if isinstance(value, Graph):
        yield value
    elif type(value) is tuple:
        for item in value:
            yield from graphs_in(item, compiled_only)
    elif is_record(value):
        for name in _graph_fields(value.__class__, compiled_only):
            yield from graphs_in(getattr(value, name), compiled_only)


def map_graphs_in(value: Any, transform: Callable[[Graph], Graph], compiled_only: bool) -> Any:
    if isinstance(value, Graph):
        return transform(value)
    if type(value) is tuple:
        return tuple([map_graphs_in(item, transform, compiled_only) for item in value])
    if not is_record(value):
        return value
    names = _graph_fields(value.__class__, compiled_only)
    return attrs.evolve(
        value, **{name: map_graphs_in(getattr(value, name), transform, compiled_only) for name in names}
    )


@functools.cache
def _graph_fields(record: type, compiled_only: bool) -> tuple[str, ...]:
    """The names of the fields that may hold graphs, in the order in which the classes declare them."""
    fields = attrs.fields_dict(record)
    names = [name for name, hint in _field_types(record).items() if Graph in classes_in(hint)]
    return tuple(name for name in names if fields[name].metadata != UNCOMPILED or not compiled_only)


@functools.cache
def _field_types(record: type) -> dict[str, Any]:
    hints = typing.get_type_hints(record)
    return {each.name: hints[each.name] for each in attrs.fields(record)}


@functools.cache
def classes_in(hint: Any) -> frozenset[type]:
    """The classes that a type mentions, in the fields of its records too."""
    found: set[type] = set()
    pending = [hint]
    while pending:
        current = pending.pop()
        pending += typing.get_args(current)
        if isinstance(current, type) and current not in found:
            found.add(current)
            if attrs.has(current) and not issubclass(current, _LEAVES):
                pending += _field_types(current).values()
    return frozenset(found)


def check_field_types(record: Any) -> None:
    """Raise an IRError unless each field holds what its annotation says."""
    for name, hint in _field_types(record.__class__).items():
        if not _has_type(getattr(record, name), hint):
            expected = attrs.fields_dict(type(record))[name].type
            raise IRError(f"the field `{name}` of {type(record).__name__} must be of type {expected}")


def _has_type(value: Any, hint: Any) -> bool:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return any(_has_type(value, part) for part in parts)
    if origin is typing.Literal:
        return value in parts
    if origin is tuple:
        if type(value) is not tuple:
            return False
        parts = parts[:1] * len(value) if parts[-1] is ... else parts
        return len(value) == len(parts) and all(map(_has_type, value, parts))
    if type(value) is hint and is_record(value):
        check_field_types(value)
    return hint is Any or type(value) is hint
