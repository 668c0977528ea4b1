"""Running a fusion on a GPU: allocating its outputs, and launching the stages that suit its sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from attrs import evolve, frozen

from sferic.executors.fusion import lower
from sferic.executors.gpu import tuning
from sferic.executors.gpu.stages import Stage
from sferic.executors.gpu.tiling import Tile, Tiling, alternatives, choose
from sferic.executors.gpu.writer import Source
from sferic.ir.graph import Node
from sferic.ir.sizes import Dim, evaluate, symbol
from sferic.ir.types import typical

if TYPE_CHECKING:
    from sferic.executors.gpu.executor import GpuExecutor

# Takes the grid, and a value for each of the source's parameters: an address, an int or a float.
Launch: TypeAlias = Callable[[tuple[int, int], Sequence[int | float]], None]
Layout: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]

MOST_PLANS = 512


@frozen
class Call:
    """One launch for given sizes."""

    launch: Launch
    grid: tuple[int, int]
    slots: tuple[int, ...]
    dims: tuple[int, ...]

    def __call__(self, values: Sequence[int | float]) -> None:
        self.launch(self.grid, [*[values[slot] for slot in self.slots], *self.dims])


@frozen
class Plan:
    """All that follows from a call's sizes and alignment. `layouts` are the outputs', then the scratch tensors'."""

    layouts: tuple[Layout, ...]
    calls: tuple[Call, ...]


class Launcher:
    """The callable of a fusion node."""

    def __init__(self, executor: GpuExecutor, node: Node) -> None:
        self.executor = executor
        self.kernel = lower(node)
        self.device = node.outputs[0].device
        self.hardware = executor.hardware(self.device)
        self._types = [output.tensor for output in node.outputs]
        self._aliases = {k: at for k, at in enumerate(node.aliases) if at is not None}
        parameters = list(enumerate(self.kernel.parameters))
        self._symbols = {parameter.symbol: at for at, parameter in parameters if parameter.symbol}
        self._tensors = [at for at, parameter in parameters if parameter.is_tensor]
        self._numbers = [(at, float if p.dtype.is_floating_point else int) for at, p in parameters if not p.is_tensor]
        self._plans: dict[tuple[int, ...], Plan] = {}

    def typical_sources(self) -> list[Source]:
        tiling = self._tiling({name: typical(symbol(name)) for name in self._symbols}, aligned=True)
        return list(map(self.executor.source, tiling.work.stages, tiling.tiles))

    def __call__(self, *args: Any) -> tuple[torch.Tensor, ...]:
        values, low_bits = list(args), 0
        for at in self._tensors:
            values[at] = address = args[at].data_ptr()
            low_bits |= address
        for at, kind in self._numbers:
            values[at] = kind(args[at])
        key = (low_bits % 16 == 0, *[values[at] for at in self._symbols.values()])
        plan = self._plans.get(key) or self._plan(key, values)
        tensors = [
            args[self._aliases[k]] if k in self._aliases else self._allocate(layout)
            for k, layout in enumerate(plan.layouts)
        ]
        values += [tensor.data_ptr() for tensor in tensors]
        for call in plan.calls:
            call(values)
        return tuple(tensors[: len(self._types)])

    def _allocate(self, layout: Layout) -> torch.Tensor:
        return torch.empty_strided(layout[0], layout[1], dtype=layout[2], device=self.device)

    def _tiling(self, sizes: Mapping[str, int], aligned: bool) -> Tiling:
        tiling = choose(self.kernel, sizes, self.hardware)
        overwrites = bool(self._aliases)
        return evolve(
            tiling, tiles=tuple(evolve(tile, aligned=aligned, overwrites=overwrites) for tile in tiling.tiles)
        )

    def _plan(self, key: tuple[int, ...], values: Sequence[Any]) -> Plan:
        tiling = self._tiling(dict(zip(self._symbols, key[1:], strict=True)), aligned=bool(key[0]))

        def real(dims: Sequence[Dim]) -> tuple[int, ...]:
            return tuple(evaluate(dim, tiling.sizes) for dim in dims)

        layouts = [(real(kind.shape), real(kind.strides), kind.dtype) for kind in self._types]
        layouts += [(real([length]), (1,), dtype) for dtype, length in tiling.work.scratch]
        pairs = zip(tiling.work.stages, tiling.tiles, strict=True)
        stages = [
            (stage, tile)
            for stage, tile in pairs
            if evaluate(stage.extent(stage.rows), tiling.sizes) or stage.crosswise
        ]
        if self.executor.tune:
            # Trial runs write to outputs of their own, which spares an argument that the kernel overwrites.
            spare = [self._allocate(layout) for layout in layouts]
            trial = [*values, *(tensor.data_ptr() for tensor in spare)]
            stages = [(stage, self._tuned(tiling, stage, tile, trial)) for stage, tile in stages]
        if len(self._plans) >= MOST_PLANS:
            self._plans.clear()
        plan = self._plans[key] = Plan(tuple(layouts), tuple(self._call(tiling, *pair) for pair in stages))
        return plan

    def _call(self, tiling: Tiling, stage: Stage, tile: Tile) -> Call:
        source = self.executor.source(stage, tile)
        slots = tuple(parameter.slot for parameter in source.parameters if parameter.slot is not None)
        dims = tuple(evaluate(parameter.dim, tiling.sizes) for parameter in source.parameters[len(slots) :])
        return Call(self.executor.launch(source, self.device), tiling.grid(stage, tile), slots, dims)

    def _tuned(self, tiling: Tiling, stage: Stage, tile: Tile, values: Sequence[Any]) -> Tile:
        def run(tile: Tile) -> None:
            self._call(tiling, stage, tile)(values)

        tiles = alternatives(stage, tile)
        magnitudes = [evaluate(stage.extent(axes), tiling.sizes).bit_length() for axes in (stage.rows, stage.columns)]
        problem = f"{self.hardware} {magnitudes} {[(t.rows, t.columns, t.warps) for t in tiles]}"
        runs = [functools.partial(run, tile) for tile in tiles]
        return tiles[tuning.fastest(problem + self.executor.source(stage, tile).text, runs, self.device)]
