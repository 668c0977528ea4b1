"""Pickling compiled code: Sferic's closures, objects and generated functions by value, and the rest by reference."""

from __future__ import annotations

import array
import collections
import contextlib
import copyreg
import functools
import gc
import inspect
import io
import marshal
import operator
import pickle
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, MethodWrapperType, SimpleNamespace
from typing import Any

import torch
from attrs import fields

from sferic.frontends.bytecode.deferred import CELL_CONTENTS, read_field
from sferic.frontends.bytecode.kinds import Kind, from_parts, is_array, kind_of, parts
from sferic.frontends.guards.boundary import Guard, GuardKind
from sferic.frontends.guards.failures import Failure
from sferic.frontends.guards.paths import MISSING, Attribute, Item, describe
from sferic.ir.graph import Graph, Node, Source
from sferic.ir.types import TensorType
from sferic.ir.values import Value
from sferic.runtime.remaking import RECIPE, SELDOM_CALLED
from sferic.stored.fingerprints import Unstorable, is_ours
from sferic.stored.references import PLAIN, References, own_route

CONTAINERS = (dict, list, set, collections.deque, bytearray)
_CACHED = type(functools.cache(len))
_COPIED = (
    functools.partial, collections.OrderedDict, collections.defaultdict, collections.deque, SimpleNamespace,
    array.array,
)  # fmt: skip


def pack(thing: Any, references: References, has_users_objects: bool = False) -> bytes:
    """Raises Unstorable. With `has_users_objects`, a closure's list or dict may be the user's, and so isn't copied."""
    file = io.BytesIO()
    try:
        with collector_paused():
            _Packer(file, references, has_users_objects, thing).dump(thing)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise Unstorable(f"it holds something that can't be stored ({error})") from error
    return zlib.compress(file.getbuffer(), 1)


def unpack(data: bytes, objects: Sequence[Any]) -> Any:
    """`objects` are those of the references."""
    with collector_paused():
        return _Unpacker(data, objects).load()


def _by_constructor(cls: type) -> Callable[[Any], Any]:
    """It takes half the time of attrs' own way, and leaves out the fields that follow from the others."""
    read = operator.attrgetter(*(each.name for each in fields(cls) if each.init))
    return lambda thing: (cls, read(thing))


_QUICKLY: dict[type, Any] = {cls: _by_constructor(cls) for cls in (Graph, Node, Source, Value, TensorType)}


def pickled(thing: object, reducers: dict[type, Any], is_canonical: bool = False) -> bytes:
    """An ordinary pickle, which is quick for graphs."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {**copyreg.dispatch_table, **_QUICKLY, **reducers}
    pickler.fast = is_canonical  # with no memo, the bytes don't depend on which equal objects are one
    with collector_paused():
        pickler.dump(thing)
    return file.getvalue()


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Making many objects that all stay would set off a full collection, which takes longer than making them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes, objects: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(zlib.decompress(data)))
        self.objects = objects

    def persistent_load(self, number: int) -> Any:
        return self.objects if number < 0 else self.objects[number]


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, references: References, has_users_objects: bool, root: Any) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.references, self.has_users_objects, self.root = references, has_users_objects, root
        self.copied: dict[int, Any] = {}

    def persistent_id(self, thing: Any) -> int | None:
        cls = type(thing)
        if cls in PLAIN or id(thing) in self.copied:
            return None
        if thing is self.references:
            return -1
        if (number := self.references.numbers.get(id(thing))) is not None or cls is tuple:
            return number
        is_data = is_ours(cls.__module__) and kind_of(cls) is not Kind.IDENTITY and not own_route(thing)
        if is_data or _is_our_name(thing) or (number := self.references.find(thing)) is None:
            self.copied[id(thing)] = thing
        return number

    def reducer_override(self, thing: Any) -> Any:
        cls = type(thing)
        if cls in _REDUCERS:
            return _REDUCERS[cls](thing)
        if cls is FunctionType or issubclass(cls, torch.Tensor):
            if RECIPE in vars(thing):
                return vars(thing)[RECIPE]
            if cls is not FunctionType:
                raise Unstorable("it holds a tensor")
        if cls in (FunctionType, _CACHED) and not _is_our_name(thing):
            return self._function(thing)
        if cls is CellType:
            contents = read_field(CELL_CONTENTS, thing)
            state = () if contents is MISSING else (self._held(contents),)
            return _empty_cell, (), state, None, None, _fill_cell
        if issubclass(cls, MethodType | BuiltinFunctionType | MethodWrapperType) and thing.__self__ is not None:
            owner = self._held(thing.__self__)
            return (_bound, (thing.__func__, owner)) if cls is MethodType else (getattr, (owner, thing.__name__))
        if kind_of(cls) is Kind.TUPLE and not cls.__dictoffset__:
            return from_parts, (cls, *parts(thing))
        is_our_object = is_ours(cls.__module__) and kind_of(cls) is not Kind.IDENTITY
        is_hint = cls.__module__ in ("typing", "types") and not callable(thing)
        is_value = cls in PLAIN or kind_of(cls) is Kind.VALUE or cls in _COPIED or is_array(thing) or is_hint
        if not (is_our_object or is_value or _is_our_name(thing)):
            self.references.number(thing)  # raises, with the reason
        return NotImplemented

    def _held(self, thing: Any) -> Any:
        if self.has_users_objects and isinstance(thing, CONTAINERS):
            self.references.number(thing)
        return thing

    def _function(self, function: Any) -> Any:
        if SELDOM_CALLED in vars(function) and function is not self.root:
            return _unpacked_when_called, (pack(function, self.references), self.references)
        if type(function) is _CACHED:
            return _cached, (function.__wrapped__, function.cache_parameters())
        if not (is_ours(function.__globals__.get("__name__")) or function.__code__.co_filename.startswith("<sferic ")):
            self.references.number(function)  # raises
        defaults = function.__defaults__, function.__kwdefaults__
        return _function, (function.__code__, function.__globals__, function.__closure__, *defaults)


def _is_our_name(thing: Any) -> bool:
    """Whether it is a function or a class of Sferic's that pickle finds by itself."""
    if not (type(thing) is FunctionType or isinstance(thing, type)) or not is_ours(thing.__module__):
        return False
    return vars(inspect.getmodule(thing) or object).get(thing.__qualname__) is thing


def _guard_text(guard: Guard) -> str:
    """A namespace's `repr` would show the user's tensors."""
    if guard.kind is GuardKind.IS and type(guard.expected) not in PLAIN and not hasattr(guard.expected, "__qualname__"):
        return f"{describe(guard.path)} is the same {type(guard.expected).__name__}"
    return str(guard)


def _without_annotations(signature: inspect.Signature) -> Any:
    """They may be any objects. A guard that has read one fails."""
    parameters = [(each.name, int(each.kind), each.default) for each in signature.parameters.values()]
    return _signature, (parameters,)


_REDUCERS: dict[type, Callable[[Any], Any]] = {
    CodeType: lambda code: (_code, (marshal.dumps(code),)),
    Graph: lambda graph: (_graph, (pickled(graph, {}),)),  # it holds only data
    Guard: lambda guard: (str, (_guard_text(guard),)),  # only messages need one
    Failure: lambda failure: (Failure, (failure.explain, failure.progress)),
    Attribute: lambda path: (Attribute, (path.base, path.name)),
    Item: lambda path: (Item, (path.base, path.key)),
    struct.Struct: lambda layout: (struct.Struct, (layout.format,)),
    torch.finfo: lambda info: (torch.finfo, (getattr(torch, info.dtype),)),
    torch.iinfo: lambda info: (torch.iinfo, (getattr(torch, info.dtype),)),
    inspect.Signature: _without_annotations,
}


# What the pickles call.


def _graph(data: bytes) -> Any:
    return pickle.loads(data)


def _code(data: bytes) -> Any:
    return marshal.loads(data)


def _function(code: CodeType, namespace: dict[str, Any], closure: Any, defaults: Any, keywords: Any) -> FunctionType:
    function = FunctionType(code, namespace, None, defaults, closure)
    function.__kwdefaults__ = keywords
    return function


def _unpacked_when_called(data: bytes, objects: Sequence[Any]) -> Callable[..., Any]:
    function = functools.cache(functools.partial(unpack, data, objects))
    return lambda *args, **kwargs: function()(*args, **kwargs)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _empty_cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, contents: tuple[Any, ...]) -> None:
    if contents:
        (cell.cell_contents,) = contents


def _bound(function: Callable[..., Any], owner: object) -> MethodType:
    return MethodType(function, owner)


def _signature(parameters: list[tuple[str, Any, Any]]) -> inspect.Signature:
    return inspect.Signature([inspect.Parameter(name, kind, default=default) for name, kind, default in parameters])
