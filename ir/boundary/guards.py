"""Guards: what must hold of the outside world for a recording to stand in for a call."""

from __future__ import annotations

from enum import Enum
from typing import Any

from attrs import frozen

from sferic.ir.boundary.sources import Source, describe, show


class Test(Enum):
    """What is asked of a source. Each value words the guard for people."""

    IS = "{source} is {expected}"
    EQUALS = "{source} == {expected}"
    TYPE = "type({source}) is {expected}"
    LENGTH = "len({source}) == {expected}"
    TRUTH = "bool({source}) is {expected}"
    HAS = "{expected} in {source}"
    LACKS = "{expected} not in {source}"
    SAME = "{source} is the same object as {expected}"
    DISTINCT = "{source} and {expected} are distinct objects"


@frozen
class Guard:
    """`expected` is a source for SAME, a key or its source for HAS and LACKS, sources for DISTINCT, else a value."""

    test: Test
    source: Source
    expected: Any

    def __str__(self) -> str:
        if self.test is Test.DISTINCT:
            expected = ", ".join(map(describe, self.expected[:3])) + (", ..." if self.expected[3:] else "")
        else:
            expected = describe(self.expected) if isinstance(self.expected, Source) else show(self.expected)
        return self.test.value.format(source=describe(self.source) or "globals()", expected=expected)


def same_value(a: Any, b: Any) -> bool:
    """Whether no program can tell two immutable values apart: `1` isn't `True`, nor `0.0` `-0.0`, but NaN is NaN."""
    if type(a) is not type(b):
        return False
    if isinstance(a, tuple):
        return len(a) == len(b) and all(x is y or same_value(x, y) for x, y in zip(a, b, strict=True))
    if isinstance(a, frozenset):
        return same_value(tuple(a), tuple(b))
    if isinstance(a, slice | range):
        return same_value((a.start, a.stop, a.step), (b.start, b.stop, b.step))
    if a == b:
        return isinstance(a, int | str) or (bool(a) and isinstance(a, float)) or repr(a) == repr(b)
    return bool(a != a and b != b)
