"""Keeping the results of frozen regions between calls, for as long as the weights that they come from are unchanged."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from sferic.ir.graph import Graph
from sferic.ir.reference import evaluate
from sferic.ir.values import argument_key, map_values
from sferic.runtime._torch import weight_version
from sferic.runtime.conform import conform


class _Kept:
    """One region's results for one set of weights. They go as soon as the memory of any of those does."""

    def __init__(self, results: tuple[Tensor, ...], weights: Sequence[Tensor], versions: list[int | None]) -> None:
        self.versions = versions
        self.results = held = [results]
        self._watches = [weakref.ref(weight.untyped_storage(), lambda _: held.clear()) for weight in weights]


# The variants of a function, and all other programs, share what they fold from the same weights.
_shared: weakref.WeakValueDictionary[tuple[Any, ...], _Kept] = weakref.WeakValueDictionary()


class FrozenResults:
    """The kernel of a frozen region. One program may serve several models, so it keeps results for each."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._structure = graph, _structure(graph)
        self._kept: dict[Hashable, _Kept] = {}

    def __call__(self, *weights: Tensor) -> tuple[Tensor, ...]:
        place = tuple([(id(weight.untyped_storage()), weight.data_ptr()) for weight in weights])
        versions = list(map(weight_version, weights))
        kept = self._kept.get(place)
        if kept is None or kept.versions != versions or not kept.results:
            if None in versions:
                return self._compute(weights)
            kept = self._renewed(place, weights, versions)
        return kept.results[0]

    def __reduce__(self) -> tuple[type[FrozenResults], tuple[Graph]]:
        """A saved program holds no weights, so it folds them again."""
        return FrozenResults, (self._graph,)

    def _renewed(self, place: Hashable, weights: Sequence[Tensor], versions: list[int | None]) -> _Kept:
        self._kept = {where: kept for where, kept in list(self._kept.items()) if kept.results and where != place}
        key = self._structure, place, tuple(versions)
        kept = _shared.get(key)
        if kept is None or not kept.results:
            kept = _shared[key] = _Kept(self._compute(weights), weights, versions)
        self._kept[place] = kept
        return kept

    def _compute(self, weights: Sequence[Tensor]) -> tuple[Tensor, ...]:
        with torch.inference_mode(False), torch.no_grad():
            results = zip(evaluate(self._graph, *weights), self._graph.outputs, strict=True)
            return tuple(conform(x, cast(tuple[int, ...], value.strides)) for x, value in results)


def _structure(graph: Graph) -> Hashable:
    """What a graph computes, whatever its values are called."""
    values = (*graph.inputs, *(value for node in graph.nodes for value in node.outputs))
    numbers = {value: f"%{number}" for number, value in enumerate(values)}
    ops = tuple((node.op, argument_key(map_values(node.args, numbers.__getitem__))) for node in graph.nodes)
    return tuple(value.type for value in values), ops, tuple(numbers[value] for value in graph.outputs)


def forget(weights: Iterable[Tensor]) -> None:
    """Drop all that was folded from these weights."""
    storages = {id(weight.untyped_storage()) for weight in weights}
    for (_, place, _), kept in list(_shared.items()):
        if any(storage in storages for storage, _ in place):
            kept.results.clear()
