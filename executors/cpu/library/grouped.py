"""Grouped matrix products, as in a mixture of experts: which of them grouped.c takes, and the calls that it makes."""

import torch
from attrs import evolve

from sferic.executors.cpu.library import matmul
from sferic.executors.cpu.library.fused import Fused
from sferic.executors.cpu.library.products import FEW_ROWS
from sferic.executors.cpu.library.sources import c_call, nested
from sferic.executors.cpu.native import CCall
from sferic.ir.facts import known_at_least
from sferic.ir.graph import Node
from sferic.ir.operators import aten
from sferic.ir.ops.matmul import suits_groups
from sferic.ir.sizes import Dim
from sferic.ir.values import Value, map_values

_MANY = 4096  # rows or terms. A call that is planned for this many serves any number


def _lower(node: Node, fused: Fused) -> CCall | str:
    (a, b, ends, bias, _), out = node.args, node.output
    if a.ndim != 2 or ends is None or ends.dtype != torch.int32 or bias is not None or not out.tensor.is_contiguous:
        return "it has a kernel only for groups of rows or of terms, without a bias"
    if not (suits_groups(a) and suits_groups(b) and known_at_least(out.shape[-1], 2)):
        return "torch may refuse the strides, or the result is one column"
    if b.ndim == 3 and ends.shape != b.shape[:1]:
        return "the numbers of groups may differ"
    cuts_sum = b.ndim == 2
    length = a.shape[cuts_sum]
    if cuts_sum and (b.shape[0] != length or not known_at_least(a.shape[0], 2)):
        return "the lengths of the sums may differ, or the result is one row"
    if cuts_sum:
        few, many = None, _product(node, a.shape[0], _MANY)
    elif known_at_least(FEW_ROWS, length):
        few, many = None, _product(node, FEW_ROWS, a.shape[1])
    else:
        few, many = (_product(node, rows, a.shape[1]) for rows in (FEW_ROWS, _MANY))
    if isinstance(many, str):
        return many
    calls = nested(few) if isinstance(few, CCall) else None, FEW_ROWS, nested(many)
    strides = a.strides[cuts_sum], b.strides[0], out.shape[-1] * (out.shape[1] if cuts_sum else 1)
    return c_call(
        "grouped", *calls, ends, *ends.shape, *ends.strides, length, cuts_sum, *strides, out, out.dtype.itemsize
    )


def _product(node: Node, rows: Dim, depth: Dim) -> CCall | str:
    """The call for a first group of this size."""
    columns = node.output.shape[-1]
    shapes = (rows, depth), (depth, columns), (rows, columns)
    wholes = {
        Value(name, evolve(whole.tensor, shape=shape, strides=whole.strides[-2:])): whole
        for name, whole, shape in zip(("a", "b", "out"), (*node.args[:2], node.output), shapes, strict=True)
    }
    a, b, out = wholes
    first = Node(aten.mm.default, (a, b), (out,))
    call = matmul.lower(first, Fused.alone(first), is_resized=True)
    return call if isinstance(call, str) else evolve(call, arguments=map_values(call.arguments, wholes.__getitem__))


RULES = {"aten._grouped_mm.default": _lower}
