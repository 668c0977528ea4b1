"""Serving a call again as it was first served, when a checkpoint around it recomputes.

A checkpoint matches the tensors that its recomputation saves with those of its forward, one by one. Eager code and each
compiled variant save different ones.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from sferic.runtime._torch import active_checkpoint, postponed_early_stop

_logs: weakref.WeakKeyDictionary[Any, dict[int, list[Any]]] = weakref.WeakKeyDictionary()
_cursors: weakref.WeakKeyDictionary[Any, dict[int, Iterator[Any]]] = weakref.WeakKeyDictionary()


def checkpoint_log(function: object) -> list[Any] | Iterator[Any] | None:
    """How the calls of `function` inside the active checkpoint were served. None if there is no checkpoint.

    In its forward this is a list to append to, and in a recomputation an iterator over that list.
    """
    active = active_checkpoint()
    if active is None:
        return None
    checkpoint, recomputation = active
    log = _logs.setdefault(checkpoint, {}).setdefault(id(function), [])
    return log if recomputation is None else _cursors.setdefault(recomputation, {}).setdefault(id(function), iter(log))


def recompute_eagerly(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A program runs to its end before it saves, so a rank that pairs with one must reach the same collectives."""
    active = active_checkpoint()
    if active is None or not (dist.is_available() and dist.is_initialized()):
        return function(*args, **kwargs)
    with postponed_early_stop(active[0]):
        return function(*args, **kwargs)
