"""Rules for the builtins, and the functions of `operator`, that stand for a protocol or look at their caller."""

import functools
import operator
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch

from sferic.frontends.bytecode import calls
from sferic.frontends.bytecode.calls import DECLINE, members, rule
from sferic.frontends.bytecode.decoder import NULL
from sferic.frontends.bytecode.deferred import visible_type
from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.frontends.bytecode.kinds import Kind, kind_of
from sferic.frontends.bytecode.protocols import attributes, items, operators, text
from sferic.frontends.bytecode.rules.torch_bindings import call_torch, has_graph_value, run_directly, run_specialized
from sferic.frontends.bytecode.rules.torch_modules import member_named
from sferic.frontends.guards.paths import MISSING, address_as_key

_OPERATORS: dict[Any, tuple[Callable[..., Any], str]] = {
    getattr(operator, f"__{name}__"): (protocol, name)
    for protocol, names in (
        (operators.binary, [*operators.BINARY, *(f"i{name}" for name in operators.BINARY)]),
        (operators.compare, operators.COMPARISONS),
        (operators.unary, operators.UNARY),
    )
    for name in names
}

rule(len)(lambda vm, callee, value, /: items.length(vm, value))
rule(operator.getitem)(lambda vm, callee, container, key, /: items.get(vm, container, key))
rule(operator.setitem)(lambda vm, callee, container, key, value, /: items.put(vm, container, key, value))
rule(operator.delitem)(lambda vm, callee, container, key, /: items.delete(vm, container, key))
rule(operator.contains)(lambda vm, callee, container, item, /: items.contains(vm, container, item))
rule(operator.truth)(lambda vm, callee, value, /: operators.truth(vm, value))
rule(operator.is_)(lambda vm, callee, left, right, /: operators.identical(vm, left, right))
rule(operator.is_not)(lambda vm, callee, left, right, /: not operators.identical(vm, left, right))
rule(operator.not_)(lambda vm, callee, value, /: not operators.truth(vm, value))
rule(operator.call)(lambda vm, callee, function, /, *args, **kwargs: calls.start(vm, function, args, kwargs))
rule(bool)(lambda vm, callee, value=False, /: operators.truth(vm, value))
rule(abs)(lambda vm, callee, value, /: operators.unary(vm, "abs", value))
rule(slice)(lambda vm, callee, /, *args: slice(*args))
rule(range)(lambda vm, callee, /, *args: range(*(operators.as_index(vm, arg) for arg in args)))
rule(callable)(lambda vm, callee, value, /: attributes.lookup(vm, visible_type(value), "__call__") is not MISSING)
rule(str)(lambda vm, callee, /, object="": text.render(vm, str, object))
rule(repr, ascii, format)(text.render)


@rule(*_OPERATORS)
def _operate(vm: Interpreter, function: Any, /, *operands: Any) -> Any:
    protocol, name = _OPERATORS[function]
    return protocol(vm, name, *operands)


@rule(pow)
def _power(vm: Interpreter, callee: Any, /, base: Any, exp: Any, mod: Any = None) -> Any:
    if mod is None:
        return operators.binary(vm, "pow", base, exp)
    return call_torch(vm, run_specialized, pow, base, exp, mod) if has_graph_value((base, exp, mod)) else DECLINE


@rule(divmod)
def _divide(vm: Interpreter, callee: Any, left: Any, right: Any, /) -> Any:
    if {visible_type(left), visible_type(right)} == {int} and right != 0:
        return left // right, left % right
    return call_torch(vm, run_directly, divmod, left, right) if has_graph_value((left, right)) else DECLINE


@rule(operator.itemgetter.__call__)
def _get_items(vm: Interpreter, callee: Any, getter: Any, container: Any, /) -> Any:
    found = tuple(items.get(vm, container, key) for key in getter.__reduce__()[1])
    return found if found[1:] else found[0]


@rule(operator.attrgetter.__call__)
def _get_attributes(vm: Interpreter, callee: Any, getter: Any, owner: Any, /) -> Any:
    found = tuple(functools.reduce(vm.getattr, path.split("."), owner) for path in getter.__reduce__()[1])
    return found if found[1:] else found[0]


@rule(operator.methodcaller)
def _make_method_caller(vm: Interpreter, callee: Any, name: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _method_caller(name, args, kwargs)


def _method_caller(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return lambda owner: getattr(owner, name)(*args, **kwargs)


def _name(vm: Interpreter, name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"attribute name must be string, not {attributes.type_name(name)!r}")
    return str.__str__(vm.outside.specialize(name))


@rule(getattr)
def _getattr(vm: Interpreter, callee: Any, owner: Any, name: Any, default: Any = MISSING, /) -> Any:
    member = member_named(vm, owner, name)
    return vm.getattr(owner, _name(vm, name), default) if member is MISSING else member


@rule(hasattr)
def _hasattr(vm: Interpreter, callee: Any, owner: Any, name: Any, /) -> bool:
    if isinstance(owner, torch.Tensor) and name in ("shape", "dtype", "device", "ndim"):
        return True  # without making it an input
    return member_named(vm, owner, name) is not MISSING or attributes.find(vm, owner, _name(vm, name)) is not MISSING


@rule(setattr)
def _setattr(vm: Interpreter, callee: Any, owner: Any, name: Any, value: Any, /) -> None:
    attributes.put(vm, owner, _name(vm, name), value)


@rule(delattr)
def _delattr(vm: Interpreter, callee: Any, owner: Any, name: Any, /) -> None:
    attributes.delete(vm, owner, _name(vm, name))


@rule(id, object.__hash__)
def _address(vm: Interpreter, function: Any, value: Any, /) -> Any:
    """`copy` and `torch` use addresses only to tell objects apart. Other code may compute with them."""
    if vm.frames and vm.frames[-1].code.is_library:
        vm.outside.note_identity(value)
    elif id(value) in vm.outside.paths or (isinstance(value, type) and vm.outside.is_constant(value)):
        return vm.outside.guarded_call(address_as_key if _is_only_a_key(vm) else function, value, may_vary=True)
    return function(value)


def _is_only_a_key(vm: Interpreter) -> bool:
    """Whether the result of `id` goes straight to a dict or a set that the call has made, as in `seen[id(x)]`."""
    frame = vm.frames[-1] if vm.frames else None
    if frame is None or frame.before is None or not any(each is id for each in frame.before[0][len(frame.stack) :]):
        return False
    (name, arg), (following, _), *_ = *frame.code.decoded.instructions[frame.next : frame.next + 2], ("", 0), ("", 0)
    if name in ("binary_subscr", "store_subscr", "delete_subscr"):
        container = frame.stack[-1]
    elif name == "load_fast" and following == "contains_op":
        container = frame.locals[arg]
    elif (name, arg) == ("call", 1):
        method = frame.stack[-2] if frame.stack[-1] is NULL else frame.stack[-1]
        container = method.__self__ if type(method) is BuiltinFunctionType else None
    else:
        return False
    return type(container) in (dict, set) and id(container) not in vm.outside.paths


@rule(hash)
def _hash(vm: Interpreter, callee: Any, value: Any, /) -> Any:
    method = attributes.lookup(vm, visible_type(value), "__hash__")
    if kind_of(visible_type(value)) is Kind.OBJECT and method is not None:
        result = attributes.call_method(vm, method, value)
        return hash(result) if type(method) is FunctionType else result
    key = items.as_key(vm, value)
    is_seeded = type(key) in (str, bytes, tuple) and vm.outside.is_constant(key)  # so it differs between processes
    code = vm.frames[-1].code if vm.frames else None
    if is_seeded and code and not code.is_library and code.native.co_name != "__hash__":  # which serves look-ups
        return vm.outside.guarded_call(hash, key)
    return hash(key)


@rule(*members((tuple, frozenset), "__hash__"))
def _hash_parts(vm: Interpreter, method: Any, value: Any, /) -> Any:
    for part in vm.items(method.__objclass__.__iter__(value)):
        items.as_key(vm, part)
    return method(value)


# The builtins that look at their caller.


@rule(locals, reads_frame=True)
def _locals(vm: Interpreter, callee: Any, /) -> Any:
    frame = vm.frames[-1]
    if frame.namespace is not None:
        return frame.namespace
    code = frame.code.native
    cells = {*code.co_cellvars, *code.co_freevars}
    values = {
        name: vm.outside.cell_contents(value) if name in cells and value is not NULL else value
        for name, value in zip(frame.code.slots, frame.locals, strict=True)
    }
    return {name: value for name, value in values.items() if value is not NULL and value is not MISSING}


@rule(globals, reads_frame=True)
def _globals(vm: Interpreter, callee: Any, /) -> Any:
    return vm.frames[-1].globals


@rule(vars, reads_frame=True)
def _vars(vm: Interpreter, callee: Any, owner: Any = MISSING, /) -> Any:
    namespace = _locals(vm, locals) if owner is MISSING else attributes.find(vm, owner, "__dict__")
    return vars(owner) if namespace is MISSING else namespace


@rule(dir, reads_frame=True)
def _dir(vm: Interpreter, callee: Any, owner: Any = MISSING, /) -> Any:
    return sorted(vm.items(_locals(vm, locals) if owner is MISSING else attributes.call_special(vm, owner, "__dir__")))


@rule(eval, exec, reads_frame=True)
def _evaluate(vm: Interpreter, function: Any, code: Any, globals_: Any = None, locals_: Any = None, /) -> Any:
    vm.refuse(f"it calls {function.__name__}")
    if globals_ is None:
        globals_, locals_ = _globals(vm, globals), _locals(vm, locals) if locals_ is None else locals_
    return calls.call_unrecorded(vm, function, (code, globals_, locals_), {})


@rule(super, reads_frame=True)
def _super(vm: Interpreter, callee: Any, /, *args: Any) -> Any:
    if args:
        return super(*args)
    frame = vm.frames[-1]
    code, slots = frame.code.native, frame.code.slots
    if not code.co_argcount or "__class__" not in code.co_freevars:
        raise RuntimeError("super(): __class__ cell not found" if code.co_argcount else "super(): no arguments")
    owner = vm.outside.cell_contents(frame.locals[0]) if slots[0] in code.co_cellvars else frame.locals[0]
    return super(vm.outside.cell_contents(frame.locals[slots.index("__class__")]), owner)


@rule(sys.exception, sys.exc_info, reads_frame=True)
def _current_exception(vm: Interpreter, function: Any, /) -> Any:
    error = vm.handled()
    if error is None:
        return vm.outside.guarded_call(function)
    return error if function is sys.exception else (type(error), error, error.__traceback__)
