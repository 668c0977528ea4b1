"""`GpuExecutor`, the base of the Triton and CuPy executors, which builds and launches their kernels.

- `stages.py` cuts a kernel's loop IR into stages, each of which is one launch.
- `tiling.py` chooses the stages and block shapes for real sizes, and `tuning.py` times other shapes.
- `writer.py` writes a stage as operations on tiles, with `addressing.py` and `numerics.py`. `triton/` and `cupy/` give
  only the syntax and the library calls that `source.py` asks for.
- `launcher.py` is what a program calls.
- `masks.py` converts attention masks, and `padding.py` pads matrix products, before any op is claimed.
"""

import abc
import importlib.util
import os
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch

from sferic.executors.fusion import FusingExecutor, Limits, lower
from sferic.executors.gpu.launcher import GpuLauncher, Launch
from sferic.executors.gpu.masks import convert_masks
from sferic.executors.gpu.padding import pad_products
from sferic.executors.gpu.source import KernelSource
from sferic.executors.gpu.stages import LaunchStage
from sferic.executors.gpu.tiling import LONGEST_CROSSWISE, GpuSchedule, Hardware, LoopSchedule, Tile
from sferic.executors.gpu.writer import KernelWriter
from sferic.ir.errors import reraise_interruption
from sferic.ir.graph import Graph, Node
from sferic.registry.executor import Kernel
from sferic.registry.indirect import IndirectKernel
from sferic.runtime import cache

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
    limits = Limits(inputs=24, outputs=12, fewest_rows=128, crosswise_row=LONGEST_CROSSWISE, recomputed=8192)
    writer: Callable[[LaunchStage, Tile], KernelWriter]

    def __init__(self, name: str | None = None, *, priority: int | None = None, tune: bool = False) -> None:
        super().__init__(name, priority=priority)
        self.tune = tune
        self._sources: dict[tuple[Hashable, Tile], KernelSource] = {}
        self._binaries: dict[tuple[KernelSource, int], Any] = {}
        self._launches: dict[tuple[KernelSource, torch.device], Launch] = {}
        self._lock = threading.Lock()

    @abc.abstractmethod
    def compile(self, source: KernelSource, capability: int) -> Any:
        """Build a binary for sm_`capability`. This needs no GPU, and is called from several threads at once."""

    @abc.abstractmethod
    def load(self, source: KernelSource, binary: Any, device: torch.device) -> Launch:
        """Load a binary on a device, and give the function that launches it on torch's current stream."""

    def binaries(self) -> dict[str, bytes]:
        """All that it has built, for a saved file. A kernel has a binary for each kind of size that it has met."""
        return {}

    def receive(self, binaries: Mapping[str, bytes]) -> None:
        """Keep those of a saved file, so that `compile` and `load` needn't build them."""

    def hardware(self, device: torch.device) -> Hardware:
        properties = torch.cuda.get_device_properties(device)
        return Hardware(properties.name, 10 * properties.major + properties.minor, properties.multi_processor_count)

    def prepare(self, graph: Graph) -> Graph:
        graph = pad_products(graph, self.device_type)
        return convert_masks(graph, self.device_type, lambda node: self.declines(node) is None)

    def declines(self, node: Node) -> str | None:
        return super().declines(node) or self.declines_hardware(node)

    def declines_hardware(self, node: Node) -> str | None:
        is_old = self.hardware(node.output.device).capability < OLDEST_CAPABILITY
        return f"it needs a GPU of compute capability {OLDEST_CAPABILITY / 10} or higher" if is_old else None

    def build(self, nodes: Sequence[Node]) -> list[Kernel | Exception]:
        """Equal nodes share a launcher. It is built and loaded now for the size hints, and later for other sizes."""
        self.receive(cache.provided())
        keys: list[Any] = [(self.schedule(n), n.aliases, *(x.type for x in (*n.inputs, *n.outputs))) for n in nodes]
        launchers: dict[Hashable, GpuLauncher] = {
            key: GpuLauncher(self, node, key[0]) for key, node in dict(zip(keys, nodes, strict=True)).items()
        }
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
        common: dict[str, Any] = {"loads_late": True, "binaries": self.binaries}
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
                name, text = stages[0].name.removeprefix("sferic_"), "\n".join(source.text for source in stages)
                if launcher.can_be_indirect:
                    kernels[key] = IndirectKernel(launcher, name, text, indirect=launcher.indirect, **common)
                else:
                    kernels[key] = Kernel(launcher, name, text, **common)
        return [kernels[key] for key in keys]

    def schedule(self, node: Node) -> GpuSchedule:
        return LoopSchedule(lower(node))

    def write(self, stage: Any, tile: Tile) -> KernelSource:
        return self.writer(stage, tile).write()

    def source(self, stage: Hashable, tile: Tile) -> KernelSource:
        if (stage, tile) not in self._sources:
            self._sources[stage, tile] = self.write(stage, tile)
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
