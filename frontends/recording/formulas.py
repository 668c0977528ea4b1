"""The backward of a call on tensor subclasses, which is eager's own.

Differentiating the ops on the inner tensors would give something else: a subclass decides what its gradient is, and
a `DTensor`'s may be sharded otherwise than its values, or need a collective. So the autograd nodes that the traced
call has built are kept, cut off from its history and from its data, and each later backward runs through them again.
"""

import contextlib
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from attrs import evolve
from torch import Tensor

from sferic.frontends._torch.subclasses import running_node, waited
from sferic.frontends.recording.wrappers import handle_of, is_wrapper_subclass, placeholder_for, twin_of
from sferic.ir._torch import runs_every_node, skip_dynamo_recursively, will_run
from sferic.ir.ops.memory import grafted
from sferic.ir.ops.tapes import GradientTape, tape_vjp


class EagerFormula:
    """Call `isolate` on each argument that requires grad, make the call inside `saving`, and then `finish`."""

    def __init__(self) -> None:
        self.leaves: list[Tensor] = []
        self.tape = GradientTape((), ())
        self._saved: list[Sequence[Tensor]] = [()]  # what the nodes read at present. They hold this list, and not us
        self._lock = threading.RLock()

    def isolate(self, tensor: Tensor) -> Tensor:
        """A tensor with the same data, whose history is a new leaf."""
        self.leaves.append(leaf := placeholder_for(tensor).requires_grad_())
        return twin_of(tensor, leaf) if is_wrapper_subclass(tensor) else grafted(tensor.detach(), leaf)

    @contextlib.contextmanager
    def saving(self, saved: list[Tensor]) -> Iterator[None]:
        """What the nodes save goes to this list, and they keep only its position."""
        current, lists = self._saved, [saved]

        def pack(tensor: Tensor) -> int:
            lists[0].append(tensor)
            return len(lists[0]) - 1

        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda at: current[0][at]):
                yield
        finally:
            lists.clear()

    def finish(self, results: Sequence[Tensor]) -> None:
        self.tape = GradientTape(self.leaves, [handle_of(result) for result in results])

    def leaves_behind(self, tensors: Sequence[Tensor]) -> list[int]:
        """The positions of the arguments on which these tensors depend."""
        nodes: list[Any] = [tensor.grad_fn for tensor in tensors if tensor.grad_fn]
        for node in nodes:
            nodes += [earlier for earlier, _ in node.next_functions if earlier and earlier not in nodes]
        reached = {id(node.variable) for node in nodes if hasattr(node, "variable")}
        return [at for at, leaf in enumerate(self.leaves) if id(leaf) in reached]

    def vjp(
        self, tape: GradientTape, saved: Sequence[Tensor], edges: Sequence[Tensor | None], grads: Sequence[Any]
    ) -> list[Tensor | None]:
        """The gradients of a tape's leaves, which are the running node's inputs.

        A further derivative goes on from each leaf to its edge. That may be None if no saved tensor depends on it.
        """
        is_differentiable, wanted = torch.is_grad_enabled(), _wanted_inputs(len(tape.leaves))
        seeds = [_cut_off(grad) if is_differentiable and _is_tracked(grad) else grad for grad in grads]
        with self._lock:
            before, self._saved[0] = self._saved[0], saved
            try:
                given = iter(tape_vjp(evolve(tape, leaves=list(itertools.compress(tape.leaves, wanted))), seeds))
            finally:
                self._saved[0] = before
        found = [next(given) if is_wanted else None for is_wanted in wanted]
        if not (is_differentiable and any(map(_is_tracked, found))):
            return found
        pairs: list[Any] = [*zip(tape.leaves, edges, strict=True), *zip(seeds, grads, strict=True)]
        leaves, outer = zip(*[pair for pair in pairs if _is_tracked(pair[1])], strict=True)
        derived = GradientTape(leaves, [grad if _is_tracked(grad) else None for grad in found])
        attached = _Derived.apply((self, derived, saved, outer), *outer)
        return [old if new is None else new for old, new in zip(found, attached, strict=True)]


class EagerBackward(torch.autograd.Function):
    """The backward of a graph's `autograd.custom` node that stands for a formula."""

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        return tuple(map(waited, ctx.formula.vjp(ctx.formula.tape, ctx.saved_tensors, ctx.edges, grads)))


class _Derived(torch.autograd.Function):
    """The history of a formula's gradients, under `create_graph=True`."""

    @staticmethod
    def forward(ctx: Any, state: Any, *edges: Tensor) -> tuple[Tensor | None, ...]:
        ctx.formula, ctx.tape, ctx.saved, ctx.edges = state
        ctx.set_materialize_grads(False)
        return tuple(None if grad is None else _untracked(grad) for grad in ctx.tape.results)

    @staticmethod
    @skip_dynamo_recursively
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.formula.vjp(ctx.tape, ctx.saved, ctx.edges, grads)


def _wanted_inputs(count: int) -> list[bool]:
    """Eager computes no other gradient, and so runs no collective for one."""
    if runs_every_node():
        return [True] * count
    return [will_run(node) for node, _ in running_node().next_functions]


def _is_tracked(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad


def _untracked(tensor: Tensor) -> Tensor:
    return twin_of(tensor) if is_wrapper_subclass(tensor) else tensor.detach()


def _cut_off(tensor: Tensor) -> Tensor:
    return _untracked(tensor).requires_grad_()
