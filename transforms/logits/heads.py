"""Finding a *head*: a large product whose result is only worked on row by row, as a loss and its gradient do."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from attrs import frozen

from sferic.ir import traits
from sferic.ir.builder import Builder
from sferic.ir.facts import assuming, known_at_least
from sferic.ir.graph import Graph, Node, producers
from sferic.ir.operators import Op, prims
from sferic.ir.ops.layouts import Shape, padded, product
from sferic.ir.ops.losses import MANY_LOGITS, MANY_ROWS
from sferic.ir.ops.memory import conform, own
from sferic.ir.ops.primitives import BINARY, COMPARISONS, UNARY
from sferic.ir.rewriting import expand
from sferic.ir.sizes import Dim
from sferic.ir.values import Value
from sferic.transforms import Claims

ELEMENTWISE = frozenset(getattr(prims, name) for name in (*UNARY, *BINARY, *COMPARISONS, "where", "cast"))
COPIES = frozenset({prims.copy, own, conform})
# For each product, the position of the operand that has the rows. The weight follows it.
ROWS_AT = {"aten.linear.default": 0, "aten.matmul.default": 0, "aten.mm.default": 0, "aten.addmm.default": 1}


class NotByRows(Exception):
    """An op needs more of the logits than one block of rows."""


class Window(NamedTuple):
    """Some of the product's rows, as after a shift: those at `[:, start : start + length]` of this 3-D shape."""

    shape: Shape
    start: Dim
    length: Dim


class Form(NamedTuple):
    """How a tensor holds rows of the product. They lie in order, along all its axes but one."""

    axis: int  # that of the classes, counted from the end
    window: Window | None = None

    def rows(self, shape: Shape) -> Shape:
        """The shape, with size 1 for the classes."""
        at = len(shape) + self.axis
        return (*shape[:at], 1, *shape[at + 1 :])

    def window_along(self, shape: Shape, dim: int, start: Dim, length: Dim) -> Window:
        rows = self.rows(shape)
        return Window((product(rows[:dim]), rows[dim], product(rows[dim + 1 :])), start, length)

    def reshaped(self, old: Shape, new: Shape) -> Form:
        for axis in range(-1, -len(new) - 1, -1):
            if new[axis] == old[self.axis] and product(new[:axis]) == product(old[: self.axis]):
                return self._replace(axis=axis)
        raise NotByRows

    def permuted(self, shape: Shape, dims: Sequence[int]) -> Form:
        order = [dim for dim in dims if self.rows(shape)[dim] != 1]
        if order != sorted(order):
            raise NotByRows
        return self._replace(axis=dims.index(len(shape) + self.axis) - len(shape))


@frozen
class Head:
    """`graph` has the ops on the logits as primitives. `forms` covers the logits and all as large behind them."""

    graph: Graph
    product: Node
    forms: dict[Value, Form]
    exits: tuple[Node, ...]

    @property
    def rows(self) -> Dim:
        return product(self.product.output.shape[:-1])


def candidates(graph: Graph) -> list[Value]:
    """The large products that lead to a softmax."""
    pending = [node.args[0] for node in graph.nodes if node.op in traits.leads_softmax]
    made_by, found = producers(graph) if pending else {}, {}
    with assuming(graph.assumptions):
        while pending:
            value = pending.pop()
            if value in found or value not in made_by or not value.is_tensor:
                continue
            node = made_by[value]
            found[value] = False
            if known_at_least(value.tensor.numel, MANY_LOGITS):
                found[value] = _is_layer(node) and known_at_least(product(value.shape[:-1]), MANY_ROWS)
                pending += node.inputs if node.op not in traits.multiplies_matrices else ()
    return [value for value, is_logits in found.items() if is_logits]


def _is_layer(node: Node) -> bool:
    at = ROWS_AT.get(node.op.name)
    if at is None or node.executor or node.effect or node.args[at + 1].ndim != 2:
        return False
    return all(value.ndim < 2 for value in node.inputs if value.is_tensor and value not in node.args[at : at + 2])


def follow_head(graph: Graph, logits: Value, kept: Collection[Value], claims: Claims) -> Head | None:
    """None if an op mixes rows, or if one of the `kept` values is as large as the logits."""
    forms, made_by = {logits: Form(-1)}, producers(graph)
    exits: list[Node] = []
    if logits not in made_by:
        return None

    def copy(node: Node) -> None:
        reads_logits = not forms.keys().isdisjoint(node.inputs)
        if reads_logits and (node.has_effect or node.executor or not isinstance(node.op, Op)):
            raise NotByRows
        if reads_logits and not (node.op.name.startswith("prims.") or node.op in COPIES or node.op.name in ROWS_AT):
            for part in _parts(node, builder, claims):
                copy(part)
            return
        made_by.update(dict.fromkeys(builder.append(node).outputs, node))
        if reads_logits and (form := _form_of_result(node, forms, made_by)):
            forms[node.output] = form
        elif reads_logits:
            exits.append(node)

    try:
        with Builder.like(graph) as builder, assuming(graph.assumptions):
            for node in graph.nodes:
                copy(node)
    except NotByRows:
        return None
    if not forms.keys().isdisjoint(kept) or not any(made_by[value].op == prims.exp for value in forms):
        return None
    return Head(builder.finish(graph.outputs), made_by[logits], forms, tuple(exits))


def renaming(value: Value, output: Value, like: Node) -> Node:
    """A node that defines `output` as `value`, so that the readers of `output` can stay as they are."""
    return Node(prims.reshape, (value, output.shape), (output,), like.source, aliases=(0,))


def _parts(node: Node, builder: Builder, claims: Claims) -> list[Node]:
    """The node's decomposition, which ends by defining the node's own outputs."""
    builder.source, start = node.source, len(builder.nodes)
    results = expand(node) if node.aliases or claims.decomposes(node) else None
    if results is None:
        raise NotByRows
    parts, builder.nodes[start:] = builder.nodes[start:], []
    return parts + [renaming(result, output, node) for result, output in zip(results, node.outputs, strict=True)]


def _form_of_result(node: Node, forms: dict[Value, Form], made_by: dict[Value, Node]) -> Form | None:
    """None for an exit."""
    x = next(value for value in node.inputs if value in forms)
    form, op, shape = forms[x], node.op, node.output.shape
    if any(forms.get(value, form) != form for value in node.inputs):
        raise NotByRows
    axis = x.ndim + form.axis
    if (op in ELEMENTWISE or op in COPIES) and padded(x.shape, len(shape)) == shape:
        return form
    if op == prims.reshape:
        return form.reshaped(x.shape, shape)
    if op == prims.permute:
        return form.permuted(x.shape, node.args[1])
    if op in (prims.slice, prims.cat) and node.args[1] == axis and shape[axis] != 1:
        return form
    if op == prims.slice and node.args[1] != axis and node.args[4] == 1 and form.window is None:
        return form._replace(window=form.window_along(x.shape, *node.args[1:4]))
    if op == prims.cat and padded_part(node, form, made_by) == (x, form.window):
        return form._replace(window=None)
    if op == prims.take and node.args[:2] == (x, axis) and shape == form.rows(x.shape):
        return None
    if op in traits.reduces and axis in node.args[1]:
        return None
    is_bias = op == prims.sum and node.output.tensor.numel == x.shape[axis]
    is_product = op.name == "aten.mm.default" and node.args[0] != node.args[1] and (x == node.args[0] or axis == 1)
    if form.window is None and (is_bias or is_product) and sum(value in forms for value in node.inputs) == 1:
        return None
    raise NotByRows


def padded_part(cat: Node, form: Form, made_by: dict[Value, Node]) -> tuple[Value, Window]:
    """The tensor that a `cat` pads with rows of zeros, as the gradient of a shift does, and where its rows go."""
    parts, dim = cat.args
    fills = [made_by.get(part) for part in parts]
    others = [at for at, node in enumerate(fills) if not (node and node.op == prims.full and node.args[1] == 0)]
    if len(others) != 1:
        raise NotByRows
    start, part = sum(each.shape[dim] for each in parts[: others[0]]), parts[others[0]]
    return part, form.window_along(cat.output.shape, dim, start, part.shape[dim])
