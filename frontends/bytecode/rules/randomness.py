"""Rules for Python's and NumPy's random numbers. The guards draw them anew, and they enter the graph as inputs."""

import functools
import operator
import random
from types import BuiltinFunctionType
from typing import Any

from sferic.frontends.bytecode.calls import DECLINE, family, members, rule
from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.frontends.bytecode.protocols import items
from sferic.frontends.guards.boundary import GuardKind, RandomStream
from sferic.frontends.guards.paths import AccessPath, CallResult, Constant, Item
from sferic.frontends.recording.numbers import can_be_symbolic

_NUMBERS = """
    random getrandbits seed randrange randint uniform triangular gauss normalvariate lognormvariate expovariate
    betavariate gammavariate paretovariate weibullvariate vonmisesvariate binomialvariate
"""
_NUMPY_NUMBERS = "random random_sample rand randn randint integers uniform normal beta seed"


def _draw(vm: Interpreter, stream: RandomStream, owner: Any, function: Any, *args: Any) -> Any:
    outside = vm.outside
    outside.guard_identity(owner)
    if outside.rehearsal and id(owner) not in outside.streams:
        outside.rehearsal.on_undo(id(owner), stream.restore, stream.save())
    outside.streams.setdefault(id(owner), stream)
    path = CallResult(function, tuple(map(Constant, args)), serial=len(outside.guards))
    return _as_input(vm, path, function(*args))


def _as_input(vm: Interpreter, path: AccessPath, value: Any) -> Any:
    if can_be_symbolic(value):
        return vm.outside.symbolic_number(path, value)
    if type(value) is list:
        vm.outside.guard(GuardKind.LENGTH, path, len(value))
        return [_as_input(vm, Item(path, index), item) for index, item in enumerate(value)]
    if not vm.outside.is_constant(value):
        vm.refuse_opaque("it draws an array of random numbers with NumPy")
    return vm.outside.read(path, value, may_vary=False)


def _draw_python(vm: Interpreter, generator: Any, method: Any, *args: Any) -> Any:
    return _draw(vm, RandomStream(generator.getstate, generator.setstate), generator, method, generator, *args)


def _is_ordinary(vm: Interpreter, generator: Any) -> bool:
    return type(generator) is random.Random and id(generator) in vm.outside.paths


def _are_numbers(values: list[Any]) -> bool:
    return {type(value) for value in values} in ({int}, {float})


@rule(*members((random.Random, random.Random.__base__), _NUMBERS))
def _draw_number(vm: Interpreter, method: Any, generator: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, values = vm.outside.specialize(args), vm.outside.specialize(tuple(kwargs.values()))
    if not _is_ordinary(vm, generator) or not vm.outside.is_constant((args, values)):
        return DECLINE
    return _draw_python(vm, generator, functools.partial(method, **kwargs) if kwargs else method, *args)


def _shuffled(generator: random.Random, values: tuple[Any, ...]) -> list[Any]:
    result = list(values)
    generator.shuffle(result)
    return result


def _pick(vm: Interpreter, generator: Any, method: Any, population: Any, *args: Any) -> Any:
    """Numbers are drawn as inputs. For other items the positions are, and each outcome is a variant."""
    values = [vm.outside.specialize(value) for value in vm.items(population)]
    if _are_numbers(values):
        return _draw_python(vm, generator, method, tuple(values), *args)
    picked = _draw_python(vm, generator, method, tuple(range(len(values))), *args)
    return [items.get(vm, values, at) for at in picked] if type(picked) is list else items.get(vm, values, picked)


@rule(random.Random.shuffle)
def _shuffle(vm: Interpreter, callee: Any, generator: Any, /, x: Any) -> Any:
    if not _is_ordinary(vm, generator) or type(x) is not list:
        return DECLINE
    return items.put(vm, x, slice(None), _pick(vm, generator, _shuffled, x))


@rule(random.Random.choice, random.Random.sample, random.Random.choices)
def _choose(vm: Interpreter, method: Any, generator: Any, population: Any, /, *args: Any, **kwargs: Any) -> Any:
    def settle(value: Any) -> Any:
        return vm.outside.specialize(tuple(vm.items(value)) if type(value) is list else value)

    args, kwargs = tuple(map(settle, args)), {name: settle(value) for name, value in kwargs.items()}
    is_constant = vm.outside.is_constant((*args, *kwargs.values()))
    if not _is_ordinary(vm, generator) or type(population) not in (list, tuple, range, str) or not is_constant:
        return DECLINE
    return _pick(vm, generator, functools.partial(method, **kwargs), population, *args)


def _draw_numpy(vm: Interpreter, method: Any, generator: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, values = vm.outside.specialize(args), vm.outside.specialize(tuple(kwargs.values()))
    if id(generator) not in vm.outside.paths or not vm.outside.is_constant((args, values)):
        return DECLINE
    if hasattr(generator, "get_state"):
        stream = RandomStream(generator.get_state, generator.set_state)
    else:
        bits = generator.bit_generator
        stream = RandomStream(
            functools.partial(operator.attrgetter("state"), bits), functools.partial(setattr, bits, "state")
        )
    return _draw(vm, stream, generator, functools.partial(method, **kwargs), generator, *args)


@family
def _numpy_methods(method: Any) -> Any:
    module = getattr(getattr(method, "__objclass__", method), "__module__", None)
    if type(method) is BuiltinFunctionType or type(module) is not str or not module.startswith("numpy.random"):
        return None
    return _draw_numpy if getattr(method, "__name__", None) in _NUMPY_NUMBERS.split() else None
