"""The builtin functions, and the `operator` module, that stand for one of Python's protocols."""

from __future__ import annotations

import functools
import operator
import sys
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch

from sferic.frontends.bytecode import calls
from sferic.frontends.bytecode.decoder import NULL
from sferic.frontends.bytecode.deferred import visible_type
from sferic.frontends.bytecode.instructions import cell_contents
from sferic.frontends.bytecode.intercepts import DECLINE, intercept, members, reads_frame
from sferic.frontends.bytecode.kinds import Kind, kind_of
from sferic.frontends.bytecode.protocols import attributes, items, operators, text
from sferic.frontends.guards.paths import MISSING

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter

intercept(len)(items.length)
intercept(operator.getitem)(items.get)
intercept(operator.setitem)(items.put)
intercept(operator.delitem)(items.delete)
intercept(operator.contains)(items.contains)
intercept(operator.truth)(operators.truth)
intercept(operator.is_)(operators.identical)
intercept(operator.is_not)(lambda vm, left, right, /: not operators.identical(vm, left, right))
intercept(operator.not_)(lambda vm, value, /: not operators.truth(vm, value))
intercept(operator.call)(lambda vm, function, /, *args, **kwargs: calls.start(vm, function, args, kwargs))
intercept(bool)(lambda vm, value=False, /: operators.truth(vm, value))
intercept(abs)(lambda vm, value, /: operators.unary(vm, "abs", value))
intercept(slice)(lambda vm, /, *args: slice(*args))
intercept(range)(lambda vm, /, *args: range(*(operators.as_index(vm, arg) for arg in args)))
intercept(callable)(lambda vm, value, /: attributes.lookup(vm, visible_type(value), "__call__") is not MISSING)
intercept(str)(lambda vm, /, object="": text.render(vm, str, object))
intercept(repr, ascii, format, told=True)(text.render)


def _intercept_operators(protocol: Any, names: list[str]) -> None:
    for name in names:
        intercept(getattr(operator, f"__{name}__"))(lambda vm, /, *args, name=name: protocol(vm, name, *args))


_intercept_operators(operators.binary, [*operators.BINARY, *(f"i{name}" for name in operators.BINARY)])
_intercept_operators(operators.compare, [*operators.COMPARISONS])
_intercept_operators(operators.unary, [*operators.UNARY])


@intercept(pow)
def _power(vm: Interpreter, /, base: Any, exp: Any, mod: Any = None) -> Any:
    return operators.binary(vm, "pow", base, exp) if mod is None else DECLINE


@intercept(divmod)
def _divide(vm: Interpreter, left: Any, right: Any, /) -> Any:
    if {visible_type(left), visible_type(right)} == {int} and right != 0:
        return left // right, left % right
    return DECLINE


@intercept(operator.itemgetter.__call__)
def _get_items(vm: Interpreter, getter: Any, container: Any, /) -> Any:
    found = tuple(items.get(vm, container, key) for key in getter.__reduce__()[1])
    return found if found[1:] else found[0]


@intercept(operator.attrgetter.__call__)
def _get_attributes(vm: Interpreter, getter: Any, owner: Any, /) -> Any:
    found = tuple(functools.reduce(vm.getattr, path.split("."), owner) for path in getter.__reduce__()[1])
    return found if found[1:] else found[0]


@intercept(operator.methodcaller)
def _make_method_caller(vm: Interpreter, name: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _method_caller(name, args, kwargs)


def _method_caller(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return lambda owner: getattr(owner, name)(*args, **kwargs)


def _name(vm: Interpreter, name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"attribute name must be string, not {attributes.type_name(name)!r}")
    return str.__str__(vm.outside.fix(name))


@intercept(getattr)
def _getattr(vm: Interpreter, owner: Any, name: Any, default: Any = MISSING, /) -> Any:
    return vm.getattr(owner, _name(vm, name), default)


@intercept(hasattr)
def _hasattr(vm: Interpreter, owner: Any, name: Any, /) -> bool:
    if isinstance(owner, torch.Tensor) and name in ("shape", "dtype", "device", "ndim"):
        return True  # without making it an input
    return attributes.find(vm, owner, _name(vm, name)) is not MISSING


@intercept(setattr)
def _setattr(vm: Interpreter, owner: Any, name: Any, value: Any, /) -> None:
    attributes.put(vm, owner, _name(vm, name), value)


@intercept(delattr)
def _delattr(vm: Interpreter, owner: Any, name: Any, /) -> None:
    attributes.delete(vm, owner, _name(vm, name))


@intercept(id, object.__hash__, told=True)
def _address(vm: Interpreter, function: Any, value: Any, /) -> Any:
    """`copy` and `torch` use addresses only to tell objects apart. Other code may compute with them."""
    if vm.frames and vm.frames[-1].routine.is_library:
        vm.outside.note_identity(value)
    elif id(value) in vm.outside.paths:
        return vm.outside.ask(function, value, may_vary=True)
    return function(value)


@intercept(hash)
def _hash(vm: Interpreter, value: Any, /) -> Any:
    method = attributes.lookup(vm, visible_type(value), "__hash__")
    if kind_of(visible_type(value)) is Kind.OBJECT and method is not None:
        result = attributes.call_method(vm, method, value)
        return hash(result) if type(method) is FunctionType else result
    return hash(items.as_key(vm, value))


@intercept(*members((tuple, frozenset), "__hash__"), told=True)
def _hash_parts(vm: Interpreter, method: Any, value: Any, /) -> Any:
    for part in vm.items(method.__objclass__.__iter__(value)):
        items.as_key(vm, part)
    return method(value)


# The builtins that look at their caller.


@reads_frame(locals)
def _locals(vm: Interpreter, /) -> Any:
    frame = vm.frames[-1]
    if frame.namespace is not None:
        return frame.namespace
    code = frame.routine.code
    cells = {*code.co_cellvars, *code.co_freevars}
    values = {
        name: cell_contents(vm, value) if name in cells and value is not NULL else value
        for name, value in zip(frame.routine.slots, frame.locals, strict=True)
    }
    return {name: value for name, value in values.items() if value is not NULL and value is not MISSING}


@reads_frame(globals)
def _globals(vm: Interpreter, /) -> Any:
    return vm.frames[-1].globals


@reads_frame(vars)
def _vars(vm: Interpreter, owner: Any = MISSING, /) -> Any:
    namespace = _locals(vm) if owner is MISSING else attributes.find(vm, owner, "__dict__")
    return vars(owner) if namespace is MISSING else namespace


@reads_frame(dir)
def _dir(vm: Interpreter, owner: Any = MISSING, /) -> Any:
    return sorted(vm.items(_locals(vm) if owner is MISSING else attributes.call_special(vm, owner, "__dir__")))


@reads_frame(eval, exec, told=True)
def _evaluate(vm: Interpreter, function: Any, code: Any, globals_: Any = None, locals_: Any = None, /) -> Any:
    vm.refuse(f"it calls {function.__name__}")
    if globals_ is None:
        globals_, locals_ = _globals(vm), _locals(vm) if locals_ is None else locals_
    return calls.natively(vm, function, (code, globals_, locals_), {})


@reads_frame(super)
def _super(vm: Interpreter, /, *args: Any) -> Any:
    if args:
        return super(*args)
    frame = vm.frames[-1]
    code, slots = frame.routine.code, frame.routine.slots
    if not code.co_argcount or "__class__" not in code.co_freevars:
        raise RuntimeError("super(): __class__ cell not found" if code.co_argcount else "super(): no arguments")
    owner = cell_contents(vm, frame.locals[0]) if slots[0] in code.co_cellvars else frame.locals[0]
    return super(cell_contents(vm, frame.locals[slots.index("__class__")]), owner)


@reads_frame(sys.exception, sys.exc_info, told=True)
def _current_exception(vm: Interpreter, function: Any, /) -> Any:
    error = vm.handled()
    if error is None:
        return vm.outside.ask(function)
    return error if function is sys.exception else (type(error), error, error.__traceback__)
