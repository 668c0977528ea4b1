"""Calling a kernel: planning its launches for the sizes and addresses at hand, and allocating its results."""

import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import torch
from attrs import evolve, frozen

from sferic.executors.fusion.lowering import parameter_of
from sferic.executors.fusion.scatters import scattered_outputs
from sferic.executors.gpu.source import KernelSource
from sferic.executors.gpu.stages import LaunchStage
from sferic.executors.gpu.tiling import CallFacts, GpuSchedule, Hardware, PlannedLaunch, Tile, Tiling, grid_of
from sferic.executors.gpu.tuning import alternatives, fastest
from sferic.ir.emitter import PythonEmitter
from sferic.ir.graph import Node
from sferic.ir.ops.promotion import is_tensor
from sferic.ir.regions import Region
from sferic.ir.sizes import Dim, evaluate, substitute, symbol
from sferic.ir.types import size_hint
from sferic.registry.indirect import IndirectCall, Slot
from sferic.runtime._torch import current_device, empty_on_current_gpu

# Takes the grid, and a value for each of the source's parameters: an address, an int or a float.
Launch: TypeAlias = Callable[[tuple[int, int], Sequence[int | float]], None]
_Allocation: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
MOST_PLANS = 512
ALIGNMENT = 16  # bytes
_ALL_ALIGNED: frozenset[int] = frozenset()


class KernelLoader(Protocol):
    """What a launcher needs of its executor."""

    tune: bool

    def hardware(self, device: torch.device) -> Hardware: ...

    def source(self, stage: Hashable, tile: Tile) -> KernelSource: ...

    def launch(self, source: KernelSource, device: torch.device) -> Launch: ...


@frozen
class _BoundLaunch:
    """One launch, with its grid and size arguments fixed."""

    launch: Launch
    grid: tuple[int, int]
    pick: Callable[[Sequence[Any]], tuple[Any, ...]]  # its slots, from all
    dims: tuple[int, ...]

    def __call__(self, values: Sequence[int | float]) -> None:
        self.launch(self.grid, self.pick(values) + self.dims)


@frozen
class _LaunchPlan:
    """What a call allocates and launches for given sizes and alignment."""

    tensors: tuple[tuple[_Allocation, int | None], ...]  # outputs, then scratch; each with the argument it overwrites
    calls: tuple[_BoundLaunch, ...]


class GpuLauncher:
    """The callable of a region. Its values have *slots*: first the arguments, then the outputs, then scratch."""

    def __init__(self, loader: KernelLoader, node: Node, schedule: GpuSchedule) -> None:
        assert isinstance(node.op, Region)
        self.loader, self.schedule = loader, schedule
        self.device = node.outputs[0].device
        self._index = self.device.index if self.device.type == "cuda" else None
        self.hardware = loader.hardware(self.device)
        inputs = node.op.graph.inputs
        self._types = [output.tensor for output in node.outputs]
        self._aliases = {k: at for k, at in enumerate(node.aliases) if at is not None}
        # A scatter that can't be made in place goes into a copy.
        self._copies = [(k, at) for k, at in scattered_outputs(node.op.graph).items() if k not in self._aliases]
        parameters = list(enumerate(map(parameter_of, inputs)))
        self._symbols = {parameter.symbol: at for at, parameter in parameters if parameter.symbol}
        self._tensors = [at for at, parameter in parameters if parameter.is_tensor]
        self._numbers = [(at, float if p.dtype.is_floating_point else int) for at, p in parameters if not p.is_tensor]
        slots = enumerate((*node.args, *node.outputs))
        self._varying = frozenset(at for at, x in slots if not is_tensor(x) or x.type.symbols)
        self._plans: dict[tuple[Any, ...], _LaunchPlan] = {}
        self._direct: Callable[..., tuple[torch.Tensor, ...] | None] | None = None

    def sources_for_size_hints(self) -> list[KernelSource]:
        tiling = self._tiling({name: size_hint(symbol(name)) for name in self._symbols}, _ALL_ALIGNED)
        return [self.loader.source(launch.stage, launch.tile) for launch in tiling.launches]

    def __call__(self, *args: Any) -> tuple[torch.Tensor, ...]:
        if self._direct is not None and (results := self._direct(*args)) is not None:
            return results
        values, low_bits = list(args), 0
        for at in self._tensors:
            values[at] = address = args[at].data_ptr()
            low_bits |= address
        for at, kind in self._numbers:
            values[at] = kind(args[at])
        unaligned = self._unaligned(args) if low_bits % ALIGNMENT else _ALL_ALIGNED
        key = (unaligned, *[values[at] for at in self._symbols.values()]) if self._symbols else (unaligned,)
        plan = self._plans.get(key) or self._plan(key, values)
        is_current = self._index is not None and current_device() == self._index
        tensors = []
        for layout, overwritten in plan.tensors:
            if overwritten is not None:
                tensor = args[overwritten]
            else:
                tensor = empty_on_current_gpu(*layout) if is_current else self._allocate(layout)
            tensors.append(tensor)
            values.append(tensor.data_ptr())
        for k, at in self._copies:
            tensors[k].copy_(args[at])
        for call in plan.calls:
            call.launch(call.grid, call.pick(values) + call.dims)
        return tuple(tensors[: len(self._types)])

    @property
    def can_be_indirect(self) -> bool:
        return not self._copies and self.schedule.grows_with_sizes

    def indirect(self, bounds: Mapping[str, int], args: Sequence[Any]) -> IndirectCall:
        """The call for any sizes up to `bounds`, with tensors of fixed size that are aligned as those in `args` are."""
        tiling = self._tiling(bounds, self._unaligned(args) - self._varying, self._varying)
        sources = [self.loader.source(launch.stage, launch.tile) for launch in tiling.launches]
        calls = [self._bind(tiling, launch) for launch in tiling.launches]

        def call(table: int, *args: Any) -> tuple[torch.Tensor, ...]:
            sizes = {name: args[at] for name, at in self._symbols.items()}
            tensors = [
                args[self._aliases[k]] if k in self._aliases else self._allocate(layout, len(args) + k in self._varying)
                for k, layout in enumerate(self._layouts(tiling, sizes))
            ]
            values = [x.data_ptr() if isinstance(x, torch.Tensor) else 0 for x in (*args, *tensors)]
            for source, launch in zip(sources, calls, strict=True):
                launch([*values, table])
                table += 8 * len(source.listed)
            return tuple(tensors[: len(self._types)])

        listed = [parameter for source in sources for parameter in source.listed]
        planned = {name: size for name, size in tiling.sizes.items() if name not in bounds}
        return IndirectCall(call, tuple(substitute(p.dim, planned) if p.slot is None else Slot(p.slot) for p in listed))

    def _unaligned(self, args: Sequence[Any]) -> frozenset[int]:
        slots = {at for at in self._tensors if args[at].data_ptr() % ALIGNMENT}
        return frozenset({*slots, *(len(args) + k for k, at in self._aliases.items() if at in slots)})

    def _allocate(self, layout: _Allocation, is_blank: bool = False) -> torch.Tensor:
        return torch.empty_strided(layout[0], layout[1], dtype=layout[2], device="meta" if is_blank else self.device)

    def _tiling(
        self, sizes: Mapping[str, int], unaligned: frozenset[int], indirect: frozenset[int] | None = None
    ) -> Tiling:
        return self.schedule.plan(CallFacts(sizes, self.hardware, unaligned, bool(self._aliases), indirect))

    def _layouts(self, tiling: Tiling, sizes: Mapping[str, int]) -> list[_Allocation]:
        """The outputs at these sizes, and scratch at those that it was planned for."""

        def real(dims: Sequence[Dim]) -> tuple[int, ...]:
            return tuple(evaluate(dim, sizes) for dim in dims)

        layouts = [(real(kind.shape), real(kind.strides), kind.dtype) for kind in self._types]
        return layouts + [((evaluate(length, tiling.sizes),), (1,), dtype) for dtype, length in tiling.scratch]

    def _plan(self, key: tuple[Any, ...], values: Sequence[Any]) -> _LaunchPlan:
        tiling = self._tiling(dict(zip(self._symbols, key[1:], strict=True)), key[0])
        layouts = self._layouts(tiling, tiling.sizes)
        launches = [launch for launch in tiling.launches if launch.grid[0]]
        if self.loader.tune:
            # Trial runs write to outputs of their own, which spares an argument that the kernel overwrites.
            spare = [self._allocate(layout) for layout in layouts]
            trial = [*values, *(tensor.data_ptr() for tensor in spare)]
            launches = [self._tuned(tiling, launch, trial) for launch in launches]
        if len(self._plans) >= MOST_PLANS:
            self._plans.clear()
        tensors = tuple((layout, self._aliases.get(k)) for k, layout in enumerate(layouts))
        plan = self._plans[key] = _LaunchPlan(tensors, tuple(self._bind(tiling, launch) for launch in launches))
        if key == (_ALL_ALIGNED,) and self._index is not None and not self._copies:
            self._direct = self._written_out(plan, len(values))
        return plan

    def _written_out(self, plan: _LaunchPlan, count: int) -> Callable[..., tuple[torch.Tensor, ...] | None]:
        """The plan for fixed sizes, as a function with no loop. It gives None for a call that needs another plan."""
        emitter = PythonEmitter(empty=empty_on_current_gpu, current_device=current_device)
        values = [f"v{at}" for at in range(count + len(plan.tensors))]
        with emitter.block(f"def launch({', '.join(f'a{at}' for at in range(count))})"):
            emitter.line(*(f"v{at} = a{at}.data_ptr()" for at in self._tensors))
            emitter.line(*(f"v{at} = {kind.__name__}(a{at})" for at, kind in self._numbers))
            low_bits = " | ".join(values[at] for at in self._tensors) or "0"
            emitter.line(f"if ({low_bits}) % {ALIGNMENT} or current_device() != {self._index}: return None")
            for at, ((shape, strides, dtype), old) in enumerate(plan.tensors, count):
                if old is None:
                    emitter.line(f"a{at} = empty({shape}, {strides}, {emitter.constant(dtype)})")
                    emitter.line(f"v{at} = a{at}.data_ptr()")
                else:
                    emitter.line(f"a{at} = a{old}", f"v{at} = v{old}")
            for call in plan.calls:
                passed = "".join(f"{value}, " for value in call.pick(values) + call.dims)
                emitter.line(f"{emitter.constant(call.launch)}({call.grid}, ({passed}))")
            emitter.line(f"return ({''.join(f'a{count + k}, ' for k in range(len(self._types)))})")
        return emitter.define("sferic launch")

    def _bind(self, tiling: Tiling, launch: PlannedLaunch) -> _BoundLaunch:
        source = self.loader.source(launch.stage, launch.tile)
        slots = tuple(parameter.slot for parameter in source.parameters if parameter.slot is not None)
        dims = tuple(evaluate(parameter.dim, tiling.sizes) for parameter in source.parameters[len(slots) :])
        pick = operator.itemgetter(*slots) if len(slots) > 1 else lambda values: tuple([values[at] for at in slots])
        return _BoundLaunch(self.loader.launch(source, self.device), launch.grid, pick, dims)

    def _tuned(self, tiling: Tiling, launch: PlannedLaunch, values: Sequence[Any]) -> PlannedLaunch:
        stage = launch.stage
        if not isinstance(stage, LaunchStage):
            return launch

        def run(launch: PlannedLaunch) -> None:
            self._bind(tiling, launch)(values)

        tiles = alternatives(stage, launch.tile)
        launches = [evolve(launch, tile=tile, grid=grid_of(stage, tile, tiling.sizes)) for tile in tiles]
        magnitudes = [evaluate(stage.extent(axes), tiling.sizes).bit_length() for axes in (stage.rows, stage.columns)]
        problem = f"{self.hardware} {magnitudes} {[(t.rows, t.columns, t.warps) for t in tiles]}"
        runs = [functools.partial(run, each) for each in launches]
        return launches[fastest(problem + self.loader.source(stage, launch.tile).text, runs, self.device)]
