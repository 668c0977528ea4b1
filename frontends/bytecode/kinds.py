"""Sort Python types by how a guard can recognise one of their instances."""

import collections
import contextvars
import enum
import operator
import re
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from sferic.frontends._torch.callables import OPERATOR_TYPES
from sferic.frontends.guards.paths import Marker

T = TypeVar("T")


class Kind(enum.Enum):
    VALUE = "immutable, and known by its value"
    IDENTITY = "long-lived, and known by its identity"
    TUPLE = "immutable, and known by its items"
    OBJECT = "known by its type, and by what is read from it"


TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
ATOMS = frozenset({int, float, bool, str, bytes, complex, type(None), torch.dtype, torch.device})
FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType)
C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
TUPLE_GETTER = type(vars(collections.namedtuple("Single", "item"))["item"])

_VALUES = (int, float, str, bytes, complex, range, torch.device, torch.finfo, torch.iinfo)
_VALUE_MODULES = ("datetime", "fractions", "pathlib", "pathlib._local")
_BY_IDENTITY = (
    type, bool, type(None), type(...), type(NotImplemented), enum.Enum, int, float, str, bytes, re.Pattern,
    types.ModuleType, types.CodeType, types.GenericAlias, types.UnionType, types.ClassMethodDescriptorType,
    *C_METHODS, *FIELDS, TUPLE_GETTER, contextvars.ContextVar, operator.itemgetter, operator.attrgetter,
    torch.dtype, torch.layout, torch.memory_format, torch.qscheme, Marker, *OPERATOR_TYPES,
)  # fmt: skip
_IMMUTABLE_TYPE = 1 << 8
_HEAP_TYPE = 1 << 9


def _per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Remember each class's answer, but keep no class alive: one may hold a model, or its compiled programs."""
    known: dict[int, T] = {}

    def remembered(cls: type) -> T:
        if id(cls) not in known:
            weakref.finalize(cls, known.pop, id(cls), None).atexit = False
            known[id(cls)] = function(cls)
        return known[id(cls)]

    return remembered


@_per_class
def kind_of(cls: type) -> Kind:
    package = str(cls.__module__).partition(".")[0]
    is_decimal = (cls.__module__, cls.__name__) == ("decimal", "Decimal")  # its module's contexts can change
    if cls in _VALUES or cls.__module__ in _VALUE_MODULES or is_decimal or _is_native_enum(cls) or _is_placement(cls):
        return Kind.VALUE
    if package == "numpy":
        names = {base.__name__ for base in cls.__mro__}
        if names & {"number", "bool", "bool_", "dtype"}:
            return Kind.VALUE
        if names & {"ufunc", "_ArrayFunctionDispatcher"}:
            return Kind.IDENTITY
    if issubclass(cls, _BY_IDENTITY) or package in ("typing", "typing_extensions"):
        return Kind.IDENTITY
    return Kind.TUPLE if issubclass(cls, tuple | frozenset | slice) else Kind.OBJECT


def _is_native_enum(cls: type) -> bool:
    return type(cls).__name__ == "pybind11_type" and hasattr(cls, "__members__")


def _is_placement(cls: type) -> bool:
    """Such as a DTensor's `Shard(0)`."""
    return cls.__module__.startswith("torch.") and any(base.__name__ == "Placement" for base in cls.__mro__)


def is_immutable_class(cls: type) -> bool:
    """Whether no Python code can change the class's attributes."""
    return not cls.__flags__ & _HEAP_TYPE or bool(cls.__flags__ & _IMMUTABLE_TYPE)


def is_free_builtin(value: Any) -> bool:
    """Whether this is a C function that is bound to no object with state."""
    if not issubclass(type(value), types.BuiltinFunctionType):
        return False
    owner = type(value.__self__)
    return kind_of(owner) is Kind.IDENTITY or owner.__name__.startswith(("PyCapsule", "pybind11_"))


def parts(value: Any) -> tuple[Any, ...]:
    """The items of a value of the kind TUPLE."""
    if type(value) is slice:
        return value.start, value.stop, value.step
    return tuple((tuple if isinstance(value, tuple) else frozenset).__iter__(value))


def from_parts(cls: Any, *items: Any) -> Any:
    """The inverse of `parts`. It runs no `__new__` that is written in Python."""
    if cls is slice:
        return slice(*items)
    if cls is torch.Size or hasattr(cls, "n_sequence_fields"):
        return cls(items)
    return (tuple if issubclass(cls, tuple) else frozenset).__new__(cls, items)


@_per_class
def is_builtin_iterator(cls: type) -> bool:
    modules = ("builtins", "itertools", "collections", "_collections")
    return is_immutable_class(cls) and cls.__module__ in modules and hasattr(cls, "__next__")


def is_array(value: Any) -> bool:
    """Whether this is a NumPy array of numbers, found without importing NumPy."""
    return type(value).__name__ == "ndarray" and type(value).__module__ == "numpy" and value.dtype.kind != "O"


@_per_class
def is_numpy_number(cls: type) -> bool:
    """Whether this is a class of NumPy's whose scalars a Python int or float can hold."""
    return cls.__module__ == "numpy" and bool(re.fullmatch(r"float(16|32|64)|u?int\d+", cls.__name__))


def array_root(array: Any) -> Any:
    return array if array.base is None else array.base
