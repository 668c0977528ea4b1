"""What eager saves of an op for backward.

Users can write to a function's inputs and outputs before backward. Eager's backward sees such a write only in the
tensors that it has saved, so ours must know which those are.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from attrs import evolve, frozen
from torch import Tensor

from sferic.ir._torch import base_of, saves_number, storage_of
from sferic.ir.graph import Node
from sferic.ir.inference import call_overload, flatten_results
from sferic.ir.operators import Op
from sferic.ir.ops.memory import Path
from sferic.ir.types import TensorType
from sferic.ir.values import Value

RESULT = -1


@frozen
class Shared:
    """An input or output of the graph, as eager's backward holds it."""

    position: int
    is_output: bool
    is_itself: bool  # and not a view or an alias, which would not follow `tensor.data = other`
    is_checked: bool  # backward raises if it has been written to
    is_written: bool  # it is an input, and was saved after the function had written to it

    @property
    def is_hooked(self) -> bool:
        """Whether torch can save it. A written input gets its numbers, and its version, only after that."""
        return self.is_checked and not self.is_written


@frozen
class Saved:
    """One tensor that an op saves: an argument, a RESULT, or with None something that the op has computed."""

    argument: int | None
    item: int = 0  # in a list of arguments, or among the results
    is_itself: bool = False
    is_certain: bool = True
    # The pass `locate_saves` fills in the rest.
    is_overwritten: bool = False  # by the function itself, so that eager's backward raises
    shared: Shared | None = None
    path: Path = ()  # from the shared tensor to this one, which has the type `kind`
    kind: TensorType | None = None

    def value_in(self, node: Node) -> Value | None:
        """None too if a pass has taken the argument away."""
        if self.argument is None:
            return None
        found = node.outputs if self.argument == RESULT else node.args[self.argument]
        found = found[self.item] if type(found) is tuple else found
        return found if type(found) is Value and found.is_tensor else None


def possible_saves(node: Node) -> tuple[Saved, ...]:
    """For a node that nobody has seen run, such as a custom op's: any of its tensors."""
    places = [(RESULT, node.outputs), *enumerate(node.args)]
    items = [(at, item) for at, found in places for item in range(len(found) if type(found) is tuple else 1)]
    saves = [Saved(at, item, is_itself=at != RESULT, is_certain=False) for at, item in items]
    return tuple(saved for saved in saves if saved.value_in(node))


def saves_of_item(node: Node, item: int) -> tuple[Saved, ...]:
    """Those of the ordinary op that stands for one item of a `_foreach_` op."""

    def applies(saved: Saved) -> bool:
        is_list = saved.argument == RESULT or (saved.argument is not None and type(node.args[saved.argument]) is tuple)
        return saved.item == item or not is_list

    saves = filter(applies, node.saves or ())
    return tuple(evolve(s, item=0, argument=RESULT if s.argument in node.writes else s.argument) for s in saves)


def saves_of_applied(node: Node, offset: int) -> tuple[Saved, ...]:
    """Those of a node that takes this op's arguments from `offset` on, and writes to copies of them."""
    return tuple(
        Saved(None)
        if saved.argument in (None, RESULT, *node.writes)
        else evolve(saved, argument=saved.argument + offset)  # type: ignore[operator]
        for saved in node.saves or ()
    )


def observe_saves(op: Op, args: Sequence[Any], writes: Collection[int]) -> tuple[Saved, ...]:
    """Run an op once more, on tensors with no history, and see what it saves. That depends on their layouts."""
    places: list[tuple[int, int, Tensor]] = []

    def twin(argument: Any, at: int, item: int = 0) -> Any:
        if type(argument) in (list, tuple):
            return [twin(each, at, item) for item, each in enumerate(argument)]
        if not isinstance(argument, Tensor):
            return None if isinstance(argument, torch.Generator) else argument
        leaf = argument.detach().requires_grad_() if argument.requires_grad else argument.detach()
        places.append((at, item, leaf.clone() if at in writes else leaf))
        return places[-1][2]

    args = [twin(argument, at) for at, argument in enumerate(args)]
    device = next((tensor.device for *_, tensor in places if tensor.device.type not in ("cpu", "meta")), None)
    draws = torch.random.fork_rng([device] if device else [], op.schema.random, device_type=(device or _CPU).type)
    packed: list[Tensor] = []
    with draws, torch.autograd.graph.saved_tensors_hooks(packed.append, _never_unpacked):
        results = flatten_results(call_overload(op, args))
    outputs = [(RESULT, item, result) for item, result in enumerate(results) if isinstance(result, Tensor)]
    saves = [_place_of(tensor, outputs, places) for tensor in packed]
    packed.clear()  # a result's history holds the hook, and so this list
    return tuple(dict.fromkeys(saves)) or (Saved(None),) * any(saves_number(result) for *_, result in outputs)


_CPU = torch.device("cpu")


def _never_unpacked(packed: None) -> Tensor:
    raise AssertionError("nothing goes backward through an op that was only run to be observed")


def _place_of(saved: Tensor, outputs: list[tuple[int, int, Tensor]], arguments: list[tuple[int, int, Tensor]]) -> Saved:
    places = outputs + arguments
    for at, item, tensor in places:
        if tensor is saved or tensor is base_of(saved):
            return Saved(at, item, is_itself=tensor is saved and at != RESULT)
    shared = (Saved(at, item) for at, item, tensor in places if storage_of(tensor) == storage_of(saved))
    return next(shared, Saved(None))
