"""Running the regions that keep a loss from holding all its logits."""

import itertools
from typing import Any

import torch
from torch import Tensor

from sferic.ir.ops.losses import block_count
from sferic.ir.reference import evaluate
from sferic.ir.regions import BlocksRegion, GuessRegion
from sferic.ir.sizes import evaluate as evaluate_size
from sferic.ir.types import ScalarType
from sferic.runtime import Run


class Blocks:
    """The kernel of a `BlocksRegion`. It never waits for the device, so a CUDA graph can capture it."""

    def __init__(self, region: BlocksRegion, block: Run) -> None:
        inputs, count = region.block.inputs, len(region.graph.inputs)
        self._block, self._split, self._rows = block, region.split, inputs[0].shape[0]
        self._totals = [value.tensor for value in inputs[count:]]
        self._dtypes = [value.dtype for value in region.graph.outputs]
        self._sizes = {
            str(value.type.size): at for at, value in enumerate(inputs) if isinstance(value.type, ScalarType)
        }

    def __call__(self, *args: Any) -> tuple[Tensor, ...]:
        split, whole, rows = args[: self._split], args[self._split :], len(args[0])
        sizes = {name: args[at] for name, at in self._sizes.items()}
        totals = [
            torch.zeros([evaluate_size(dim, sizes) for dim in kind.shape], dtype=kind.dtype, device=kind.device)
            for kind in self._totals
        ]
        count = rows // self._rows if isinstance(self._rows, int) else block_count(rows, args[0].device)
        borders = itertools.pairwise(rows * at // count for at in range(count + 1))
        parts = [self._block(*[x[start:end] for x in split], *whole, *totals) for start, end in borders]
        results = [*map(torch.cat, zip(*parts, strict=True)), *totals]
        return tuple(result.to(dtype) for result, dtype in zip(results, self._dtypes, strict=True))


def check_guesses(region: GuessRegion, *args: Any) -> tuple[Tensor, ...]:
    """The kernel of a `GuessRegion`."""
    count = len(region.graph.outputs)
    compared = args[count : count + 2 * region.pairs]
    if all(map(torch.equal, compared[::2], compared[1::2])):
        return args[:count]
    return tuple(evaluate(region.graph, *args))
