"""Whether the Python body of a custom op deals with state outside itself.

A miss runs a graph's ops again, and its guards come before its ops. Neither matters for a body that only computes.
Torch doesn't give out an op's body, so a profile function finds it as it runs. Its bytecode shows what it can reach.
"""

from __future__ import annotations

import builtins
import dis
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch

from sferic.frontends.bytecode.frames import is_users
from sferic.frontends.bytecode.kinds import Kind, is_free_builtin, kind_of, parts

_PURE_STANDARD_MODULES = frozenset(
    "builtins math cmath operator functools itertools collections typing struct zlib hashlib contextlib enum".split()  # noqa: SIM905
)
_IMPURE_BUILTINS = (print, open, input, next, exec, eval, globals)
_SETTING = ("STORE_ATTR", "DELETE_ATTR")
_TENSOR_PACKAGES = ("torch", "triton")  # their objects, such as ops and kernels, keep nothing that a program reads
_WITH_STATE = (torch.Tensor, torch.nn.Module, torch.Generator)


@contextmanager
def watching_for_state(found: list[str]) -> Iterator[None]:
    """Add to `found` the state that the user's code can reach, if any of that runs in this block."""
    if sys.getprofile() is not None:
        found.append("state that a running profiler hides")
        yield
        return
    seen: set[int] = set()

    def watch(frame: FrameType, event: str, _: object) -> None:
        code, caller = frame.f_code, frame.f_back
        if event == "call" and is_users(code.co_filename) and not (caller and is_users(caller.f_code.co_filename)):
            values = frame.f_locals
            cells = {name: values[name] for name in code.co_freevars if name in values}
            found.extend(f"`{name}`" for name, value in values.items() if _is_users_object(value))
            found.extend(f"`{name}`" for name in _state_in(code, frame.f_globals, cells, seen))

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


def _state_in(code: CodeType, globals_: dict[str, Any], cells: Mapping[str, Any], seen: set[int]) -> Iterator[str]:
    """The names by which this code, or the user's code that it names, reaches state."""
    if id(code) in seen:
        return
    seen.add(id(code))
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    sets_attributes = any(each.opname in _SETTING or each.argrepr.endswith("setattr") for each in instructions)
    may_write_tensors = any(map(_may_write_tensor, instructions))
    for at, each in enumerate(instructions):
        (verb, _, scope), name = each.opname.partition("_"), each.argval
        if each.opname == "IMPORT_NAME" and _is_impure_module(name):
            yield name
        if scope != "GLOBAL" and not (scope == "DEREF" and name in cells):
            continue
        value = cells[name] if scope == "DEREF" else globals_.get(name, vars(builtins).get(name))
        if verb != "LOAD" or (sets_attributes and _is_users_definition(value)):
            yield name
        for used in _reached(value, instructions[at + 1 :]):
            if may_write_tensors if isinstance(used, torch.Tensor) else _is_state(used):
                yield name
            for function in _users_functions(used):
                held = inspect.getclosurevars(function).nonlocals
                yield from _state_in(function.__code__, function.__globals__, held, seen)
    for inner in code.co_consts:
        if type(inner) is CodeType:
            yield from _state_in(inner, globals_, cells, seen)


def _reached(value: Any, following: list[dis.Instruction]) -> list[Any]:
    """What the code gets hold of, given that it goes straight on to read attributes or an item of the value."""
    if following[0].opname in ("LOAD_ATTR", "LOAD_METHOD"):
        member = inspect.getattr_static(value, following[0].argval, value)
        is_namespace = isinstance(value, ModuleType | type | FunctionType)
        is_data = not callable(member) and not hasattr(type(member), "__get__")
        if member is not value and (not _is_state(value) if is_namespace else is_data):
            return _reached(member, following[1:])
    elif type(value) in (list, dict) and following[0].opname.startswith("LOAD_") and _reads_item(following[1]):
        return list(value.values() if type(value) is dict else value)
    return [value]


def _reads_item(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or (instruction.opname, instruction.argrepr) == ("BINARY_OP", "[]")


def _may_write_tensor(instruction: dis.Instruction) -> bool:
    name, argument = instruction.opname, instruction.argval
    if name in ("LOAD_ATTR", "LOAD_METHOD"):
        return bool(argument.endswith("_") or argument == "numpy")
    return name in ("STORE_SUBSCR", "STORE_SLICE") or (name == "BINARY_OP" and instruction.argrepr.endswith("="))


def _is_state(value: Any) -> bool:
    """Whether a use of this may have an effect, or give something else on another call."""
    cls, kind = type(value), kind_of(type(value))
    if isinstance(value, ModuleType):
        return _is_impure_module(value.__name__)
    if cls is BuiltinFunctionType and (value in _IMPURE_BUILTINS or not is_free_builtin(value)):
        return True
    if isinstance(value, type | FunctionType | BuiltinFunctionType):
        return _is_impure_module(str(value.__module__))
    if kind is Kind.TUPLE:
        return any(map(_is_state, parts(value)))
    is_torchs = str(cls.__module__).partition(".")[0] in _TENSOR_PACKAGES and not issubclass(cls, _WITH_STATE)
    return kind is Kind.OBJECT and not is_torchs and cls not in (staticmethod, classmethod)


def _is_impure_module(name: str) -> bool:
    package = name.partition(".")[0]
    is_standard = package in sys.stdlib_module_names and package.lstrip("_") not in _PURE_STANDARD_MODULES
    return is_standard or name.startswith("numpy.random")


def _is_users_definition(value: Any) -> bool:
    """A module, class or function of the user's, which may keep state in its attributes."""
    if isinstance(value, type):
        value = sys.modules.get(value.__module__)
    if isinstance(value, ModuleType):
        return value.__name__ == "__main__" or is_users(vars(value).get("__file__") or "<frozen module>")
    return type(value) is FunctionType and is_users(value.__code__.co_filename)


def _is_users_object(value: Any) -> bool:
    return not isinstance(value, torch.Tensor) and _is_users_definition(type(value))


def _users_functions(value: Any) -> list[FunctionType]:
    members = vars(value).values() if isinstance(value, type) and _is_users_definition(value) else [value]
    functions = (member.__func__ if type(member) in (staticmethod, classmethod) else member for member in members)
    return [function for function in functions if type(function) is FunctionType and _is_users_definition(function)]
