"""Writes the Python function that allocates a plan's outputs and makes its one C call."""

import ctypes
import functools
import os
import struct
from array import array
from collections.abc import Callable, Mapping
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from sferic.executors.cpu.native.arena import THREADS, Slot, Spot
from sferic.executors.cpu.native.memory import POOLED_BYTES, shared_memory
from sferic.executors.cpu.native.places import span
from sferic.executors.cpu.native.plan import Plan, Step
from sferic.executors.cpu.native.routine import Scratch
from sferic.executors.cpu.native.toolchain import Function, address
from sferic.executors.cpu.native.units import Unit
from sferic.ir.graph import bindings
from sferic.ir.private.storages import empty_strided
from sferic.ir.sizes import Dim, Size
from sferic.ir.types import ScalarType
from sferic.ir.values import Literal, Value

Launch = Callable[..., tuple[Any, ...]]
Terms = tuple[str, str, int]  # two Python expressions and a constant, whose sum is an argument

_RUNNER = Unit((Path(__file__).parent / "runner.c").read_text(), ("-O1",))
_ERRORS: dict[int, Callable[[], Exception]] = {  # as in abi.h
    1: lambda: IndexError("index out of range"),
    2: lambda: RuntimeError("ZeroDivisionError"),
}
_ZERO = "0"

# The child of a fork would wait for ever for OpenMP's threads, which it lacks.
_threads: list[Callable[[], int]] = [torch.get_num_threads]


def _use_one_thread() -> None:
    _threads[0] = lambda: 1


@functools.cache
def _watch_for_forks() -> None:
    """Called once there is a kernel: a child that was forked before any could have run keeps its threads."""
    os.register_at_fork(after_in_child=_use_one_thread)


def units_of(plan: Plan) -> list[Unit]:
    units = [unit for step in plan.steps for unit in step.routine.units]
    return [*units, _RUNNER] if len(plan.steps) > 1 else units


def launcher(plan: Plan, functions: Mapping[Unit, Function]) -> Launch:
    """A function of the plan's parameters, whose tensors must have their types' strides."""
    _watch_for_forks()
    return _Writer(plan, functions).finish()


class _Writer:
    """No name of the user's reaches the text: values are numbered, and objects are passed through `scope`."""

    def __init__(self, plan: Plan, functions: Mapping[Unit, Function]) -> None:
        self.plan, self.functions = plan, functions
        self.lines: list[str] = []
        self.names = {value: f"a{at}" for at, value in enumerate(plan.parameters) if type(value) is Value}
        self.floats = {name for value, name in self.names.items() if value.type == ScalarType(float)}
        self.starts: dict[Slot, str] = {}
        self.kept: list[object] = []  # what C is given the address of
        self.scope: dict[str, Any] = {"empty": empty_strided, "memory": shared_memory(), "errors": _ERRORS}
        self.scope |= {"threads": _threads, "kept": self.kept}

    def finish(self) -> Launch:
        plan = self.plan
        has_arena = bool(plan.layout.fixed_bytes or plan.layout.slots)
        self._bind_symbols()
        if has_arena or any(step.routine.threaded for step in plan.steps):
            self.lines.append(f"{THREADS} = threads[0]()")
        for root in plan.returned:
            self._allocate(root)
        if has_arena:
            self._borrow_arena()
        self._call(*(self._for_kernel(plan.steps[0]) if len(plan.steps) == 1 else self._for_runner()))
        if has_arena:
            self.lines.append("memory.give_back(arena)")
        self.lines.append("if status: raise errors[status]()")
        self.lines.append(f"return ({''.join(f'{self._result(value)}, ' for value in plan.outputs)})")
        parameters = ", ".join(f"a{at}" for at in range(len(plan.parameters)))
        exec(_compiled("\n    ".join([f"def launch({parameters}):", *self.lines])), self.scope)
        launch: Launch = self.scope.pop("launch")  # popped, so that no cycle keeps the memory alive
        return launch

    def _bind_symbols(self) -> None:
        given = {size.text: at for at, size in enumerate(self.plan.parameters) if type(size) is Size and size.is_symbol}
        self.lines += [f"{symbol} = a{at}" for symbol, at in given.items()]
        for symbol, value, part, axis in bindings(self.names, set(given)):
            self.lines.append(f"{symbol} = {self.names[value]}" + ("" if part == "value" else f".{part}({axis})"))

    def _allocate(self, root: Value) -> None:
        name = self.names[root] = f"r{len(self.names)}"
        dtype, size = str(root.dtype).removeprefix("torch."), span(root.tensor)
        self.scope[dtype] = root.dtype
        plain = f"empty({root.shape}, {root.strides}, {dtype})"
        pooled = f"memory.tensor({root.shape}, {root.strides}, {dtype}, {size})"
        if not root.tensor.is_dense:
            self.lines.append(f"{name} = {plain}")
        elif isinstance(size, int):
            self.lines.append(f"{name} = {plain if size < POOLED_BYTES else pooled}")
        else:
            self.lines.append(f"{name} = {plain} if {size} < {POOLED_BYTES} else {pooled}")

    def _borrow_arena(self) -> None:
        end = str(self.plan.layout.fixed_bytes)
        for number, slot in enumerate(self.plan.layout.slots):
            self.starts[slot] = end
            self.lines.append(f"end{number} = {end} + {slot.size_expression}")
            end = f"end{number}"
        self.lines += [f"arena = memory.borrow({end})", "base = arena.address"]

    def _call(self, unit: Unit, words: list[str]) -> None:
        """One bytes object is the quickest argument that ctypes takes."""
        layout = struct.Struct("".join("d" if word in self.floats else "q" for word in words))
        self.scope |= {"pack": layout.pack, "kernel": self.functions[unit]}
        self.lines.append(f"status = kernel(pack({', '.join(words)}))")

    def _for_kernel(self, step: Step) -> tuple[Unit, list[str]]:
        sums = [" + ".join(str(term) for term in terms if term not in (_ZERO, 0)) for terms in self._terms(step)]
        return step.routine.unit, [text or _ZERO for text in sums]

    def _for_runner(self) -> tuple[Unit, list[str]]:
        """Each distinct expression is computed once, and the table of runner.c says where it goes."""
        positions = {_ZERO: 0, "table": 1, "count": 2}
        table = array("q")
        for step in self.plan.steps:
            arguments = self._terms(step)
            table.extend((address(self.functions[step.routine.unit]), len(arguments)))
            for first, second, constant in arguments:
                table.append(positions.setdefault(first, len(positions)))
                table.append(positions.setdefault(second, len(positions)))
                table.append(constant)
        self.kept.append(table)
        self.scope |= {"table": table.buffer_info()[0], "count": len(self.plan.steps)}
        return _RUNNER, list(positions)

    def _terms(self, step: Step) -> list[Terms]:
        found = [(THREADS.text if step.routine.threaded else _ZERO, _ZERO, 0)]
        for position, argument in enumerate(step.routine.arguments):
            if type(argument) is Scratch:
                found.append(self._in_arena(step.scratch[position], 0))
            elif type(argument) is Value:
                found.append(self._pointer(argument) if argument.is_tensor else (self.names[argument], _ZERO, 0))
            else:
                found.append(_plus(_ZERO, self._constant(argument)))
        return found

    def _pointer(self, value: Value) -> Terms:
        place = self.plan.places[value]
        offset = place.offset * value.dtype.itemsize
        if place.root in self.plan.spots:
            return self._in_arena(self.plan.spots[place.root], offset)
        return _plus(f"{self.names[place.root]}.data_ptr()", offset)

    def _in_arena(self, spot: Spot, offset: Dim) -> Terms:
        return _plus(f"base + {self.starts[spot]}", offset) if isinstance(spot, Slot) else _plus("base", offset + spot)

    def _constant(self, argument: Any) -> Dim:
        if type(argument) is Unit:
            return address(self.functions[argument])
        if type(argument) is Literal:
            self.kept.append(data := ctypes.create_string_buffer(argument.data))
            return ctypes.addressof(data)
        bits: Dim = struct.unpack("q", struct.pack("d", argument))[0] if type(argument) is float else argument
        return bits

    def _result(self, value: Value) -> str:
        place = self.plan.places[value]
        root = self.names[place.root]
        if value.shape == place.root.shape and place.offset == 0 and place.root.tensor.has_strides(place.strides):
            return root
        return f"{root}.as_strided({value.shape}, {place.strides}, {root}.storage_offset() + {place.offset})"


def _plus(expression: str, offset: Dim) -> Terms:
    return (expression, _ZERO, int(offset)) if isinstance(offset, int) else (expression, str(offset), 0)


@functools.lru_cache(maxsize=256)
def _compiled(text: str) -> CodeType:
    return compile(text, "<sferic cpu launcher>", "exec")
