"""References: the routes by which another process finds its own classes, functions, namespaces and ops.

A library's object is found by its name. A user's is found where a guard has met it, so it needs no importable name:
a lambda, a local class and a script that is later imported all work.
"""

from __future__ import annotations

import enum
import functools
import importlib
import re
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from sferic.frontends._torch.callables import OPERATOR_MODULES, OPERATOR_TYPES
from sferic.frontends.bytecode.kinds import ATOMS
from sferic.frontends.guards.boundary import Guard, GuardKind
from sferic.frontends.guards.paths import (
    AccessPath,
    Attribute,
    CallArgument,
    CallResult,
    Constant,
    Item,
    describe,
)
from sferic.ir.errors import SfericError, ignoring, reraise_interruption
from sferic.runtime._torch import boxed_call, boxed_name
from sferic.stored.fingerprints import Fingerprint, Unstorable, fingerprint, is_installed, is_ours, related

# Pickle gives these back as they were, and nobody holds them by identity but for the singletons.
PLAIN = frozenset({*ATOMS, type(...), type(NotImplemented)} - {torch.dtype})


class Route(NamedTuple):
    """`function(*args)`, where an argument is a route, an earlier reference or a plain value."""

    function: Callable[..., Any]
    args: tuple[Any, ...]


class Known(NamedTuple):
    """In a route, the object of an earlier reference."""

    number: int


class Given(NamedTuple):
    """In a route, what the reader supplies: `args` and `kwargs` of a call, or an object such as the function."""

    name: str


class Reference(NamedTuple):
    route: Route | Given
    fingerprint: Fingerprint | None  # None for an object of Sferic's own, since its source is the same
    related: tuple[int, ...] = ()
    place: str = ""  # the guard's path, if that is the route
    is_argument: bool = False  # the path starts at something that the caller passes


class Unresolved(SfericError):
    """This process, or this call, has no object that matches a reference."""

    def __init__(self, problem: str, is_change: bool, is_argument: bool = False) -> None:
        super().__init__(problem)
        self.is_change = is_change  # the thing is there, and differs
        self.is_argument = is_argument


class References:
    """The references of one stored variant or program. The `given` objects come first."""

    def __init__(self, given: Mapping[str, object]) -> None:
        self.table: list[Reference] = []
        self.numbers: dict[int, int] = {}  # by the object's id
        self._kept: list[object] = []
        for name, thing in given.items():
            self._add(thing, Reference(Given(name), fingerprint(thing, is_guarded=True)))

    def follow_guards(self, guards: Iterable[Guard], own_arguments: Container[int | str]) -> None:
        """Name each object that a guard holds by identity. `own_arguments` are part of the program."""
        held = [guard for guard in guards if guard.kind in (GuardKind.IS, GuardKind.TYPE)]
        held = [guard for guard in held if type(guard.expected) not in PLAIN]
        for guard in held:
            if id(thing := guard.expected) not in self.numbers and self._by_name(thing, installed=True) is None:
                try:
                    route, mark = self._route(guard.path), fingerprint(thing)
                except Unstorable:  # another guard, or a name, may yet lead to it
                    continue
                route = Route(type, (route,)) if guard.kind is GuardKind.TYPE else route
                is_argument = starts_at_argument(guard.path, own_arguments)
                self._add(thing, Reference(route, mark, (), describe(guard.path), is_argument))
        for guard in held:
            self.number(guard.expected)

    def find(self, thing: Any) -> int | None:
        """The number of the object's reference, if it has one or can be found by a name."""
        if (number := self.numbers.get(id(thing))) is None:
            number = self._by_name(thing, installed=False)
        return number

    def number(self, thing: Any) -> int:
        if (number := self.find(thing)) is None:
            name = fingerprint(thing).name if type(thing) is not dict else "one particular dict"
            raise Unstorable(f"it depends on {name}, which another process can't find")
        return number

    def _by_name(self, thing: Any, installed: bool) -> int | None:
        if (route := self._named_route(thing, installed)) is not None:
            return self._add(thing, Reference(route, fingerprint(thing)))
        if (route := own_route(thing)) is not None:
            # Ours may hold another's function under a name, and the user may have replaced that.
            is_foreign = isinstance(thing, FunctionType | BuiltinFunctionType) and not is_ours(thing.__module__)
            return self._add(thing, Reference(route, fingerprint(thing) if is_foreign else None))
        return None

    def _add(self, thing: Any, reference: Reference) -> int:
        if id(thing) in self.numbers:  # the route has led to it, as a module does to its namespace
            return self.numbers[id(thing)]
        number = self.numbers[id(thing)] = len(self.table)
        self.table.append(reference)
        self._kept.append(thing)
        if reference.fingerprint:
            numbers = []
            for position, other in enumerate(related(thing)):
                if id(other) not in self.numbers and (
                    type(other) is dict or self._by_name(other, installed=True) is None
                ):
                    route = Route(_related_at, (Known(number), position))
                    self._add(other, reference._replace(route=route, fingerprint=fingerprint(other)))
                numbers.append(self.numbers[id(other)])
            self.table[number] = reference._replace(related=tuple(numbers))
        return number

    def _named_route(self, thing: Any, installed: bool) -> Route | None:
        cls = type(thing)
        if cls is dict:
            module = sys.modules.get(name) if type(name := thing.get("__name__")) is str else None
            if module is not None and getattr(module, "__dict__", None) is thing and self._by_module(name, installed):
                return Route(vars, (Known(self.number(module)),))
            return None
        if issubclass(cls, ModuleType):
            name = vars(thing).get("__name__")
            is_named = self._by_module(name, installed) and sys.modules.get(name) is thing
            return Route(importlib.import_module, (name,)) if is_named else None
        if issubclass(cls, OPERATOR_TYPES):
            return Route(_operator, (str(thing),))
        if cls in (torch.dtype, torch.layout, torch.memory_format, torch.qscheme):
            return Route(_imported, tuple(str(thing).split(".")))
        if thing is torch.default_generator:
            return Route(_imported, ("torch", "default_generator"))
        if cls is re.Pattern and not installed:
            return Route(re.compile, (thing.pattern, thing.flags))
        if issubclass(cls, BuiltinFunctionType):
            if (name := boxed_name(thing)) is not None:
                return Route(boxed_call, (name,))
            name = thing.__name__
            for at, module in enumerate(OPERATOR_MODULES):  # where a user's patch of `torch.sin` doesn't reach
                if getattr(module, name, None) is thing:
                    return Route(_binding, (at, name))
        if (member := _as_member(thing)) and self._by_module(member[0].__module__, installed):
            owner = self.find(member[0])
            return None if owner is None else Route(member[1], (Known(owner), member[2]))
        names = _names_of(thing) if callable(thing) else ()
        for module, name in names:
            if self._by_module(module, installed) and module in sys.modules:
                with ignoring(AttributeError):
                    if _imported(module, name) is thing:
                        return Route(_imported, (module, name))
        return None

    @staticmethod
    def _by_module(name: object, installed: bool) -> bool:
        return is_installed(name) if installed else type(name) is str

    def _route(self, path: AccessPath | int | str) -> Any:
        match path:
            case Constant(value):
                return self._constant(value)
            case CallArgument(key):
                return Route(_item, (Given("args" if isinstance(key, int) else "kwargs"), self._constant(key)))
            case Attribute(base, name):
                return Route(getattr, (self._route(base), name))
            case Item(base, key):
                return Route(_item, (self._route(base), self._route(key)))
            case CallResult(function, args, serial):
                if serial:
                    raise Unstorable("only the guards may draw it")
                return Route(_called, (Known(self.number(function)), *map(self._route, args)))
        return self._constant(path)

    def _constant(self, value: Any) -> Any:
        if type(value) is tuple and id(value) not in self.numbers:
            return Route(_tuple, tuple(map(self._constant, value)))
        return value if type(value) in PLAIN else Known(self.number(value))


def starts_at_argument(path: AccessPath, own_arguments: Container[int | str]) -> bool:
    """Whether a path leads into what the caller passes, or into torch's modes, rather than into the program."""
    while type(path) is not Constant:
        if isinstance(path, CallArgument):
            return path.key not in own_arguments
        if isinstance(path, CallResult):
            moving = [arg for arg in path.args if type(arg) is not Constant]
            if not moving:
                return getattr(path.function, "__name__", "") not in ("read_field", "get", "getattr", "tuple", "len")
            path = moving[0]
        else:
            path = path.base  # type: ignore[union-attr]
    return False


def resolve(table: Iterable[Reference], given: Mapping[str, object]) -> list[Any]:
    """The object of each reference. Raises Unresolved."""
    references, found = list(table), list[Any]()

    def follow(route: Any) -> Any:
        if type(route) is Route:
            return route.function(*map(follow, route.args))
        if type(route) is Known:
            return found[route.number]
        return given[route.name] if type(route) is Given else route

    for reference in references:
        wanted = reference.fingerprint
        try:
            found.append(thing := follow(reference.route))
            actual = wanted and fingerprint(thing, is_guarded=type(reference.route) is Given)
        except Exception as error:
            reraise_interruption(error)
            what = f"`{reference.place}`" if reference.place else wanted.name if wanted else "a part of Sferic"
            raise Unresolved(f"{what} can't be found", False, reference.is_argument) from error
        if wanted and actual and actual != wanted:
            raise _mismatch(reference, wanted, actual)
    for reference, thing in zip(references, found, strict=True):
        if reference.fingerprint and [*map(id, related(thing))] != [id(found[at]) for at in reference.related]:
            problem = f"{reference.fingerprint.name} has other bases, or lies in another module"
            raise Unresolved(problem, not reference.is_argument, reference.is_argument)
    if len({*map(id, found)}) < len(found):
        raise Unresolved("two classes, functions or modules that were distinct are one", False)
    return found


def _mismatch(reference: Reference, wanted: Fingerprint, actual: Fingerprint) -> Unresolved:
    if actual.name != wanted.name:
        place = f"`{reference.place}`" if reference.place else "what it was saved for"
        return Unresolved(f"{place} was {wanted.name}, and is {actual.name}", False, reference.is_argument)
    if actual.library != wanted.library:
        was, now = wanted.library or "your own code", actual.library or "your own code"
        return Unresolved(f"it was saved with {was}, and this process has {now}", True)
    return Unresolved(f"{wanted.name} has changed", True, reference.is_argument)


# Finding an object's name.


def _as_member(thing: Any) -> tuple[type, Callable[..., Any], str] | None:
    """The class that holds a member of an enum, or a method or a field that C defines."""
    if isinstance(thing, enum.Enum):
        is_listed = type(thing).__members__.get(thing._name_) is thing
        return (type(thing), _enum_member, thing._name_) if is_listed else None
    if type(thing).__module__ == "builtins" and isinstance(owner := getattr(thing, "__objclass__", None), type):
        name = thing.__name__
        return (owner, _own_member, name) if vars(owner).get(name) is thing else None
    return None


def _names_of(thing: Any) -> Iterator[tuple[Any, str]]:
    for attribute in ("__qualname__", "__name__"):
        with ignoring(Exception):  # a user's object may raise anything
            if type(name := getattr(thing, attribute)) is str:
                yield getattr(thing, "__module__", None) or type(thing).__module__, name


def own_route(thing: Any) -> Route | None:
    """The route of an object that one of Sferic's modules holds, such as a sentinel or a private name of torch's."""
    route = _own_routes(len(sys.modules)).get(id(thing))
    if route is None or type(thing) is tuple:
        return None
    with ignoring(LookupError):
        if route.function(*route.args) is thing:
            return route
    return None


@functools.lru_cache(maxsize=1)
def _own_routes(module_count: int) -> dict[int, Route]:
    routes = {id(sys.modules): Route(_global, ("sys", "modules"))}
    for module in sorted(filter(is_ours, list(sys.modules))):
        for name, value in list(vars(sys.modules[module]).items()):
            if type(value) not in PLAIN and not name.startswith("__") and id(value) not in routes:
                routes[id(value)] = Route(_global, (module, name))
                if type(value) in (tuple, list) and name.isupper():
                    for at, item in enumerate(value):
                        routes.setdefault(id(item), Route(_global, (module, name, at)))
    return routes


# The steps of routes.


def _imported(module: str, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), sys.modules.get(module) or importlib.import_module(module))


def _global(module: str, name: str, position: int | None = None) -> Any:
    value = vars(sys.modules.get(module) or importlib.import_module(module))[name]
    return value if position is None else value[position]


def _operator(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), torch.ops)


def _binding(module: int, name: str) -> Any:
    return getattr(OPERATOR_MODULES[module], name)


def _enum_member(owner: type[enum.Enum], name: str) -> Any:
    return owner.__members__[name]


def _own_member(owner: type, name: str) -> Any:
    return vars(owner)[name]


def _related_at(thing: Any, position: int) -> Any:
    return related(thing)[position]


def _item(container: Any, key: Any) -> Any:
    """No guard has checked the container's type yet, and a `defaultdict` would answer by changing itself."""
    if isinstance(container, dict) and not dict.__contains__(container, key):
        raise KeyError(key)
    return container[key]


def _called(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items
