"""One capture for many sizes: its kernels read their sizes and addresses from a table that each call fills.

A value *varies* if it is a number, or a tensor whose type has a symbol, such as a cache that grows. Such a tensor is
never copied: an input is read where it lies, and a result is allocated afresh before the replay that writes it.
Where an op of torch's has such a tensor, only floats vary, such as a learning rate, and each size has its own capture.
"""

import functools
import struct
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeAlias

import torch
from attrs import evolve

from sferic.ir.emitter import PythonEmitter
from sferic.ir.errors import reraise_interruption
from sferic.ir.graph import Graph, Node, bindings
from sferic.ir.ops import memory
from sferic.ir.sizes import Dim
from sferic.ir.storage import Lifetimes, most_bytes, storages
from sferic.ir.types import ScalarType
from sferic.ir.values import Value
from sferic.registry.executor import Kernel
from sferic.registry.indirect import IndirectCall, IndirectKernel, Slot
from sferic.runtime import Run
from sferic.runtime.conform import has_strides
from sferic.runtime.cuda_graphs.capture import ALIGNMENT, CapturedGraph, GraphPool, Record
from sferic.runtime.cuda_graphs.lending import OwnMemory
from sferic.runtime.program import Convention, generate

FEW_SIZES = 3  # so many get captures of their own, whose grids fit exactly
LEAST_BOUND = 64
# From a call's arguments to the outputs that vary, with their positions, and all the tensors that it has made.
_Fill: TypeAlias = Callable[[Sequence[Any]], tuple[list[tuple[int, torch.Tensor]], list[torch.Tensor]]]
_Adapt: TypeAlias = Callable[[Sequence[Kernel]], Sequence[Kernel]]


class VaryingSizes:
    """What varies in a region's graph, all of whose kernels that touch such a value can read a table."""

    def __init__(self, graph: Graph, kernels: Sequence[Kernel], only_floats: bool) -> None:
        self.graph, self.kernels, self.roots = graph, kernels, storages(graph)
        self.only_floats, self.varies = only_floats, _is_float if only_floats else _varies
        self.made = list(filter(self.varies, _made(graph)))
        varying = [(at, x) for at, x in enumerate(graph.inputs) if self.varies(x)]
        self.movable = [at for at, x in varying if x.is_tensor and not x.tensor.static]
        self.exact = [at for at, x in enumerate(graph.inputs) if not (x.is_tensor or self.varies(x))]
        numbers = [x for _, x in varying if not x.is_tensor]
        self.symbols = {each.symbol: graph.inputs.index(each.value) for each in bindings(numbers, set())}
        self._seen: set[Hashable] = set()

    @classmethod
    def of(cls, graph: Graph, kernels: Sequence[Kernel]) -> "VaryingSizes | None":
        ways = (cls(graph, kernels, only_floats) for only_floats in (False, True))
        return next((way for way in ways if way._is_possible()), None)

    def touches(self, node: Node) -> bool:
        return any(map(self.varies, node.inputs)) or (bool(node.symbols) and not self.only_floats)

    def _is_possible(self) -> bool:
        graph = self.graph
        pairs = [pair for pair in zip(graph.nodes, self.kernels, strict=True) if self.touches(pair[0])]
        if not pairs or not all(isinstance(kernel, IndirectKernel) or _only_renames(node) for node, kernel in pairs):
            return False
        if self.only_floats:
            return not any(node.symbols for node, _ in pairs)
        has_fresh_outputs = all(self.roots.get(x, x) in self.made for x in graph.outputs if _varies(x))
        # All that varies is allocated before a replay, so none of it shares memory.
        return has_fresh_outputs and sum(map(most_bytes, self.made)) <= 2 * max(Lifetimes(graph).peaks)

    def bounds(self, scalars: Hashable, args: Sequence[Any]) -> tuple[int, ...] | None:
        """A bound for each symbol, or None if the call should have a capture of its own sizes."""
        if len(self._seen) <= FEW_SIZES:
            self._seen.add(scalars)
        if len(self._seen) <= FEW_SIZES or not self._fits(args):
            return None
        if self.only_floats:
            return tuple([args[at] for at in self.exact])
        # Powers of four: a block past the end costs little, and a long text then needs few captures.
        return tuple([max(LEAST_BOUND, 4 ** (((args[at] - 1).bit_length() + 1) // 2)) for at in self.symbols.values()])

    @functools.cached_property
    def _fits(self) -> Callable[[Sequence[Any]], bool]:
        """Whether no symbol is negative, and each tensor that varies has the layout that the kernels count on."""
        emitter = PythonEmitter(has_strides=has_strides)
        with emitter.block("def fits(args)"):
            emitter.line(*(f"if ({name} := args[{at}]) < 0: return False" for name, at in self.symbols.items()))
            for at, value in enumerate(self.graph.inputs):
                if value.is_tensor and self.varies(value):
                    has_layout = f"(x.stride() == {value.strides} or has_strides(x, {value.strides}))"
                    emitter.line(f"if (x := args[{at}]).data_ptr() % {ALIGNMENT} or not {has_layout}: return False")
            emitter.line("return True")
        return emitter.define("sferic layouts")


class SizeTable:
    """The table of one region for some bounds, and the program whose kernels read it."""

    def __init__(self, sizes: VaryingSizes, bounds: Sequence[int], device: torch.device) -> None:
        self.sizes, self.device = sizes, device
        self.failure: Exception | None = None
        self._memory: Any = None
        self._bounds = dict(zip(sizes.symbols, bounds, strict=False))
        self._calls: dict[int, IndirectCall] = {}  # by the position of the node

    def warm_up(self, *args: Any) -> tuple[Any, ...]:
        """Run the ordinary kernels, and beside each build the one that reads the table. A capture can't load any."""

        def build_and_call(at: int, kernel: IndirectKernel, *args: Any) -> Any:
            try:
                self._calls[at] = kernel.indirect(self._bounds, args)
            except Exception as error:
                reraise_interruption(error)
                self.failure = error
            return kernel.call(*args)

        return self._program(lambda at, kernel: functools.partial(build_and_call, at, kernel), list)(*args)

    def program(self, adapt: _Adapt) -> Run:
        """What to capture: the kernels that read the table. It gives None for each output that varies."""
        self._prepare()
        address, offsets, words = self._memory.data_ptr(), {}, 0
        for at, call in self._calls.items():
            offsets[at], words = address + 8 * words, words + len(call.words)
        run = self._program(lambda at, _: functools.partial(self._calls[at].call, offsets[at]), adapt)
        varies = list(map(self.sizes.varies, self.sizes.graph.outputs))
        return lambda *args: tuple(None if hidden else x for hidden, x in zip(varies, run(*args), strict=True))

    def _program(self, replacement: Callable[[int, IndirectKernel], Callable[..., Any]], adapt: _Adapt) -> Run:
        graph, kernels = self.sizes.graph, list(self.sizes.kernels)
        for at, (node, kernel) in enumerate(zip(graph.nodes, kernels, strict=True)):
            if isinstance(kernel, IndirectKernel) and self.sizes.touches(node):
                kernels[at] = evolve(kernel, call=replacement(at, kernel))
        return generate(graph, adapt(kernels), Convention.NESTED)[0]

    def _prepare(self) -> None:
        """Allocate the table, outside any capture."""
        if self.failure is not None:
            raise RuntimeError(f"a kernel for varying sizes can't be built: {self.failure}") from self.failure
        if self._memory is None:
            words = [_word(self.sizes.graph.nodes[at], w) for at, call in self._calls.items() for w in call.words]
            self._memory = torch.empty(max(len(words), 1), dtype=torch.int64, device=self.device)
            self.fill = self._filler(words)

    def _filler(self, words: Sequence[Value | Dim]) -> _Fill:
        """The function that allocates the tensors that vary, and uploads the table."""
        sizes, graph, staged = self.sizes, self.sizes.graph, bytearray(self._memory.nbytes)
        kinds = "".join("d" if isinstance(word, Value) and word.type == ScalarType(float) else "q" for word in words)
        emitter = PythonEmitter(
            empty=torch.empty_strided, device=self.device, pack=struct.Struct(f"<{kinds}").pack_into, staged=staged,
            upload=self._memory.copy_, host=torch.frombuffer(staged, dtype=torch.int64),
        )  # fmt: skip
        names = {x: f"args[{at}]" for at, x in enumerate(graph.inputs)} | {x: emitter.fresh(x.name) for x in sizes.made}
        texts: dict[Value | Dim, str] = {}
        with emitter.block("def fill(args)"):
            emitter.line(*(f"{name} = args[{at}]" for name, at in sizes.symbols.items()))
            for x in sizes.made:
                emitter.line(
                    f"{names[x]} = empty({x.shape}, {x.strides}, dtype={emitter.constant(x.dtype)}, device=device)"
                )
            for word in dict.fromkeys(words):
                text = (
                    names[sizes.roots.get(word, word)] + ".data_ptr()" * word.is_tensor if type(word) is Value else word
                )
                texts[word] = emitter.fresh("word")
                emitter.line(f"{texts[word]} = {text}")
            # The runtime has taken its copy of so little pageable memory when the call returns.
            emitter.line(f"pack(staged, 0, {', '.join(map(texts.__getitem__, words))})", "upload(host, True)")
            outputs = []
            for k, x in enumerate(graph.outputs):
                if sizes.varies(x):
                    root = sizes.roots.get(x, x)
                    outputs.append(
                        f"({k}, {names[root]}{f'.as_strided({x.shape}, {x.strides})' * (root.type != x.type)})"
                    )
            emitter.line(f"return [{', '.join(outputs)}], [{', '.join(names[x] for x in sizes.made)}]")
        return emitter.define("sferic table")


class IndirectGraph(CapturedGraph):
    """A capture of `table.program`. It neither copies nor watches the inputs that vary."""

    def __init__(
        self,
        table: SizeTable,
        record: Record,
        args: Sequence[Any],
        copied: Sequence[int],
        uncopied: Collection[int],
        pool: GraphPool,
        own: OwnMemory | None,
    ) -> None:
        self._table, hidden = table, table.sizes.movable

        def with_hidden(given: Sequence[Any]) -> list[Any]:
            return [args[at] if at in hidden else arg for at, arg in enumerate(given)]

        shown = [None if at in hidden else arg for at, arg in enumerate(args)]
        super().__init__(lambda given: record(lambda: with_hidden(given())), shown, copied, uncopied, pool, own)

    def __call__(self, args: Sequence[Any]) -> tuple[Any, ...]:
        fresh, _alive = self._table.fill(args)  # the tensors that are no outputs must outlive the launch too
        results = list(super().__call__(args))
        for k, tensor in fresh:
            results[k] = tensor
        return tuple(results)


def _varies(value: Value) -> bool:
    return not value.is_tensor or bool(value.type.symbols)


def _is_float(value: Value) -> bool:
    return value.type == ScalarType(float)


def _made(graph: Graph) -> list[Value]:
    """The tensors that have memory of their own."""
    aliases = ((node, node.aliases or (None,) * len(node.outputs)) for node in graph.nodes)
    made = (x for node, shared in aliases for x, at in zip(node.outputs, shared, strict=True) if at is None)
    return [x for x in made if x.is_tensor]


def _only_renames(node: Node) -> bool:
    """Whether the node launches nothing, and gives a tensor at the address of its argument, whatever the sizes."""
    if node.op == memory.written:
        return True
    if node.op.name not in (memory.conform.name, "prims.reshape", "prims.permute"):
        return False
    source, result = node.args[0].tensor, node.output.tensor
    if not (source.symbols and result.symbols):
        return False
    if node.op == memory.conform:
        return bool(source.has_strides(result.strides))
    return node.op.name == "prims.permute" or bool(source.is_contiguous)


def _word(node: Node, word: Slot | Dim) -> Value | Dim:
    return (*node.args, *node.outputs)[word.position] if isinstance(word, Slot) else word
