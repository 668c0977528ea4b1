"""Writes the Python function that allocates a plan's outputs and makes its one C call."""

import ctypes
import functools
import struct
import weakref
from array import array
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

from sferic.executors.cpu.native import loader
from sferic.executors.cpu.native.compiler import TranslationUnit, constant
from sferic.executors.cpu.native.loader import CFunction, address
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
from sferic.executors.cpu.native.runs import span
from sferic.ir.graph import Node, bindings
from sferic.ir.sizes import Dim, Size
from sferic.ir.types import ScalarType
from sferic.ir.values import Literal, Value
from sferic.registry.executor import Kernel
from sferic.runtime import threads
from sferic.runtime._torch import empty_strided

Launch = Callable[..., tuple[Any, ...]]
_Addends = tuple[str, str, int]  # two Python expressions and a constant, whose sum is an argument

_RUNNER = TranslationUnit((Path(__file__).parent / "runner.c").read_text(), ("-O1",))
_ERRORS: dict[int, Callable[[], Exception]] = {
    constant("abi.h", "INDEX_OUT_OF_RANGE"): lambda: IndexError("index out of range"),
    constant("abi.h", "DIVISION_BY_ZERO"): lambda: RuntimeError("ZeroDivisionError"),
}
_ZERO = "0"


def build(nodes: Sequence[Node], lower: Lowering) -> list[Kernel | Exception]:
    """A kernel for each node, or the reason why there is none. All the C is built at once."""
    threads.warn_if_lost()
    plans = [_plan_or_error(node, lower) for node in nodes]
    loaded = loader.load([unit for laid_out in plans if isinstance(laid_out, RunPlan) for unit in _units(laid_out)])
    errors = {unit: found for unit, found in loaded.items() if isinstance(found, Exception)}
    functions = {unit: found for unit, found in loaded.items() if not isinstance(found, Exception)}

    def kernel(laid_out: RunPlan) -> Kernel | Exception:
        for unit in _units(laid_out):
            if unit in errors:
                return errors[unit]
        calls = [step.call for step in laid_out.steps]
        name = calls[0].name if len(calls) == 1 else f"run_of_{len(calls)}"
        source = "\n".join(dict.fromkeys(call.source for call in calls))
        return Kernel(_LauncherWriter(laid_out, functions).finish(), name, source)

    return [kernel(laid_out) if isinstance(laid_out, RunPlan) else laid_out for laid_out in plans]


def _plan_or_error(node: Node, lower: Lowering) -> RunPlan | Exception:
    try:
        return plan(node, lower)
    except Exception as error:  # the registry reports it, and offers the node to the next executor
        return error


def _units(plan: RunPlan) -> list[TranslationUnit]:
    units = [unit for step in plan.steps for unit in step.call.units]
    return [*units, _RUNNER] if len(plan.steps) > 1 else units


class _LauncherWriter:
    """No name of the user's reaches the text: values are numbered, and objects are passed through `scope`."""

    def __init__(self, plan: RunPlan, functions: Mapping[TranslationUnit, CFunction]) -> None:
        self.plan, self.functions = plan, functions
        self.lines: list[str] = []
        self.names = {value: f"a{at}" for at, value in enumerate(plan.parameters) if type(value) is Value}
        self.floats = {name for value, name in self.names.items() if value.type == ScalarType(float)}
        self.starts: dict[ArenaSlot, str] = {}
        self.kept: list[object] = []  # what C is given the address of
        self.scope: dict[str, Any] = {"empty": empty_strided, "pool": pool, "epoch_ends": pool.epoch_ends}
        self.scope |= {"errors": _ERRORS, "threads": threads, "kept": self.kept}
        self.uses_pool = False

    def finish(self) -> Launch:
        """A function of the plan's parameters, whose tensors must have their types' strides."""
        plan = self.plan
        has_arena = bool(plan.layout.fixed_bytes or plan.layout.slots)
        self.lines.append("if next(epoch_ends): pool.age()")
        self._bind_symbols()
        if has_arena or any(step.call.threaded for step in plan.steps):
            self.lines.append(f"{THREADS} = threads.count()")
        for root in plan.returned:
            self._allocate(root)
        if has_arena:
            self._borrow_arena()
        self._call(*(self._for_kernel(plan.steps[0]) if len(plan.steps) == 1 else self._for_runner()))
        if has_arena:
            self.lines.append("pool.give_back(arena)")
        self.lines.append("if status: raise errors[status]()")
        self.lines.append(f"return ({''.join(f'{self._result(value)}, ' for value in plan.outputs)})")
        parameters = ", ".join(f"a{at}" for at in range(len(plan.parameters)))
        exec(_compiled("\n    ".join([f"def launch({parameters}):", *self.lines])), self.scope)
        launch: Launch = self.scope.pop("launch")  # popped, so that no cycle delays its end
        if has_arena or self.uses_pool:
            weakref.finalize(launch, pool.release).atexit = False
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
        pooled = f"pool.tensor({root.shape}, {root.strides}, {dtype}, {size})"
        if not root.tensor.is_dense or (isinstance(size, int) and size < POOLED_BYTES):
            self.lines.append(f"{name} = {plain}")
        else:
            unless_small = "" if isinstance(size, int) else f"{plain} if {size} < {POOLED_BYTES} else "
            self.lines.append(f"{name} = {unless_small}{pooled}")
            self.uses_pool = True

    def _borrow_arena(self) -> None:
        end = str(self.plan.layout.fixed_bytes)
        for number, slot in enumerate(self.plan.layout.slots):
            self.starts[slot] = end
            self.lines.append(f"end{number} = {end} + {slot.size_expression}")
            end = f"end{number}"
        self.lines += [f"arena = pool.borrow({end})", "base = arena.address"]

    def _call(self, unit: TranslationUnit, words: list[str]) -> None:
        """One bytes object is the quickest argument that ctypes takes."""
        layout = struct.Struct("".join("d" if word in self.floats else "q" for word in words))
        self.scope |= {"pack": layout.pack, "kernel": self.functions[unit]}
        self.lines.append(f"status = kernel(pack({', '.join(words)}))")

    def _for_kernel(self, step: PlannedCall) -> tuple[TranslationUnit, list[str]]:
        sums = [" + ".join(str(term) for term in terms if term not in (_ZERO, 0)) for terms in self._terms(step)]
        return step.call.unit, [text or _ZERO for text in sums]

    def _for_runner(self) -> tuple[TranslationUnit, list[str]]:
        """Each distinct expression is computed once, and the table of runner.c says where it goes."""
        positions = {_ZERO: 0, "table": 1, "count": 2}
        table = array("q")
        for step in self.plan.steps:
            arguments = self._terms(step)
            table.extend((address(self.functions[step.call.unit]), len(arguments)))
            for first, second, offset in arguments:
                table.append(positions.setdefault(first, len(positions)))
                table.append(positions.setdefault(second, len(positions)))
                table.append(offset)
        self.kept.append(table)
        self.scope |= {"table": table.buffer_info()[0], "count": len(self.plan.steps)}
        return _RUNNER, list(positions)

    def _terms(self, step: PlannedCall) -> list[_Addends]:
        found = [(THREADS.text if step.call.threaded else _ZERO, _ZERO, 0)]
        for position, argument in enumerate(step.call.arguments):
            if type(argument) is Scratch:
                found.append(self._in_arena(step.scratch[position], 0))
            elif type(argument) is Value:
                found.append(self._pointer(argument) if argument.is_tensor else (self.names[argument], _ZERO, 0))
            else:
                found.append(_plus(_ZERO, self._constant(argument)))
        return found

    def _pointer(self, value: Value) -> _Addends:
        placement = self.plan.placements[value]
        offset = placement.offset * value.dtype.itemsize
        if placement.root in self.plan.locations:
            return self._in_arena(self.plan.locations[placement.root], offset)
        return _plus(f"{self.names[placement.root]}.data_ptr()", offset)

    def _in_arena(self, location: ArenaLocation, offset: Dim) -> _Addends:
        return (
            _plus(f"base + {self.starts[location]}", offset)
            if isinstance(location, ArenaSlot)
            else _plus("base", offset + location)
        )

    def _constant(self, argument: Any) -> Dim:
        if type(argument) is TranslationUnit:
            return address(self.functions[argument])
        if type(argument) is Literal:
            self.kept.append(data := ctypes.create_string_buffer(argument.data))
            return ctypes.addressof(data)
        bits: Dim = struct.unpack("q", struct.pack("d", argument))[0] if type(argument) is float else argument
        return bits

    def _result(self, value: Value) -> str:
        placement = self.plan.placements[value]
        root = self.names[placement.root]
        if (
            value.shape == placement.root.shape
            and placement.offset == 0
            and placement.root.tensor.has_strides(placement.strides)
        ):
            return root
        return f"{root}.as_strided({value.shape}, {placement.strides}, {root}.storage_offset() + {placement.offset})"


def _plus(expression: str, offset: Dim) -> _Addends:
    return (expression, _ZERO, int(offset)) if isinstance(offset, int) else (expression, str(offset), 0)


@functools.lru_cache(maxsize=256)
def _compiled(text: str) -> CodeType:
    return compile(text, "<sferic cpu launcher>", "exec")
