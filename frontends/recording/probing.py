"""Finding out which of the numbers that torch's C++ gives to an op follow from symbolic sizes.

Under a `torch.func` transform, batching rules and gradient formulas read real sizes, and pass on plain ints. So each
call is first made on *twins*: tensors without data, in which every symbol is a prime of its own. If the twins run the
same ops, a number that differs between the two runs is factored into those primes, and checked against the real one.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sferic.frontends._torch import functorch
from sferic.frontends._torch.dispatcher import Interceptor
from sferic.frontends._torch.tensors import is_zero_tensor
from sferic.frontends.recording.numbers import SymbolicFloat, SymbolicInt, from_size
from sferic.frontends.recording.tracker import ValueTracker
from sferic.ir.inference import flatten_results
from sferic.ir.sizes import Dim, Size, evaluate, symbol, symbols_of

# Far enough from small sizes that a quotient or a remainder differs too, yet inside most tables of positions.
_PRIMES = (251, 257, 263, 269, 271, 277, 281, 283, 293, 307, 311, 313)
_FLOAT_FACTOR = math.exp(-1 / 16)  # no formula gives this by chance, and a probability stays one
_FACTORS = re.compile("linalg_(qr|svd|lu|lstsq|pinv|householder)")


class Diverged(Exception):
    """The twins have gone another way than the real tensors, so nothing follows from them."""


class _TwinOp(NamedTuple):
    overload: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    shapes: list[tuple[int, ...] | None]  # of its results


class Probe:
    """The twins of one recording. A call goes between `run` and `pair`, an op between `generalize` and `relate`."""

    def __init__(self, tracker: ValueTracker) -> None:
        self.tracker, self.symbols = tracker, tracker.symbols
        self._fake = functorch.fake_mode()
        self._values: dict[str, int] = {}  # each symbol's value among the twins
        self._sizes: dict[int, Size] = {}  # the size that each such value stands for, and each that follows from them
        self._floats: dict[float, SymbolicFloat] = {}
        self._twins = WeakIdKeyDictionary()  # of wrappers. A plain tensor's is made from its type
        self._layers: dict[int, Any] = {}  # by level: a `vmap` with the twins' batch size
        self._ops: deque[_TwinOp] = deque()  # those that the real call has yet to run
        self._expected: _TwinOp | None = None

    def specialize(self) -> None:
        """Fix all that the twins have varied. C++ may hold on to any of it."""
        for name in self._values:
            self.symbols.specialize(symbol(name))
        for number in self._floats.values():
            number.specialize()

    # From the real call to the twins' call.

    def prepare_vmap(self, batch_size: Any, randomness: str) -> None:
        """A `vmap` is about to begin. Its layer has the size by which random ops draw."""
        level, layer = functorch.vmap_layer(self._twin(batch_size), randomness)
        self._layers[level] = layer

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Make a call on the twins, and note its ops. The recorder must be paused."""
        self._ops.clear()
        with functorch.without_transforms():
            twin_args, twin_kwargs = self._twin(tuple(args)), self._twin(dict(kwargs))
        with functorch.replacing_vmaps(self._layers), Interceptor(self._run_op):
            return function(*twin_args, **twin_kwargs)

    def pair(self, result: Any, twin: Any) -> None:
        """The real call has returned."""
        if self._ops:
            raise Diverged(f"only the twins run {self._ops[0].overload}")
        for real, other in zip(flatten_results(result), flatten_results(twin), strict=True):
            if isinstance(real, Tensor) and functorch.is_wrapper(real):
                self._twins[real] = other

    def _twin(self, thing: Any) -> Any:
        kind = type(thing)
        if kind is SymbolicInt:
            return self._twin_size(thing.argument)
        if kind is SymbolicFloat:
            return self._twin_float(thing)
        if kind in (tuple, list, torch.Size):
            return kind([self._twin(item) for item in thing])
        if kind is dict:
            return {key: self._twin(item) for key, item in thing.items()}
        if kind is slice:
            return slice(*self._twin((thing.start, thing.stop, thing.step)))
        if not isinstance(thing, Tensor):
            return thing
        if functorch.is_wrapper(thing):
            return self._twins[thing]
        value = self.tracker.argument(thing)
        shape, strides = ([self._twin_size(dim) for dim in dims] for dims in (value.shape, value.strides))
        with self._fake:
            twin = torch.empty_strided(shape, strides, dtype=thing.dtype, device=thing.device)
        return twin.requires_grad_(thing.requires_grad)

    def _twin_size(self, dim: Dim) -> int:
        for name in sorted(symbols_of(self.symbols.current(dim)) - self._values.keys()):
            self._choose(name)
        dim = self.symbols.current(dim)
        return self._note(dim) if isinstance(dim, Size) else dim

    def _note(self, size: Size) -> int:
        value = evaluate(size, self._values)
        if value > 1:
            self._sizes.setdefault(value, size)
        return value

    def _choose(self, name: str) -> None:
        """Give a symbol its value. One that must equal a constant would end the probing, so only those that have
        changed get a prime. Equal sizes most likely have to be equal."""
        size, hints = from_size(self.symbols, symbol(name)), self.symbols.hints
        same = next((other for other in self._values if hints[other] == hints[name]), None)
        if name in self.symbols.unchanged or size < 2:
            self._values[name] = self.symbols.specialize(symbol(name))
        elif same is not None and size == from_size(self.symbols, symbol(same)):
            self._values[name] = self._values[same]
        else:
            self._values[name] = next(prime for prime in _PRIMES if prime not in self._sizes and prime != hints[name])
            self._note(symbol(name))

    def _twin_float(self, number: SymbolicFloat) -> float:
        if number.hint.is_integer() or not math.isfinite(number.hint):
            return number.specialize()  # type: ignore[no-any-return]  # formulas treat these apart
        twin = number.hint * _FLOAT_FACTOR
        while self._floats.setdefault(twin, number).argument is not number.argument:
            twin *= _FLOAT_FACTOR
        return twin  # type: ignore[no-any-return]

    def _run_op(self, overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        tensors = [item for item in flatten_results([args, *kwargs.values()]) if isinstance(item, Tensor)]
        if functorch.is_bookkeeping(overload, tensors, kwargs):
            return overload(*args, **kwargs)
        if _FACTORS.search(overload.name()) and any(size in self._sizes for size in tensors[0].shape[-2:]):
            raise Diverged("the formulas of a factorization differ between tall and wide matrices")
        is_tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        if overload is functorch.LAZY_ZEROS or (overload.is_view and any(map(is_zero_tensor, tensors))):
            # Formulas look for these, and they need no memory.
            result = overload(*args, **kwargs)
        else:
            with functorch.faking(self._fake), torch.no_grad():  # hooks on saved tensors must not see the twins
                result = overload(*args, **kwargs)
        results = flatten_results(result)
        for item in results if is_tracked and overload is not torch.ops.aten.detach.default else ():
            if isinstance(item, Tensor) and item.is_floating_point():
                item.requires_grad_()
        shapes = [tuple(item.shape) if isinstance(item, Tensor) else None for item in results]
        self._ops.append(_TwinOp(overload, args, kwargs, shapes))
        return result

    # From the twins' ops to the real ones.

    def generalize(self, overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The real op's arguments and keywords, with a symbolic number wherever the twins had another."""
        twin = self._expected = self._ops.popleft() if self._ops else None
        if twin is None or twin.overload is not overload or twin.kwargs.keys() != kwargs.keys():
            raise Diverged(f"the twins run {twin and twin.overload} in place of {overload}")
        return self._general(args, twin.args), {key: self._general(kwargs[key], twin.kwargs[key]) for key in kwargs}

    def relate(self, result: Any) -> None:
        """The op has been recorded. Where it has no type rule, the twins show what its new symbols stand for."""
        assert self._expected is not None
        for real, shape in zip(flatten_results(result), self._expected.shapes, strict=True):
            if shape is None:
                continue
            for dim, twin in zip(self.tracker.argument(real).shape, shape, strict=True):
                dim = self.symbols.current(dim)
                if not isinstance(dim, Size):
                    continue
                if dim.is_symbol and dim.text not in self._values:
                    known = self._factored(self.symbols.hint(dim), twin)
                    self._values[dim.text] = twin
                    if known is not None and from_size(self.symbols, dim) == from_size(self.symbols, known):
                        continue
                if dim.symbols <= self._values.keys():
                    self._note(dim)

    def _general(self, real: Any, twin: Any) -> Any:
        if isinstance(real, Tensor) and isinstance(twin, Tensor):
            return real
        if isinstance(real, list | tuple) and isinstance(twin, list | tuple):
            return [self._general(*pair) for pair in zip(real, twin, strict=True)]
        if type(real) is type(twin) and (type(real) is torch.Generator or real == twin or real != real):
            return real
        if type(real) is type(twin) is int and (dim := self._factored(real, twin)) is not None:
            return from_size(self.symbols, dim)
        if type(real) is type(twin) is float and (number := self._general_float(real, twin)) is not None:
            return number
        raise Diverged(f"no formula gives both {real!r} and {twin!r}")

    def _factored(self, real: int, twin: int) -> Dim | None:
        dim: Dim = 1
        for value in sorted(self._sizes, reverse=True) if real != twin else ():
            while twin and twin % value == 0:
                twin, dim = twin // value, dim * self._sizes[value]
        return dim * twin if self.symbols.hint(dim * twin) == real else None

    def _general_float(self, real: float, twin: float) -> Any:
        """A symbolic float itself, or a constant times or over a count of elements, as in a mean or a variance."""
        if twin in self._floats and self._floats[twin].hint == real:
            return self._floats[twin]
        for values in itertools.chain(*(itertools.combinations_with_replacement(self._sizes, n) for n in (1, 2))):
            count = from_size(self.symbols, math.prod(self._sizes[value] for value in values))
            hint = math.prod(self.symbols.hint(self._sizes[value]) for value in values)
            for less in (0, 1):
                if math.isclose(real * (hint - less), twin * (math.prod(values) - less), rel_tol=1e-13):
                    return real * (hint - less) / (count - less)
            if math.isclose(real / hint, twin / math.prod(values), rel_tol=1e-13):
                return real / hint * count
        return None
