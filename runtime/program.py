"""Generating the Python function that calls a graph's kernels in order."""

from __future__ import annotations

import enum
import keyword
import math
from collections.abc import Sequence

import torch

from sferic.ir.emitter import PythonEmitter
from sferic.ir.graph import Effect, Graph, Node, bindings, users
from sferic.ir.inference import is_untyped
from sferic.ir.raising import has_unknown_results, misses
from sferic.ir.regions import PatternRegion, Region
from sferic.ir.sizes import Size
from sferic.ir.storage import storages
from sferic.ir.types import NoneType, ObjectType
from sferic.ir.values import Argument, Literal, Value, values_in
from sferic.registry.executor import Kernel
from sferic.runtime import Run
from sferic.runtime._torch import PROFILER_IS_ON, profiler_state
from sferic.runtime.conform import conform, count_check, is_recorded_custom_op, result_check
from sferic.runtime.misses import backup_for, default_generators, save_random_state, take_back
from sferic.runtime.remaking import remade_by


class Convention(enum.Enum):
    """How a program is called."""

    OUTERMOST = enum.auto()  # its inputs' strides are guarded, and it raises Miss where it can undo the call
    NESTED = enum.auto()  # by a region of another program
    BOXED = enum.auto()  # nested, with its inputs in one list, which it empties, so each is freed after its last use


def generate(
    graph: Graph, kernels: Sequence[Kernel], convention: Convention, profiled: Run | None = None
) -> tuple[Run, str]:
    """The function and its source. While torch's profiler is on, it passes its calls on to `profiled`."""
    emitter = _ProgramEmitter(graph, convention)
    emitter.write(kernels, profiled)
    return emitter.define("sferic program"), emitter.text


class _ProgramEmitter(PythonEmitter):
    def __init__(self, graph: Graph, convention: Convention) -> None:
        super().__init__(
            conform=conform, take_back=take_back, profiler=profiler_state, save_random_state=save_random_state
        )
        self.graph = graph
        self.convention = convention
        is_outermost = convention is Convention.OUTERMOST
        self.names: dict[Value, str] = {}
        self.shared: set[Value] = set()  # constant tensors that are made once
        self.exact: set[Value] = set(graph.inputs if is_outermost else ())  # known to have their types' strides
        self.bound: set[str] = set()  # the size symbols that have a variable
        self.roots = storages(graph)
        self.inputs = set(graph.inputs)
        self.readers = users(graph)
        self.overwritten = {self.root(value) for node in graph.nodes for value in _written(node)}
        # The outermost program can't tell whether an autograd region's forward has failed before its collectives.
        commits = convention is Convention.NESTED and any(node.effect is Effect.EXTERNAL for node in graph.nodes)
        self.commit = self.commit_point() if is_outermost or commits else 0

    def write(self, kernels: Sequence[Kernel], profiled: Run | None) -> None:
        graph, is_boxed = self.graph, self.convention is Convention.BOXED
        inputs = self.declare(graph.inputs)
        parameters = "inputs" if is_boxed else inputs
        with self.block(f"def run({parameters})"):
            if profiled is not None:
                self.line(f"if profiler.{PROFILER_IS_ON}: return {self.constant(profiled, 'profiled')}({parameters})")
            if is_boxed:
                self.line(f"[{inputs}] = inputs", "inputs.clear()")
            self.line(*self.bind_symbols(graph.inputs))
            steps = self.steps(kernels)
            if undoable := [line for step in steps[: self.commit] for line in step]:
                self.write_undoable(undoable)
            self.line(*(line for step in steps[self.commit :] for line in step))
            self.line(f"return {self.render(graph.outputs)}")

    def steps(self, kernels: Sequence[Kernel]) -> list[list[str]]:
        """For each node, the lines that run it and free what it was the last to read."""
        nodes = self.graph.nodes
        last_read = {value: max(positions, default=-1) for value, positions in self.readers.items()}
        exposed = {self.root(value) for value in self.graph.outputs} | self.overwritten
        steps = []
        for position, (node, kernel) in enumerate(zip(nodes, kernels, strict=True)):
            lines = []
            is_constant = node.op.name == "prims.constant"
            if is_constant and node.output not in exposed:
                self.names[node.output] = self.render(node.args[0])
                self.shared.add(node.output)
                self.exact.add(node.output)
            else:
                lines = self.backup(node) if position < self.commit and self.writes_input(node) else []
                lines += self.copy_constant(node) if is_constant else self.call(node, kernel)
                mentioned = dict.fromkeys(node.inputs + node.outputs)
                dead = [self.names[v] for v in mentioned if last_read[v] <= position and v not in self.shared]
                if dead and position + 1 < len(nodes):
                    lines.append(f"del {', '.join(dead)}")
            steps.append(lines)
        return steps

    def write_undoable(self, lines: Sequence[str]) -> None:
        """The lines before the commit point, where any error is a miss."""
        state = "[]"
        random = [node for node in self.graph.walk() if node.effect is Effect.RANDOM]
        if random:
            defaults = default_generators(value.device for node in random for value in node.outputs if value.is_tensor)
            objects = [value for value in self.graph.inputs if isinstance(value.type, ObjectType)]
            self.line(f"state = save_random_state({self.render((*defaults, *objects))})")
            state = "state"
        if any(map(self.writes_input, self.graph.nodes[: self.commit])):
            self.line("writes = []")
            state += ", writes"
        with self.block("try"):
            self.line(*lines)
        with self.block("except Exception as error"):
            self.line(f"raise take_back(error, {state}) from None")

    def commit_point(self) -> int:
        """The position from which the call can't be undone.

        That is the first outside effect, or the first write to an input after the last node that may miss.
        """
        nodes = self.graph.nodes
        first = next((at for at, node in enumerate(nodes) if node.effect is Effect.EXTERNAL), len(nodes))
        # A custom op with no results often checks its arguments, so its own error is still a miss.
        if first < len(nodes) and is_recorded_custom_op(nodes[first]):
            return first + 1
        last_miss = max(misses(self.graph), default=-1) if self.overwritten & self.inputs else -1
        return next((at for at in range(last_miss + 1, first) if self.writes_input(nodes[at])), first)

    def backup(self, node: Node) -> list[str]:
        """Save what the node will overwrite."""
        arguments = ", ".join(self.kept_for_undo(node, argument) for argument in node.args)
        return [f"writes += {self.constant(backup_for(node), 'backup')}({arguments})"]

    def kept_for_undo(self, node: Node, argument: Argument) -> str:
        """An index that changes later is copied, as undoing the write reads it."""
        if type(argument) is tuple:
            return f"[{', '.join(self.kept_for_undo(node, part) for part in argument)}]"
        is_index = type(argument) is Value and argument.is_tensor and not argument.dtype.is_floating_point
        will_change = is_index and self.root(argument) in self.overwritten and argument not in _written(node)
        return self.render(argument) + ".clone()" * will_change

    def root(self, value: Value) -> Value:
        return self.roots.get(value, value)

    def writes_input(self, node: Node) -> bool:
        return any(self.root(value) in self.inputs for value in _written(node))

    def call(self, node: Node, kernel: Kernel) -> list[str]:
        is_region = isinstance(node.op, Region)
        is_fused = is_region and node.executor not in (None, "torch") and not isinstance(node.op, PatternRegion)
        arguments = [self.conformed(node, at) if is_fused else self.render(arg) for at, arg in enumerate(node.args)]
        if kernel.arguments is not None:
            arguments = [_keyword(name, arguments[position]) for position, name in kernel.arguments]
        line = f"{self.constant(kernel.call, kernel.name)}({', '.join(arguments)})"
        if kernel.returns_tuple and node.outputs and is_untyped(node):
            line = f"{self.constant(count_check(node), 'count')}({line})"
        if node.outputs:
            unpack = is_region or kernel.returns_tuple or len(node.outputs) > 1
            line = (f"[{self.declare(node.outputs)}]" if unpack else self.declare(node.outputs)) + f" = {line}"
        lines = [line, *self.bind_symbols(node.outputs)]
        if has_unknown_results(node, self.graph.assumptions):
            lines += self.check_results(node)
        elif is_fused:
            self.exact.update(node.outputs)
        return lines

    def check_results(self, node: Node) -> list[str]:
        in_full = is_recorded_custom_op(node) or is_untyped(node)
        tensors = tuple(value for value in node.inputs if value.is_tensor)
        lines = []
        for value, at in zip(node.outputs, node.aliases or (None,) * len(node.outputs), strict=True):
            if value.is_tensor and (in_full or self.readers[value]):
                expected: list[Argument] = [value, value.shape]
                if in_full:
                    expected += [value.strides, None if at is None else node.args[at], tensors]
            elif in_full and isinstance(value.type, NoneType):
                expected = [value]
            else:
                continue
            check = self.constant(result_check(node, value), "check")
            lines.append(f"{check}({', '.join(map(self.render, expected))})")
        return lines

    def copy_constant(self, node: Node) -> list[str]:
        """From a tensor that is made once, since a copy from the host would break a CUDA graph."""
        self.exact.add(node.output)
        return [f"{self.declare(node.outputs)} = {self.render(node.args[0])}.clone()"]

    def conformed(self, node: Node, position: int) -> str:
        """A fused kernel has its arguments' strides built in, while torch's ops promise none."""
        argument = node.args[position]
        text = self.render(argument)
        if not isinstance(argument, Value) or not argument.is_tensor or not argument.ndim or argument in self.exact:
            return text
        strides = self.render(argument.strides)
        must_share = position in node.writes and self.root(argument) in self.inputs
        return f"{text} if {text}.stride() == {strides} else conform({text}, {strides}{', True' * must_share})"

    def declare(self, values: Sequence[Value]) -> str:
        for value in values:
            self.names[value] = self.fresh(value.name)
        return ", ".join(self.names[value] for value in values)

    def bind_symbols(self, values: Sequence[Value]) -> list[str]:
        return [
            f"{name} = {self.names[value]}" + ("" if part == "value" else f".{part}({axis})")
            for name, value, part, axis in bindings(values, self.bound)
        ]

    def render(self, argument: Argument) -> str:
        kind = type(argument)
        if kind is Value:
            return self.names[argument]
        if kind is tuple:
            return f"({', '.join(map(self.render, argument))}{',' * (len(argument) == 1)})"
        if kind in (int, bool, Size) or argument is None or (kind is float and math.isfinite(argument)):
            return repr(argument)
        if kind is Literal:
            return self.constant(_tensor_of(argument), "literal")
        return self.constant(argument)


def _tensor_of(literal: Literal) -> torch.Tensor:
    with torch.inference_mode(False):
        return remade_by(literal.to_tensor(), _tensor_of, literal)


def _keyword(name: str | None, text: str) -> str:
    if name is None:
        return text
    return f"{name}={text}" if name.isidentifier() and not keyword.iskeyword(name) else f"**{{{name!r}: {text}}}"


def _written(node: Node) -> list[Value]:
    return values_in(node.args[position] for position in node.writes) if node.writes else []
