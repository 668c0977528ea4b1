"""Replacing a head's exits by loops over blocks of rows.

Inside a block every tensor is a matrix with a row for each of the product's, shifted or not. What a shift leaves out is
computed from zeros, and never used.
"""

from __future__ import annotations

from collections.abc import Collection

import torch
from attrs import evolve

from sferic.ir import traits
from sferic.ir.builder import Builder, as_computed
from sferic.ir.facts import assuming
from sferic.ir.graph import Graph, Node, producers
from sferic.ir.operators import Op, aten, prims
from sferic.ir.ops.layouts import padded, product
from sferic.ir.ops.losses import block_count
from sferic.ir.ops.promotion import widened
from sferic.ir.ops.terms import broadcast, contiguous, filled, narrow, permute, reshape, transposed
from sferic.ir.raising import may_raise
from sferic.ir.regions import BlocksRegion
from sferic.ir.rewriting import eliminate_dead_code, specialize
from sferic.ir.sizes import Dim, symbol
from sferic.ir.types import ScalarType, TensorType
from sferic.ir.values import Argument, Value, map_values, symbols_in
from sferic.transforms.logits.heads import (
    COPIES,
    ELEMENTWISE,
    ROWS_AT,
    Form,
    Head,
    NotByRows,
    Window,
    padded_part,
    renaming,
)


class _NeedsAllRows(Exception):
    """An operand is known only once the open loop has ended."""


def in_loops(head: Head, most_loops: int, late: Collection[Value] = ()) -> Graph | None:
    """The head's graph with loops in place of its exits, or None if that takes too many. Each computes the logits anew.

    No loop has both `late` exits and others. The nodes that only the exits read are left, unused.
    """
    graph, exits = head.graph, {node.output for node in head.exits}
    with Builder.like(graph) as builder, assuming(graph.assumptions):
        loop, count = _OpenLoop(head, builder), 0
        try:
            for node in graph.nodes:
                is_exit = not exits.isdisjoint(node.outputs)
                if not (loop.add_exit(node, late) if is_exit else loop.add_other(node)):
                    loop, count = loop.close(), count + 1
                    if not (loop.add_exit(node, late) if is_exit else loop.add_other(node)):
                        return None
                if node is head.exits[-1]:
                    loop, count = loop.close(), count + 1
        except NotByRows:
            return None
    return builder.finish(graph.outputs) if count <= most_loops else None


class _OpenLoop:
    """A loop as it grows. It will stand where its last exit stood, so the nodes that need its results wait."""

    def __init__(self, head: Head, outer: Builder) -> None:
        self.head, self.outer, self.inner = head, outer, Builder("block")
        self.made_by = producers(head.graph)
        self.rows = outer.fresh_symbol("s")
        self.split: dict[Value, Value] = {}  # for each argument that is cut into blocks, its input
        self.whole: dict[Value, Value] = {}
        self.blocks: dict[tuple[Value, Window | None], Value] = {}
        self.joined: list[tuple[Node, Value]] = []  # exits, with their results in a block
        self.totals: list[tuple[Node, Value]] = []
        self.waiting: list[Node] = []
        self.pending: set[Value] = set()  # what the exits and the waiting nodes make
        self.has_waiting_effect = False

    def add_other(self, node: Node) -> bool:
        """Gives False if the loop must end first."""
        must_wait = not self.pending.isdisjoint(node.inputs)
        must_wait |= self.has_waiting_effect and (node.has_effect or may_raise(node, self.head.graph.assumptions))
        binds_size = must_wait and not symbols_in(node.outputs) <= symbols_in(node.args)
        if self.pending and (node.is_barrier or binds_size):
            return False
        if must_wait:
            self.pending.update(node.outputs)
            self.has_waiting_effect |= node.has_effect
        (self.waiting if must_wait else self.outer.nodes).append(node)
        return True

    def add_exit(self, node: Node, late: Collection[Value]) -> bool:
        """Gives False if the loop must end first."""
        if any((other.output in late) != (node.output in late) for other, _ in self.joined + self.totals):
            return False
        self.outer.source = self.inner.source = node.source
        try:
            with self.inner:
                self._emit_exit(node)
        except _NeedsAllRows:
            return False
        self.pending.add(node.output)
        return True

    def _emit_exit(self, node: Node) -> None:
        x = next(value for value in node.inputs if value in self.head.forms)
        form = self.head.forms[x]
        block = self._block(x, form)
        if node.op == prims.take:
            result = prims.take(block, 1, self._operand(node.args[2], node.output, form))
        elif node.op in traits.reduces and x.ndim + form.axis in node.args[1]:
            result = _emit(node, block, (1,))
        elif node.op == prims.sum:
            self.totals.append((node, prims.sum(block, (0,))))
            return
        elif x == node.args[1]:
            self.totals.append((node, _emit(node, transposed(self._split(node.args[0], Form(-2))), block)))
            return
        elif form.axis == -2:
            self.totals.append((node, _emit(node, transposed(block), self._split(node.args[1], Form(-1)))))
            return
        else:
            result = _emit(node, block, self._whole(node.args[1]))
        self.joined.append((node, result))
        if node.output.shape == form.rows(x.shape):
            self.blocks[node.output, form.window] = result

    # A tensor of the graph, as a block has it.

    def _block(self, value: Value, form: Form) -> Value:
        if (value, form.window) not in self.blocks:
            node = self.made_by.get(value)
            is_wide = value.shape[form.axis] != 1
            # What is as large as the logits is computed here, even if it doesn't come from them.
            block = self._computed(node, form) if node and (is_wide or value in self.pending) else None
            self.blocks[value, form.window] = block or self._split(value, form)
        return self.blocks[value, form.window]

    def _computed(self, node: Node, form: Form) -> Value | None:
        op, out, x = node.op, node.outputs[0], node.args[0]
        classes = out.shape[form.axis]
        if node is self.head.product:
            at = ROWS_AT[op.name]
            args = map_values(node.args[:at], self._whole), map_values(node.args[at + 1 :], self._whole)
            return _emit(node, *args[0], self._split(node.args[at], form), *args[1])
        if node.has_effect or node.executor:
            return None
        if op in ELEMENTWISE:
            block = _emit(node, *map_values(node.args, lambda value: self._operand(value, out, form)))
            return broadcast(block, (self.rows, classes))
        if op in COPIES or op == prims.broadcast:
            return broadcast(self._operand(x, out, form), (self.rows, classes))
        if op == prims.full:
            return _emit(node, (self.rows, classes), *map_values(node.args[1:], self._whole))
        if op == prims.reshape and classes == 1:
            return self._column(x, form)
        if op == prims.reshape:
            return self._block(x, form.reshaped(out.shape, x.shape))
        if op == prims.permute:
            return self._block(x, form.permuted(out.shape, [node.args[1].index(dim) for dim in range(x.ndim)]))
        if op == prims.slice and x in self.head.forms:
            block = self._block(x, self.head.forms[x])
            return narrow(block, 1, *node.args[2:]) if node.args[1] == x.ndim + form.axis else block
        if op == prims.cat and node.args[1] == out.ndim + form.axis:
            return _emit(node, tuple(self._block(part, form) for part in x), 1)
        if op == prims.cat and form.window is None:
            part, window = padded_part(node, form, self.made_by)
            with self.outer:
                counts = prims.full(form.rows(part.shape), True, torch.bool, part.device)
            inside = form._replace(window=window)
            result: Value = prims.where(self._split(counts, inside), self._block(part, inside), 0.0)
            return result
        return None

    def _column(self, value: Value, form: Form) -> Value:
        """A tensor of any shape that has one element for each row."""
        node = self.made_by.get(value)
        if (value, form.window) in self.blocks:
            return self.blocks[value, form.window]
        if node and value in self.pending and node.op == prims.reshape:
            return self._column(node.args[0], form)
        if node and value in self.pending and node.op in ELEMENTWISE:
            return _emit(node, *map_values(node.args, lambda x: self._beside(x, value, form)))
        return self._split(self._reshaped(value, (value.tensor.numel, 1)), form._replace(axis=-1))

    def _beside(self, value: Value, column: Value, form: Form) -> Value:
        if not value.is_tensor or value.tensor.numel == 1:
            return self._whole(self._reshaped(value, ()) if value.is_tensor else value)
        if value.tensor.numel != column.tensor.numel:
            raise _NeedsAllRows
        return self._column(value, form)

    def _operand(self, value: Value, result: Value, form: Form) -> Value:
        """An operand that broadcasts against `result`."""
        if not value.is_tensor:
            return self._whole(value)
        shape, rows = padded(value.shape, result.ndim), form.rows(result.shape)
        if product(form.rows(shape)) == 1:
            return self._whole(self._reshaped(value, (1, shape[form.axis]) if value.ndim else ()))
        if shape == rows:
            return self._column(value, form)
        if form.rows(shape) == rows and value.ndim >= -form.axis:
            return self._block(value, form)
        if shape[form.axis] != 1:
            raise NotByRows
        with self.outer:
            spread = broadcast(self._known(value), rows)
        return self._split(spread, form)

    def _split(self, value: Value, form: Form) -> Value:
        """Pass a tensor from outside, a block at a time."""
        at, width = value.ndim + form.axis, value.shape[form.axis]
        with self.outer:
            matrix = permute(self._known(value), [*range(at), *range(at + 1, value.ndim), at])
            if form.window:
                (outer, size, inner), start, length = form.window
                middle = reshape(matrix, (outer, length, inner * width))
                before, after = (filled(value, 0, (outer, n, inner * width)) for n in (start, size - start - length))
                matrix = prims.cat([part for part in (before, middle, after) if part.shape[1] != 0], 1)
            matrix = contiguous(reshape(matrix, (self.head.rows, width)))
        if matrix not in self.split:
            kind = TensorType.dense(value.dtype, (self.rows, width), value.device)
            self.split[matrix] = self.inner.value(kind, value.name)
        return self.split[matrix]

    def _whole(self, value: Value) -> Value:
        if self._known(value) not in self.whole:
            kind = evolve(value.tensor, requires_grad=False) if value.is_tensor else value.type
            self.whole[value] = self.inner.value(as_computed(kind), value.name)
        return self.whole[value]

    def _reshaped(self, value: Value, shape: tuple[Dim, ...]) -> Value:
        with self.outer:
            return reshape(self._known(value), shape)

    def _known(self, value: Value) -> Value:
        if value in self.pending:
            raise _NeedsAllRows
        if value in self.head.forms:
            raise NotByRows
        return value

    # The region.

    def close(self) -> _OpenLoop:
        """Emit the loop and the nodes that have waited. Gives the next loop."""
        exits = [node for node, _ in self.joined + self.totals]
        read = symbols_in(self.whole).union(*(node.symbols for node in self.inner.nodes), symbols_in(self.split))
        sizes = [symbol(name) for name in sorted(read - {self.rows.text})]
        numbers = [self.inner.value(ScalarType(int, size), size.text) for size in sizes]
        self.inner.inputs = [*self.split.values(), *self.whole.values(), *numbers]
        body = eliminate_dead_code(self.inner.finish(result for _, result in self.joined + self.totals))
        whole = specialize(body, {self.rows.text: self.head.rows})
        region = BlocksRegion(whole, self._accumulating(body), len(self.split))
        outputs = tuple(self.outer.value(value.type, value.name) for value in whole.outputs)
        self.outer.append(Node(region, (*self.split, *self.whole, *sizes), outputs, self.head.product.source))
        for node, output in zip(exits, outputs, strict=True):
            self.outer.source = node.source
            self.outer.append(renaming(self._as_exit(output, node), node.output, node))
        self.outer.nodes += self.waiting
        return _OpenLoop(self.head, self.outer)

    def _accumulating(self, body: Graph) -> Graph:
        """The graph of one block, which adds its parts of the totals to further inputs."""
        made_by, count = producers(body), len(self.joined)
        with Builder.like(body) as builder:
            builder.nodes += body.nodes
            for part in body.outputs[count:]:
                total = builder.input(TensorType.dense(widened(part.dtype), part.shape, part.device), "total")
                if made_by[part].op == aten.mm.default and total.dtype is part.dtype:
                    aten.addmm_.default(total, *made_by[part].args)
                else:
                    aten.add_.Tensor(total, part)
        graph = eliminate_dead_code(builder.finish(body.outputs[:count]))
        rows = self.head.rows
        if isinstance(rows, int):  # kernels of one size are quicker, if the rows divide
            least = block_count(rows, self.head.product.output.device)
            for blocks in range(least, 2 * least):
                if rows % blocks == 0:
                    return specialize(graph, {self.rows.text: rows // blocks})
        return graph

    def _as_exit(self, output: Value, node: Node) -> Value:
        """The loop's output without the rows that a shift leaves out, and reduced further if the exit does that."""
        x = next(value for value in node.inputs if value in self.head.forms)
        form = self.head.forms[x]
        if form.window:
            output = narrow(reshape(output, form.window.shape), 1, form.window.start, form.window.length)
        if output.tensor.numel == node.output.tensor.numel:
            return output
        return _emit(node, reshape(output, form.rows(x.shape)), node.args[1])


def _emit(like: Node, *args: Argument) -> Value:
    assert isinstance(like.op, Op)
    result: Value = like.op(*args)
    return result
