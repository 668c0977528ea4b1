"""View paths, which say as plain data how a view is cut from its root, and the ops that write through them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from attrs import evolve
from torch import Tensor

from sferic.ir.builder import Builder
from sferic.ir.definitions import alias_rule, error_rule, gradient, implementation, type_rule
from sferic.ir.graph import Node
from sferic.ir.inference import call_overload
from sferic.ir.operators import Op, prims
from sferic.ir.raising import on_numbers
from sferic.ir.rewriting import expand
from sferic.ir.types import TensorType
from sferic.ir.values import Value

# A step is an op's name and its arguments after the first. If the op gives several views, an index follows.
Step: TypeAlias = tuple[Any, ...]
Path: TypeAlias = tuple[Step, ...]

update = Op("memory.update")
"""`update(root, value, path)`: a copy of root in which the view at `path` holds `value`."""

update_ = Op("memory.update_")
"""`update`, written into root. Only re-inplacing makes it."""

view = Op("memory.view")
"""`view(root, path)`: the view at `path`, cut from root's real memory, as `as_strided` needs."""

_PLAIN = frozenset({"prims.slice", "prims.permute", "prims.reshape"})
_PRIMITIVE = _PLAIN | {"prims.broadcast"}


def is_plain(path: Path) -> bool:
    """Whether the path picks the same elements in any layout, and each at most once."""
    return all(step[0] in _PLAIN for step in path)


def paths_of(node: Node) -> list[Path]:
    """The path from a view node's first argument to each of its outputs, in primitive steps where it has them."""
    name = node.op.name
    several = isinstance(node.op, Op) and not node.op.is_own and "List" in node.op.schema.returns[0]
    whole: list[Path] = [((name, node.args[1:], *[at] * several),) for at in range(len(node.outputs))]
    if name in _PRIMITIVE:
        return whole
    with Builder() as scratch:
        scratch.reserve((*node.inputs, *node.outputs))
        results = expand(node)
    known: dict[Value, Path] = {node.args[0]: ()}
    for part in scratch.nodes:
        if part.aliases and isinstance(part.args[0], Value) and part.args[0] in known:
            known.update(zip(part.outputs, [known[part.args[0]] + path for path in paths_of(part)], strict=True))
    if results is None or not all(result in known for result in results):
        return whole
    return [known[result] for result in results]


def follow(root: Value, path: Path) -> Value:
    """Emit the views along a path."""
    for name, args, *index in path:
        result = Op(name)(root, *args)
        root = result[index[0]] if index else result
    return root


def relaid(x: Tensor, strides: Sequence[int]) -> Tensor:
    """A copy of x with exactly these strides."""
    result = torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device)
    fill(result, x)
    return result


def fill(target: Tensor, value: Tensor) -> None:
    """As `copy_`, but a broadcast axis of the target is written once."""
    if 0 in target.stride():
        first = tuple(slice(1 if stride == 0 else None) for stride in target.stride())
        target, value = target[first], value[first]
    target.copy_(value)


@functools.cache
def _runner(name: str) -> Callable[..., Any]:
    op = Op(name)
    return implementation.find(op) or (lambda *args: call_overload(op, args))


def views_along(root: Tensor, path: Path) -> list[Tensor]:
    """The root, then each view along the path."""
    views = [root]
    for name, args, *index in path:
        result = _runner(name)(views[-1], *args)
        views.append(result[index[0]] if index else result)
    return views


@implementation(update_)
def update_in_place(root: Tensor, value: Tensor, path: Path) -> Tensor:
    views = views_along(root, path)
    if views[-1].data_ptr() != value.data_ptr() or not value.numel():  # else the value was made right there
        views[-1].copy_(value)
    for at in reversed(range(len(path))):
        # In another layout than eager's, a reshape may have had to copy.
        if path[at][0] == "prims.reshape" and views[at + 1].data_ptr() != views[at].data_ptr():
            views[at].copy_(views[at + 1].view(views[at].shape))
    return root


@implementation(update)
def _update(root: Tensor, value: Tensor, path: Path) -> Tensor:
    return update_in_place(root.clone() if is_plain(path) else relaid(root, root.stride()), value, path)


@type_rule(update, update_)
def _(root: Value, value: Value, path: Path) -> TensorType:
    kind = root.tensor
    if kind.is_dense or not is_plain(path):
        return kind
    return evolve(kind, strides=TensorType.dense(kind.dtype, kind.shape, order=kind.order).strides)


@gradient(update)
def _(grad: Value, out: Value, root: Value, value: Value, path: Path) -> Any:
    if not is_plain(path):
        return NotImplemented
    zeros = prims.full(value.shape, 0, value.dtype, value.device)
    return update(grad, zeros, path) if path else zeros, follow(grad, path), None


error_rule(view)(lambda root, path: on_numbers(path))


@implementation(view)
def _view(root: Tensor, path: Path) -> Tensor:
    return views_along(root, path)[-1]


@alias_rule(view, update_)
def _(*args: Any) -> int:
    return 0
