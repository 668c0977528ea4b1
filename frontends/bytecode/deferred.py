"""Values that later calls compute anew: symbolic numbers, and the text and NumPy scalars made from them.

They exist only inside the interpreter. `Concretizer` replaces them before anyone else can see them.
"""

import operator
from collections import OrderedDict, deque
from collections.abc import Callable, Container
from functools import cache, partial
from types import CellType, FunctionType, MemberDescriptorType, MethodType
from typing import Any, Self

import torch
from attrs import frozen

from sferic.frontends.bytecode.kinds import ATOMS, Kind, from_parts, is_immutable_class, kind_of, parts
from sferic.frontends.guards.paths import MISSING, AccessPath
from sferic.frontends.recording import concrete, is_symbolic, python_type


@frozen(eq=False)
class DeferredCall:
    """`function(*args)`, which is `value` in this call."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    value: Any


@frozen(eq=False)
class OutsideString:
    """Whatever string is at a path, which is `value` in this call."""

    path: AccessPath
    value: str


class DeferredText(str):
    """A string that may differ on the next call. Printing or keeping it freezes nothing; any other use guards it."""

    __slots__ = ("recipe",)
    recipe: DeferredCall | OutsideString

    def __new__(cls, recipe: DeferredCall | OutsideString) -> Self:
        text = super().__new__(cls, recipe.value)
        text.recipe = recipe
        return text


def _specializing(function: Callable[..., Any]) -> Any:
    return lambda self, *others: function(self.__class__(self.number.specialize()), *others)


class DeferredScalar:
    """A NumPy scalar that holds a symbolic number. Native code that converts or compares it specializes that."""

    __slots__ = ("number", "recipe")

    def __init__(self, cls: type, number: Any) -> None:
        self.number = number
        self.recipe = DeferredCall(cls, (number,), cls(concrete(number)))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.recipe.value)

    __bool__, __index__ = _specializing(bool), _specializing(operator.index)
    __int__, __float__ = _specializing(int), _specializing(float)
    __eq__, __hash__ = _specializing(operator.eq), _specializing(hash)
    __repr__, __str__, __format__ = _specializing(repr), _specializing(str), _specializing(format)


DEFERRED = (DeferredText, DeferredScalar)  # each has a `recipe`


def visible_type(value: Any) -> type:
    """The type that the value would have in an eager run."""
    cls = type(value)
    if cls in DEFERRED:
        return type(value.recipe.value)
    return python_type(value) if is_symbolic(value) else cls


def current_value(value: Any, copy: bool = False) -> Any:
    """What the value is in this call. It looks inside lists and dicts only if it may `copy` them."""
    cls = type(value)
    if cls in ATOMS:
        return value
    if cls in DEFERRED:
        return value.recipe.value
    if cls is DeferredCall:
        return value.value
    if is_symbolic(value):
        return concrete(value)
    if kind_of(cls) is Kind.TUPLE:
        return _map_parts(value, lambda item: current_value(item, copy))
    if copy and cls is list:
        return [current_value(item, copy) for item in value]
    if copy and cls is dict:
        return {key: current_value(item, copy) for key, item in value.items()}
    return value


def _map_parts(value: Any, function: Callable[[Any], Any]) -> Any:
    old = parts(value)
    new = [function(item) for item in old]
    return value if all(a is b for a, b in zip(old, new, strict=True)) else from_parts(type(value), *new)


def instance_dict(value: Any) -> dict[str, Any] | None:
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else None


def read_field(field: Any, owner: Any) -> Any:
    """The value of a slot, a cell or another field kept in C, or MISSING."""
    try:
        return field.__get__(owner)
    except (AttributeError, ValueError):
        return MISSING


def slots_of(cls: type) -> list[Any]:
    spaces = (vars(base) for base in cls.__mro__ if not is_immutable_class(base) and "__slots__" in vars(base))
    return [field for space in spaces for field in space.values() if type(field) is MemberDescriptorType]


CELL_CONTENTS = vars(CellType)["cell_contents"]
_C_FIELDS = {
    CellType: [CELL_CONTENTS],
    FunctionType: [vars(FunctionType)[name] for name in ("__defaults__", "__kwdefaults__")],
    BaseException: [vars(BaseException)["args"]],
}


class Concretizer:
    """Replace the deferred values in the objects that this call made, before native code or the user sees them."""

    def __init__(self, outside: Container[int]) -> None:
        self.outside = outside
        self.seen: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        pending: list[Any] = []
        result = self.replacement(value, pending)
        while pending:
            self.concretize_inside(pending.pop(), pending)
        return result

    def replacement(self, value: Any, pending: list[Any]) -> Any:
        """The plain form of a value. Every result passes here, so it mustn't fail: no recursion, no hashing."""
        seen, waiting = self.seen, [value]
        while waiting:
            item = new = waiting.pop()
            if id(item) in seen:
                continue
            if issubclass(type(item), tuple | frozenset | slice):
                if unseen := [part for part in parts(item) if id(part) not in seen]:
                    waiting += [item, *unseen]
                    continue
                new = _map_parts(item, lambda part: seen[id(part)][1])
            elif type(type(item)).__hash__ is None:
                if id(item) not in self.outside:
                    pending.append(item)
            else:
                new = current_value(item)
                if new is item and kind_of(type(item)) is Kind.OBJECT and id(item) not in self.outside:
                    pending.append(item)
            seen[id(item)] = item, new
        return seen[id(value)][1]

    def concretize_inside(self, value: Any, pending: list[Any]) -> None:
        cls = type(value)
        for base in (OrderedDict, dict, list, deque):
            if issubclass(cls, base):
                items: Any = dict.items(value) if issubclass(cls, dict) else enumerate(base.__iter__(value))
                for key, old in list(items):
                    if (new := self.replacement(old, pending)) is not old:
                        base.__setitem__(value, key, new)
                break
        for field in slots_of(cls) + [f for base, fields in _C_FIELDS.items() if issubclass(cls, base) for f in fields]:
            old = read_field(field, value)
            if old is not MISSING and (new := self.replacement(old, pending)) is not old:
                field.__set__(value, new)
        self.replacement(instance_dict(value), pending)
        if cls is FunctionType:
            self.replacement(value.__closure__, pending)
        elif cls is partial:
            args = self.replacement(value.args, pending)
            self.replacement((value.func, value.keywords), pending)
            value.__setstate__((value.func, args, value.keywords, vars(value)))
        elif cls is MethodType:
            self.replacement(value.__self__, pending)


# Stand-ins that print as the objects of an eager run would.


@frozen(repr=False)
class PrintedObject:
    """An object of which only the text is left."""

    as_str: str
    as_repr: str

    def __str__(self) -> str:
        return self.as_str

    def __repr__(self) -> str:
        return self.as_repr


def with_grad_fn_name(data: torch.Tensor, history: str | bool, is_parameter: bool) -> torch.Tensor:
    """A tensor whose `grad_fn` has the name `history`, or a leaf that requires grad if `history` is true."""
    if is_parameter:
        return torch.nn.Parameter(data, bool(history))
    if not isinstance(history, str):
        return data.requires_grad_() if history else data
    with torch.enable_grad():
        result: torch.Tensor = _identity_named(history).apply(data.requires_grad_())
    return result


@cache
def _identity_named(name: str) -> Any:
    function: Any = type("Identity", (torch.autograd.Function,), {"forward": staticmethod(lambda _, x: x.clone())})
    with torch.enable_grad():
        type(function.apply(torch.zeros((), requires_grad=True)).grad_fn).__name__ = name
    return function
