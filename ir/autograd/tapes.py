"""The generic gradient rule: an op runs under torch's own autograd, and its formula is called in backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sferic.ir.definitions import implementation
from sferic.ir.inference import call_overload, flatten_results
from sferic.ir.operators import Op
from sferic.ir.private.autograd import is_plain

tape = Op("autograd.tape")
"""`tape(name, tracked, *args)` gives the named op's outputs, then a tape. `tracked` has a flag for each tensor."""

pull = Op("autograd.pull")
"""`pull(tape, grads, held)` gives a gradient for each tracked tensor. `held` only keeps the tape's tensors intact."""


_ABSENT = "_sferic_absent"


class Tape:
    """The two ends of a small graph of torch's autograd."""

    def __init__(self, leaves: list[Tensor], results: list[Any]) -> None:
        self.leaves = leaves
        self.results = results


class _Seed(NamedTuple):
    result: Tensor
    grad: Tensor


@implementation(tape)
def run_on_tape(name: str, tracked: Sequence[bool], *args: Any) -> tuple[Any, ...]:
    flags = iter(tracked)
    leaves: list[Tensor] = []

    def isolate(argument: Any) -> Any:
        if type(argument) in (tuple, list):
            return tuple(map(isolate, argument))
        if isinstance(argument, Tensor):
            argument = argument.detach()
            if next(flags):
                leaves.append(argument.requires_grad_())
        return argument

    op, args = Op(name), isolate(args)
    function = implementation.find(op) if op.is_own else None
    with torch.enable_grad():
        results = flatten_results(function(*args) if function else call_overload(op, args))
    return *[result.detach() if isinstance(result, Tensor) else result for result in results], Tape(leaves, results)


@implementation(pull)
def pull_back(recorded: Tape, grads: Sequence[Tensor | None], held: Sequence[Tensor]) -> tuple[Tensor, ...]:
    pairs = zip(recorded.results, grads, strict=True)
    seeds = [_Seed(result, grad) for result, grad in pairs if grad is not None and result.requires_grad]
    found: Sequence[Tensor | None] = [None] * len(recorded.leaves)
    if seeds:
        results, given = [seed.result for seed in seeds], [seed.grad for seed in seeds]
        found = torch.autograd.grad(results, recorded.leaves, given, retain_graph=True, allow_unused=True)
    taken = {seed.grad.untyped_storage().data_ptr() for seed in seeds}
    return tuple(_fresh(grad, leaf, taken) for grad, leaf in zip(found, recorded.leaves, strict=True))


def is_absent(grad: Tensor) -> bool:
    """Whether `pull` made these zeros for a tensor that the formula gave no gradient."""
    return _ABSENT in vars(grad)


def _fresh(grad: Tensor | None, leaf: Tensor, taken: set[int]) -> Tensor:
    """The gradient in memory of its own, as any op's output is taken to be."""
    if grad is None:
        zeros = torch.zeros_like(leaf)
        vars(zeros)[_ABSENT] = True
        return zeros
    if not is_plain(grad):
        return torch.zeros_like(leaf).add_(grad)
    address = grad.untyped_storage().data_ptr()
    if address in taken or 0 in grad.stride():
        return torch.empty_like(leaf).copy_(grad)
    taken.add(address)
    return grad
