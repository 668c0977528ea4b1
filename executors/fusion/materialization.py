"""Choosing which values are materialized (computed once), and which are inlined (recomputed by each reader).

A materialized value is called a root, since it is the root of the expression tree that is inlined into it. Roots are
the reductions, what an unfused op reads, and costly values that are read more than once.
"""

from collections import defaultdict
from collections.abc import Sequence, Set

import attrs

from sferic.executors.fusion import primitives
from sferic.executors.fusion.primitives import VIEWS, Limits, name_of, numel_hint, reduced_dims, tensors_of
from sferic.ir.facts import known_at_least
from sferic.ir.graph import Node
from sferic.ir.storage import FEW_BYTES, Lifetimes, most_bytes
from sferic.ir.types import size_hint
from sferic.ir.values import Value

CHEAP = 6  # the cost up to which a value is recomputed rather than materialized
SMALL = 16384  # elements; a kernel of this size costs more to launch than to run
FEW_READS = 3
LONG_LOOP = 16  # from this length on, what an inner loop doesn't change costs next to nothing


@attrs.frozen
class ExpressionTree:
    """A value together with all that is inlined into it."""

    leaves: tuple[Value, ...]  # roots, and tensors from outside
    nodes: int  # counted again for each path to them
    cost: int
    checks_indices: bool


@attrs.frozen
class Materialization:
    trees: dict[Value, ExpressionTree]  # of every value that a fusible node makes, and something reads
    roots: frozenset[Value]
    views: frozenset[Value]  # needed outside, where they stay views


def choose_roots(
    nodes: Sequence[Node], needed: Set[Value], limits: Limits, lifetimes: Lifetimes | None
) -> Materialization:
    """Choose the roots among the values of the fusible `nodes`. `needed` are the values that something else reads.

    With `lifetimes`, a value is inlined only if keeping its operands alive takes little more memory than it would.
    """
    roots, views, reads = _demand(nodes, needed)
    producers = {node.output: node for node in nodes if node.output in reads}
    trees: dict[Value, ExpressionTree] = {}
    for value, node in producers.items():
        tree = _tree_of(node, trees, roots)
        for operand in sorted(tensors_of(node), key=lambda x: -trees[x].nodes if x in trees else 0):
            is_full = tree.nodes > limits.nodes // 2 or len(tree.leaves) > limits.inputs // 2
            is_full |= operand in trees and _is_costly_sliver(operand, node, trees[operand], limits)
            # Eager checks every index, not just those whose results are used.
            if is_full or (operand in trees and trees[operand].checks_indices and _is_read_in_part(operand, node)):
                _materialize(operand, producers, trees, roots)
                tree = _tree_of(node, trees, roots)
        trees[value] = tree
        inlining_holds_memory = lifetimes is not None and _inlining_holds_memory(value, tree, lifetimes)
        if reduced_dims(node) or _is_worth_materializing(node, tree, reads[value], limits) or inlining_holds_memory:
            roots.add(value)
    for value, node in producers.items():  # a value may have become a root after some readers had inlined it
        trees[value] = _tree_of(node, trees, roots)
    return Materialization(trees, frozenset(roots), frozenset(views))


def _is_costly_sliver(part: Value, node: Node, tree: ExpressionTree, limits: Limits) -> bool:
    """A GPU computes each part of a concatenation at every point, a cache's new row as often as all the old ones."""
    is_tiny = numel_hint(part) <= min(limits.recomputed, numel_hint(node.output) // LONG_LOOP)
    return name_of(node) == "cat" and is_tiny and tree.cost > CHEAP


def _is_read_in_part(operand: Value, node: Node) -> bool:
    if name_of(node) in ("slice", "take") and operand == node.args[0]:
        return True
    count = primitives.iterated_tensor(node).tensor.numel
    return operand.tensor.numel != count and not known_at_least(count, 1)  # it may be broadcast to nothing


def _materialize(
    value: Value, producers: dict[Value, Node], trees: dict[Value, ExpressionTree], roots: set[Value]
) -> None:
    """Make a root of the value, or of the base that it is a view of, unless that is in memory already."""
    views = []
    while value in producers and value not in roots and name_of(producers[value]) in VIEWS:
        views.append(producers[value])
        value = producers[value].args[0]
    if value in producers:
        roots.add(value)
    for view in reversed(views):
        trees[view.output] = _tree_of(view, trees, roots)


def _is_worth_materializing(node: Node, tree: ExpressionTree, reads: float, limits: Limits) -> bool:
    count = node.output.tensor.numel
    is_tiny = isinstance(count, int) and count <= limits.recomputed
    is_repeated = reads > numel_hint(node.output) * (FEW_READS if is_tiny else 1)
    if name_of(node) == "copy":  # it is made for its layout
        return is_repeated or _spreads_over_short_axis(node)
    most = limits.gather_reads
    gathers_often = tree.checks_indices and most is not None and reads > most * numel_hint(node.output)
    return is_repeated and name_of(node) not in VIEWS and (gathers_often or not _is_cheap(node.output, tree))


def _inlining_holds_memory(value: Value, tree: ExpressionTree, lifetimes: Lifetimes) -> bool:
    """Whether the leaves that inlining the value would keep alive are much larger than the value."""
    if lifetimes.storage(value) != value:  # a view holds its base either way
        return False
    held = {lifetimes.storage(leaf) for leaf in tree.leaves if lifetimes.end(leaf) < lifetimes.end(value)}
    return sum(map(most_bytes, held)) > most_bytes(value) * 5 // 4 + FEW_BYTES


def _demand(nodes: Sequence[Node], needed: Set[Value]) -> tuple[set[Value], set[Value], dict[Value, float]]:
    """The values that must be in memory, their views that are needed, and how many elements of each value are read."""
    needed, roots, views = set(needed), set(), set()
    reads: dict[Value, float] = defaultdict(float)
    for node in reversed(nodes):
        value = node.output
        if value not in needed and value not in reads:
            continue
        reads.setdefault(value, 0)
        if value in needed and primitives.is_view(node):
            views.add(value)
            needed.add(node.args[0])
        elif value in needed:
            roots.add(value)
        for operand in dict.fromkeys(tensors_of(node)):
            reads[operand] += _elements_read(node, operand, numel_hint(value) if value in roots else reads[value])
    return roots, views, reads


def _elements_read(node: Node, operand: Value, own_reads: float) -> float:
    """An estimate of how many elements of `operand` are read, if `own_reads` of the node's result are."""
    name = name_of(node)
    if name == "cat":
        return numel_hint(operand)
    result = primitives.iterated_tensor(node)
    if name in VIEWS and name != "broadcast":
        return own_reads
    if operand.shape != result.shape and name != "take" and _is_invariant(operand, result):
        return numel_hint(operand) / 8
    if name == "broadcast":
        return own_reads
    return numel_hint(result) * min(own_reads / max(numel_hint(node.output), 1), 1)


def _is_invariant(operand: Value, result: Value) -> bool:
    """Whether `operand` stays the same along a long innermost loop over `result`."""
    shape = (1,) * (result.ndim - operand.ndim) + operand.shape
    length = 1
    for dim in reversed(result.tensor.order):
        if shape[dim] != 1:
            break
        length *= size_hint(result.shape[dim])
    return length >= LONG_LOOP


def _tree_of(node: Node, trees: dict[Value, ExpressionTree], roots: Set[Value]) -> ExpressionTree:
    leaves: dict[Value, None] = {}
    nodes, cost, checks = 1, primitives.ELEMENTWISE.get(name_of(node), 0), name_of(node) == "take"
    for operand in dict.fromkeys(tensors_of(node)):
        if operand in trees and operand not in roots:
            tree = trees[operand]
            leaves.update(dict.fromkeys(tree.leaves))
            nodes, cost, checks = nodes + tree.nodes, cost + tree.cost, checks or tree.checks_indices
        else:
            leaves[operand] = None
    return ExpressionTree(tuple(leaves), nodes, cost, checks)


def _is_cheap(value: Value, tree: ExpressionTree) -> bool:
    """Whether computing a value takes little work, and little more memory traffic than reading it would."""
    count = numel_hint(value)
    traffic = sum(min(numel_hint(leaf), count) * leaf.dtype.itemsize for leaf in tree.leaves)
    return tree.cost <= CHEAP and (len(tree.leaves) == 1 or traffic <= 1.5 * count * max(value.dtype.itemsize, 4))


def _spreads_over_short_axis(copy: Node) -> bool:
    """A small tensor whose elements each repeat a few times would give the kernels that read it a short inner loop."""
    source = copy.args[0]
    repeats = source.ndim > 0 and source.strides[-1] == 0
    return repeats and size_hint(source.shape[-1]) < LONG_LOOP and numel_hint(source) <= SMALL
