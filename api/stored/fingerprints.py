"""What must be equal of two processes' objects for one to stand for the other.

A fingerprint covers only what a trace takes from an object's identity. All that it reads from a class, a module or a
function has guards of its own.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import inspect
import random
import re
import sys
import typing
from collections.abc import Iterator
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

from sferic.frontends._torch.callables import OPERATOR_TYPES
from sferic.frontends.bytecode import Segment
from sferic.frontends.bytecode.containers import proxied_mapping
from sferic.frontends.bytecode.deferred import CELL_CONTENTS, instance_dict, read_field
from sferic.frontends.bytecode.frames import is_users
from sferic.frontends.bytecode.kinds import TENSORS, TUPLE_GETTER, Kind, is_immutable_class, kind_of, parts
from sferic.ir.errors import SfericError
from sferic.stored._torch import describe_operator

_LAYERS = ("", ".ir", ".frontends", ".transforms", ".registry", ".runtime", ".executors")
_SOURCE_SUFFIXES = (".py", ".c", ".h", ".cuh")
_WRAPPED = {
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
}
_INCIDENTAL = ("__module__", "__doc__", "__firstlineno__", "__slotnames__", "__annotations__", "_abc_impl")


class Unstorable(SfericError):
    """No other process could tell whether it has the same thing."""


class Fingerprint(NamedTuple):
    name: str  # another name means another thing, and the same name with another digest means a change
    digest: str = ""
    library: str = ""  # the installed package that it is part of, with its version


def _digest(*items: object) -> str:
    return hashlib.sha256(repr(items).encode(errors="surrogatepass")).hexdigest()[:32]


def _digest_of_our_source() -> str:
    folders = {Path(str(__import__(f"sferic{layer}", fromlist=["_"]).__file__)).parent: layer for layer in _LAYERS}
    files = {
        f"{layer}/{path.relative_to(folder).as_posix()}": path
        for folder, layer in folders.items()
        for child in folder.iterdir()
        if child not in folders
        for path in (child, *child.rglob("*.*"))
        if path.suffix in _SOURCE_SUFFIXES and path.is_file()
    }
    return _digest([(name, hashlib.sha256(files[name].read_bytes()).digest()) for name in sorted(files)])


# Taken on import, since an upgrade may replace the files under a running process.
OUR_SOURCE = _digest_of_our_source()


def is_ours(module: object) -> bool:
    return type(module) is str and module.partition(".")[0] == "sferic"


def is_installed(module: object) -> bool:
    """Whether the module of this name belongs to Python, to Sferic or to an installed package."""
    top = sys.modules.get(module.partition(".")[0]) if type(module) is str and module != "__main__" else None
    if not isinstance(top, ModuleType):
        return False
    file = vars(top).get("__file__")
    return is_ours(module) or top.__name__ in sys.stdlib_module_names or (type(file) is str and not is_users(file))


def _library(module: Any) -> str:
    if not is_installed(module) or is_ours(module):
        return ""
    package = module.partition(".")[0]
    version = None if package in sys.stdlib_module_names else getattr(sys.modules[package], "__version__", None)
    return f"{package} {version}" if isinstance(version, str) else package


def fingerprint(thing: Any, is_guarded: bool = False) -> Fingerprint:
    """`is_guarded` says that a trace takes nothing from this object but its type, as of the compiled function."""
    cls = type(thing)
    if cls is CodeType:
        return Fingerprint(f"the code of {thing.co_qualname}", code_digest(thing))
    if isinstance(thing, type):
        return _of_class(thing)
    if issubclass(cls, ModuleType):
        library = _library(name := vars(thing).get("__name__"))
        return Fingerprint(f"the module {name}" if library else "a module", library=library)
    if cls is FunctionType:
        is_known = is_guarded or is_installed(thing.__globals__.get("__name__"))
        digest = _digest(code_digest(thing.__code__), thing.__qualname__) if is_known else _reachable(thing)
        return Fingerprint(f"the code of {thing.__code__.co_qualname}", digest)
    if issubclass(cls, OPERATOR_TYPES):
        return _of_operator(thing)
    if issubclass(cls, torch.fx.GraphModule):
        return Fingerprint("the FX graph", _digest(str(thing.graph)))
    if cls in (dict, tuple):  # a namespace or an MRO
        return Fingerprint(f"a {cls.__name__}", library=_library(thing.get("__name__")) if cls is dict else "")
    if kind_of(cls) is Kind.IDENTITY or issubclass(cls, BuiltinFunctionType):
        return _of_constant(thing)
    if is_guarded or _is_only_called(thing):
        return Fingerprint(f"a {cls.__qualname__}")
    if cls in _WRAPPED or (is_installed(cls.__module__) and type(_unwrapped(thing)) is FunctionType):
        return Fingerprint(f"a {cls.__qualname__}", _reachable(thing))
    raise Unstorable(f"it depends on one particular {cls.__qualname__}, which another process can't recognise")


def related(thing: Any) -> list[Any]:
    """The objects that a trace reaches from this one with no guard. They must stand in the same relation elsewhere."""
    cls = type(thing)
    if cls is CodeType:
        return [constant for constant in thing.co_consts if type(constant) is CodeType]
    if isinstance(thing, type):
        namespace = proxied_mapping(vars(type)["__dict__"].__get__(thing))
        return [] if is_immutable_class(thing) else [cls, *thing.__mro__[1:], namespace]
    if issubclass(cls, ModuleType):
        return [vars(thing), cls]
    if cls is FunctionType:
        return [thing.__globals__, thing.__builtins__, thing.__code__]
    if cls is Segment:
        return [thing.globals, thing.builtins, thing.split.code.native]
    inner = thing if cls is tuple else (typing.get_origin(thing), *typing.get_args(thing))
    return [*(each for each in inner if isinstance(each, type) or typing.get_origin(each)), cls]


def code_digest(code: CodeType) -> str:
    """It leaves out the file and the lines, so a function may move."""
    constants = [code_digest(each) if type(each) is CodeType else _text(each) for each in code.co_consts]
    names = code.co_qualname, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    return _digest(code.co_code, code.co_exceptiontable, constants, names, counts)


def _text(value: Any) -> str:
    if type(value) is frozenset:  # its order differs between processes
        return repr(sorted(map(_text, value)))
    if type(value) is int:  # `repr` has a limit on digits
        return hex(value)
    return repr(tuple(map(_text, value))) if type(value) is tuple else repr(value)


def _of_class(cls: type) -> Fingerprint:
    library = _library(cls.__module__)
    slots = [name for name, member in vars(cls).items() if inspect.ismemberdescriptor(member)]
    # Torch may call a subclass's code natively, as it does in backward, and no guard covers that.
    is_unguarded = issubclass(cls, torch.Tensor) and cls not in TENSORS and not library
    bases = [base.__qualname__ for base in cls.__mro__]
    layout = bases, cls.__basicsize__, cls.__dictoffset__, sorted(slots), inspect.isabstract(cls)
    return Fingerprint(f"the class {cls.__qualname__}", _digest(layout, is_unguarded and _reachable(cls)), library)


def _of_operator(operator: Any) -> Fingerprint:
    description = describe_operator(operator)
    if description is None:
        raise Unstorable(f"the graph may hold the parts of {operator}, whose Python kernel can't be checked")
    schemas, functions = description
    codes = [code_digest(function.__code__) for function in functions if type(function) is FunctionType]
    return Fingerprint(f"the op {operator}", _digest(schemas, codes), _library(str(operator).partition(".")[0]))


def _of_constant(thing: Any) -> Fingerprint:
    cls = type(thing)
    if isinstance(thing, enum.Enum):
        return Fingerprint(f"{cls.__qualname__}.{thing._name_}", _reachable(thing._value_))
    for base in (int, float, str, bytes):
        if issubclass(cls, base):
            return Fingerprint(f"a {cls.__qualname__}", _digest(base.__repr__(thing)))
    if cls is re.Pattern:
        return Fingerprint("a regular expression", _digest(thing.pattern, thing.flags))
    if cls is TUPLE_GETTER:
        return Fingerprint("a named tuple's field", _digest(thing.__reduce__()[1][0]))
    owner = getattr(thing, "__objclass__", None)
    name = f"{owner.__qualname__}.{thing.__name__}" if owner else re.sub(r" at 0x\w+", "", repr(thing))
    return Fingerprint(name, library=_library(getattr(thing, "__module__", None)))


def _is_only_called(thing: Any) -> bool:
    """The guards draw from a generator for real, and an optimizer is only handed to a check that affects no result."""
    cls = type(thing)
    is_generator = cls in (random.Random, torch.Generator) or str(cls.__module__).startswith("numpy.random")
    return is_generator or issubclass(cls, torch.optim.Optimizer)


def _unwrapped(thing: Any) -> Any:
    return (instance_dict(thing) or {}).get("__wrapped__")


def _reachable(start: Any) -> str:
    """A digest of code that runs with no guards: of all the user's functions, classes and values that it can reach."""
    order: dict[int, int] = {}
    kept, texts, names, waiting = [], [], set[str](), [start]
    while waiting:
        thing = waiting.pop()
        if kind_of(type(thing)) is Kind.VALUE or thing is None or type(thing) is bool:
            texts.append(_text(thing))
        elif id(thing) in order and not isinstance(thing, ModuleType):
            texts.append(f"#{order[id(thing)]}")
        elif isinstance(thing, ModuleType) and not is_installed(thing.__name__):
            members = {name: vars(thing)[name] for name in sorted(names) if name in vars(thing)}
            waiting += [member for member in members.values() if id(member) not in order]
            order[id(thing)] = len(order)
        else:
            if kind_of(type(thing)) is not Kind.TUPLE:  # equal tuples may or may not be one object
                order[id(thing)] = len(order)
            kept.append(thing)
            text, inner = _opened(thing, names)
            texts.append(f"{text} {len(inner)}")
            waiting += inner
    return _digest(texts)


def _opened(thing: Any, names: set[str]) -> tuple[object, list[Any]]:
    """What an object is, and the objects in it. `names` gathers all the names that the code met so far may look up."""
    cls = type(thing)
    if cls is FunctionType:
        if is_installed(module := thing.__globals__.get("__name__")):  # it may be a wrapper of the user's function
            return (code_digest(thing.__code__), _library(module)), [_unwrapped(thing)]
        used = sorted(set(_names_in(thing.__code__)))
        names.update(used)
        cells = [read_field(CELL_CONTENTS, cell) for cell in thing.__closure__ or ()]
        found = [thing.__globals__[name] for name in used if name in thing.__globals__]
        return code_digest(thing.__code__), [*found, *cells, thing.__defaults__, thing.__kwdefaults__]
    if isinstance(thing, type):
        if is_installed(thing.__module__):
            return (thing.__qualname__, _library(thing.__module__)), []
        members = {name: member for name, member in vars(thing).items() if name not in _INCIDENTAL}
        return (thing.__qualname__, [*members]), [*members.values(), *thing.__bases__]
    if issubclass(cls, torch.Tensor):
        return "a tensor", [cls]
    if cls in _WRAPPED:
        return cls.__name__, [getattr(thing, name) for name in _WRAPPED[cls]]
    if issubclass(cls, dict):
        return "a dict", [each for pair in dict.items(thing) for each in pair]
    if issubclass(cls, set | frozenset):
        return sorted(map(_reachable, thing)), []
    if issubclass(cls, list | tuple | slice):
        return cls.__qualname__, list(thing if issubclass(cls, list) else parts(thing))
    if cls is CodeType or issubclass(cls, (ModuleType, *OPERATOR_TYPES)):
        return fingerprint(thing), []
    if kind_of(cls) is Kind.IDENTITY or issubclass(cls, BuiltinFunctionType):
        return _of_constant(thing), []
    return cls.__qualname__, [cls, _unwrapped(thing) if is_installed(cls.__module__) else instance_dict(thing)]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _names_in(constant)
