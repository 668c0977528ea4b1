"""Write the entry for one boundary."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch
from attrs import frozen

from sferic.ir.boundary import (
    Argument,
    Boundary,
    Call,
    Guard,
    Made,
    Operand,
    Output,
    Source,
    Step,
    Stream,
    Test,
    describe,
    same_value,
)
from sferic.ir.boundary.overlaps import overlap_groups
from sferic.ir.boundary.steps import make_dict, make_list, make_tuple
from sferic.ir.errors import is_interruption
from sferic.ir.graph import bindings
from sferic.ir.private.interpreter import IMPLIED_BY_TENSOR_CHECKER, tensor_checker
from sferic.ir.sizes import Size
from sferic.ir.types import ScalarType, TensorType
from sferic.ir.values import Value
from sferic.runtime.entry.expressions import Expressions
from sferic.runtime.entry.failures import MISSED, Failure, explain_tensors
from sferic.runtime.misses import Miss

EntryCall = Callable[[tuple[Any, ...], dict[str, Any]], Any]


@frozen(eq=False)
class Entry:
    source: str
    code: CodeType
    globals: dict[str, Any]
    streams: tuple[Stream, ...]

    def linked(self, run: Callable[..., Any], program: object) -> EntryCall:
        """`call(args, kwargs)`, which gives the function's result or a `Failure`, and notes `program` in the report."""
        call = FunctionType(self.code, self.globals | {"run": run, "program": program})
        return _restoring(call, self.streams) if self.streams else call


def make_entry(boundary: Boundary, inputs: Sequence[Value], examples: Sequence[Any], report: object) -> Entry:
    """`inputs` are the graph's, and `examples` values that they had in the modes that torch is in now."""
    writer = _Writer(boundary)
    source = writer.write(inputs, examples)
    namespace = writer.globals
    namespace.update(Failure=Failure, Miss=Miss, same=same_value, missed=_missed, report=report)
    namespace.update(raised=functools.partial(_raised, writer.guard_at_line))
    exec(compile(source, "<sferic entry>", "exec"), namespace)
    return Entry(source, namespace.pop("entry").__code__, namespace, boundary.streams)


def _raised(guard_at_line: dict[int, object], error: Exception) -> Failure:
    """A source that is gone counts as a failed guard."""
    if is_interruption(error):
        raise error
    line = error.__traceback__.tb_lineno if error.__traceback__ else 0
    at = min((at for at in guard_at_line if at >= line), default=max(guard_at_line))
    return Failure(guard_at_line[at], at)


def _missed(miss: Miss) -> Failure:
    return Failure(str, MISSED, (str(miss),), miss.error)


def _restoring(call: EntryCall, streams: Sequence[Stream]) -> EntryCall:
    def entry(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        states = [stream.save() for stream in streams]
        result = call(args, kwargs)
        if type(result) is Failure:
            for stream, state in zip(streams, states, strict=True):
                stream.restore(state)
        return result

    return entry


def _as_at_entry(tensor: torch.Tensor, kind: TensorType) -> torch.Tensor:
    """An input may have come to require grad during the call."""
    if tensor.requires_grad == kind.requires_grad:
        return tensor
    if type(tensor) is torch.nn.Parameter:
        return torch.nn.Parameter(tensor.detach(), kind.requires_grad)
    return tensor.detach().requires_grad_(kind.requires_grad)


def _overlaps_are(expected: tuple[tuple[int, ...], ...], written: frozenset[int], whole: bool, *inputs: Any) -> bool:
    if not expected:
        addresses = [tensor.untyped_storage().data_ptr() for tensor in inputs if isinstance(tensor, torch.Tensor)]
        if len(set(addresses)) == len(addresses):
            return True
    return overlap_groups(inputs, written, whole) == expected


class _Writer(Expressions):
    _FIRST_LINE = 3  # of the guards, in the source

    def __init__(self, boundary: Boundary) -> None:
        super().__init__()
        self.boundary = boundary
        self.guard_at_line: dict[int, object] = {}

    def write(self, inputs: Sequence[Value], examples: Sequence[Any]) -> str:
        boundary = self.boundary
        tensors = [
            (source, value.type, example)
            for source, value, example in zip(boundary.inputs, inputs, examples, strict=True)
            if isinstance(value.type, TensorType)
        ]
        guards = self.needed_guards({source for source, _, _ in tensors})
        operands = [operand for step in boundary.steps for operand in step.args] + [boundary.result]
        kept = [*boundary.inputs, *(operand for operand in operands if not isinstance(operand, Output | Made))]
        self.count_uses(guards, kept)
        self.check_signature()
        # The arguments go first, since they are what most often tells variants apart.
        given = [tensor for tensor in tensors if type(tensor[0]) is Argument]
        self.check_tensors(given)
        for guard in guards:
            self.require(self.violation(guard), guard)
        self.check_tensors([tensor for tensor in tensors if type(tensor[0]) is not Argument])
        names = [self.variable(source) for source in kept][: len(inputs)]
        self.check_sizes(inputs, names)
        self.check_aliases(names)
        body = [
            "try:",
            *(f"    {line}" for line in self.lines),
            "except Exception as error:",
            "    return raised(error)",
            "try:",
            f"    outputs = run({', '.join(names)})",
            "except Miss as miss:",
            "    return missed(miss)",
            "report.hits += 1",
            "report.last = program",
            *(f"m{index} = {self.step(step)}" for index, step in enumerate(boundary.steps)),
            f"return {self.operand(boundary.result)}",
        ]
        return "def entry(args, kwargs):\n" + "".join(f"    {line}\n" for line in body)

    def needed_guards(self, tensors: set[Source]) -> list[Guard]:
        """Leave out what the check of the tensors covers."""
        return [
            guard
            for guard in self.boundary.guards
            if not (guard.test is Test.TYPE and guard.source in tensors)
            and not (tensors and type(guard.source) is Call and guard.source.function in IMPLIED_BY_TENSOR_CHECKER)
        ]

    def count_uses(self, guards: Sequence[Guard], kept: Sequence[Any]) -> None:
        seen: set[Source] = set()
        for guard in guards:
            self.count(guard.source, seen)
            if guard.test in (Test.SAME, Test.HAS, Test.LACKS, Test.DISTINCT):
                for other in guard.expected if guard.test is Test.DISTINCT else (guard.expected,):
                    self.count(other, seen)
        for source in kept:
            self.count(source, seen)

    def require(self, violation: str, explanation: object, details: str = "") -> None:
        line = len(self.lines) + self._FIRST_LINE
        self.guard_at_line[line] = explanation if not callable(explanation) else "an input is there"
        if details:
            self.lines.append(f"if {violation}: return Failure({self.constant(explanation)}, {line}, ({details},))")
        else:
            self.lines.append(f"if {violation}: return {self.constant(Failure(explanation, line))}")

    def check_signature(self) -> None:
        count, keywords = self.boundary.positional, self.boundary.keywords
        wanted = f"the call has {count} positional arguments, and the keywords ({', '.join(keywords)})"
        self.require(f"len(args) != {count} or {f'len(kwargs) != {len(keywords)}' if keywords else 'kwargs'}", wanted)
        if keywords:
            self.lines.append(f"[{', '.join(f'k{at}' for at in range(len(keywords)))}] = kwargs")
        # The function may keep a keyword, so a member of a string enum doesn't pass for its value.
        for at, key in enumerate(keywords):
            name = self.constant(key)
            self.require(f"k{at} is not {name}" + f" and not same(k{at}, {name})" * (type(key) is str), wanted)

    def violation(self, guard: Guard) -> str:
        """An expression that is true if the guard fails."""
        test, expected = guard.test, guard.expected
        if test is Test.DISTINCT:
            members = [f"id({self.value(source)})" for source in (guard.source, *expected)]
            return f"len({{{', '.join(members)}}}) != {len(members)}"
        if test is Test.EQUALS and type(expected) is not bool:
            subject, constant = self.variable(guard.source), self.constant(expected)
            return f"{subject} is not {constant} and not same({subject}, {constant})"
        subject = self.value(guard.source)
        if test in (Test.HAS, Test.LACKS):
            return f"{self.key(expected)} {'not in' if test is Test.HAS else 'in'} {subject}"
        if test is Test.TRUTH:
            return f"not {subject}" if expected else subject
        if test is Test.LENGTH:
            return f"len({subject}) != {expected}"
        if test is Test.TYPE:
            return f"type({subject}) is not {self.constant(expected)}"
        return f"{subject} is not {self.value(expected) if test is Test.SAME else self.constant(expected)}"

    def check_tensors(self, tensors: Sequence[tuple[Source, TensorType, Any]]) -> None:
        if not tensors:
            return
        sources, types, examples = zip(*tensors, strict=True)
        shapes = [[size if type(size) is int else None for size in kind.shape] for kind in types]
        strides = [
            [
                stride if type(stride) is int and size != 1 else None
                for size, stride in zip(kind.shape, kind.strides, strict=True)
            ]
            for kind in types
        ]
        names = ", ".join(map(self.variable, sources))
        check = self.constant(tensor_checker(list(map(_as_at_entry, examples, types)), shapes, strides))
        self.require(f"not {check}({names})", functools.partial(explain_tensors, sources, types), names)

    def check_sizes(self, inputs: Sequence[Value], names: Sequence[str]) -> None:
        """Bind each symbol where it first stands, then compare every other place where it does."""
        name_of = dict(zip(inputs, names, strict=True))
        label = {value: describe(source) for value, source in zip(inputs, self.boundary.inputs, strict=True)}
        legend: dict[str, str] = {}
        for symbol, value, part, axis in bindings(inputs, set()):
            path = {"value": "", "size": f".shape[{axis}]", "stride": f".stride()[{axis}]"}[part]
            legend[symbol] = label[value] + path
            self.lines.append(f"{symbol} = {name_of[value]}{path}")
            if part == "value":
                self.require(f"not {-(2**62)} < {symbol} < {2**62}", f"abs({legend[symbol]}) < 2 ** 62")
            if symbol[0] in "su":
                least = 2 if symbol[0] == "s" else 0
                self.require(f"{symbol} < {least}", f"{legend[symbol]} >= {least}")

        def readable(expression: object) -> str:
            return re.sub(r"\b[sun]\d+\b", lambda match: legend.get(match[0], match[0]), str(expression))

        for value, name in name_of.items():
            kind = value.type
            if isinstance(kind, ScalarType) and kind.size is not None and legend.get(str(kind.size)) != label[value]:
                self.require(f"{name} != {kind.size}", f"{label[value]} == {readable(kind.size)}")
            elif isinstance(kind, TensorType):
                strides = [stride if size != 1 else 0 for size, stride in zip(kind.shape, kind.strides, strict=True)]
                for path, dims in ((".shape", kind.shape), (".stride()", strides)):
                    axes = [
                        axis
                        for axis, dim in enumerate(dims)
                        if type(dim) is Size and legend.get(str(dim)) != f"{label[value]}{path}[{axis}]"
                    ]
                    if axes:
                        self.lines.append(f"dims = {name}{path}")
                    for axis in axes:
                        wanted = f"{label[value]}{path}[{axis}] == {readable(dims[axis])}"
                        self.require(f"dims[{axis}] != {dims[axis]}", wanted)
        for condition in self.boundary.conditions:
            self.require(f"not ({condition})", readable(condition))

    def check_aliases(self, names: Sequence[str]) -> None:
        if self.boundary.written and len(names) > 1:
            written = frozenset(self.boundary.written)
            check = functools.partial(_overlaps_are, self.boundary.overlaps, written, self.boundary.tracks_gradients)
            wanted = "the tensors that are written to share memory with the same inputs as before"
            self.require(f"not {self.constant(check)}({', '.join(names)})", wanted)

    def operand(self, operand: Operand) -> str:
        if isinstance(operand, Output):
            return f"outputs[{operand.position}]"
        return f"m{operand.step}" if isinstance(operand, Made) else self.variable(operand)

    def step(self, step: Step) -> str:
        args = list(map(self.operand, step.args))
        if step.function is make_tuple:
            return f"({''.join(f'{arg}, ' for arg in args)})"
        if step.function is make_list:
            return f"[{', '.join(args)}]"
        if step.function is make_dict:
            return f"{{{', '.join(f'{key}: {value}' for key, value in zip(args[::2], args[1::2], strict=True))}}}"
        return f"{self.constant(step.function)}({', '.join(args)})"
