"""The record, in `Node.saves`, of the tensors that eager saves for an op's backward.

Users can write to a function's inputs and outputs between forward and backward. Eager's backward sees such a write only
in the tensors that it has saved, so a compiled backward must know which those are.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from attrs import evolve, frozen

from sferic.ir.graph import Node
from sferic.ir.types import TensorType
from sferic.ir.values import Value

if TYPE_CHECKING:
    from sferic.ir.ops.memory import ViewPath

RESULT = -1  # in place of an argument's position


@frozen
class ExposedTensor:
    """An input or output of the graph that eager's backward holds, and that users can write to meanwhile."""

    position: int  # among the graph's inputs or outputs
    is_output: bool
    is_itself: bool  # eager holds the tensor itself, so it sees `tensor.data = other`. A view or an alias would not
    checks_version: bool  # backward raises if the tensor has been written to
    is_written: bool  # it is an input, and was saved after the function had written to it
    overlaps: tuple[int, ...] = ()  # the other inputs in its storage, whose version counter it may share
    is_written_anew: bool = False  # the function gives it other data and writes to that, which advances its version too
    is_view: bool = False  # it is the output as it is returned, and not the tensor that owns that output's memory

    @property
    def is_saveable(self) -> bool:
        """Whether it can go through `save_for_backward`. A written input gets its values and version only later."""
        return self.checks_version and not self.is_written


@frozen
class SavedTensor:
    """One tensor that an op saves."""

    argument: int | None  # an argument's position, RESULT, or None for an intermediate that the op computes
    item: int = 0  # its index in a list argument, or among the results
    is_itself: bool = False
    is_certain: bool = True  # False if the op was never seen to run, and only may save it
    is_kept: bool = False  # the op stands in a selective checkpoint, which doesn't run it again
    # `locate_saves`, in transforms/autograd/exposure.py, fills in the rest.
    is_overwritten: bool = False  # the function writes to it afterwards, so eager's backward raises
    exposed: ExposedTensor | None = None  # the input or output whose memory it lies in
    path: ViewPath = ()  # the views that lead from the exposed tensor to this one
    view_type: TensorType | None = None  # the type at the end of that path

    def value_in(self, node: Node) -> Value | None:
        """The node's value that is saved. None for an intermediate, or if a pass has taken the argument away."""
        if self.argument is None:
            return None
        found = node.outputs if self.argument == RESULT else node.args[self.argument]
        found = found[self.item] if type(found) is tuple else found
        return found if type(found) is Value and found.is_tensor else None


def saves_of_item(node: Node, item: int) -> tuple[SavedTensor, ...]:
    """The saves of the ordinary op that replaces one item of a `_foreach_` node."""

    def applies(saved: SavedTensor) -> bool:
        is_list = saved.argument == RESULT or (saved.argument is not None and type(node.args[saved.argument]) is tuple)
        return saved.item == item or not is_list

    saves = filter(applies, node.saves or ())
    return tuple(evolve(s, item=0, argument=RESULT if s.argument in node.writes else s.argument) for s in saves)


def saves_of_taped(node: Node) -> tuple[SavedTensor, ...] | None:
    """The saves of an `autograd.tape` that runs this node, and takes two arguments ahead of the node's own."""
    return node.saves and tuple(
        saved if saved.argument in (None, RESULT) else evolve(saved, argument=(saved.argument or 0) + 2)
        for saved in node.saves
    )


def saves_of_applied(node: Node, offset: int) -> tuple[SavedTensor, ...]:
    """The saves of a `memory.apply` that takes this node's arguments from `offset` on, and writes to copies of them."""
    return tuple(
        SavedTensor(None)
        if saved.argument is None or saved.argument in (RESULT, *node.writes)
        else evolve(saved, argument=saved.argument + offset)
        for saved in node.saves or ()
    )
