"""The instructions that move values, build containers and apply operators."""

from types import CellType
from typing import Any

from sferic.frontends.bytecode.decoder import NULL, too_many_values
from sferic.frontends.bytecode.deferred import CELL_CONTENTS
from sferic.frontends.bytecode.frames import Frame, operation
from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.frontends.bytecode.kinds import TENSORS
from sferic.frontends.bytecode.protocols import attributes, items, iteration, operators, text
from sferic.frontends.guards.paths import MISSING


@operation
def push(vm: Interpreter, frame: Frame, value: Any) -> None:
    frame.stack.append(value)


@operation
def pop(vm: Interpreter, frame: Frame, _: int) -> None:
    frame.stack.pop()


@operation
def copy(vm: Interpreter, frame: Frame, depth: int) -> None:
    frame.stack.append(frame.stack[-depth])


@operation
def swap(vm: Interpreter, frame: Frame, depth: int) -> None:
    stack = frame.stack
    stack[-1], stack[-depth] = stack[-depth], stack[-1]


@operation
def native(vm: Interpreter, frame: Frame, arg: tuple[Any, int]) -> None:
    function, count = arg
    frame.stack.append(function(*frame.take(count)))


# Variables.


def _unbound(frame: Frame, slot: int) -> NameError:
    name = frame.code.slots[slot]
    if name in frame.code.native.co_freevars:
        message = f"cannot access free variable {name!r} where it is not associated with a value in enclosing scope"
        return NameError(message, name=name)
    return UnboundLocalError(f"cannot access local variable {name!r} where it is not associated with a value")


def _undefined(name: str) -> NameError:
    return NameError(f"name {name!r} is not defined", name=name)


@operation
def load_fast(vm: Interpreter, frame: Frame, slot: int) -> None:
    value = frame.locals[slot]
    if value is NULL:
        raise _unbound(frame, slot)
    frame.stack.append(value)


@operation
def load_fast_and_clear(vm: Interpreter, frame: Frame, slot: int) -> None:
    frame.stack.append(frame.locals[slot])
    frame.locals[slot] = NULL


@operation
def store_fast(vm: Interpreter, frame: Frame, slot: int) -> None:
    value = frame.locals[slot] = frame.stack.pop()
    if vm.recording and type(value) in TENSORS and not frame.code.is_library:
        vm.recorder.name(value, frame.code.slots[slot])


@operation
def delete_fast(vm: Interpreter, frame: Frame, slot: int) -> None:
    if frame.locals[slot] is NULL:
        raise _unbound(frame, slot)
    frame.locals[slot] = NULL


@operation
def make_cell(vm: Interpreter, frame: Frame, slot: int) -> None:
    value = frame.locals[slot]
    frame.locals[slot] = CellType() if value is NULL else CellType(value)


@operation
def load_deref(vm: Interpreter, frame: Frame, slot: int) -> None:
    value = vm.outside.cell_contents(frame.locals[slot])
    if value is MISSING:
        raise _unbound(frame, slot)
    frame.stack.append(value)


@operation
def store_deref(vm: Interpreter, frame: Frame, slot: int) -> None:
    vm.outside.set_field(frame.locals[slot], CELL_CONTENTS, frame.stack.pop())


@operation
def delete_deref(vm: Interpreter, frame: Frame, slot: int) -> None:
    if vm.outside.cell_contents(frame.locals[slot]) is MISSING:
        raise _unbound(frame, slot)
    vm.outside.set_field(frame.locals[slot], CELL_CONTENTS, MISSING)


@operation
def load_global(vm: Interpreter, frame: Frame, name: str) -> None:
    value = vm.containers.get(frame.globals, name)
    if value is MISSING:
        value = vm.containers.get(frame.builtins, name)
        if value is MISSING:
            raise _undefined(name)
    frame.stack.append(value)


@operation
def store_global(vm: Interpreter, frame: Frame, name: str) -> None:
    vm.containers.put(frame.globals, name, frame.stack.pop())


@operation
def delete_global(vm: Interpreter, frame: Frame, name: str) -> None:
    if not vm.containers.has(frame.globals, name):
        raise _undefined(name)
    vm.containers.put(frame.globals, name, MISSING)


# The names of a class body.


def _push_from(vm: Interpreter, frame: Frame, namespace: Any, name: str) -> bool:
    try:
        frame.stack.append(items.get(vm, namespace, name))
    except KeyError:
        return False
    return True


@operation
def load_locals(vm: Interpreter, frame: Frame, _: int) -> None:
    frame.stack.append(frame.namespace)


@operation
def load_name(vm: Interpreter, frame: Frame, name: str) -> None:
    if not _push_from(vm, frame, frame.namespace, name):
        load_global(vm, frame, name)


@operation
def load_from_dict_or_globals(vm: Interpreter, frame: Frame, name: str) -> None:
    if not _push_from(vm, frame, frame.stack.pop(), name):
        load_global(vm, frame, name)


@operation
def load_from_dict_or_deref(vm: Interpreter, frame: Frame, slot: int) -> None:
    if not _push_from(vm, frame, frame.stack.pop(), frame.code.slots[slot]):
        load_deref(vm, frame, slot)


@operation
def store_name(vm: Interpreter, frame: Frame, name: str) -> None:
    items.put(vm, frame.namespace, name, frame.stack.pop())


@operation
def delete_name(vm: Interpreter, frame: Frame, name: str) -> None:
    if not items.contains(vm, frame.namespace, name):
        raise _undefined(name)
    items.delete(vm, frame.namespace, name)


@operation
def setup_annotations(vm: Interpreter, frame: Frame, _: int) -> None:
    if not items.contains(vm, frame.namespace, "__annotations__"):
        items.put(vm, frame.namespace, "__annotations__", {})


# Attributes, items and operators.


@operation
def load_attr(vm: Interpreter, frame: Frame, name: str) -> None:
    frame.stack.append(attributes.get(vm, frame.stack.pop(), name))


@operation
def store_attr(vm: Interpreter, frame: Frame, name: str) -> None:
    value, owner = frame.take(2)
    attributes.put(vm, owner, name, value)


@operation
def delete_attr(vm: Interpreter, frame: Frame, name: str) -> None:
    attributes.delete(vm, frame.stack.pop(), name)


@operation
def binary_subscr(vm: Interpreter, frame: Frame, _: int) -> None:
    frame.stack.append(items.get(vm, *frame.take(2)))


@operation
def store_subscr(vm: Interpreter, frame: Frame, _: int) -> None:
    value, container, key = frame.take(3)
    items.put(vm, container, key, value)


@operation
def delete_subscr(vm: Interpreter, frame: Frame, _: int) -> None:
    items.delete(vm, *frame.take(2))


@operation
def contains_op(vm: Interpreter, frame: Frame, negate: int) -> None:
    item, container = frame.take(2)
    frame.stack.append(items.contains(vm, container, item) != negate)


@operation
def get_len(vm: Interpreter, frame: Frame, _: int) -> None:
    frame.stack.append(items.length(vm, frame.stack[-1]))


@operation
def binary(vm: Interpreter, frame: Frame, name: str) -> None:
    frame.stack.append(operators.binary(vm, name, *frame.take(2)))


@operation
def compare(vm: Interpreter, frame: Frame, name: str) -> None:
    frame.stack.append(operators.compare(vm, name, *frame.take(2)))


@operation
def unary(vm: Interpreter, frame: Frame, name: str) -> None:
    frame.stack.append(operators.unary(vm, name, frame.stack.pop()))


@operation
def is_op(vm: Interpreter, frame: Frame, negate: int) -> None:
    frame.stack.append(operators.identical(vm, *frame.take(2)) != negate)


@operation
def to_bool(vm: Interpreter, frame: Frame, _: int) -> None:
    frame.stack.append(operators.truth(vm, frame.stack.pop()))


@operation
def unary_not(vm: Interpreter, frame: Frame, _: int) -> None:
    frame.stack.append(not operators.truth(vm, frame.stack.pop()))


@operation
def convert(vm: Interpreter, frame: Frame, function: Any) -> None:
    frame.stack.append(text.render(vm, function, frame.stack.pop()))


@operation
def format_(vm: Interpreter, frame: Frame, _: int) -> None:
    frame.stack.append(text.render(vm, format, *frame.take(2)))


# Displays and unpacking. A display that was begun before an opaque call is an outside object after it.


@operation
def build_string(vm: Interpreter, frame: Frame, count: int) -> None:
    frame.stack.append(text.compose(vm, str.join, "", tuple(frame.take(count))))


@operation
def build_tuple(vm: Interpreter, frame: Frame, count: int) -> None:
    frame.stack.append(tuple(frame.take(count)))


@operation
def build_list(vm: Interpreter, frame: Frame, count: int) -> None:
    frame.stack.append(frame.take(count))


@operation
def build_slice(vm: Interpreter, frame: Frame, count: int) -> None:
    frame.stack.append(slice(*frame.take(count)))


@operation
def build_set(vm: Interpreter, frame: Frame, count: int) -> None:
    frame.stack.append({items.as_key(vm, item) for item in frame.take(count)})


@operation
def build_map(vm: Interpreter, frame: Frame, count: int) -> None:
    flat = frame.take(2 * count)
    frame.stack.append({items.as_key(vm, key): value for key, value in zip(flat[::2], flat[1::2], strict=True)})


@operation
def build_const_key_map(vm: Interpreter, frame: Frame, count: int) -> None:
    *values, keys = frame.take(count + 1)
    frame.stack.append(dict(zip(keys, values, strict=True)))


@operation
def list_append(vm: Interpreter, frame: Frame, depth: int) -> None:
    vm.containers.append(frame.stack[-1 - depth], frame.stack.pop())


@operation
def list_extend(vm: Interpreter, frame: Frame, depth: int) -> None:
    message = "Value after * must be an iterable, not {}"
    for item in iteration.each(vm, frame.stack.pop(), message):
        vm.containers.append(frame.stack[-depth], item)


@operation
def list_to_tuple(vm: Interpreter, frame: Frame, _: int) -> None:
    frame.stack.append(tuple(vm.containers.read_all(frame.stack.pop())))


@operation
def set_add(vm: Interpreter, frame: Frame, depth: int) -> None:
    vm.containers.change(set.add, frame.stack[-1 - depth], items.as_key(vm, frame.stack.pop()))


@operation
def set_update(vm: Interpreter, frame: Frame, depth: int) -> None:
    for item in iteration.each(vm, frame.stack.pop()):
        vm.containers.change(set.add, frame.stack[-depth], items.as_key(vm, item))


@operation
def map_add(vm: Interpreter, frame: Frame, depth: int) -> None:
    key, value = frame.take(2)
    vm.containers.put(frame.stack[-depth], items.as_key(vm, key), value)


@operation
def dict_update(vm: Interpreter, frame: Frame, depth: int) -> None:
    mapping = frame.stack.pop()
    pairs = items.pairs(vm, mapping)
    if pairs is None:
        raise TypeError(f"{attributes.type_name(mapping)!r} object is not a mapping")
    for key, value in pairs:
        vm.containers.put(frame.stack[-depth], key, value)


def _counted(values: list[Any], wanted: int, at_least: bool) -> list[Any]:
    if len(values) < wanted:
        raise ValueError(f"not enough values to unpack (expected {'at least ' * at_least}{wanted}, got {len(values)})")
    return values


@operation
def unpack_sequence(vm: Interpreter, frame: Frame, count: int) -> None:
    sequence = frame.stack.pop()
    iterator = iteration.each(vm, sequence, "cannot unpack non-iterable {} object")
    values = _counted([item for _, item in zip(range(count + 1), iterator, strict=False)], count, False)
    if len(values) > count:
        raise too_many_values(count, sequence)
    frame.stack.extend(reversed(values))


@operation
def unpack_ex(vm: Interpreter, frame: Frame, counts: int) -> None:
    after, before = divmod(counts, 256)
    iterator = iteration.each(vm, frame.stack.pop(), "cannot unpack non-iterable {} object")
    values = _counted(list(iterator), before + after, True)
    split = len(values) - after
    frame.stack.extend(reversed([*values[:before], values[before:split], *values[split:]]))
