"""Taking a trace back, so that the call can be made again by its program.

A user's pass may change a program's results. So the call that traces is only a *rehearsal* then.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sferic.frontends._torch.tensors import identity_of
from sferic.frontends.guards.paths import MISSING
from sferic.ir._torch import base_of, set_version, storage_of, version_of


class Rehearsal:
    """How to undo what one trace does to the world outside it. Output can't be undone, and is held back."""

    def __init__(self) -> None:
        self._undoing: dict[Hashable, Callable[[], object]] = {}
        self._held_back: list[Callable[[], object]] = []
        self._written: list[tuple[Tensor, Any]] = []  # each with the history that it had
        self.before_draw([torch.default_generator])

    def on_undo(self, key: Hashable, function: Callable[..., object], *args: Any) -> None:
        """The first call with each key counts, since it knows the oldest state."""
        self._undoing.setdefault(key, partial(function, *args))

    def hold_back(self, output: Callable[[], object]) -> Any:
        """Stands for a call of `output`, whose result must be of no use to the program."""
        self._held_back.append(output)

    def before_draw(self, args: Iterable[Any]) -> None:
        """An op with these arguments may draw random numbers."""
        for arg in args:
            place = arg.device if isinstance(arg, Tensor) else arg
            if type(place) is torch.Generator:
                self.on_undo(identity_of(place), place.set_state, place.get_state())
            elif type(place) is torch.device and place.type not in ("cpu", "meta"):
                module = torch.get_device_module(place)
                self.on_undo(place, module.set_rng_state, module.get_rng_state(place), place)

    def before_write(self, tensor: Tensor) -> None:
        """An op may write to this input, or to a view of it."""
        if ("tensor", id(tensor)) in self._undoing:
            return
        if ("storage", storage_of(tensor)) not in self._undoing:
            storage = tensor.untyped_storage()
            self.on_undo(("storage", storage_of(tensor)), storage.copy_, storage.clone())
        self.on_undo(("tensor", id(tensor)), set_version, tensor, version_of(tensor))
        self._written.append((_root(tensor), _root(tensor).grad_fn))

    def before_change(self, container: Any, base: Any, of_class: type | None) -> None:
        """The call will write to a container of the builtin class `base`, which may be a class's namespace."""
        if of_class is not None:
            self.on_undo(id(container), _restore_class, of_class, dict(container))
        elif issubclass(base, dict):
            self.on_undo(id(container), _restore_dict, base, container, dict(base.items(container)))
        else:
            self.on_undo(id(container), _refill, base, container, list(base.__iter__(container)))

    def after_field_change(self, owner: Any, field: Any, old: Any) -> None:
        self.on_undo(("field", id(owner), field), _restore_field, owner, field, old)

    def rewrites_history(self) -> bool:
        """Whether a write has added to an input's autograd history, where nothing can take it off again."""
        return any(history is not None and root.grad_fn is not history for root, history in self._written)

    def undo(self) -> None:
        for root, history in self._written:
            if root.grad_fn is not history:
                root.detach_()
        for step in reversed(self._undoing.values()):
            step()
        self._held_back.clear()
        self.keep()

    def keep(self) -> None:
        """Let the trace stand as the call."""
        outputs, self._held_back, self._undoing, self._written = self._held_back, [], {}, []
        for output in outputs:
            output()


def has_history(tensor: Tensor) -> bool:
    return _root(tensor).grad_fn is not None


def _root(tensor: Tensor) -> Tensor:
    return tensor if (base := base_of(tensor)) is None else base


def _restore_dict(base: type[dict[Any, Any] | OrderedDict[Any, Any]], mapping: Any, contents: dict[Any, Any]) -> None:
    """It may be a module's globals, which other threads read, so it is emptied only if its order requires that."""
    for key in [key for key in base.__iter__(mapping) if key not in contents]:
        base.__delitem__(mapping, key)
    if list(map(id, base.__iter__(mapping))) != list(map(id, contents)):
        base.clear(mapping)
    for key, value in contents.items():
        base.__setitem__(mapping, key, value)


def _refill(base: type[list[Any] | deque[Any] | set[Any]], container: Any, contents: list[Any]) -> None:
    base.clear(container)
    getattr(base, "update" if base is set else "extend")(container, contents)


def _restore_class(cls: type, contents: dict[str, Any]) -> None:
    for name in vars(cls).keys() - contents.keys():
        type.__delattr__(cls, name)
    for name, value in contents.items():
        if vars(cls).get(name, MISSING) is not value:
            type.__setattr__(cls, name, value)


def _restore_field(owner: Any, field: Any, old: Any) -> None:
    field.__set__(owner, None if old is MISSING else old)
    if old is MISSING:
        field.__delete__(owner)
