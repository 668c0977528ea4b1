"""Attention for a few queries, as in decoding: which nodes it takes, where their operands lie, and its launches.

A block has the queries of all the heads that share one head of keys, so it reads those once. It skips the keys that
the mask hides from all its queries, such as the unfilled part of a cache. If there are few such blocks, several share
the keys, and a second launch joins their results. `attention_writer.py` has the two kernels.
"""

import functools
from collections.abc import Mapping

import torch
from attrs import evolve, frozen

from sferic.executors.fusion.indices import Axis, Index, Point, combine, flatten, unflatten
from sferic.executors.fusion.lowering import RegionKey
from sferic.executors.fusion.primitives import broadcast_point, operand_point
from sferic.executors.gpu.masks import ATTENTION
from sferic.executors.gpu.stages import PARTS
from sferic.executors.gpu.tiling import (
    CallFacts,
    PlannedLaunch,
    Tile,
    Tiling,
    ceil_div,
    next_power_of_two,
    only_grows,
    specialized,
)
from sferic.executors.triton.neighbours import Neighbours, Nodes
from sferic.executors.triton.products import FLOATS
from sferic.ir._torch import restricts_attention
from sferic.ir.facts import assuming, known_at_least
from sferic.ir.graph import Graph, Node, producers
from sferic.ir.ops.layouts import broadcasts_plainly
from sferic.ir.sizes import Dim, evaluate
from sferic.ir.types import size_hint
from sferic.ir.values import Value

ROWS = 16  # of the smallest product that tensor cores take
MOST_FEATURES = {2: 256, 4: 64}  # by the size of a float; more would not fit in registers
MOST_PARTS = 64
TILE_BYTES = 16384  # of keys, and as many of values
# An index has these axes. The heads that share their keys are the members of one group.
BATCH, GROUP, MEMBER, QUERY, KEY, FEATURE = range(6)


def declines_attention(node: Node) -> str | None:
    query, key, value, mask, dropout, is_causal, scale, _ = node.args
    if dropout != 0 or is_causal is not False or not isinstance(scale, int | float | None) or restricts_attention():
        return "it has dropout, a causal flag or a scale that varies, or torch's choice of kernel is restricted"
    if any(x.ndim != 4 or x.dtype not in FLOATS for x in (query, key, value, node.output)):
        return "the operands are not [batch, head, position, feature] of at most 32 bits"
    (batch, heads, queries, width), keys = node.output.shape, key.shape[2]
    if not isinstance(queries, int) or queries > ROWS:
        return f"it takes attention only for at most {ROWS} queries"
    fixed = (query.shape[3], width, heads, query.shape[1], key.shape[1], value.shape[1])
    if (
        not all(isinstance(size, int) for size in fixed)
        or max(map(size_hint, fixed[:2])) > MOST_FEATURES[query.dtype.itemsize]
    ):
        return "the heads or features vary, or there are too many features"
    if not all(known_at_least(size, 1) for size in (batch, queries, keys, *fixed)):
        return "an operand may be empty"
    is_plain = all(broadcasts_plainly(x.shape[:1], (batch,)) and not heads % x.shape[1] for x in (query, key, value))
    if not is_plain or query.shape[2] != queries or key.shape[1] != value.shape[1]:
        return "its operands are broadcast in an unusual way"
    if mask is not None and not broadcasts_plainly(mask.shape, (batch, heads, queries, keys)):
        return "the mask may be broadcast along a size that varies"
    return None


@frozen
class StridedOperand:
    slot: int
    dtype: torch.dtype
    index: Index


@frozen(cache_hash=True)
class AttentionStage:
    """`sizes` are those of the axes above, and `width` is that of a value. Scratch has the slots after the result's."""

    sizes: tuple[Dim, ...]
    width: int
    scale: float
    query: StridedOperand
    key: StridedOperand
    value: StridedOperand
    mask: StridedOperand | None
    out: StridedOperand
    is_split: bool = False
    joins: bool = False  # it is the second launch

    @property
    def rows(self) -> int:
        return evaluate(self.sizes[MEMBER] * self.sizes[QUERY], {})

    @property
    def grows_with_sizes(self) -> bool:
        return only_grows(self.sizes[BATCH])  # any number of blocks can share the keys, and none need have any

    def plan(self, facts: CallFacts) -> Tiling:
        batch, groups, _, _, keys, depth = (evaluate(size, facts.sizes) for size in self.sizes)
        features = next_power_of_two(max(depth, self.width, ROWS))
        columns = min(128, TILE_BYTES // (features * self.key.dtype.itemsize))
        blocks, tiles = batch * groups * ceil_div(self.rows, ROWS), ceil_div(keys, columns)
        # A tile waits for memory about as long as a launch takes, so two aren't worth a second launch.
        parts = max(1, min(tiles, MOST_PARTS, 4 * facts.hardware.processors // blocks)) if tiles > 2 else 1
        facts = evolve(facts, sizes={**facts.sizes, PARTS.text: parts})
        results = self.sizes[BATCH] * groups * self.rows
        indices = [each.index for each in (self.query, self.key, self.value, self.mask, self.out) if each]
        bounds = {self.sizes[KEY], results * PARTS * self.width, *(index.largest for index in indices)}
        aligning = {dim for index in indices for dim in (index.offset, *index.other_strides(None))}
        tile = specialized(Tile(ROWS, columns, 4, looped=True), facts, bounds, aligning)
        if parts == 1:
            return Tiling((PlannedLaunch(self, tile, (blocks, 1)),), facts.sizes)
        joining = evolve(tile, rows=1, columns=MOST_PARTS, warps=max(4, features // 16), looped=False)
        launches = (
            PlannedLaunch(evolve(self, is_split=True), tile, (blocks, parts)),
            PlannedLaunch(evolve(self, joins=True), joining, (evaluate(results, facts.sizes), 1)),
        )
        return Tiling(launches, facts.sizes, tuple((torch.float32, results * PARTS * n) for n in (self.width, 1, 1)))


def wrap_attention(graph: Graph, executor: str) -> Graph:
    """Each region has the views of the operands that are only strides. Those that repeat heads are among them."""
    claimed = [at for at, node in enumerate(graph.nodes) if node.executor == executor and node.op.name == ATTENTION]
    if not claimed:
        return graph
    around, nodes = Neighbours(graph, executor), list(graph.nodes)
    for at in claimed:
        query, key, value, mask = nodes[at].args[:4]
        members: Nodes = {at: nodes[at]}
        for operands in ((key, value), (query,), () if mask is None else (mask,)):
            wider = dict(members)
            for operand in operands:
                wider |= around.views(operand, at)
            if lower_attention(around.region(wider, nodes[at].outputs).op.graph):  # type: ignore[union-attr]
                members = wider
        nodes[at] = around.region(members, nodes[at].outputs)
    return evolve(graph, nodes=tuple(nodes))


def lower_attention(graph: Graph) -> AttentionStage | None:
    """The stage with the largest groups for which every index is linear, if there is one."""
    return _lower(RegionKey.of(graph))


@functools.lru_cache(maxsize=1024)
def _lower(region: RegionKey) -> AttentionStage | None:
    graph = region.graph
    (query, key, value, mask, _, _, scale, _), out = graph.nodes[-1].args, graph.nodes[-1].output
    batch, heads, queries, width = out.shape
    made_by, slots = producers(graph), {x: at for at, x in enumerate((*graph.inputs, out))}
    del made_by[out]
    scale = query.shape[3] ** -0.5 if scale is None else float(scale)
    assert isinstance(heads, int) and isinstance(width, int)
    with assuming(graph.assumptions):
        for members in (count for count in range(heads, 0, -1) if heads % count == 0):
            sizes = (batch, heads // members, members, queries, key.shape[2], query.shape[3])
            b, group, member, q, k, feature = (Index.of(Axis(axis, size)) for axis, size in enumerate(sizes))
            head, wide = flatten((group, member), sizes[1:3]), Index.of(Axis(FEATURE, width))
            own_heads = [unflatten(head, (x.shape[1], heads // x.shape[1]))[0] for x in (query, key, value)]
            points = [(query, (b, own_heads[0], q, feature)), (key, (b, own_heads[1], k, feature))]
            points += [(value, (b, own_heads[2], k, wide)), (mask, (b, head, q, k)), (out, (b, head, q, wide))]
            found = [None if x is None else _located(x, point, made_by, slots) for x, point in points]
            is_linear = all(isinstance(atom, Axis) for each in found if each for atom, _ in each.index.terms)
            if is_linear and all(each and MEMBER not in each.index.axes for each in found[1:3]):
                return AttentionStage(sizes, width, scale, *found)  # type: ignore[arg-type]
    return None


def _located(value: Value, point: Point, made_by: Mapping[Value, Node], slots: Mapping[Value, int]) -> StridedOperand:
    point = broadcast_point(point, value.shape)
    while (view := made_by.get(value)) is not None:
        value, point = view.args[0], operand_point(view, view.args[0], point)
    return StridedOperand(slots[value], value.dtype, combine(point, value.strides))
