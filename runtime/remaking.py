"""Marks that tell `api/stored/` how to take a part of a program to another process.

It copies Sferic's closures and objects field by field. So whatever holds an address or a handle of this process needs
a mark, or a `__reduce__` of its own.
"""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

RECIPE = "__sferic_recipe__"
SELDOM_CALLED = "__sferic_seldom_called__"


def remade_by(thing: T, make: Callable[..., T], *args: Any) -> T:
    """Another process gets `make(*args)` in the place of this function or tensor."""
    vars(thing)[RECIPE] = make, args
    return thing


def seldom_called(function: T) -> T:
    """Another process reads this function, with all that it holds, only if it calls it."""
    vars(function)[SELDOM_CALLED] = True
    return function
