"""Running an autograd region: its forward in one go, then one node of torch's autograd graph for each piece.

`transforms/autograd/__init__.py` explains the design and its terms. `compiled.py` has the node of a compiled piece,
and `ir/ops/tapes.py` that of a tape. `checkpoints.py` serves a compiled call that stands inside a user's checkpoint.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

from sferic.ir._torch import has_saved_tensor_hooks, set_grad_enabled
from sferic.ir.graph import Graph
from sferic.ir.ops.autograd import Custom, CustomContext, FinishedForward, make_first_order
from sferic.ir.ops.memory import grafted
from sferic.ir.ops.tapes import attach_tape
from sferic.ir.regions import AutogradRegion, CompiledPiece, CustomPiece, EagerPiece, TapePiece
from sferic.runtime.autograd.compiled import CompiledBackward, modified_in_place

Generate: TypeAlias = Callable[[Graph, bool], Callable[..., tuple[Any, ...]]]
Attach: TypeAlias = Callable[[list[Any]], Sequence[Any]]  # from the slots to a piece's results, with their history


class Bridge:
    """The kernel of an autograd region. `generate(graph, boxed)` gives the function of a graph nested in it."""

    def __init__(self, region: AutogradRegion, generate: Generate) -> None:
        self.forward = generate(region.forward, False)
        self.pieces = [(_attacher(piece, generate), piece.results) for piece in region.pieces]
        self.outputs = region.outputs
        lowest = min((slot for piece in region.pieces for slot in piece.slots if slot is not None), default=0)
        self.negative_slots = [None] * -lowest

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        set_grad_enabled(False)
        try:
            slots: list[Any] = [*inputs, *self.forward(*inputs), *self.negative_slots]
        finally:
            set_grad_enabled(True)
        # Nothing is saved until forward has run: a call that misses must leave no mark on a checkpoint around it.
        for attach, results in self.pieces:
            for slot, result in zip(results, attach(slots), strict=True):
                if slot is not None:
                    slots[slot] = result
        return tuple([slots[slot] for slot in self.outputs])


def _attacher(piece: CompiledPiece | TapePiece | CustomPiece | EagerPiece, generate: Generate) -> Attach:
    attach: Attach
    if isinstance(piece, CompiledPiece):
        attach = CompiledBackward(piece, generate(piece.backward, True)).attach
    elif isinstance(piece, TapePiece):
        attach = functools.partial(_attach_tape, piece)
    elif isinstance(piece, CustomPiece):
        attach = functools.partial(_attach_custom, piece)
    else:
        run, edges = generate(piece.graph, False), piece.edges
        return lambda slots: run(*_read(slots, edges))
    if isinstance(piece, TapePiece | CustomPiece) and piece.is_overwritten:
        attach = functools.partial(_attach_with_hook, attach, _make_raise)
    return functools.partial(_attach_with_hook, attach, make_first_order) if piece.is_first_order else attach


def _attach_tape(piece: TapePiece, slots: list[Any]) -> Any:
    tape = slots[piece.tape]
    if piece.arguments:
        tape = tape.with_arguments(_read(slots, piece.arguments))
    return attach_tape(tape, _read(slots, piece.results), _read(slots, piece.edges), piece.returned)


def _attach_custom(piece: CustomPiece, slots: list[Any]) -> Any:
    """A saved input or result has its history, since the user's backward may itself be differentiated."""
    edges, results = _read(slots, piece.edges), _read(slots, piece.results)
    saved: list[Any] = []
    for save in piece.saved:
        if save is None:
            tensor = None
        elif save.result is not None:
            tensor = results[save.result] = slots[save.slot].detach()
        else:
            tensor = slots[save.slot] if save.is_itself else slots[save.slot].detach()
            if save.edge is not None and tensor is not edges[save.edge]:
                tensor = grafted(tensor.detach(), edges[save.edge])
        saved.append(tensor)
    context = slots[piece.context] = CustomContext()
    return Custom.apply(FinishedForward(context, results, piece.differentiable, saved, piece.materialize), *edges)


def _attach_with_hook(attach: Attach, add_hook: Callable[[Any], None], slots: list[Any]) -> Sequence[Any]:
    results = attach(slots)
    add_hook(next(result.grad_fn for result in results if result is not None and result.requires_grad))
    return results


def _make_raise(node: Any) -> None:
    if not has_saved_tensor_hooks():  # under those, eager checks no version
        node.register_prehook(_raise_overwritten)


def _raise_overwritten(grads: object) -> NoReturn:
    raise modified_in_place("a tensor that the function wrote to after an op had saved it")


def _read(slots: list[Any], wanted: Sequence[int | None]) -> list[Any]:
    return [None if slot is None else slots[slot] for slot in wanted]
