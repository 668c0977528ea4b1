"""The two kernels of attention for a few queries."""

import textwrap

import torch

from sferic.executors.fusion.indices import Axis
from sferic.executors.gpu.source import KernelSource, LaunchSignature
from sferic.executors.gpu.stages import PARTS
from sferic.executors.gpu.tiling import Tile, ceil_div, next_power_of_two
from sferic.executors.triton.attention import FEATURE, GROUP, KEY, MEMBER, QUERY, ROWS, AttentionStage, StridedOperand
from sferic.executors.triton.writer import TYPES, kernel_source

_AXES = ("batch", "group", "member", "query", "key", "feature")

# A row is one query of one member of the group. `result` numbers the rows of all groups.
_PLACE = """
row = {row}
group = block % {groups}
batch = block // {groups}
member = row // {queries}
query = row % {queries}
result = block * {rows} + row
"""

# The blocks that share the keys take their tiles in turn, so a cache's filled part is spread over all of them.
_ATTEND = """
is_row = row < {rows}
depth = tl.arange(0, {padded_depth}){wide}[None, :]
width = tl.arange(0, {padded_width}){wide}[None, :]
queries = tl.load({query} + 0 * row, is_row & (depth < {depth}), 0.0)
peak = tl.full([{tile_rows}, 1], float("-inf"), tl.float32)
total = tl.zeros([{tile_rows}, 1], tl.float32)
mixed = tl.zeros([{tile_rows}, {padded_width}], tl.float32)
for start in range(tl.program_id(1){wide} * {columns}, {keys}, tl.num_programs(1) * {columns}):
    across = start + tl.arange(0, {columns})[None, :]
    bias = {bias}
    shown = tl.max((bias != float("-inf")).to(tl.int32), 0)
    if tl.max(shown, 0) > 0:
        key = start + tl.arange(0, {columns})[:, None]
        is_shown = shown[:, None] > 0
        keys = tl.load({key} + 0 * key, is_shown & (depth < {depth}), 0.0)
        values = tl.load({value} + 0 * key, is_shown & (width < {width}), 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="{precision}") * {scale} + bias
        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        shift = tl.where(higher == float("-inf"), 0.0, higher)
        shares = tl.exp(scores - shift)
        fading = tl.exp(peak - shift)
        total = total * fading + tl.sum(shares, 1, keep_dims=True)
        mixed = tl.dot(shares.to(values.dtype), values, mixed * fading, input_precision="{precision}")
        peak = higher
"""

_LEAVE = """
part = result * tl.num_programs(1) + tl.program_id(1)
tl.store({mixtures} + part * {width} + width, mixed, is_row & (width < {width}))
tl.store({peaks} + part, peak, is_row)
tl.store({totals} + part, total, is_row)
"""

_JOIN = """
is_row = row < {rows}
width = tl.arange(0, {padded_width}){wide}[None, :]
number = tl.arange(0, {columns})[:, None]
part = result * {parts} + number
peaks = tl.load({peaks} + part, number < {parts}, float("-inf"))
totals = tl.load({totals} + part, number < {parts}, 0.0)
mixtures = tl.load({mixtures} + part * {width} + width, (number < {parts}) & (width < {width}), 0.0)
peak = tl.max(peaks, 0, keep_dims=True)
fading = tl.exp(peaks - tl.where(peak == float("-inf"), 0.0, peak))
total = tl.sum(totals * fading, 0, keep_dims=True)
mixed = tl.sum(mixtures * fading, 0, keep_dims=True)
"""

# A query that sees no key gets zeros, as in eager.
_STORE = """
tl.store({out} + 0 * row, tl.where(total == 0.0, 0.0, mixed / total).to({dtype}), is_row & (width < {width}))
"""


def write_attention(stage: AttentionStage, tile: Tile) -> KernelSource:
    launch = LaunchSignature(tile)
    wide, row_tiles = ".to(tl.int64)" * tile.long_indices, ceil_div(stage.rows, ROWS)

    def address(operand: StridedOperand, **names: str) -> str:
        terms = [(_AXES[atom.number], stride) for atom, stride in operand.index.terms if isinstance(atom, Axis)]
        texts = [f"{names.get(axis, axis)} * {launch.size(stride)}" for axis, stride in terms]
        texts += [f"0 * {name}" for axis, name in names.items() if axis not in dict(terms)]
        offset = " + ".join([*texts, launch.size(operand.index.offset)])
        return f"{launch.tensor(operand.slot, operand.dtype).text} + ({offset})"

    fields = {
        "wide": wide, "rows": stage.rows, "tile_rows": tile.rows, "columns": tile.columns,
        "groups": stage.sizes[GROUP], "queries": stage.sizes[QUERY], "scale": f'float("{stage.scale!r}")',
        "depth": stage.sizes[FEATURE], "padded_depth": max(ROWS, next_power_of_two(stage.sizes[FEATURE])),
        "width": stage.width, "padded_width": max(ROWS, next_power_of_two(stage.width)),
        "dtype": TYPES[stage.out.dtype][0],
        "precision": "tf32x3" if stage.out.dtype == torch.float32 else "ieee",  # as torch's own kernel for float32
    }  # fmt: skip
    if stage.is_split or stage.joins:
        scratch = enumerate(("mixtures", "peaks", "totals"), stage.out.slot + 1)
        fields |= {name: launch.tensor(slot, torch.float32).text for slot, name in scratch}
    if not stage.is_split:
        fields["out"] = address(stage.out, feature="width")
    if stage.joins:
        head = f"block = tl.program_id(0){wide} // {stage.rows}"
        fields |= {"row": f"tl.program_id(0){wide} % {stage.rows}", "parts": launch.size(PARTS)}
    else:
        head = f"block = tl.program_id(0){wide} // {row_tiles}"
        fields["row"] = f"tl.program_id(0){wide} % {row_tiles} * {ROWS} + tl.arange(0, {ROWS})[:, None]"
        fields["keys"] = launch.size(stage.sizes[KEY])
        fields["query"], fields["key"] = (address(each, feature="depth") for each in (stage.query, stage.key))
        fields["value"] = address(stage.value, feature="width")
        inside = f"(across < {fields['keys']})"
        if (mask := stage.mask) is None:
            fields["bias"] = f'tl.where({inside}, 0.0, float("-inf"))'
        else:
            inside += " & is_row" * (not mask.index.axes.isdisjoint((MEMBER, QUERY)))
            loaded = f"tl.load({address(mask, key='across')}, {inside})"
            shown = (
                f"{inside} & ({loaded} != 0), 0.0" if mask.dtype == torch.bool else f"{inside}, {loaded}.to(tl.float32)"
            )
            fields["bias"] = f'tl.where({shown}, float("-inf"))'
    parts = [_PLACE, _JOIN if stage.joins else _ATTEND, _LEAVE if stage.is_split else _STORE]
    body = head + "".join(part.rstrip() for part in parts).format_map(fields)
    name = "sferic_join_attention" if stage.joins else "sferic_attention"
    return kernel_source(name, launch, [], [textwrap.indent(body, "    ")])
