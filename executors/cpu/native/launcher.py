"""Writes the Python function that allocates a plan's outputs and makes its one C call."""

import ctypes
import functools
import struct
import weakref
import zlib
from array import array
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from attrs import frozen

from sferic.executors.cpu.native import loader
from sferic.executors.cpu.native.compiler import TranslationUnit, constant
from sferic.executors.cpu.native.loader import address
from sferic.executors.cpu.native.memory import POOLED_BYTES, pool
from sferic.executors.cpu.native.plan import (
    THREADS,
    ArenaLocation,
    ArenaSlot,
    Lowering,
    PlannedCall,
    RunPlan,
    Scratch,
    plan,
)
from sferic.executors.cpu.native.teams import Role
from sferic.ir.emitter import PythonEmitter
from sferic.ir.errors import reraise_interruption
from sferic.ir.graph import Node, bindings
from sferic.ir.sizes import Dim, Size
from sferic.ir.types import ScalarType
from sferic.ir.values import Literal, Value
from sferic.registry.executor import Kernel
from sferic.runtime import threads
from sferic.runtime._torch import empty_strided
from sferic.runtime.remaking import remade_by

_Pointee = TranslationUnit | Literal  # C is given its address, which differs between processes
_Addends = tuple[str, str, int | _Pointee]  # two Python expressions and a constant, whose sum is an argument

_RUNNER = TranslationUnit((Path(__file__).parent / "runner.c").read_text(), ("-O1",))
_ERRORS = {constant("abi.h", "INDEX_OUT_OF_RANGE"): lambda: IndexError("index out of range")}
_ZERO = "0"


def build(nodes: Sequence[Node], lower: Lowering) -> list[Kernel | Exception]:
    """A kernel for each node, or the reason why there is none. All the C is built at once."""
    threads.warn_if_lost()
    plans = [_plan_or_error(node, lower) for node in nodes]
    loaded = loader.load([unit for planned in plans if isinstance(planned, RunPlan) for unit in _units(planned)])
    errors = {unit: found for unit, found in loaded.items() if isinstance(found, Exception)}
    functions = {unit: found for unit, found in loaded.items() if not isinstance(found, Exception)}

    def kernel(planned: RunPlan) -> Kernel | Exception:
        for unit in _units(planned):
            if unit in errors:
                return errors[unit]
        calls = [step.call for step in planned.steps]
        name = calls[0].name if len(calls) == 1 else f"run_of_{len(calls)}"
        source = "\n".join(dict.fromkeys(call.source for call in calls))
        code = _LauncherWriter(planned).finish()
        return Kernel(code.linked(functions), name, source, binaries=functools.partial(loader.binaries, code.units))

    return [kernel(planned) if isinstance(planned, RunPlan) else planned for planned in plans]


def _plan_or_error(node: Node, lower: Lowering) -> RunPlan | Exception:
    try:
        return plan(node, lower)
    except Exception as error:  # the registry reports it, and offers the node to the next executor
        reraise_interruption(error)
        return error


def _units(plan: RunPlan) -> list[TranslationUnit]:
    units = [unit for step in plan.steps for unit in step.call.units]
    return [*units, _RUNNER] if len(plan.steps) > 1 else units


@frozen(eq=False)
class _LauncherCode:
    """A launcher with no address in it, which any process can link."""

    code: CodeType
    globals: dict[str, Any]
    units: tuple[TranslationUnit, ...]
    called: TranslationUnit
    layout: str  # of its arguments, for `struct`
    table: bytes  # of runner.c, compressed
    pointees: dict[str | int, _Pointee]  # by the global, or the place in the table, that takes the address
    uses_pool: bool

    def linked(self, functions: Mapping[TranslationUnit, Any]) -> Callable[..., tuple[Any, ...]]:
        """A function of the plan's parameters, whose tensors must have their types' strides."""
        table, kept = array("q", zlib.decompress(self.table)), list[object]()
        names = self.globals | {"empty": empty_strided, "pool": pool, "epoch_ends": pool.epoch_ends, "errors": _ERRORS}
        names |= {"threads": threads, "pack": struct.Struct(self.layout).pack, "kernel": functions[self.called]}
        names |= {"table": table.buffer_info()[0], "kept": (table, kept)}
        addresses = {unit: address(functions[unit]) for unit in self.units}
        for place, pointee in self.pointees.items():
            if isinstance(pointee, Literal):
                kept.append(data := ctypes.create_string_buffer(pointee.data))
            found = ctypes.addressof(data) if isinstance(pointee, Literal) else addresses[pointee]
            (table if isinstance(place, int) else names)[place] = found  # type: ignore[index]
        launch = FunctionType(self.code, names)
        if self.uses_pool:
            weakref.finalize(launch, pool.release).atexit = False
        return remade_by(launch, _linked_again, self)


def _linked_again(code: _LauncherCode) -> Any:
    threads.warn_if_lost()
    return code.linked(loader.load_built(code.units))


class _LauncherWriter:
    """No name of the user's reaches the text: values are numbered, and objects are passed as globals."""

    def __init__(self, plan: RunPlan) -> None:
        self.plan = plan
        self.names = {value: f"a{at}" for at, value in enumerate(plan.parameters) if type(value) is Value}
        self.floats = {name for value, name in self.names.items() if value.type == ScalarType(float)}
        self.starts: dict[ArenaSlot, str] = {}
        self.table = array("q")
        self.pointees: dict[str | int, _Pointee] = {}
        self.code = PythonEmitter()
        self.has_arena = self.uses_pool = bool(plan.layout.fixed_bytes or plan.layout.slots)
        self.has_threads = self.has_arena or any(step.call.threaded for step in plan.steps)

    def finish(self) -> _LauncherCode:
        with self.code.block(f"def launch({', '.join(f'a{at}' for at in range(len(self.plan.parameters)))})"):
            self._write_body()
        names, units = dict(self.code.globals), tuple(dict.fromkeys(_units(self.plan)))
        code = self.code.define("sferic cpu launcher", _compiled).__code__
        table, shared = zlib.compress(self.table, 1), dict[_Pointee, _Pointee]()
        pointees = {place: shared.setdefault(pointee, pointee) for place, pointee in self.pointees.items()}
        return _LauncherCode(code, names, units, self.called, self.layout, table, pointees, self.uses_pool)

    def _write_body(self) -> None:
        plan, line = self.plan, self.code.line
        line("if next(epoch_ends): pool.age()")
        self._bind_symbols()
        if self.has_threads:
            line(f"{THREADS} = threads.count()")
        for root in plan.returned:
            self._allocate(root)
        if self.has_arena:
            self._borrow_arena()
        self._call(*(self._for_kernel(plan.steps[0]) if len(plan.steps) == 1 else self._for_runner()))
        if self.has_arena:
            line("pool.give_back(arena)")
        line("if status: raise errors[status]()")
        line(f"return ({''.join(f'{self._result(value)}, ' for value in plan.outputs)})")

    def _bind_symbols(self) -> None:
        given = {size.text: at for at, size in enumerate(self.plan.parameters) if type(size) is Size and size.is_symbol}
        self.code.line(*(f"{symbol} = a{at}" for symbol, at in given.items()))
        for symbol, value, part, axis in bindings(self.names, set(given)):
            self.code.line(f"{symbol} = {self.names[value]}" + ("" if part == "value" else f".{part}({axis})"))

    def _allocate(self, root: Value) -> None:
        name = self.names[root] = f"r{len(self.names)}"
        dtype, size = str(root.dtype).removeprefix("torch."), root.tensor.byte_span
        self.code.globals[dtype] = root.dtype
        plain = f"empty({root.shape}, {root.strides}, {dtype})"
        pooled = f"pool.tensor({root.shape}, {root.strides}, {dtype}, {size})"
        if not root.tensor.is_dense or (isinstance(size, int) and size < POOLED_BYTES):
            self.code.line(f"{name} = {plain}")
        else:
            unless_small = "" if isinstance(size, int) else f"{plain} if {size} < {POOLED_BYTES} else "
            self.code.line(f"{name} = {unless_small}{pooled}")
            self.uses_pool = True

    def _borrow_arena(self) -> None:
        end = str(self.plan.layout.fixed_bytes)
        for number, slot in enumerate(self.plan.layout.slots):
            self.starts[slot] = end
            self.code.line(f"end{number} = {end} + {slot.size_expression}")
            end = f"end{number}"
        self.code.line(f"arena = pool.borrow({end})", "base = arena.address")

    def _call(self, unit: TranslationUnit, words: list[str]) -> None:
        """One bytes object is the quickest argument that ctypes takes."""
        self.called, self.layout = unit, "".join("d" if word in self.floats else "q" for word in words)
        self.code.line(f"status = kernel(pack({', '.join(words)}))")

    def _for_kernel(self, step: PlannedCall) -> tuple[TranslationUnit, list[str]]:
        sums = [" + ".join(self._text(term) for term in terms if term not in (_ZERO, 0)) for terms in self._terms(step)]
        return step.call.unit, [text or _ZERO for text in sums]

    def _text(self, term: str | int | _Pointee) -> str:
        if isinstance(term, str | int):
            return str(term)
        self.pointees[name := f"address{len(self.pointees)}"] = term
        return name

    def _for_runner(self) -> tuple[TranslationUnit, list[str]]:
        """Each distinct expression is computed once, and the table of runner.c says where it goes."""
        positions = {_ZERO: 0, "table": 1, THREADS.text if self.has_threads else "1": 2}
        for step in self.plan.steps:
            arguments = self._terms(step)
            excess = positions.setdefault(str(step.call.excess) if step.role else _ZERO, len(positions))
            self._append(step.call.unit, step.role, excess, len(arguments))
            for first, second, offset in arguments:
                self._append(*(positions.setdefault(term, len(positions)) for term in (first, second)), offset)
        self._append(0, Role.OUTSIDE, 0, 0)
        return _RUNNER, list(positions)

    def _append(self, *words: int | _Pointee) -> None:
        for word in words:
            if not isinstance(word, int):
                self.pointees[len(self.table)] = word
            self.table.append(word if isinstance(word, int) else 0)

    def _terms(self, step: PlannedCall) -> list[_Addends]:
        found: list[_Addends] = [(THREADS.text if step.call.threaded else _ZERO, _ZERO, 0)]
        for position, argument in enumerate(step.call.arguments):
            if type(argument) is Scratch:
                found.append(self._in_arena(step.scratch[position], 0))
            elif type(argument) is Value:
                found.append(self._pointer(argument) if argument.is_tensor else (self.names[argument], _ZERO, 0))
            elif isinstance(argument, _Pointee):
                found.append((_ZERO, _ZERO, argument))
            else:
                found.append(_plus(_ZERO, _bits(argument)))
        return found

    def _pointer(self, value: Value) -> _Addends:
        placement = self.plan.placements[value]
        offset = placement.offset * value.dtype.itemsize
        if placement.root in self.plan.locations:
            return self._in_arena(self.plan.locations[placement.root], offset)
        return _plus(f"{self.names[placement.root]}.data_ptr()", offset)

    def _in_arena(self, location: ArenaLocation, offset: Dim) -> _Addends:
        if isinstance(location, ArenaSlot):
            return _plus(f"base + {self.starts[location]}", offset)
        return _plus("base", offset + location)

    def _result(self, value: Value) -> str:
        placement = self.plan.placements[value]
        root = self.names[placement.root]
        is_whole = value.shape == placement.root.shape and placement.offset == 0
        if is_whole and placement.root.tensor.has_strides(placement.strides):
            return root
        return f"{root}.as_strided({value.shape}, {placement.strides}, {root}.storage_offset() + {placement.offset})"


def _bits(number: Any) -> Dim:
    bits: Dim = struct.unpack("q", struct.pack("d", number))[0] if type(number) is float else number
    return bits


def _plus(expression: str, offset: Dim) -> _Addends:
    return (expression, _ZERO, int(offset)) if isinstance(offset, int) else (expression, str(offset), 0)


@functools.lru_cache(maxsize=256)
def _compiled(text: str, title: str) -> CodeType:
    """Kept out of `linecache`, which would grow with each launcher."""
    return compile(text, f"<{title}>", "exec")
