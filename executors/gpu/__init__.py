"""`GpuExecutor`, the base of the Triton and CuPy executors, which builds and launches their kernels.

- `stages.py` cuts a kernel's loop IR into stages, each of which is one launch.
- `tiling.py` chooses the stages and block shapes for real sizes.
- `writer.py` writes a stage as operations on tiles. `triton/` and `cupy/` give only the syntax and the library calls.
"""

import abc
import functools
import importlib.util
import os
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeAlias

import torch
from attrs import evolve, frozen

from sferic.executors.fusion import FusingExecutor, Limits, lower
from sferic.executors.gpu.stages import LaunchStage
from sferic.executors.gpu.tiling import LONGEST_CROSSWISE, Hardware, Tile, Tiling, alternatives, choose, fastest
from sferic.executors.gpu.writer import KernelSource, KernelWriter
from sferic.ir.errors import reraise_interruption
from sferic.ir.graph import Node
from sferic.ir.sizes import Dim, evaluate, symbol
from sferic.ir.types import size_hint
from sferic.registry.executor import Kernel

# Takes the grid, and a value for each of the source's parameters: an address, an int or a float.
Launch: TypeAlias = Callable[[tuple[int, int], Sequence[int | float]], None]
_Allocation: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
MOST_PLANS = 512
OLDEST_CAPABILITY = 80  # the first with instructions for bfloat16 and for a maximum that keeps NaN


def missing(module: str, extra: str) -> str | None:
    """Why a GPU executor can't run, found without importing its library."""
    if importlib.util.find_spec(module) is None:
        return f"the package {module} is not installed; in Sferic's checkout, run: pip install '.[{extra}]'"
    if torch.version.cuda is None:
        return "this build of torch has no CUDA; install one that has, as https://pytorch.org/get-started says"
    if not torch.cuda.is_available():
        return f"torch finds no NVIDIA GPU, or no driver for one (the library, from pip install '.[{extra}]', is there)"
    return None


class GpuExecutor(FusingExecutor, abc.ABC):
    """A subclass names its `writer`, compiles that writer's source, and loads the result.

    With `tune=True`, the first call with new sizes times a few block shapes, and the best is kept in the disk cache.
    """

    device_type = "cuda"
    capture_safe = True
    limits = Limits(inputs=24, outputs=12, fewest_rows=128, crosswise_row=LONGEST_CROSSWISE)
    writer: Callable[[LaunchStage, Tile], KernelWriter]

    def __init__(self, name: str | None = None, *, priority: int | None = None, tune: bool = False) -> None:
        super().__init__(name, priority=priority)
        self.tune = tune
        self._sources: dict[tuple[LaunchStage, Tile], KernelSource] = {}
        self._binaries: dict[tuple[KernelSource, int], Any] = {}
        self._launches: dict[tuple[KernelSource, torch.device], Launch] = {}
        self._lock = threading.Lock()

    @abc.abstractmethod
    def compile(self, source: KernelSource, capability: int) -> Any:
        """Build a binary for sm_`capability`. This needs no GPU, and is called from several threads at once."""

    @abc.abstractmethod
    def load(self, source: KernelSource, binary: Any, device: torch.device) -> Launch:
        """Load a binary on a device, and give the function that launches it on torch's current stream."""

    def hardware(self, device: torch.device) -> Hardware:
        properties = torch.cuda.get_device_properties(device)
        return Hardware(properties.name, 10 * properties.major + properties.minor, properties.multi_processor_count)

    def declines(self, node: Node) -> str | None:
        reason = super().declines(node)
        if reason is None and self.hardware(node.output.device).capability < OLDEST_CAPABILITY:
            return f"it needs a GPU of compute capability {OLDEST_CAPABILITY / 10} or higher"
        return reason

    def build(self, nodes: Sequence[Node]) -> list[Kernel | Exception]:
        """Equal nodes share a launcher. It is built and loaded now for the size hints, and later for other sizes."""
        keys: list[Hashable] = [(lower(n), n.aliases, *(output.type for output in n.outputs)) for n in nodes]
        launchers = {key: _Launcher(self, node) for key, node in dict(zip(keys, nodes, strict=True)).items()}
        sources: dict[Hashable, list[KernelSource]] = {}
        kernels: dict[Hashable, Kernel | Exception] = {}
        for key, launcher in launchers.items():
            try:
                sources[key] = launcher.sources_for_size_hints()
            except Exception as error:
                reraise_interruption(error)
                kernels[key] = error
        wanted = {(s, launchers[key].hardware.capability) for key, stages in sources.items() for s in stages}
        with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
            builds = {}
            for job in wanted:
                builds[job] = pool.submit(self.binary, *job)
                if not self._binaries:  # the very first build imports the library and sets it up, and goes alone
                    wait([builds[job]])
        for key, stages in sources.items():
            launcher = launchers[key]
            try:
                for source in stages:
                    builds[source, launcher.hardware.capability].result()
                    self.launch(source, launcher.device)
            except Exception as error:
                reraise_interruption(error)
                kernels[key] = error
            else:
                text = "\n".join(source.text for source in stages)
                kernels[key] = Kernel(launcher, stages[0].name.removeprefix("sferic_"), text, loads_late=True)
        return [kernels[key] for key in keys]

    def source(self, stage: LaunchStage, tile: Tile) -> KernelSource:
        if (stage, tile) not in self._sources:
            self._sources[stage, tile] = self.writer(stage, tile).write()
        return self._sources[stage, tile]

    def binary(self, source: KernelSource, capability: int) -> Any:
        if (source, capability) not in self._binaries:
            self._binaries[source, capability] = self.compile(source, capability)
        return self._binaries[source, capability]

    def launch(self, source: KernelSource, device: torch.device) -> Launch:
        with self._lock:
            if (source, device) not in self._launches:
                binary = self.binary(source, self.hardware(device).capability)
                self._launches[source, device] = self.load(source, binary, device)
            return self._launches[source, device]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name,), {"priority": self.priority, "tune": self.tune}


@frozen
class _BoundLaunch:
    """One launch, with its grid and size arguments fixed."""

    launch: Launch
    grid: tuple[int, int]
    slots: tuple[int, ...]
    dims: tuple[int, ...]

    def __call__(self, values: Sequence[int | float]) -> None:
        self.launch(self.grid, [*[values[slot] for slot in self.slots], *self.dims])


@frozen
class _LaunchPlan:
    """What a call allocates and launches for given sizes and alignment. `layouts` has outputs, then scratch tensors."""

    layouts: tuple[_Allocation, ...]
    calls: tuple[_BoundLaunch, ...]


class _Launcher:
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
        self._plans: dict[tuple[int, ...], _LaunchPlan] = {}

    def sources_for_size_hints(self) -> list[KernelSource]:
        tiling = self._tiling({name: size_hint(symbol(name)) for name in self._symbols}, aligned=True)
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

    def _allocate(self, layout: _Allocation) -> torch.Tensor:
        return torch.empty_strided(layout[0], layout[1], dtype=layout[2], device=self.device)

    def _tiling(self, sizes: Mapping[str, int], aligned: bool) -> Tiling:
        tiling = choose(self.kernel, sizes, self.hardware)
        overwrites = bool(self._aliases)
        tiles = tuple(evolve(tile, aligned=aligned, overwrites=overwrites) for tile in tiling.tiles)
        return evolve(tiling, tiles=tiles)

    def _plan(self, key: tuple[int, ...], values: Sequence[Any]) -> _LaunchPlan:
        tiling = self._tiling(dict(zip(self._symbols, key[1:], strict=True)), aligned=bool(key[0]))

        def real(dims: Sequence[Dim]) -> tuple[int, ...]:
            return tuple(evaluate(dim, tiling.sizes) for dim in dims)

        layouts = [(real(kind.shape), real(kind.strides), kind.dtype) for kind in self._types]
        layouts += [(real([length]), (1,), dtype) for dtype, length in tiling.work.scratch]
        pairs = zip(tiling.work.stages, tiling.tiles, strict=True)
        stages = [(stage, tile) for stage, tile in pairs if real([stage.extent(stage.rows)])[0] or stage.crosswise]
        if self.executor.tune:
            # Trial runs write to outputs of their own, which spares an argument that the kernel overwrites.
            spare = [self._allocate(layout) for layout in layouts]
            trial = [*values, *(tensor.data_ptr() for tensor in spare)]
            stages = [(stage, self._tuned(tiling, stage, tile, trial)) for stage, tile in stages]
        if len(self._plans) >= MOST_PLANS:
            self._plans.clear()
        plan = self._plans[key] = _LaunchPlan(tuple(layouts), tuple(self._call(tiling, *pair) for pair in stages))
        return plan

    def _call(self, tiling: Tiling, stage: LaunchStage, tile: Tile) -> _BoundLaunch:
        source = self.executor.source(stage, tile)
        slots = tuple(parameter.slot for parameter in source.parameters if parameter.slot is not None)
        dims = tuple(evaluate(parameter.dim, tiling.sizes) for parameter in source.parameters[len(slots) :])
        return _BoundLaunch(self.executor.launch(source, self.device), tiling.grid(stage, tile), slots, dims)

    def _tuned(self, tiling: Tiling, stage: LaunchStage, tile: Tile, values: Sequence[Any]) -> Tile:
        def run(tile: Tile) -> None:
            self._call(tiling, stage, tile)(values)

        tiles = alternatives(stage, tile)
        magnitudes = [evaluate(stage.extent(axes), tiling.sizes).bit_length() for axes in (stage.rows, stage.columns)]
        problem = f"{self.hardware} {magnitudes} {[(t.rows, t.columns, t.warps) for t in tiles]}"
        runs = [functools.partial(run, tile) for tile in tiles]
        return tiles[fastest(problem + self.executor.source(stage, tile).text, runs, self.device)]
