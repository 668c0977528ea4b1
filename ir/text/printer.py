"""The printed form of a graph, which the parser reads back."""

import base64
import enum
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch

from sferic.ir._torch import REQUIRED
from sferic.ir.graph import Graph, Node
from sferic.ir.operators import Op
from sferic.ir.records import graphs_in, is_record
from sferic.ir.regions import NamedRegion, Region
from sferic.ir.types import SHORT_DTYPES, format_type
from sferic.ir.values import Argument, Literal, Value, argument_key

FORMAT = 2
Remark = Callable[[Node], str | None]

_LISTED_ELEMENTS = 32  # a larger literal prints as base64
_WIDTH = 120


def format_graph(graph: Graph, remark: Remark | None = None) -> str:
    """`remark` gives text to print as comments below a node."""
    # Most graphs read the same in format 1, which needs no mark.
    is_marked = any(isinstance(node.op, Region) or _holds_op(node.args) for node in graph.nodes)
    mark = [f"format {FORMAT}"] if is_marked else []
    return "\n".join([*mark, *_graph_lines(graph, remark)])


def format_node(node: Node) -> str:
    return "\n".join(_node_lines(node, None))


def format_argument(argument: Argument) -> str:
    if isinstance(argument, tuple):
        return f"[{', '.join(map(format_argument, argument))}]"
    if isinstance(argument, str):
        return json.dumps(argument)
    if isinstance(argument, complex):
        return f"complex({argument.real!r}, {argument.imag!r})"
    if isinstance(argument, torch.device):
        return f"@{argument}"
    if isinstance(argument, enum.Enum):
        return f"{type(argument).__name__}.{argument.name}"
    if is_record(argument):
        fields = (f"{name}={format_argument(value)}" for name, value in _fields(argument))
        return f"{type(argument).__name__}({', '.join(fields)})"
    return _format_literal(argument) if isinstance(argument, Literal) else repr(argument)


def _holds_op(argument: Argument) -> bool:
    return any(map(_holds_op, argument)) if type(argument) is tuple else type(argument) is Op


def _format_literal(literal: Literal) -> str:
    contents = json.dumps(base64.b64encode(literal.data).decode())
    if len(literal.data) <= _LISTED_ELEMENTS * literal.dtype.itemsize and literal.dtype in SHORT_DTYPES:
        plain = Literal(literal.dtype, literal.shape, literal.data).to_tensor()
        if not plain.isnan().any():  # a listed NaN would lose its bits
            contents = format_argument(tuple(plain.flatten().tolist()))
    return f"literal({format_type(literal.type)}, {contents})"


def _declare(values: tuple[Value, ...]) -> list[str]:
    return [f"{value}: {format_type(value.type)}" for value in values]


def _graph_lines(graph: Graph, remark: Remark | None) -> Iterator[str]:
    inputs = _declare(graph.inputs)
    header = f"graph {graph.name}({', '.join(inputs)}) {{"
    if len(header) <= _WIDTH:
        yield header
    else:
        yield from (f"graph {graph.name}(", *(f"    {declaration}," for declaration in inputs), ") {")
    yield from (f"  assume {fact}" for fact in graph.assumptions)
    yield from (f"  {line}" for node in graph.nodes for line in _node_lines(node, remark))
    yield f"  return {', '.join(map(str, graph.outputs))}".rstrip()
    yield "}"


def _node_lines(node: Node, remark: Remark | None) -> Iterator[str]:
    words = [", ".join(_declare(node.outputs)), "="] if node.outputs else []
    words.append(f"{node.op}({', '.join(_arguments(node))})")
    if node.effect:
        words.append(f"!{node.effect.name.lower()}")
    if node.writes:
        words.append("writes" + format_argument(node.writes))
    if node.aliases:
        words.append("aliases" + format_argument(node.aliases))
    if node.executor:
        words.append(f"by {node.executor if node.executor.isidentifier() else json.dumps(node.executor)}")
    comment = ""
    if node.source:
        file = "".join(c if c.isprintable() else "?" for c in os.path.basename(node.source.file))
        comment = f"    # {file}:{node.source.line}"
    if isinstance(node.op, Region):
        yield f"{' '.join(words)} {{{comment}"
        yield from (f"  {line}" for line in _region_lines(node.op, remark))
        yield "}"
    else:
        yield " ".join(words) + comment
    if remark and (text := remark(node)):
        yield from (f"#   {line}".rstrip() for line in text.splitlines())


def _fields(record: Any) -> list[tuple[str, Any]]:
    """The fields to print by name: those that aren't at their defaults."""
    if isinstance(record, NamedRegion):
        return list(record.options)
    fields = [each for each in attrs.fields(type(record)) if each.name != "graph" or not isinstance(record, Region)]
    return [(each.name, value) for each in fields if (value := getattr(record, each.name)) != each.default]


def _has_graph(value: Any) -> bool:
    return next(graphs_in(value), None) is not None


def _region_lines(region: Region, remark: Remark | None) -> Iterator[str]:
    """What stands between a region's braces: its graph, then the fields that hold other graphs."""
    for graph in region.graphs if isinstance(region, NamedRegion) else [region.graph]:
        yield from _graph_lines(graph, remark)
    for name, value in _fields(region):
        if _has_graph(value):
            yield from _field_lines(f"{name}=", value, "", remark)


def _field_lines(before: str, value: Any, after: str, remark: Remark | None) -> list[str]:
    """A field's value, spread over several lines if it holds a graph."""
    if isinstance(value, Graph):
        lines = list(_graph_lines(value, remark))
    elif not _has_graph(value):
        lines = [format_argument(value)]
    elif isinstance(value, tuple):
        lines = ["[", *(f"  {line}" for item in value for line in _field_lines("", item, ",", remark)), "]"]
    else:
        inner = (line for name, item in _fields(value) for line in _field_lines(f"{name}=", item, ",", remark))
        lines = [f"{type(value).__name__}(", *(f"  {line}" for line in inner), ")"]
    lines[0] = before + lines[0]
    lines[-1] += after
    return lines


def _arguments(node: Node) -> list[str]:
    """Arguments at their defaults are left out, and those after one are named."""
    if isinstance(node.op, Region):
        fields = [f"{name}={format_argument(value)}" for name, value in _fields(node.op) if not _has_graph(value)]
        return [*map(format_argument, node.args), *fields]
    if not _fits_schema(node.op, node.args):
        return list(map(format_argument, node.args))
    words = []
    named = False
    for parameter, argument in zip(node.op.schema.parameters, node.args, strict=True):
        is_default = parameter.default is not REQUIRED and argument_key(parameter.default) == argument_key(argument)
        named = named or is_default or parameter.keyword_only
        if not is_default:
            words.append((f"{parameter.name}=" if named else "") + format_argument(argument))
    return words


def _fits_schema(op: Op, args: tuple[Argument, ...]) -> bool:
    """Whether the arguments can be named. They may not fit, since error messages print ill-formed nodes."""
    try:
        return not op.is_own and len(op.schema.parameters) == len(args)
    except (AttributeError, ValueError):
        return False
