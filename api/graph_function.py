"""Calling a `Graph` that was built by hand or parsed."""

import functools
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from attrs import evolve

from sferic import pickling
from sferic.frontends._torch.compiler import call_without_dynamo, dynamo_frame_callback, is_eager_forced
from sferic.frontends._torch.state import READ_BY_PASSES
from sferic.ir import parse, sizes, traits
from sferic.ir._torch import missing_names, skip_dynamo, why_unusable
from sferic.ir.errors import Miss, SfericError
from sferic.ir.graph import Graph
from sferic.ir.inference import as_output
from sferic.ir.reference import Environment, evaluate
from sferic.ir.regions import Region
from sferic.ir.rewriting import check_assumptions, inline, replace_inputs, rewrite, specialize
from sferic.ir.types import ScalarType, TensorType, format_type
from sferic.ir.values import Value
from sferic.ir.verifier import require_types, unproven_type, verify
from sferic.options import Options, is_disabled
from sferic.pipeline import Program
from sferic.report import SEALED, FallbackEvent, Report, TraceEvent
from sferic.runtime import cache
from sferic.runtime.conform import conform
from sferic.stored import programs


class GraphFunction:
    """Takes the graph's inputs by position, and gives its output, or a tuple if it has several."""

    def __init__(self, graph: Graph, options: Options) -> None:
        self.graph = verify(graph)
        self._flat = require_types(_inline_regions(graph))
        self._why_unproven = functools.lru_cache(maxsize=1024)(functools.partial(_why_unproven, self._flat))
        self.options = options
        self.__name__ = graph.name
        self.__sferic__ = Report(graph.name, options)
        self._writes = any(node.writes for node in self._flat.nodes)
        self._overlapping = [at for at, v in enumerate(graph.inputs) if v.is_tensor and v.tensor.overlaps_itself]
        self._programs: dict[Hashable, Program] = {}
        self._lock = threading.Lock()
        self._is_disabled = is_disabled()

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduce(str(self.graph), self.options)  # printed IR loads in every release; its classes may move

    @skip_dynamo
    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or (not missing_names and dynamo_frame_callback()):
            return call_without_dynamo(self, args, {})
        environment = self._bind_inputs(args)
        tracked = tuple(isinstance(arg, torch.Tensor) and arg.requires_grad and torch.is_grad_enabled() for arg in args)
        laid_out = [
            conform(arg, environment.read(value.strides)) if value.is_tensor else arg
            for value, arg in zip(self.graph.inputs, args, strict=True)
        ]
        reason = why_unusable() or self._why_unproven(tuple(environment.symbols.items()))
        if any(args[at] is not laid_out[at] for at in self._overlapping):
            reason = "an input's elements are distinct, but its type's strides have them share memory"
        elif self._writes and not reason:
            reason = _why_unsafe_to_write(args, laid_out, tracked)
        if self._is_disabled or is_eager_forced():
            outputs = evaluate(self.graph, *args)
        elif reason:
            outputs = self._fall_back(reason, args)
        elif (program := self._program(environment.symbols, tracked)) is None:
            outputs = self._fall_back(SEALED, args)
        else:
            try:
                outputs = program.run(*laid_out)
                self.__sferic__.record_hit()
            except Miss as miss:
                outputs = self._fall_back(str(miss), args)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _bind_inputs(self, args: Sequence[Any]) -> Environment:
        graph = self.graph
        if len(args) != len(graph.inputs):
            names = ", ".join(map(str, graph.inputs))
            raise SfericError(f"{graph.name} takes {len(graph.inputs)} inputs ({names}), not {len(args)}")
        for value, arg in zip(graph.inputs, args, strict=True):
            if not _is_of_kind(value, arg):
                raise _wrong_input(graph, value, arg)
        environment = Environment()
        environment.bind(graph.inputs, args)
        for value, arg in zip(graph.inputs, args, strict=True):
            if value.is_tensor and environment.read(value.shape) != arg.shape:
                raise _wrong_input(graph, value, arg, f", where {environment.symbols}" if environment.symbols else "")
            size = value.type.size if isinstance(value.type, ScalarType) else None
            if size is not None and environment.read(size) != arg:
                raise SfericError(f"{graph.name}: {value} must be {environment.read(size)}, not {arg}")
        for fact in graph.assumptions:
            if sizes.symbols_of(fact.size) <= environment.symbols.keys() and not fact.holds(environment.symbols):
                raise SfericError(f"{graph.name} assumes {fact}, but {environment.symbols}")
        return environment

    def _program(self, symbols: dict[str, int], tracked: tuple[bool, ...]) -> Program | None:
        small = {name: size for name, size in symbols.items() if name[0] == "s" and size < 2}
        autocast = tuple(device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device))
        key = tuple(small.items()), tracked, autocast, *[getter() for getter in READ_BY_PASSES]
        report = self.__sferic__
        with self._lock:
            if key not in self._programs:
                if report.is_sealed and (self._programs or not report.saved):
                    return None
                graph = _with_requires_grad(check_assumptions(specialize(self._flat, small)), tracked)
                with cache.providing(report.saved.file.binaries if report.saved else {}):
                    self._programs[key] = programs.build(graph, self.options, (), None, autocast)
                reason = "the first call" if not report.events else "sizes of 0 or 1, gradients or a switch changed"
                report.events.append((report.calls + 1, TraceEvent(reason, program=self._programs[key])))
        report.last = self._programs[key]
        return report.last

    def _fall_back(self, reason: str, args: Sequence[Any]) -> Any:
        if self.options.strict:
            raise SfericError(f"{self.graph.name}: {reason}")
        event = FallbackEvent(reason, remedy="It runs op by op", verdict="")
        return self.__sferic__.run_fallback(functools.partial(evaluate, self.graph, *args), event)


@pickling.recompile.register(str)
def _from_printed_ir(text: str, options: Options) -> GraphFunction:
    return GraphFunction(parse(text), options)


def _why_unproven(graph: Graph, symbols: tuple[tuple[str, int], ...]) -> str | None:
    """No real run stands behind this graph's types, so they are checked for each set of sizes that it meets."""
    if any(size < 0 and name[0] in "su" for name, size in symbols):
        return f"a size is negative in {dict(symbols)}"
    return unproven_type(specialize(graph, dict(symbols)))


def _is_strided(arg: Any) -> bool:
    return type(arg) in (torch.Tensor, torch.nn.Parameter) and arg.layout is torch.strided and not arg.is_nested


def _is_of_kind(value: Value, arg: Any) -> bool:
    kind = value.type
    if isinstance(kind, TensorType):
        plain = _is_strided(arg) and not (arg.is_neg() or arg.is_conj())
        return plain and (arg.dtype, arg.device, arg.ndim) == (kind.dtype, kind.device, kind.ndim)
    return not isinstance(kind, ScalarType) or type(arg) is kind.kind or (kind.kind is float and type(arg) is int)


def _wrong_input(graph: Graph, value: Value, arg: Any, detail: str = "") -> SfericError:
    given = f"a {type(arg).__name__}"
    if _is_strided(arg):
        given = format_type(TensorType.dense(arg.dtype, arg.shape, arg.device))
    return SfericError(f"{graph.name}: {value} must be {format_type(value.type)}{detail}, not {given}")


def _why_unsafe_to_write(args: Sequence[Any], laid_out: Sequence[Any], tracked: Sequence[bool]) -> str | None:
    """In-place writes were planned for separate inputs with the strides of their types, and without gradients."""
    if any(arg is not copy for arg, copy in zip(args, laid_out, strict=True)):
        return "the graph writes in place, and an input has other strides than its type"
    addresses = [arg.untyped_storage().data_ptr() for arg in args if isinstance(arg, torch.Tensor) and arg.numel()]
    if len(set(addresses)) < len(addresses):
        return "the graph writes in place, and two inputs share memory"
    return "the graph writes in place, and an input needs gradients" if any(tracked) else None


def _with_requires_grad(graph: Graph, tracked: Sequence[bool]) -> Graph:
    """The graph with its claims removed, and with `requires_grad` on just the tracked inputs and what they feed."""
    retyped = {
        value: evolve(value, type=evolve(value.tensor, requires_grad=flag))
        for value, flag in zip(graph.inputs, tracked, strict=True)
        if value.is_tensor
    }
    nodes = []
    for node in graph.nodes:
        node = replace_inputs(node, retyped)
        flows = node.op not in traits.stops_gradient and any(value.requires_grad for value in node.inputs)
        retyped.update({value: Value(value.name, as_output(value.type, flows)) for value in node.outputs})
        nodes.append(evolve(node, outputs=tuple(retyped[value] for value in node.outputs), executor=None))
    inputs, outputs = (tuple(retyped.get(v, v) for v in values) for values in (graph.inputs, graph.outputs))
    return Graph(graph.name, inputs, tuple(nodes), outputs, graph.assumptions)


def _inline_regions(graph: Graph) -> Graph:
    return rewrite(graph, lambda n: inline(_inline_regions(n.op.graph), n.args) if isinstance(n.op, Region) else None)
