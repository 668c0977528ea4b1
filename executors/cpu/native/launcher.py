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

from sferic.executors.cpu.native.memory import POOLED_BYTES, shared_memory
from sferic.executors.cpu.native.places import span
from sferic.executors.cpu.native.plan import THREADS, Plan, Slot, Step, slot_size
from sferic.executors.cpu.native.routine import Scratch
from sferic.executors.cpu.native.toolchain import Function, address
from sferic.executors.cpu.native.units import Unit
from sferic.ir.graph import Node, bindings
from sferic.ir.private.storages import empty_strided
from sferic.ir.sizes import Dim, Size
from sferic.ir.types import ScalarType
from sferic.ir.values import Literal, Value

RUNNER = Unit((Path(__file__).parent / "runner.c").read_text(), ("-O1",))

_ERRORS: dict[int, Callable[[], Exception]] = {
    1: lambda: IndexError("index out of range"),
    2: lambda: RuntimeError("ZeroDivisionError"),
}
_ZERO = "0"

# The child of a fork would wait for ever for OpenMP's threads, which it lacks.
_threads = [torch.get_num_threads]
os.register_at_fork(after_in_child=lambda: _threads.__setitem__(0, lambda: 1))

Terms = tuple[str, str, int]  # two Python expressions and a constant, whose sum is an argument


def units_of(plan: Plan) -> list[Unit]:
    units = [unit for step in plan.steps for unit in step.routine.units]
    return [*units, RUNNER] if len(plan.steps) > 1 else units


def launcher(node: Node, plan: Plan, functions: Mapping[Unit, Function]) -> Callable[..., tuple[Any, ...]]:
    """`call(*node.args)`, whose tensors must have their types' strides."""
    return _Writer(node, plan, functions).finish()


class _Writer:
    """No name of the user's reaches the text: values are numbered, and objects are passed through `scope`."""

    def __init__(self, node: Node, plan: Plan, functions: Mapping[Unit, Function]) -> None:
        self.plan, self.functions = plan, functions
        self.parameters = [f"a{position}" for position in range(len(node.args))]
        self.lines: list[str] = []
        self.floats: set[str] = set()  # the expressions that are passed as doubles
        self.scope: dict[str, Any] = {"empty": empty_strided, "memory": shared_memory(), "errors": _ERRORS}
        self.scope |= {"threads": _threads, "literals": []}
        self.names: dict[Value, str] = {}
        is_run = plan.graph.nodes != (node,)
        sizes = {}
        for name, argument, inner in zip(self.parameters, node.args, node.op.graph.inputs, strict=True):  # type: ignore[union-attr]
            value = inner if is_run else argument
            if type(value) is Value:
                self.names[value] = name
            elif type(value) is Size and value.is_symbol:
                sizes[value.text] = name
        self.lines += [f"{symbol} = {name}" for symbol, name in sizes.items()]
        for symbol, value, part, axis in bindings(self.names, set(sizes)):
            self.lines.append(f"{symbol} = {self.names[value]}" + ("" if part == "value" else f".{part}({axis})"))
        self.offsets: dict[Slot, str] = {}

    def finish(self) -> Callable[..., tuple[Any, ...]]:
        plan = self.plan
        slots = [*plan.slots.values(), *(slot for step in plan.steps for slot in step.scratch.values())]
        if slots or any(step.routine.threaded for step in plan.steps):
            self.lines.append(f"{THREADS} = threads[0]()")
        for root in plan.returned:
            self._allocate(root)
        if slots:
            self._lay_out(list(dict.fromkeys(slots)))
        if len(plan.steps) == 1:
            self._call_directly(plan.steps[0])
        else:
            self._call_runner()
        if slots:
            self.lines.append("memory.give_back(arena)")
        self.lines.append("if status: raise errors[status]()")
        self.lines.append(f"return ({''.join(f'{self._result(value)}, ' for value in plan.graph.outputs)})")
        text = "\n    ".join([f"def launch({', '.join(self.parameters)}):", *self.lines])
        exec(_compiled(text), self.scope)
        call: Callable[..., tuple[Any, ...]] = self.scope.pop("launch")  # no cycle, so it is freed at once
        return call

    def _allocate(self, root: Value) -> None:
        name = self.names[root] = f"r{len(self.names)}"
        dtype = str(root.dtype).removeprefix("torch.")
        self.scope[dtype] = root.dtype
        size = span(root.tensor)
        if not root.tensor.is_dense or (isinstance(size, int) and size < POOLED_BYTES):
            self.lines.append(f"{name} = empty({root.shape}, {root.strides}, {dtype})")
        else:
            self.lines.append(f"{name} = memory.tensor({root.shape}, {root.strides}, {dtype}, {size})")

    def _lay_out(self, slots: list[Slot]) -> None:
        """Slots of a fixed size come first, so that their offsets are constants."""
        sizes = {slot: slot_size(slot) for slot in slots}
        fixed = 0
        for slot in slots:
            if sizes[slot].isdigit():
                self.offsets[slot] = str(fixed)
                fixed += int(sizes[slot])
        end = str(fixed)
        for number, slot in enumerate(slots):
            if slot not in self.offsets:
                self.offsets[slot] = end
                self.lines.append(f"end{number} = {end} + {sizes[slot]}")
                end = f"end{number}"
        self.lines += [f"arena = memory.borrow({end})", "base = arena.address"]

    def _terms(self, step: Step) -> list[Terms]:
        found = [(THREADS.text if step.routine.threaded else _ZERO, _ZERO, 0)]
        for position, argument in enumerate(step.routine.arguments):
            if type(argument) is Scratch:
                found.append(self._in_arena(step.scratch[position], 0))
            elif type(argument) is Value and argument.is_tensor:
                found.append(self._pointer(argument))
            else:
                found.append(self._number(argument))
        return found

    def _pointer(self, value: Value) -> Terms:
        place = self.plan.places[value]
        offset = place.offset * value.dtype.itemsize
        if place.root in self.plan.slots:
            return self._in_arena(self.plan.slots[place.root], offset)
        return _plus(f"{self.names[place.root]}.data_ptr()", offset)

    def _in_arena(self, slot: Slot, offset: Dim) -> Terms:
        start = self.offsets[slot]
        return _plus("base", offset + int(start)) if start.isdigit() else _plus(f"base + {start}", offset)

    def _number(self, argument: Any) -> Terms:
        if type(argument) is Value:
            if argument.type == ScalarType(float):
                self.floats.add(self.names[argument])
            return self.names[argument], _ZERO, 0
        if type(argument) is Unit:
            argument = address(self.functions[argument])
        elif type(argument) is Literal:
            self.scope["literals"].append(ctypes.create_string_buffer(argument.data))
            argument = ctypes.addressof(self.scope["literals"][-1])
        elif type(argument) is float:
            (argument,) = struct.unpack("q", struct.pack("d", argument))
        return _plus(_ZERO, argument)

    def _packer(self, expressions: list[str]) -> Callable[..., bytes]:
        return struct.Struct("".join("d" if text in self.floats else "q" for text in expressions)).pack

    def _call_directly(self, step: Step) -> None:
        sums = [
            " + ".join(str(term) for term in terms if term not in (_ZERO, 0)) or _ZERO for terms in self._terms(step)
        ]
        self.scope |= {"pack": self._packer(sums), "kernel": self.functions[step.routine.unit]}
        self.lines.append(f"status = kernel(pack({', '.join(sums)}))")

    def _call_runner(self) -> None:
        positions = {_ZERO: 0, "table": 1, "count": 2}
        table = array("q")
        for step in self.plan.steps:
            arguments = self._terms(step)
            table.extend((address(self.functions[step.routine.unit]), len(arguments)))
            for first, second, constant in arguments:
                table.append(positions.setdefault(first, len(positions)))
                table.append(positions.setdefault(second, len(positions)))
                table.append(constant)
        self.scope |= {"pack": self._packer(list(positions)), "runner": self.functions[RUNNER], "kept": table}
        self.scope |= {"table": table.buffer_info()[0], "count": len(self.plan.steps)}
        self.lines.append(f"status = runner(pack({', '.join(positions)}))")

    def _result(self, value: Value) -> str:
        place = self.plan.places[value]
        root = self.names[place.root]
        if value.shape == place.root.shape and place.offset == 0 and place.root.tensor.has_strides(place.strides):
            return root
        offset = place.offset if place.root in self.plan.returned else f"{root}.storage_offset() + {place.offset}"
        return f"{root}.as_strided({value.shape}, {place.strides}, {offset})"


def _plus(expression: str, offset: Dim) -> Terms:
    return (expression, _ZERO, int(offset)) if isinstance(offset, int) else (expression, str(offset), 0)


@functools.lru_cache(maxsize=1024)
def _compiled(text: str) -> CodeType:
    return compile(text, "<sferic cpu launcher>", "exec")
