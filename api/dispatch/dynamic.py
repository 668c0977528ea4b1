"""Deciding which sizes, numbers and strings a trace leaves symbolic."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from sferic.frontends.guards.boundary import same_value
from sferic.frontends.guards.paths import AccessPath, Attribute, CallArgument, Item, fetch, last_step
from sferic.ir.errors import reraise_interruption

_SETTLED_TRACES = 2  # so many traces leave the sizes of a tensor that is marked static fixed


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    static: bool


class DynamicPolicy:
    """What earlier traces of one function saw. Once a size or a number is symbolic, it stays so."""

    def __init__(self, dynamic: bool | None) -> None:
        self.dynamic = dynamic
        self.values: dict[AccessPath, float | str] = {}
        self.varying_values: set[AccessPath] = set()
        self.layouts: dict[AccessPath, _Layout] = {}
        self.axes: dict[tuple[AccessPath, int], set[int]] = {}  # by path and rank
        self.strides: dict[tuple[AccessPath, int], set[int]] = {}
        self.traces = 0
        self.likely: dict[tuple[AccessPath, int], set[int]] = {}  # has each tensor that has been seen
        self.expects_change = False  # some size has changed, so those that are seen for the first time will too
        self.changing_arguments: set[int | str] = set()  # an int that is found in one of these is likely to be a size

    def varies(self, path: AccessPath, value: float | str) -> bool:
        """Whether the number or string at this path should be symbolic."""
        if self.dynamic is False:
            return False
        is_new = self.changing_arguments and path not in self.values
        is_new_size = is_new and type(value) is int and value > 1 and _argument_of(path) in self.changing_arguments
        before = self.values.setdefault(path, value)
        if is_new_size or not same_value(before, value) or (self.dynamic and _is_argument(path)):
            self.varying_values.add(path)
        return path in self.varying_values

    def has_seen_change(self) -> bool:
        return self.dynamic is not False and self.traces > 1

    def will_vary(self, path: AccessPath) -> bool:
        """Whether a change at this path, or in a tuple there, is the first, which makes the value symbolic."""
        return any(each in self.values and each not in self.varying_values for each in (path, Item(path, 0)))

    def varying_axes(
        self, path: AccessPath, tensor: torch.Tensor, static: bool
    ) -> tuple[dict[int, Hashable], set[int]]:
        """The axes whose sizes are symbolic, each with its size in the last trace, and those whose strides are."""
        layout = _layout(tensor, static)
        if self.dynamic is False or layout is None:
            return {}, set()
        before = self._note_changes(path, layout)
        self.layouts[path] = layout
        key = path, tensor.ndim
        self.likely[key] = likely = {*self._likely_axes(path, tensor, static), *self.likely.get(key, ())}
        axes = range(tensor.ndim) if self.dynamic and not static else self.axes.get(key, ())
        return dict.fromkeys(likely) | {axis: before and before.shape[axis] for axis in axes}, self.strides.get(
            key, set()
        )

    def _likely_axes(self, path: AccessPath, tensor: torch.Tensor, static: bool) -> range:
        """The axes that are expected to change, though they haven't yet. An op that needs one fixed still fixes it."""
        if not self.expects_change or isinstance(tensor, torch.nn.Parameter):
            return range(0)
        if static and (self.traces <= _SETTLED_TRACES or _argument_of(path) not in self.changing_arguments):
            return range(0)
        if (path, tensor.ndim) not in self.likely:
            return range(tensor.ndim - tensor.is_floating_point())  # features seldom change, and kernels gain by that
        return range(1 if self.axes.get((path, tensor.ndim)) else 0)  # where a length changes, so will the batch

    def _note_changes(self, path: AccessPath, layout: _Layout) -> _Layout | None:
        """Note what has changed since the last trace. Gives the layout that it saw, if that had the same rank."""
        before, rank = self.layouts.get(path), len(layout.shape)
        if before is None or len(before.shape) != rank:
            return None
        if changed := {axis for axis in range(rank) if before.shape[axis] != layout.shape[axis]}:
            self.axes.setdefault((path, rank), set()).update(changed)
        for axis in range(rank):
            is_free = not (_is_implied(before, axis) or _is_implied(layout, axis))
            if before.strides[axis] != layout.strides[axis] and is_free:
                self.strides.setdefault((path, rank), set()).add(axis)
        return before

    def predict_changes(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Before a trace, spread each change of size to the tensors that are likely to change next.

        If one layer's `keys` have grown, so will the other layers' `keys`, and then any tensor with an axis of that
        size. Without this, a cache of several parts would cost a trace for each.
        """
        self.traces += 1
        if self.dynamic is not None:
            return
        tensors: list[tuple[object, _Layout, set[int]]] = []  # each with its name, and its set of symbolic axes
        for path, before in self.layouts.items():
            try:
                layout = None if before.static else _layout(fetch(path, args, kwargs), False)
            except Exception as error:  # the path leads nowhere in this call
                reraise_interruption(error)
                continue
            if layout is not None and self._note_changes(path, layout):
                tensors.append((last_step(path), layout, self.axes.setdefault((path, len(layout.shape)), set())))
        by_name: dict[tuple[object, int], set[int]] = {}
        for name, layout, axes in tensors:
            if isinstance(name, str):
                by_name.setdefault((name, len(layout.shape)), set()).update(axes)
        spread_sizes = set()
        for name, layout, axes in tensors:
            for axis in by_name.get((name, len(layout.shape)), set()) - axes:
                axes.add(axis)
                spread_sizes.add(layout.shape[axis])
        for _, layout, axes in tensors:
            matching = [axis for axis, size in enumerate(layout.shape) if size in spread_sizes and size > 1]
            if len(matching) == 1 and not axes:
                axes.update(matching)
        self.expects_change = any(self.axes.values())
        if self.expects_change and self.traces > _SETTLED_TRACES:
            given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
            self.changing_arguments = {key for key, value in given if not isinstance(value, torch.nn.Module)}


def _layout(tensor: Any, static: bool) -> _Layout | None:
    if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    return _Layout(tuple(tensor.shape), tensor.stride(), static)


def _is_implied(layout: _Layout, axis: int) -> bool:
    """Whether an axis's stride is irrelevant, or is given by the sizes, as in a dense tensor."""
    stride = layout.strides[axis]
    others = (size * step for at, (size, step) in enumerate(zip(*layout[:2], strict=True)) if at != axis and size > 1)
    return layout.shape[axis] <= 1 or stride <= 1 or stride in others


def _argument_of(path: AccessPath) -> int | str | None:
    """The position or keyword of the argument in which a path starts."""
    while isinstance(path, Item | Attribute):
        path = path.base
    return path.key if type(path) is CallArgument else None


def _is_argument(path: AccessPath) -> bool:
    while type(path) is Item and type(path.key) is int:
        path = path.base
    return type(path) is CallArgument
