"""Sets, and the views of dicts that act as sets."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from sferic.frontends.bytecode.intercepts import DECLINE, intercept, members
from sferic.frontends.bytecode.library.mappings import VIEWS
from sferic.frontends.bytecode.protocols import iteration, operators
from sferic.frontends.bytecode.protocols.items import as_key
from sferic.frontends.bytecode.sharing import listed

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter

_SETS = (set, frozenset)
_OPERATORS = (
    "__and__ __or__ __sub__ __xor__ __rand__ __ror__ __rsub__ __rxor__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__"
)
_QUERIES = "union intersection difference symmetric_difference issubset issuperset isdisjoint copy __iter__"


def _keys(vm: Interpreter, iterable: Any) -> tuple[Any, ...]:
    return tuple(as_key(vm, item) for item in iteration.each(vm, iterable))


def _opened(vm: Interpreter, members: Any) -> Any:
    for item in listed(vm.containers.whole(members)):
        as_key(vm, item)
    return members


@intercept(frozenset.__new__)
def _new(vm: Interpreter, cls: Any, iterable: Any = (), /) -> Any:
    return frozenset.__new__(cls, _keys(vm, iterable))


@intercept(*members(_SETS, "__contains__"))
def _contains(vm: Interpreter, container: Any, item: Any, /) -> bool:
    return vm.containers.has(container, frozenset(_keys(vm, item)) if type(item) is set else as_key(vm, item))


@intercept(*members(_SETS, _QUERIES), told=True)
def _query(vm: Interpreter, method: Any, container: Any, /, *others: Any) -> Any:
    return method(_opened(vm, container), *(_keys(vm, other) for other in others))


@intercept(*members(_SETS, _OPERATORS), told=True)
def _operate(vm: Interpreter, method: Any, container: Any, other: Any, /) -> Any:
    return method(_opened(vm, container), _opened(vm, other)) if isinstance(other, _SETS) else NotImplemented


@intercept(*members(set, "add discard remove pop clear"), told=True)
def _change(vm: Interpreter, method: Any, container: Any, /, *items: Any) -> Any:
    return vm.containers.change(method, _opened(vm, container), *(as_key(vm, item) for item in items))


@intercept(
    *members(set, "__init__ update intersection_update difference_update symmetric_difference_update"), told=True
)
def _update(vm: Interpreter, method: Any, container: Any, /, *others: Any) -> Any:
    return vm.containers.change(method, _opened(vm, container), *(_keys(vm, other) for other in others))


@intercept(*members(set, "__iand__ __ior__ __isub__ __ixor__"), told=True)
def _operate_in_place(vm: Interpreter, method: Any, container: Any, other: Any, /) -> Any:
    if not isinstance(other, _SETS):
        return NotImplemented
    return vm.containers.change(method, _opened(vm, container), frozenset(_keys(vm, other)))


@intercept(*members(VIEWS, f"{_OPERATORS} isdisjoint"), told=True)
def _operate_on_view(vm: Interpreter, method: Any, view: Any, other: Any, /) -> Any:
    if id(view) in vm.outside.paths:
        return DECLINE
    if not isinstance(other, (*_SETS, *VIEWS)) and method.__name__.strip("_") in operators.COMPARISONS:
        return NotImplemented
    return getattr(set(_keys(vm, view)), method.__name__)(set(_keys(vm, other)))


@intercept(*members(VIEWS, "__contains__"))
def _view_contains(vm: Interpreter, view: Any, wanted: Any, /) -> Any:
    if id(view) in vm.outside.paths:
        return DECLINE
    if "keys" in type(view).__name__:
        return as_key(vm, wanted) in view
    return any(operators.equal(vm, item, wanted) for item in view)
