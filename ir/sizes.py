"""Symbolic sizes: integer polynomials over symbols, floor divisions, maxima and minima.

A symbol's first letter gives its range: `s` is at least 2 (sizes 0 and 1 are specialised), `u` is at least 0
(it depends on data), and any other letter is any integer.
"""

from __future__ import annotations

import functools
import math
import operator
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeAlias

from attrs import field, frozen

__all__ = ["Dim", "Size", "evaluate", "lower_bound", "maximum", "minimum", "substitute", "symbol", "symbols_of"]

_MOST_TERMS = 16
_LONGEST_TEXT = 2000


@frozen(cache_hash=True)
class Apply:
    """A factor that isn't polynomial."""

    kind: Literal["//", "max", "min"]
    left: Dim
    right: Dim

    def __str__(self) -> str:
        if self.kind == "//":
            return f"({_bracketed(self.left)}//{_bracketed(self.right)})"
        return f"{self.kind}({self.left}, {self.right})"


Atom: TypeAlias = str | Apply
Monomial: TypeAlias = tuple[Atom, ...]


@frozen(eq=False, repr=False)
class Size:
    """A sum of terms that isn't constant. `==` is structural, and `str()` is valid Python."""

    terms: tuple[tuple[Monomial, int], ...]
    text: str = field(init=False)
    symbols: frozenset[str] = field(init=False)

    def __attrs_post_init__(self) -> None:
        names: set[str] = set()
        text = ""
        for monomial, coefficient in self.terms:
            for atom in monomial:
                names |= {atom} if isinstance(atom, str) else symbols_of(atom.left) | symbols_of(atom.right)
            number = [] if abs(coefficient) == 1 and monomial else [str(abs(coefficient))]
            sign = (" - " if text else "-") if coefficient < 0 else (" + " if text else "")
            text += sign + "*".join([*number, *map(str, monomial)])
        object.__setattr__(self, "text", text)
        object.__setattr__(self, "symbols", _shared(frozenset(names)))

    @property
    def is_symbol(self) -> bool:
        return self.text in self.symbols

    def __repr__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return type(other) is Size and self.text == other.text

    def __hash__(self) -> int:
        return zlib.crc32(self.text.encode())

    def __bool__(self) -> bool:
        raise TypeError(f"the truth of the symbolic size {self} is unknown: ask sferic.ir.facts")

    def __add__(self, other: Dim) -> Dim:
        return _apply(_add, self, other)

    def __mul__(self, other: Dim) -> Dim:
        return _apply(_multiply, self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return _apply(_subtract, self, other)

    def __rsub__(self, other: int) -> Dim:
        return _apply(_subtract, other, self)

    def __floordiv__(self, other: Dim) -> Dim:
        return _apply(_floor_divide, self, other)

    def __rfloordiv__(self, other: int) -> Dim:
        return _apply(_floor_divide, other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: int) -> Dim:
        return other - other // self * self


Dim: TypeAlias = int | Size


def symbol(name: str) -> Size:
    if not (name.isascii() and name[:1].islower() and name[1:].isdigit()):
        raise ValueError(f"a symbol is a small letter and a number, such as 's0', not {name!r}")
    return _from_atom(name)


def symbols_of(dim: Dim) -> frozenset[str]:
    return dim.symbols if isinstance(dim, Size) else frozenset()


def is_unwieldy(dim: Dim) -> bool:
    """Whether the size should become a new symbol, since arithmetic on it would grow without bound."""
    return isinstance(dim, Size) and (len(dim.terms) > _MOST_TERMS or len(dim.text) > _LONGEST_TEXT)


def total(dims: Iterable[Dim]) -> Dim:
    """As `sum`, which would sort the terms again after each addition."""
    return _collect(term for dim in dims for term in _terms(dim))


def maximum(left: Dim, right: Dim) -> Dim:
    if never_negative(left - right):
        return left
    return right if never_negative(right - left) else _from_atom(Apply("max", *sorted((left, right), key=str)))


def minimum(left: Dim, right: Dim) -> Dim:
    if never_negative(left - right):
        return right
    return left if never_negative(right - left) else _from_atom(Apply("min", *sorted((left, right), key=str)))


_KINDS: dict[str, Callable[[Any, Any], Dim]] = {"//": operator.floordiv, "max": maximum, "min": minimum}


def substitute(dim: Dim, values: Mapping[str, Dim]) -> Dim:
    """Replace the symbols that `values` names, and simplify."""
    if not isinstance(dim, Size) or values.keys().isdisjoint(dim.symbols):
        return dim

    def replace(atom: Atom) -> Dim:
        if isinstance(atom, str):
            return values[atom] if atom in values else _from_atom(atom)
        return _KINDS[atom.kind](substitute(atom.left, values), substitute(atom.right, values))

    return _map_atoms(dim, replace)


def evaluate(dim: Dim, values: Mapping[str, int]) -> int:
    result = substitute(dim, values)
    if isinstance(result, Size):
        raise KeyError(f"no value for {', '.join(sorted(result.symbols))} in {dim}")
    return result


def never_negative(dim: Dim) -> bool:
    bound = lower_bound(dim)
    return bound is not None and bound >= 0


@functools.lru_cache(maxsize=8192)
def lower_bound(dim: Dim) -> int | None:
    """A number that `dim` never falls below, if a simple argument gives one."""
    if not isinstance(dim, Size):
        return dim
    bounds = {atom: _atom_bound(atom) for monomial, _ in dim.terms for atom in monomial}
    if None in bounds.values():
        return None
    # With each factor counted from its own bound, the constant is a bound if no other term is negative.
    terms = dict(_terms(_map_atoms(dim, lambda atom: _from_atom(atom) + (bounds[atom] or 0))))
    constant = terms.pop((), 0)
    return constant if all(coefficient > 0 for coefficient in terms.values()) else None


def _atom_bound(atom: Atom) -> int | None:
    if isinstance(atom, str):
        return {"s": 2, "u": 0}.get(atom[0])
    left, right = lower_bound(atom.left), lower_bound(atom.right)
    if atom.kind == "max":
        return max((bound for bound in (left, right) if bound is not None), default=None)
    if left is None or right is None:
        return None
    if atom.kind == "min":
        return min(left, right)
    if isinstance(atom.right, int):
        return left // right if right > 0 else None
    return 0 if left >= 0 and right >= 0 else None


def _map_atoms(size: Size, replace: Callable[[Atom], Dim]) -> Dim:
    return total(math.prod(map(replace, monomial), start=coefficient) for monomial, coefficient in size.terms)


@functools.lru_cache(maxsize=1024)
def _shared(symbols: frozenset[str]) -> frozenset[str]:
    """One object for equal sets, each of which is larger than the rest of its size."""
    return symbols


def _bracketed(dim: Dim) -> str:
    return str(dim) if str(dim).isalnum() else f"({dim})"


def _from_atom(atom: Atom) -> Size:
    return Size((((atom,), 1),))


def _terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    return dim.terms if isinstance(dim, Size) else (((), int(dim)),)


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    kept = [term for term in sums.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return sums.get((), 0)
    return Size(tuple(sorted(kept, key=lambda term: (-len(term[0]), [str(atom) for atom in term[0]]))))


def _apply(operation: Callable[[Dim, Dim], Dim], left: Dim, right: Dim) -> Dim:
    if not (isinstance(left, int | Size) and isinstance(right, int | Size)):
        return NotImplemented
    return operation(left, right)


@functools.lru_cache(maxsize=8192)
def _add(left: Dim, right: Dim) -> Dim:
    return _collect(_terms(left) + _terms(right))


def _subtract(left: Dim, right: Dim) -> Dim:
    return _add(left, _multiply(right, -1))


@functools.lru_cache(maxsize=8192)
def _multiply(left: Dim, right: Dim) -> Dim:
    return _collect((tuple(sorted(a + b, key=str)), i * j) for a, i in _terms(left) for b, j in _terms(right))


@functools.lru_cache(maxsize=8192)
def _floor_divide(left: Dim, right: Dim) -> Dim:
    if isinstance(right, Size):
        exact = _divide_exactly(left, right)
        return _from_atom(Apply("//", left, right)) if exact is None else exact
    if right < 0:
        return _floor_divide(-left, -right)
    whole = _collect((m, c // right) for m, c in _terms(left) if c % right == 0 or not m)
    rest = left - whole * right
    return whole + _from_atom(Apply("//", rest, right)) if isinstance(rest, Size) else whole


def _divide_exactly(left: Dim, right: Size) -> Dim | None:
    """Long division by leading terms; None if something remains."""
    divisor, scale = right.terms[0]
    quotient: Dim = 0
    while left != 0:
        monomial, coefficient = _terms(left)[0]
        factors = list(monomial)
        for atom in divisor:
            if atom not in factors:
                return None
            factors.remove(atom)
        if coefficient % scale:
            return None
        step = _collect([(tuple(factors), coefficient // scale)])
        quotient, left = quotient + step, left - step * right
    return quotient
