"""The entry of a variant: a generated function that checks the guards, runs the program, then runs the epilogue."""

import functools
import keyword
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch
from attrs import evolve, frozen

from sferic.frontends._torch.state import IMPLIED_BY_TENSOR_CHECKER, kinds_of, tensor_checker
from sferic.frontends.guards.boundary import (
    Boundary,
    EpilogueCall,
    EpilogueResult,
    GraphOutput,
    Guard,
    GuardKind,
    Operand,
    RandomStream,
    make_dict,
    make_list,
    make_tuple,
    overlap_groups,
    same_value,
    spell_condition,
)
from sferic.frontends.guards.failures import (
    Failure,
    Failures,
    explain_size,
    explain_tensors,
    failure_of_error,
    failure_of_miss,
)
from sferic.frontends.guards.outlining import outline
from sferic.frontends.guards.paths import (
    AccessPath,
    Attribute,
    CallArgument,
    CallResult,
    Constant,
    Item,
    describe,
    with_names,
)
from sferic.ir.emitter import PythonEmitter
from sferic.ir.errors import Miss
from sferic.ir.graph import bindings
from sferic.ir.sizes import Dim, Size, symbols_of
from sferic.ir.types import PLAIN_TENSORS, ScalarType, TensorType
from sferic.ir.values import Value

_MOST_SHOWN = 4  # values, in the reason why a condition failed


EntryCall = Callable[[tuple[Any, ...], dict[str, Any]], Any]


@frozen
class TensorCheck:
    """What one `tensor_checker` compares, for another process to make its own. None stands for any size."""

    kinds: tuple[Any, ...]
    shapes: list[list[int | None]]
    strides: list[list[int | None]]

    def checker_for(self, tensors: Sequence[Any]) -> Callable[..., bool] | None:
        """None unless the tensors, and torch's modes, are like those of the recorded call in all but their sizes."""
        is_alike = all(isinstance(tensor, torch.Tensor) for tensor in tensors) and kinds_of(tensors) == self.kinds
        return tensor_checker(tensors, self.shapes, self.strides) if is_alike else None


@frozen(eq=False)
class EntryCode:
    """An entry that has no program yet."""

    code: CodeType
    globals: dict[str, Any]
    streams: tuple[RandomStream, ...]
    tensor_checks: dict[str, TensorCheck]  # by the name of their global

    def linked(self, run: Callable[..., Any], program: object) -> EntryCall:
        """`call(args, kwargs)`, which gives the function's result or a `Failure`, and notes `program` in the report."""
        call = FunctionType(self.code, self.globals | {"run": run, "program": program})
        return _restoring_random_state(call, self.streams) if self.streams else call


def make_entry(boundary: Boundary, inputs: Sequence[Value], examples: Sequence[Any], report: object) -> EntryCode:
    """`inputs` are the graph's, and `examples` their real values. Torch's modes must be those of the recorded call."""
    emitter = _EntryEmitter(boundary)
    emitter.write(inputs, examples)
    emitter.globals.update(Failure=Failure, Miss=Miss, same=same_value, report=report)
    emitter.globals.update(missed=functools.partial(failure_of_miss, boundary.causes))
    emitter.globals.update(raised=functools.partial(failure_of_error, emitter.failures.guard_at_line))
    return EntryCode(emitter.define("sferic entry").__code__, emitter.globals, boundary.streams, emitter.tensor_checks)


def _restoring_random_state(call: EntryCall, streams: Sequence[RandomStream]) -> EntryCall:
    """The entry, made to undo the guards' random draws when it fails."""

    def entry(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        states = [stream.save() for stream in streams]
        result = call(args, kwargs)
        if type(result) is Failure:
            for stream, state in zip(streams, states, strict=True):
                stream.restore(state)
        return result

    return entry


class _PathEmitter(PythonEmitter):
    """Writes access paths as Python. A path that is used twice goes into a variable, so it is evaluated once."""

    def __init__(self) -> None:
        super().__init__()
        self.variables: dict[AccessPath, str] = {}
        self.shared: set[AccessPath] = set()  # the paths that are needed more than once

    def constant(self, value: object, hint: str = "c") -> str:
        return repr(value) if value is None or type(value) is bool else super().constant(value, hint)

    def key(self, key: AccessPath | int | str) -> str:
        if type(key) is str or (type(key) is int and key.bit_length() < 64):
            return repr(key)
        return self.constant(key) if isinstance(key, int | str) else self.value(key)  # an enum's `repr` is no literal

    def count(self, path: Any, seen: set[AccessPath]) -> None:
        """Count one use of a path. All uses are counted before anything is written."""
        if type(path) not in (Attribute, Item, CallResult, CallArgument):
            return
        if path in seen:
            self.shared.add(path)
            return
        seen.add(path)
        if type(path) is CallResult:
            inner: tuple[Any, ...] = path.args
        else:
            inner = (getattr(path, "base", None), getattr(path, "key", None))
        for part in inner:
            self.count(part, seen)

    def value(self, path: AccessPath) -> str:
        """An expression for a path, which the next line must use exactly once."""
        if isinstance(path, Constant):
            return self.constant(path.value)
        return self.variable(path) if path in self.shared or path in self.variables else self._spell(path)

    def variable(self, path: AccessPath) -> str:
        """A name that holds the path's value from here on."""
        if isinstance(path, Constant):
            return self.constant(path.value)
        if path not in self.variables:
            text = self._spell(path)
            name = self.variables[path] = self.fresh("v")
            self.line(f"{name} = {text}")
        return self.variables[path]

    def _spell(self, path: CallArgument | Attribute | Item | CallResult) -> str:
        match path:
            case Item():
                return f"{self.value(path.base)}[{self.key(path.key)}]"
            case Attribute():
                return self._attribute(self.value(path.base), path.name)
            case CallArgument():
                return f"{'args' if isinstance(path.key, int) else 'kwargs'}[{self.key(path.key)}]"
            case CallResult(function, (base, Constant(name))) if function is getattr:
                return self._attribute(self.value(base), name)
        return f"{self.constant(path.function)}({', '.join(map(self.value, path.args))})"

    def _attribute(self, base: str, name: str) -> str:
        is_plain = type(name) is str and name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        return f"{base}.{name}" if is_plain else f"getattr({base}, {self.constant(name)})"


class _EntryEmitter(_PathEmitter):
    def __init__(self, boundary: Boundary) -> None:
        super().__init__()
        self.boundary = boundary
        self.failures = self.globals["failures"] = Failures()
        self.tensor_checks: dict[str, TensorCheck] = {}
        self.guard_lines = range(0)  # the positions of those that `boundary.guards` gave

    def write(self, inputs: Sequence[Value], examples: Sequence[Any]) -> None:
        with self.block("def entry(args, kwargs)"):
            with self.block("try"):
                names = self.check_all(inputs, examples)
            self.line("except Exception as error:", "    return raised(error)")
            flags = [f"{names[at]}.requires_grad" for at in self.boundary.thawed]
            self.line(*(f"{flag} = True" for flag in flags), "try:", f"    outputs = run({', '.join(names)})")
            self.line("except Miss as miss:", *(f"    {flag} = False" for flag in flags), "    return missed(miss)")
            self.line("report.hits += 1", "report.last = program")
            for position, call in enumerate(self.boundary.epilogue):
                self.line(f"m{position} = {self.call(call)}")
            self.line(f"return {self.operand(self.boundary.result)}")
        outline(self, self.guard_lines, self.users_line)

    def users_line(self, position: int) -> int:
        """Of the guard at this position, if it is known. Equal layers have the same."""
        guard = self.failures.guard_at_line[position + 1]
        return guard.where.line if isinstance(guard, Guard) and guard.where else 0

    def check_all(self, inputs: Sequence[Value], examples: Sequence[Any]) -> list[str]:
        """Write the guards, and read all that the program and the epilogue need. Returns the inputs' variables."""
        boundary = self.boundary
        at_entry = [_frozen(value) if at in boundary.thawed else value for at, value in enumerate(inputs)]
        triples = zip(boundary.inputs, at_entry, examples, strict=True)
        tensors = [(path, value.tensor, example) for path, value, example in triples if value.is_tensor]
        guards = self.needed_guards({path for path, _, _ in tensors})
        operands = [operand for call in boundary.epilogue for operand in call.args] + [boundary.result]
        read_later = [operand for operand in operands if not isinstance(operand, GraphOutput | EpilogueResult)]
        kept = [*boundary.inputs, *read_later]
        self.count_uses(guards, kept)
        self.check_signature()
        # The arguments go first, since they are what most often tells variants apart.
        given = [tensor for tensor in tensors if type(tensor[0]) is CallArgument]
        self.check_tensors(given)
        start = len(self.lines)
        for guard in guards:
            self.require(self.violation(guard), guard)
        self.guard_lines = range(start, len(self.lines))
        self.check_tensors([tensor for tensor in tensors if type(tensor[0]) is not CallArgument])
        names = [self.variable(path) for path in kept][: len(inputs)]
        self.check_sizes(inputs, names)
        self.check_aliases(names)
        return names

    def needed_guards(self, tensors: set[AccessPath]) -> list[Guard]:
        """The guards that `check_tensors` does not already imply."""
        return [
            guard
            for guard in self.boundary.guards
            if not (guard.kind is GuardKind.TYPE and guard.path in tensors)
            and not (tensors and type(guard.path) is CallResult and guard.path.function in IMPLIED_BY_TENSOR_CHECKER)
        ]

    def count_uses(self, guards: Sequence[Guard], kept: Sequence[Any]) -> None:
        seen: set[AccessPath] = set()
        for guard in guards:
            self.count(guard.path, seen)
            if guard.kind in (GuardKind.SAME, GuardKind.HAS, GuardKind.LACKS, GuardKind.DISTINCT):
                for other in guard.expected if guard.kind is GuardKind.DISTINCT else (guard.expected,):
                    self.count(other, seen)
        for path in kept:
            self.count(path, seen)

    def require(self, violation: str, explanation: object, details: str = "") -> None:
        """Write a guard that fails if `violation` is true. A callable `explanation` is given the `details`."""
        line, known = len(self.lines) + 1, self.failures.guard_at_line
        known += [None] * (line - len(known)) + ["an input is there" if details else explanation]
        failure = f"Failure({self.constant(explanation)}, {line}, ({details},))" if details else f"failures[{line}]"
        self.line(f"if {violation}: return {failure}")

    def check_signature(self) -> None:
        count, keywords = self.boundary.positional, self.boundary.keywords
        wanted = f"the call has {count} positional arguments, and the keywords ({', '.join(keywords)})"
        self.require(f"len(args) != {count} or {f'len(kwargs) != {len(keywords)}' if keywords else 'kwargs'}", wanted)
        if keywords:
            self.line(f"[{', '.join(f'k{at}' for at in range(len(keywords)))}] = kwargs")
        # The function may store a keyword's name, so a string enum's member must not match its plain value.
        for at, key in enumerate(keywords):
            name = self.constant(key)
            self.require(f"k{at} is not {name}" + f" and not same(k{at}, {name})" * (type(key) is str), wanted)

    def violation(self, guard: Guard) -> str:
        """An expression that is true if the guard fails."""
        kind, expected = guard.kind, guard.expected
        if kind is GuardKind.DISTINCT:
            members = [f"id({self.value(path)})" for path in (guard.path, *expected)]
            return f"len({{{', '.join(members)}}}) != {len(members)}"
        if kind is GuardKind.EQUALS and type(expected) is not bool:
            subject, constant = self.variable(guard.path), self.constant(expected)
            return f"{subject} is not {constant} and not same({subject}, {constant})"
        subject = self.value(guard.path)
        if kind in (GuardKind.HAS, GuardKind.LACKS):
            return f"{self.key(expected)} {'not in' if kind is GuardKind.HAS else 'in'} {subject}"
        if kind is GuardKind.TRUTH:
            return f"not {subject}" if expected else subject
        if kind is GuardKind.LENGTH:
            return f"len({subject}) != {expected}"
        if kind is GuardKind.TYPE:
            return f"type({subject}) is not {self.constant(expected)}"
        return f"{subject} is not {self.value(expected) if kind is GuardKind.SAME else self.constant(expected)}"

    def check_tensors(self, tensors: Sequence[tuple[AccessPath, TensorType, Any]]) -> None:
        if not tensors:
            return
        paths, types, examples = zip(*tensors, strict=True)
        shapes = [[size if type(size) is int else None for size in kind.shape] for kind in types]
        layouts = (zip(kind.shape, kind.strides, strict=True) for kind in types)
        strides = [[step if type(step) is int and size != 1 else None for size, step in axes] for axes in layouts]
        names = ", ".join(map(self.variable, paths))
        at_entry = list(map(_as_at_entry, examples, types))
        check = self.constant(tensor_checker(at_entry, shapes, strides))
        self.tensor_checks[check] = TensorCheck(kinds_of(at_entry), shapes, strides)
        self.require(
            f"not {check}({names})", functools.partial(explain_tensors, paths, types, self.boundary.causes), names
        )

    def check_sizes(self, inputs: Sequence[Value], names: Sequence[str]) -> None:
        """Read each symbol from the first size or stride that has it, then check all the others against it."""
        name_of = dict(zip(inputs, names, strict=True))
        label = {value: describe(path) for value, path in zip(inputs, self.boundary.inputs, strict=True)}
        legend: dict[str, str] = {}
        for symbol, value, part, axis in bindings(inputs, set()):
            suffix = {"value": "", "size": f".shape[{axis}]", "stride": f".stride()[{axis}]"}[part]
            legend[symbol] = label[value] + suffix
            self.line(f"{symbol} = {name_of[value]}{suffix}")
            if part == "value":
                self.require(f"not {-(2**62)} < {symbol} < {2**62}", f"abs({legend[symbol]}) < 2 ** 62")
            if symbol[0] in "su":
                least = 2 if symbol[0] == "s" else 0
                cause = "Sizes 0 and 1 get variants of their own" if least else None
                self.require_size(
                    f"{symbol} < {least}", f"{legend[symbol]} >= {least}", {symbol: legend[symbol]}, cause
                )

        def require_equal(found: str, place: str, size: Dim) -> None:
            wanted = f"{place} == {with_names(size, legend)}"
            self.require_size(f"{found} != {size}", wanted, {found: place}, self.boundary.causes.get(place))

        for value, name in name_of.items():
            kind = value.type
            if isinstance(kind, ScalarType) and kind.size is not None and legend.get(str(kind.size)) != label[value]:
                require_equal(name, label[value], kind.size)
            elif isinstance(kind, TensorType):
                strides = [stride if size != 1 else 0 for size, stride in zip(kind.shape, kind.strides, strict=True)]
                for suffix, dims in ((".shape", kind.shape), (".stride()", strides)):
                    symbolic = [axis for axis, dim in enumerate(dims) if type(dim) is Size]
                    axes = [at for at in symbolic if legend.get(str(dims[at])) != f"{label[value]}{suffix}[{at}]"]
                    if axes:
                        self.line(f"dims = {name}{suffix}")
                    for axis in axes:
                        require_equal(f"dims[{axis}]", f"{label[value]}{suffix}[{axis}]", dims[axis])
        for condition in self.boundary.conditions:
            shown = {symbol: legend[symbol] for symbol in sorted(symbols_of(condition.size))[:_MOST_SHOWN]}
            cause = self.boundary.causes.get(condition)
            self.require_size(f"not ({condition})", spell_condition(condition, legend), shown, cause)

    def require_size(self, violation: str, wanted: str, shown: Mapping[str, str], cause: str | None) -> None:
        """`shown` has the expressions whose values the failure reports, each with its name in the user's terms."""
        self.require(violation, functools.partial(explain_size, wanted, [*shown.values()], cause), ", ".join(shown))

    def check_aliases(self, names: Sequence[str]) -> None:
        if self.boundary.written and len(names) > 1:
            written = frozenset(self.boundary.written)
            check = functools.partial(_overlaps_are, self.boundary.overlaps, written, self.boundary.tracks_gradients)
            wanted = "the tensors that are written to share memory with the same inputs as before"
            self.require(f"not {self.constant(check)}({', '.join(names)})", wanted)

    def operand(self, operand: Operand) -> str:
        if isinstance(operand, GraphOutput):
            return f"outputs[{operand.position}]"
        return f"m{operand.position}" if isinstance(operand, EpilogueResult) else self.variable(operand)

    def call(self, call: EpilogueCall) -> str:
        args = list(map(self.operand, call.args))
        if call.function is make_tuple:
            return f"({''.join(f'{arg}, ' for arg in args)})"
        if call.function is make_list:
            return f"[{', '.join(args)}]"
        if call.function is make_dict:
            return f"{{{', '.join(f'{key}: {value}' for key, value in zip(args[::2], args[1::2], strict=True))}}}"
        return f"{self.constant(call.function)}({', '.join(args)})"


def _frozen(value: Value) -> Value:
    return Value(value.name, evolve(value.tensor, requires_grad=False))


def _as_at_entry(tensor: torch.Tensor, kind: TensorType) -> torch.Tensor:
    """The example with the `requires_grad` that it had when the call began, since the call may have set it."""
    if tensor.requires_grad == kind.requires_grad:
        return tensor
    if type(tensor) is torch.nn.Parameter:
        return torch.nn.Parameter(tensor.detach(), kind.requires_grad)
    return tensor.detach().requires_grad_(kind.requires_grad)


def _overlaps_are(expected: tuple[tuple[int, ...], ...], written: frozenset[int], whole: bool, *inputs: Any) -> bool:
    if not expected:
        addresses = [tensor.untyped_storage().data_ptr() for tensor in inputs if type(tensor) in PLAIN_TENSORS]
        if len(set(addresses)) == len(addresses):
            return True
    return overlap_groups(inputs, written, whole) == expected
