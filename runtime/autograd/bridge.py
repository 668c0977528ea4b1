"""Running an autograd region: its forward in one go, and then a node of torch's graph for each piece of backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from attrs import frozen
from torch import Tensor

from sferic.ir.autograd.functions import Context, Custom, Outcome, call_backward
from sferic.ir.autograd.pieces import Wiring
from sferic.ir.autograd.tapes import is_absent
from sferic.ir.graph import Graph, Node, Region
from sferic.ir.private.autograd import (
    any_autocast,
    is_plain,
    release_saved_tensors,
    retains_graph,
    set_grad_enabled,
    without_autocast,
)
from sferic.runtime.autograd.replay import Call, Replayer, already_freed

Generate = Callable[[Graph, bool], Callable[..., tuple[Any, ...]]]


@frozen
class _Piece:
    number: int
    wiring: Wiring
    run: Any  # the function of the piece's graph, if it has one
    node: Node | None  # of a custom piece


class Bridge:
    """The kernel of an autograd region. `generate(graph, boxed)` gives the function of a graph nested in it."""

    def __init__(self, region: Region, generate: Generate) -> None:
        self.forward = generate(region.graphs[1], False)
        self.pieces = []
        wirings = [Wiring(*fields) for fields in region.option("pieces")]
        for number, wiring in enumerate(wirings):
            if wiring.kind == "custom":
                self.pieces.append(_Piece(number, wiring, None, region.graph.nodes[wiring.target]))
            else:
                run = generate(region.graphs[wiring.target], wiring.kind == "compiled")
                self.pieces.append(_Piece(number, wiring, run, None))
        self.outputs: tuple[int, ...] = region.option("outputs")
        self.borrowed: tuple[int, ...] = region.option("borrowed")
        self.spare = [None] * sum(slot is not None and slot < 0 for w in wirings for slot in w.results + w.others)
        self.replayer = Replayer(region.graph, region.option("overwritten"))

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        random = self.replayer.random_state(inputs)
        set_grad_enabled(False)
        try:
            slots: list[Any] = [*inputs, *self.forward(*inputs), *self.spare]
            raw = slots.copy()
            for slot in self.borrowed:
                if not raw[slot].is_leaf:
                    raw[slot] = raw[slot].clone()
        finally:
            set_grad_enabled(True)
        # Only now is anything saved: a call that misses must leave no mark on a checkpoint around it.
        call = self.replayer.remember(inputs, random)
        for piece in self.pieces:
            wiring: Any = piece.wiring
            if wiring.kind == "compiled":
                results = Compiled.apply((piece, call, raw), *[slots[slot] for slot in wiring.edges])
            elif wiring.kind == "custom":
                results = _attach_custom(piece, call, slots, raw)
            else:
                results = piece.run(*[slots[slot] for slot in wiring.edges])
            for slot, result in zip(wiring.results, results, strict=True):
                if slot is not None:
                    slots[slot] = result
        return tuple([slots[slot] for slot in self.outputs])


class Compiled(torch.autograd.Function):
    """A piece whose backward is a graph. Its forward has already run."""

    @staticmethod
    def forward(ctx: Any, state: tuple[_Piece, Call, list[Any]], *edges: Tensor) -> tuple[Tensor, ...]:
        piece, ctx.call, raw = state
        wiring: Any = piece.wiring
        ctx.piece = piece
        ctx.others = [raw[slot] for slot in wiring.others]
        ctx.save_for_backward(*[raw[slot] for slot in wiring.saved])
        ctx.set_materialize_grads(False)
        # Detached, a result is no view, and nothing that is saved comes to hold the graph that holds it.
        results = tuple([raw[slot].detach() for slot in wiring.results])
        if len(results) > 1:
            ctx.types = [(result.shape, result.dtype, result.device) for result in results]
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        piece, call, others = ctx.piece, ctx.call, ctx.others
        wiring = piece.wiring
        given = [grad for grad in grads if grad is not None]
        if not given:
            return (None,) * (1 + len(wiring.edges))
        if not retains_graph():
            ctx.call = None
            # Eager too can go twice through ops that save nothing.
            ctx.others = [other if isinstance(other, int | float | complex) else _FREED for other in others]
        if torch.is_grad_enabled() or not all(map(is_plain, given)):
            return None, *_replayed(call, piece, grads)
        if call is None and _FREED in others:
            raise already_freed()
        inputs = [*others, *(ctx.saved_tensors if wiring.saved else ()), *grads]
        del call, others
        release_saved_tensors(ctx)
        if len(given) < len(grads):
            for at, (shape, dtype, device) in enumerate(ctx.types, start=-len(grads)):
                if inputs[at] is None:
                    inputs[at] = torch.zeros(shape, dtype=dtype, device=device)
        if any_autocast():
            with without_autocast():
                found = piece.run(inputs)
        else:
            found = piece.run(inputs)
        found = list(found)
        for at in wiring.unreached:
            found.insert(at, None)
        for at in wiring.pulled:
            found[at] = None if is_absent(found[at]) else found[at]
        return None, *found


_FREED = object()


class CompiledCustom(Custom):
    """A piece whose backward is the user's."""

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        piece, call = ctx.piece, ctx.call
        if not retains_graph():
            ctx.call = None
        if torch.is_grad_enabled():
            return None, *_replayed(call, piece, grads)
        # What is saved has no history here, but the user's backward may ask whether it needs a gradient.
        saved = [
            tensor.detach().requires_grad_() if value and value.requires_grad and not tensor.requires_grad else tensor
            for tensor, value in zip(ctx.saved_tensors if piece.wiring.saved else (), piece.node.args[3], strict=True)
        ]
        return None, *call_backward(ctx.context, saved, ctx.needs_input_grad[1:], grads)


def _attach_custom(piece: _Piece, call: Call, slots: list[Any], raw: list[Any]) -> tuple[Any, ...]:
    assert piece.node is not None
    wiring, (_, _, differentiable, _, materialize) = piece.wiring, piece.node.args
    context = slots[wiring.others[0]] = Context()
    call.note_context(wiring.target, context)
    outcome = Outcome(context, _read(raw, wiring.results), differentiable, _read(raw, wiring.saved), materialize)
    results: tuple[Any, ...] = CompiledCustom.apply(outcome, *_read(slots, wiring.edges))
    node = next(result.grad_fn for result in results if result is not None and result.requires_grad)
    node.piece, node.call = piece, call
    return results


def _read(slots: list[Any], wanted: Sequence[int | None]) -> list[Any]:
    return [None if slot is None else slots[slot] for slot in wanted]


def _replayed(call: Call | None, piece: _Piece, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    if call is None:
        raise already_freed()
    return call.pull_back(piece.number, grads)
