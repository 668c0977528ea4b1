"""Showing a graph: as text, in colour, as HTML, as a Graphviz drawing, or as a difference from another.

`printer.py` writes the text, `parser.py` reads it back, and `migration.py` brings older text up to date.
"""

import difflib
import html
import os
import sys
from collections.abc import Iterator

from sferic.ir.graph import Graph, Node
from sferic.ir.regions import Region
from sferic.ir.text.printer import format_graph, format_node
from sferic.ir.text.tokens import TOKEN
from sferic.ir.types import format_type
from sferic.ir.values import Value

_KEYWORDS = {"format", "graph", "return", "assume", "by", "static", "grad", "strides", "writes", "aliases"}
# Each kind's terminal colour, and a CSS one that reads on light and on dark pages.
_COLOURS = {
    "comment": ("2", "#888888"),
    "value": ("36", "#1a8fa8"),
    "keyword": ("35", "#b455c8"),
    "op": ("1;33", "#c07a00"),
    "string": ("32", "#3a9a3a"),
}


def _pieces(text: str) -> Iterator[tuple[str, tuple[str, str] | None]]:
    for found in TOKEN.finditer(text):
        kind = found.lastgroup or ""
        if kind == "word":
            is_op = "." in found[0] and text.startswith("(", found.end())
            kind = "keyword" if found[0] in _KEYWORDS else "op" if is_op else kind
        yield found[0], _COLOURS.get(kind)


def in_colour(text: str) -> str:
    """Printed IR with colours, if standard output is a terminal and `NO_COLOR` isn't set."""
    if not getattr(sys.stdout, "isatty", bool)() or os.environ.get("NO_COLOR"):
        return text
    return "".join(f"\x1b[{colour[0]}m{piece}\x1b[0m" if colour else piece for piece, colour in _pieces(text))


def _to_html(graph: Graph) -> str:
    spans = (
        f'<span style="color:{colour[1]}">{html.escape(piece)}</span>' if colour else html.escape(piece)
        for piece, colour in _pieces(str(graph))
    )
    return f'<pre style="overflow:auto;max-height:40em">{"".join(spans)}</pre>'


def diff(before: Graph, after: Graph) -> str:
    """What changed between two stages, as a unified diff. Empty if nothing did."""
    lines = difflib.unified_diff(str(before).splitlines(), str(after).splitlines(), "before", "after", lineterm="")
    return "\n".join(lines)


def to_dot(graph: Graph) -> str:
    """The data flow in Graphviz's language, with a box around each region."""
    lines = [f"digraph {_quoted(graph.name)} {{", '  node [shape=box, fontname="monospace"];']
    inputs = {value: f"input{position}" for position, value in enumerate(graph.inputs)}
    lines += [f"  {name} [label={_quoted(_typed(value))}, shape=ellipse];" for value, name in inputs.items()]
    edges: list[str] = []
    results = _draw(graph, inputs, "node", lines, edges)
    lines.append('  result [label="return", shape=ellipse];')
    edges += [f"  {name} -> result;" for name in dict.fromkeys(results) if name]
    return "\n".join([*lines, *edges, "}"])


def _draw(graph: Graph, known: dict[Value, str], prefix: str, lines: list[str], edges: list[str]) -> list[str]:
    """Gives the box that each output comes from. Edges stand apart, since Graphviz pulls their ends into a cluster."""
    for position, node in enumerate(graph.nodes):
        name = f"{prefix}_{position}"
        title = f"{node.op} by {node.executor}" if node.executor else str(node.op)
        if isinstance(node.op, Region):
            pairs = zip(node.op.graph.inputs, node.args, strict=True)
            outer = {inner: known.get(arg, "") for inner, arg in pairs if isinstance(arg, Value)}
            lines.append(f"  subgraph cluster_{name} {{ label={_quoted(title)};")
            known.update(zip(node.outputs, _draw(node.op.graph, outer, name, lines, edges), strict=True))
            lines.append("  }")
        else:
            lines.append(f"  {name} [label={_quoted(title, *map(_typed, node.outputs))}];")
            edges += [f"  {known[value]} -> {name};" for value in dict.fromkeys(node.inputs) if known.get(value)]
            known.update(dict.fromkeys(node.outputs, name))
    return [known.get(output, "") for output in graph.outputs]


def _typed(value: Value) -> str:
    return f"{value}: {format_type(value.type)}"


def _quoted(*lines: str) -> str:
    escaped = ("".join(c if c.isprintable() else "?" for c in line).replace("\\", "\\\\") for line in lines)
    return '"' + "\\n".join(line.replace('"', '\\"') for line in escaped) + '"'


# The printer needs the graph's classes, so they get these methods here rather than import it.
Node.__repr__ = format_node  # type: ignore[method-assign, assignment]
Graph.__repr__ = format_graph  # type: ignore[method-assign, assignment]
Graph._repr_html_ = _to_html  # type: ignore[attr-defined]
