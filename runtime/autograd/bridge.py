"""Running an autograd region: its forward in one go, and then a node of torch's graph for each piece of backward."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from sferic.ir._torch import set_grad_enabled
from sferic.ir.autograd.functions import Context, Custom, Outcome
from sferic.ir.graph import Graph
from sferic.ir.ops.memory import grafted
from sferic.ir.regions import AutogradRegion, Wiring
from sferic.runtime._torch import has_saved_tensor_hooks
from sferic.runtime.autograd.compiled import CompiledPiece
from sferic.runtime.autograd.replay import Replay, modified_in_place
from sferic.runtime.autograd.tapes import attach_tape

Generate = Callable[[Graph, bool], Callable[..., tuple[Any, ...]]]
Attach = Callable[[list[Any]], Sequence[Any]]  # from the slots to a piece's results, with their history


class Bridge:
    """The kernel of an autograd region. `generate(graph, boxed)` gives the function of a graph nested in it."""

    def __init__(self, region: AutogradRegion, generate: Generate) -> None:
        self.forward = generate(region.forward, False)
        wirings, graphs = region.pieces, region.graphs
        self.pieces = [(_attacher(wiring, graphs, generate), wiring.results) for wiring in wirings]
        self.outputs = region.outputs
        self.spare = [None] * sum(slot is not None and slot < 0 for w in wirings for slot in w.results + w.others)

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        set_grad_enabled(False)
        try:
            slots: list[Any] = [*inputs, *self.forward(*inputs), *self.spare]
        finally:
            set_grad_enabled(True)
        # Only now is anything saved: a call that misses must leave no mark on a checkpoint around it.
        for attach, results in self.pieces:
            for slot, result in zip(results, attach(slots), strict=True):
                if slot is not None:
                    slots[slot] = result
        return tuple([slots[slot] for slot in self.outputs])


def _attacher(wiring: Wiring, graphs: Sequence[Graph], generate: Generate) -> Attach:
    if wiring.kind == "compiled":
        replay = Replay(graphs[wiring.replay], len(wiring.edges))
        return CompiledPiece(wiring, generate(graphs[wiring.target], True), replay).attach
    if wiring.kind in ("tape", "custom"):
        attach = functools.partial(_attach_tape if wiring.kind == "tape" else _attach_custom, wiring)
        return functools.partial(_attach_overwritten, attach) if wiring.is_overwritten else attach
    run = generate(graphs[wiring.target], False)
    return lambda slots: run(*_read(slots, wiring.edges))


def _attach_tape(wiring: Wiring, slots: list[Any]) -> Any:
    results, edges = _read(slots, wiring.results), _read(slots, wiring.edges)
    return attach_tape(slots[wiring.others[0]], results, edges, *wiring.settings)


def _attach_custom(wiring: Wiring, slots: list[Any]) -> Any:
    """A saved input or result has its history, since the user's backward may be differentiated."""
    differentiable, materialize = wiring.settings
    edges, results = _read(slots, wiring.edges), _read(slots, wiring.results)
    saved = []
    for slot, is_itself, edge, result in wiring.shared:
        tensor = None if slot is None else slots[slot] if is_itself else slots[slot].detach()
        if result is not None:
            tensor = results[result] = slots[slot].detach()
        elif edge is not None and tensor is not edges[edge]:
            tensor = grafted(slots[slot].detach(), edges[edge])
        saved.append(tensor)
    context = slots[wiring.others[0]] = Context()
    return Custom.apply(Outcome(context, results, differentiable, saved, materialize), *edges)


def _attach_overwritten(attach: Attach, slots: list[Any]) -> Sequence[Any]:
    """The function has written to a tensor that the piece's op saves."""
    results = attach(slots)
    if not has_saved_tensor_hooks():
        next(result for result in results if result is not None and result.requires_grad).grad_fn.register_prehook(
            _raise_overwritten
        )
    return results


def _raise_overwritten(grads: object) -> NoReturn:
    raise modified_in_place("a tensor that the function wrote to after an op had saved it")


def _read(slots: list[Any], wanted: Sequence[int | None]) -> list[Any]:
    return [None if slot is None else slots[slot] for slot in wanted]
