"""Holding real tensors to their IR types, since a generated kernel reads memory by those types alone."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sferic.ir import traits
from sferic.ir._torch import storage_of
from sferic.ir.errors import CheckFailed, SfericError
from sferic.ir.graph import Effect, Node
from sferic.ir.inference import flatten_results, unwrapped
from sferic.ir.operators import Op
from sferic.ir.types import PLAIN_TENSORS, TensorType, format_type
from sferic.ir.values import Value

_log = logging.getLogger("sferic")


def has_strides(tensor: torch.Tensor, strides: Sequence[int]) -> bool:
    """Whether the layouts agree wherever a stride matters."""
    pairs = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return all(size == 1 or actual == wanted for size, actual, wanted in pairs) or not tensor.numel()


def conform(tensor: torch.Tensor, strides: Sequence[int], must_share: bool = False) -> torch.Tensor:
    """The tensor itself if it has these strides, else a copy that has."""
    if has_strides(tensor, strides):
        return tensor
    if must_share:
        raise SfericError(f"a tensor that is written in place has strides {tensor.stride()}, not {tuple(strides)}")
    _log.debug("copying a %s tensor from strides %s to %s", list(tensor.shape), tensor.stride(), strides)
    shape = tensor.shape
    for axis, stride in enumerate(strides):
        if stride == 0:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor).expand(shape)


def is_recorded_custom_op(node: Node) -> bool:
    """Whether this is a custom op whose layouts and aliasing are known only from the trace, so must be checked."""
    op, _ = unwrapped(node)
    is_custom = isinstance(op, Op) and op.is_custom and op not in traits.communicates
    return is_custom and node.effect in (Effect.RANDOM, Effect.EXTERNAL)


def result_check(node: Node, value: Value) -> Callable[..., None]:
    """`check(result, shape)`, or for a custom or untyped op `check(result, shape, strides, shared, others)`.

    The result must lie in the memory of `shared`, unless that is None, and else in that of none of `others`.
    """
    op, kind = unwrapped(node)[0], value.type

    def fail(what: str) -> None:
        raise CheckFailed(f"{op} returned {what}")

    if not isinstance(kind, TensorType):
        return lambda result: None if result is None else fail("a result where it had given none")
    dtype, device, may_be_absent = kind.dtype, kind.device, isinstance(op, Op) and op.is_own

    def check(result: Any, shape: tuple[int, ...], strides: Any = None, shared: Any = None, others: Any = ()) -> None:
        if type(result) not in PLAIN_TENSORS:
            return None if result is None and may_be_absent else fail(f"a {type(result).__name__}, not a plain tensor")
        if result.shape != shape or result.dtype is not dtype or result.device != device:
            found = TensorType.dense(result.dtype, result.shape, result.device)
            fail(f"{format_type(found)}, not {format_type(TensorType.dense(dtype, shape, device))}")
        if strides is None:
            return None
        if result.is_sparse or result.is_neg() or not (result.stride() == strides or has_strides(result, strides)):
            fail("a tensor in another layout than when it was recorded")
        if not _lies_in(result, [shared]) if shared is not None else _lies_in(result, others):
            fail("a tensor that shares other memory than when it was recorded")
        return None

    return check


def count_check(node: Node) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """`check(results)` gives them back, if the op has returned as many as the node has."""
    op, count = unwrapped(node)[0], len(node.outputs)

    def check(results: Sequence[Any]) -> Sequence[Any]:
        if len(results) != count:
            raise CheckFailed(f"{op} returned another number of tensors than when it was recorded")
        return results

    return check


def _lies_in(result: Tensor, arguments: Sequence[Any]) -> bool:
    storage = storage_of(result)
    return any(storage_of(tensor) == storage for tensor in flatten_results(arguments) if tensor is not None)
