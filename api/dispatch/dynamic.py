"""Decide which sizes, numbers and strings a trace leaves symbolic."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from sferic.frontends.guards.boundary import same_value
from sferic.frontends.guards.paths import AccessPath, CallArgument, Item, fetch, last_step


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

    def varies(self, path: AccessPath, value: float | str) -> bool:
        if self.dynamic is False:
            return False
        before = self.values.setdefault(path, value)
        if not same_value(before, value) or (self.dynamic and _is_argument(path)):
            self.varying_values.add(path)
        return path in self.varying_values

    def varying_axes(
        self, path: AccessPath, tensor: torch.Tensor, static: bool
    ) -> tuple[dict[int, Hashable], set[int]]:
        layout = _layout(tensor, static)
        if self.dynamic is False or layout is None:
            return {}, set()
        before = self._compare(path, layout)
        self.layouts[path] = layout
        key = path, tensor.ndim
        axes = range(tensor.ndim) if self.dynamic and not static else self.axes.get(key, ())
        return {axis: before and before.shape[axis] for axis in axes}, self.strides.get(key, set())

    def _compare(self, path: AccessPath, layout: _Layout) -> _Layout | None:
        before, rank = self.layouts.get(path), len(layout.shape)
        if before is None or len(before.shape) != rank:
            return None
        if changed := {axis for axis in range(rank) if before.shape[axis] != layout.shape[axis]}:
            self.axes.setdefault((path, rank), set()).update(changed)
        for axis in range(rank):
            is_loose = not (_follows(before, axis) or _follows(layout, axis))
            if before.strides[axis] != layout.strides[axis] and is_loose:
                self.strides.setdefault((path, rank), set()).add(axis)
        return before

    def predict_changes(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Before a trace, spread each change of size to the tensors that are likely to change next.

        Those are the tensors of the same name in other objects, and then those with an axis of the size of theirs.
        It spares a trace for each part of a cache that has several.
        """
        now: dict[AccessPath, _Layout] = {}
        for path, before in self.layouts.items() if self.dynamic is None else ():
            try:
                layout = None if before.static else _layout(fetch(path, args, kwargs), False)
            except Exception:
                continue
            if layout is not None and self._compare(path, layout):
                now[path] = layout
        by_name: dict[tuple[object, int], set[int]] = {}
        for path, layout in now.items():
            if isinstance(name := last_step(path), str):
                by_name.setdefault((name, len(layout.shape)), set()).update(
                    self.axes.get((path, len(layout.shape)), ())
                )
        spread = set()
        for path, layout in now.items():
            axes = self.axes.setdefault((path, len(layout.shape)), set())
            for axis in by_name.get((last_step(path), len(layout.shape)), set()) - axes:
                axes.add(axis)
                spread.add(layout.shape[axis])
        for path, layout in now.items() if spread else ():
            matching = [axis for axis, size in enumerate(layout.shape) if size in spread and size > 1]
            if len(matching) == 1 and not self.axes[path, len(layout.shape)]:
                self.axes[path, len(layout.shape)].update(matching)


def _layout(tensor: Any, static: bool) -> _Layout | None:
    if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    return _Layout(tuple(tensor.shape), tensor.stride(), static)


def _follows(layout: _Layout, axis: int) -> bool:
    """Whether an axis's stride is irrelevant, or is given by the sizes, as in a dense tensor."""
    stride = layout.strides[axis]
    others = (size * step for at, (size, step) in enumerate(zip(*layout[:2], strict=True)) if at != axis and size > 1)
    return layout.shape[axis] <= 1 or stride <= 1 or stride in others


def _is_argument(path: AccessPath) -> bool:
    while type(path) is Item and type(path.key) is int:
        path = path.base
    return type(path) is CallArgument
