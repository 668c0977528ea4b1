"""Rules for the builtins, and the parts of `itertools` and `functools`, that make or consume iterators."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from types import BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

from sferic.frontends.bytecode.calls import DECLINE, family, members, rule
from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.frontends.bytecode.kinds import TENSORS, is_builtin_iterator
from sferic.frontends.bytecode.protocols import attributes, items, iteration, operators
from sferic.frontends.bytecode.protocols.iteration import each
from sferic.frontends.bytecode.protocols.operators import as_index
from sferic.frontends.bytecode.rules.sequences import SortKey
from sferic.frontends.bytecode.rules.torch_bindings import call_torch
from sferic.frontends.bytecode.rules.torch_tensors import choose_extreme
from sferic.frontends.guards.paths import MISSING
from sferic.frontends.recording import is_symbolic

_RESUMABLE = ("generator", "coroutine", "coroutine_wrapper", "async_generator")


def _callback(vm: Interpreter, function: Any) -> Callable[..., Any]:
    return lambda *args: vm.call(function, args)


def _predicate(vm: Interpreter, function: Any) -> Callable[[Any], bool]:
    return lambda item: operators.truth(vm, item if function is None else vm.call(function, (item,)))


@family
def _steps(method: Any) -> Any:
    """The methods of the iterators, generators and coroutines that this call made."""

    def step(vm: Interpreter, method: Any, iterator: Any, /, *args: Any) -> Any:
        if id(iterator) in vm.outside.paths:
            vm.refuse_opaque(f"it advances a {type(iterator).__name__} that it didn't make")
        return method(iterator, *args)

    if type(method) in (MethodDescriptorType, WrapperDescriptorType) and method.__name__ != "__reduce__":
        cls = method.__objclass__
        return (
            step if is_builtin_iterator(cls) or (cls.__name__ in _RESUMABLE and cls.__module__ == "builtins") else None
        )
    return None


@rule(iter)
def _iter(vm: Interpreter, callee: Any, source: Any, sentinel: Any = MISSING, /) -> Any:
    if sentinel is MISSING:
        return iteration.iterate(vm, source)
    values = map(vm.call, itertools.repeat(source))
    return itertools.takewhile(lambda value: not operators.equal(vm, sentinel, value), values)


@rule(next)
def _next(vm: Interpreter, callee: Any, iterator: Any, default: Any = MISSING, /) -> Any:
    if attributes.lookup(vm, type(iterator), "__next__") is MISSING:
        raise TypeError(f"{attributes.type_name(iterator)!r} object is not an iterator")
    if default is MISSING:
        return attributes.call_special(vm, iterator, "__next__")
    item = iteration.advance(vm, iterator)
    return default if item is MISSING else item


@rule(aiter, anext)
def _step_asynchronously(vm: Interpreter, function: Any, iterator: Any, /) -> Any:
    result = attributes.call_special(vm, iterator, f"__{function.__name__}__")
    return DECLINE if result is MISSING else result


@rule(reversed)
def _reversed(vm: Interpreter, callee: Any, sequence: Any, /) -> Any:
    result = attributes.call_special(vm, sequence, "__reversed__")
    if result is not MISSING:
        return result
    if attributes.lookup(vm, type(sequence), "__getitem__") is MISSING:
        raise TypeError(f"{attributes.type_name(sequence)!r} object is not reversible")
    return iteration.by_index(vm, sequence, reversed(range(as_index(vm, items.length(vm, sequence)))))


@rule(zip, itertools.zip_longest, itertools.product)
def _combine(vm: Interpreter, cls: Any, /, *iterables: Any, **options: Any) -> Any:
    return cls(*(each(vm, iterable) for iterable in iterables), **options)


@rule(
    enumerate,
    *members(itertools, "islice cycle pairwise batched tee permutations combinations combinations_with_replacement"),
)
def _adapt(vm: Interpreter, cls: Any, /, iterable: Any, *counts: Any, **named: Any) -> Any:
    named = {name: as_index(vm, count) for name, count in named.items()}
    return cls(each(vm, iterable), *(as_index(vm, count) for count in counts), **named)


@rule(itertools.repeat)
def _repeat(vm: Interpreter, callee: Any, /, object: Any, times: Any = None) -> Any:
    return itertools.repeat(object) if times is None else itertools.repeat(object, as_index(vm, times))


@rule(itertools.count)
def _count(vm: Interpreter, callee: Any, /, start: Any = 0, step: Any = 1) -> Any:
    return _accumulate(vm, callee, itertools.repeat(step), initial=start)


@rule(map)
def _map(vm: Interpreter, callee: Any, function: Any, /, *iterables: Any, **options: Any) -> Any:
    return map(_callback(vm, function), *(each(vm, iterable) for iterable in iterables), **options)


@rule(itertools.starmap)
def _starmap(vm: Interpreter, callee: Any, function: Any, iterable: Any, /) -> Any:
    return map(lambda args: vm.call(function, tuple(vm.items(args))), each(vm, iterable))  # noqa: C417


@rule(filter, itertools.filterfalse, itertools.takewhile, itertools.dropwhile)
def _select(vm: Interpreter, cls: Any, function: Any, iterable: Any, /) -> Any:
    return cls(_predicate(vm, function), each(vm, iterable))


@rule(itertools.compress)
def _compress(vm: Interpreter, callee: Any, /, data: Any, selectors: Any) -> Any:
    return itertools.compress(each(vm, data), map(_predicate(vm, None), each(vm, selectors)))


@rule(itertools.chain)
def _chain(vm: Interpreter, callee: Any, /, *iterables: Any) -> Any:
    return _flatten(vm, callee, iterables)


def _flatten(vm: Interpreter, callee: Any, iterables: Any, /) -> Any:
    return itertools.chain.from_iterable(map(functools.partial(each, vm), each(vm, iterables)))


@family
def _from_iterable(function: Any) -> Any:
    return _flatten if isinstance(function, BuiltinFunctionType) and function == itertools.chain.from_iterable else None


@rule(itertools.groupby)
def _group(vm: Interpreter, callee: Any, /, iterable: Any, key: Any = None) -> Any:
    def guarded_key(item: Any) -> Any:
        value = item if key is None else vm.call(key, (item,))
        return value if type(value) in TENSORS else items.as_key(vm, value)

    return itertools.groupby(each(vm, iterable), guarded_key)


@rule(itertools.accumulate)
def _accumulate(vm: Interpreter, callee: Any, /, iterable: Any, func: Any = None, *, initial: Any = None) -> Any:
    combine = functools.partial(operators.binary, vm, "add") if func is None else _callback(vm, func)
    return itertools.accumulate(each(vm, iterable), combine, initial=initial)


@rule(functools.reduce)
def _reduce(vm: Interpreter, callee: Any, function: Any, iterable: Any, /, *initial: Any) -> Any:
    return functools.reduce(_callback(vm, function), each(vm, iterable), *initial)


@rule(any, all)
def _test(vm: Interpreter, function: Any, iterable: Any, /) -> Any:
    return function(map(_predicate(vm, None), each(vm, iterable)))


@rule(sum)
def _sum(vm: Interpreter, callee: Any, iterable: Any, /, start: Any = 0) -> Any:
    """Each term is added before the next is made, so that only one is in memory."""
    total, numbers = sum((), start), []  # which refuses strings
    for term in each(vm, iterable):
        if type(total) in (int, float) and type(term) in (int, float):
            numbers.append(term)  # to be added together, since `sum` may compensate for rounding
        else:
            total, numbers = operators.binary(vm, "add", sum(numbers, total), term), []
        del term
    return sum(numbers, total)


@rule(math.prod)
def _product(vm: Interpreter, callee: Any, iterable: Any, /, *, start: Any = 1) -> Any:
    return functools.reduce(functools.partial(operators.binary, vm, "mul"), each(vm, iterable), start)


@rule(min, max)
def _extreme(vm: Interpreter, function: Any, /, *args: Any, key: Any = None, **default: Any) -> Any:
    values = vm.items(args[0]) if len(args) == 1 else args
    are_numbers = key is None and all(is_symbolic(value) or type(value) in (int, float) for value in values)
    if are_numbers and values[1:] and vm.recording and any(map(is_symbolic, values)):
        return call_torch(vm, choose_extreme, function, *values)
    return function(*([values] if len(args) == 1 else args), key=lambda item: SortKey(vm, key, item), **default)
