"""The ops that stand for writes, aliasing and layout in a graph that has been functionalized."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from attrs import evolve
from torch import Tensor

from sferic.ir import definitions, traits
from sferic.ir._torch import base_of
from sferic.ir.builder import Builder
from sferic.ir.definitions import implementation
from sferic.ir.graph import Effect, Node
from sferic.ir.inference import call_overload, flatten_results, is_untyped
from sferic.ir.operators import Op, prims
from sferic.ir.ops.primitives import reshape_type
from sferic.ir.raising import always, on_numbers
from sferic.ir.rewriting import expand
from sferic.ir.sizes import Dim
from sferic.ir.types import TensorType, byte_span
from sferic.ir.values import Value

# Views, and writes through them.

# The steps from a tensor, the root, to a view of it. Each is a view op and its arguments after the first; if that op
# gives several views, an index follows. `x[1]` is `((prims.slice, (0, 1, 1, 1)), (prims.reshape, ((3,),)))`.
ViewPath: TypeAlias = tuple[tuple[Any, ...], ...]

update = Op("memory.update")
"""`update(root, value, path)`: a copy of root in which the view at `path` holds `value`."""

update_ = Op("memory.update_")
"""`update`, written into root. Only re-inplacing makes it."""

view = Op("memory.view")
"""`view(root, path)`: the view at `path`, taken from root in eager's layout, as `as_strided` needs."""

traits.mergeable(update, update_)
traits.scatters(update)
traits.reads_layout(view)
traits.reads_layout(update, when=lambda root, value, path: not is_plain(path))
traits.reads_address(view)

_PLAIN = frozenset({prims.slice.name, prims.permute.name, prims.reshape.name})


def is_plain(path: ViewPath) -> bool:
    """Whether the path picks the same elements in any layout, and each at most once."""
    return all(op.name in _PLAIN for op, *_ in path)


def is_primitive(path: ViewPath) -> bool:
    """Whether each step is a primitive, which needs no particular layout."""
    return all(op.namespace == "prims" for op, *_ in path)


def paths_of(node: Node) -> list[ViewPath]:
    """The path from a view node's first argument to each of its outputs, in primitive steps where it has them."""
    op = node.op
    several = isinstance(op, Op) and not op.is_own and "List" in op.schema.returns[0]
    whole: list[ViewPath] = [((op, node.args[1:], *[at] * several),) for at in range(len(node.outputs))]
    if op.name in _PLAIN or op == prims.broadcast:
        return whole
    with Builder() as scratch:
        scratch.reserve((*node.inputs, *node.outputs))
        results = expand(node)
    known: dict[Value, ViewPath] = {node.args[0]: ()}
    for part in scratch.nodes:
        if part.aliases and isinstance(part.args[0], Value) and part.args[0] in known:
            known.update(zip(part.outputs, [known[part.args[0]] + path for path in paths_of(part)], strict=True))
    if results is None or not all(result in known for result in results):
        return whole
    return [known[result] for result in results]


def follow(root: Value, path: ViewPath) -> Value:
    """Emit the views along a path."""
    for op, args, *index in path:
        result = op(root, *args)
        root = result[index[0]] if index else result
    return root


def copy_with_strides(x: Tensor, strides: Sequence[int]) -> Tensor:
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


def views_along(root: Tensor, path: ViewPath) -> list[Tensor]:
    """The root, then each view along the path."""
    views = [root]
    for op, args, *index in path:
        result = _runner(op.name)(views[-1], *args)
        views.append(result[index[0]] if index else result)
    return views


@implementation(update_)
def update_in_place(root: Tensor, value: Tensor, path: ViewPath) -> Tensor:
    views = views_along(root, path)
    if views[-1].data_ptr() != value.data_ptr() or not value.numel():  # else the value was made right there
        views[-1].copy_(value)
    for at in reversed(range(len(path))):
        # In another layout than eager's, a reshape may have had to copy.
        if path[at][0].name == "prims.reshape" and views[at + 1].data_ptr() != views[at].data_ptr():
            views[at].copy_(views[at + 1].view(views[at].shape))
    return root


@implementation(update)
def _update(root: Tensor, value: Tensor, path: ViewPath) -> Tensor:
    return update_in_place(root.clone() if is_plain(path) else copy_with_strides(root, root.stride()), value, path)


@definitions.type_rule(update, update_)
def _(root: Value, value: Value, path: ViewPath) -> TensorType:
    kind = root.tensor
    if kind.is_dense or not is_plain(path):
        return kind
    return evolve(kind, strides=TensorType.dense(kind.dtype, kind.shape, order=kind.order).strides)


@definitions.gradient(update)
def _(grad: Value, out: Value, root: Value, value: Value, path: ViewPath) -> Any:
    if not is_plain(path):
        return NotImplemented
    zeros = prims.full(value.shape, 0, value.dtype, value.device)
    return update(grad, zeros, path) if path else zeros, follow(grad, path), None


definitions.error_rule(view)(lambda root, path: on_numbers(path))


@implementation(view)
def _view(root: Tensor, path: ViewPath) -> Tensor:
    return views_along(root, path)[-1]


@definitions.alias_rule(view, update_)
def _(*args: Any) -> int:
    return 0


# Ops that keep a tensor's values, and fix its memory or its gradient's destination.

own = Op("memory.own")
"""`own(x, strides)`: x in that layout, in memory that no other value shares. It is never merged or folded."""

conform = Op("memory.conform")
"""`conform(x, strides)`: x itself if it has that layout, and otherwise a copy that has."""

graft = Op("memory.graft")
"""`graft(value, history)`: `value`, but its gradient goes to `history`. A write under `no_grad` leaves this."""

consume = Op("memory.consume")
"""`consume(x, shape)`: an input, reshaped, that the graph may overwrite. The caller sees that nothing else holds it."""

definitions.type_rule(consume)(reshape_type)
implementation(consume)(torch.reshape)
traits.mergeable(graft)
traits.keeps_elements(graft)


def depends_on_layout(node: Node) -> bool:
    """Whether the node needs its arguments laid out as in eager.

    Random ops draw in memory order, and a custom kernel may count on the strides that it has always been given.
    An untyped node's results are held to eager's strides, which may follow those of its arguments.
    """
    op = node.op
    if not isinstance(op, Op):
        return False
    return op.is_custom or node.effect is Effect.RANDOM or traits.reads_layout.holds(op, node.args) or is_untyped(node)


@definitions.type_rule(own, conform)
def _(x: Value, strides: tuple[Dim, ...]) -> TensorType:
    return evolve(x.tensor, strides=strides)


@definitions.gradient(own, conform)
def _(grad: Value, out: Value, x: Value, strides: tuple[Dim, ...]) -> Value:
    return grad


implementation(own)(copy_with_strides)


@implementation(conform)
def _conform(x: Tensor, strides: Sequence[int]) -> Tensor:
    if x.stride() != strides:
        return copy_with_strides(x, strides)
    # It may become a result. Autograd refuses some writes to a view that it would allow to eager's own tensor.
    return x if base_of(x) is None or x.requires_grad else x.detach()


@definitions.alias_rule(conform, graft)
def _(*args: Any) -> int:
    return 0


@definitions.type_rule(graft)
def _(value: Value, history: Value) -> TensorType:
    return value.tensor


@definitions.decomposition(graft)
def _(value: Value, history: Value) -> Value:
    return value


@definitions.gradient(graft)
def _(grad: Value, out: Value, value: Value, history: Value) -> tuple[None, Value]:
    return None, grad


class _Graft(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, history: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


@implementation(graft)
def grafted(value: Tensor, history: Tensor) -> Tensor:
    return _Graft.apply(value, history) if history.requires_grad and torch.is_grad_enabled() else value


# Writes that have no out-of-place form.

apply = Op("memory.apply")
"""`apply(op, writes, kept, *args)`: runs `op` on private copies of the arguments at the positions `writes`.

It gives the op's results at the positions `kept`, and then those copies.
"""

apply_ = Op("memory.apply_")
"""`apply`, without the copies. Only re-inplacing makes it."""

overlay = Op("memory.overlay")
"""`overlay(old, new, mine, theirs)`: the contents of the input `mine` after a write to an input that overlaps it.

`old` is what `mine` held before, and `new` is what is written to `theirs`.
"""

written = Op("memory.written")
"""`written(tensors)`: tells autograd that a kernel wrote to these tensors without going through torch."""

unversioned = Op("memory.unversioned")
"""`unversioned(x)`: `x.data`, a write to which doesn't advance the version of x."""

rebase = Op("memory.rebase")
"""`rebase(view)`: the view, once torch has noticed that a write gave its base a history."""

_WIDEST_ELEMENT = 16  # bytes

definitions.error_rule(apply, apply_)(always)
definitions.wrapped_call(apply, apply_)(lambda op, writes, kept, *args: (op, args))
traits.reads_layout(apply)
traits.reads_address(overlay)
traits.detaches(unversioned)


@implementation(apply)
def _apply(op: Op, writes: Sequence[int], kept: Sequence[int], *args: Any) -> tuple[Any, ...]:
    private = [_copied(argument) if at in writes else argument for at, argument in enumerate(args)]
    return _apply_in_place(op, writes, kept, *private)


@implementation(apply_)
def _apply_in_place(op: Op, writes: Sequence[int], kept: Sequence[int], *args: Any) -> tuple[Any, ...]:
    results = flatten_results(_runner(op.name)(*args))
    if op.namespace == "c10d":
        # A collective may still be writing when it returns, and whoever reads the results doesn't know.
        for result in results:
            if hasattr(result, "wait"):
                result.wait()
    targets = [target for target in flatten_results([args[at] for at in writes]) if target is not None]
    return (*[results[at] for at in kept], *targets)


def _copied(argument: Any) -> Any:
    if isinstance(argument, tuple | list):
        return [_copied(item) for item in argument]
    return None if argument is None else copy_with_strides(argument, argument.stride())


@implementation(overlay)
def _overlay(old: Tensor, new: Tensor, mine: Tensor, theirs: Tensor) -> Tensor:
    if not (mine.numel() and theirs.numel()):
        return old.detach().clone()
    start = min(mine.data_ptr(), theirs.data_ptr()) // _WIDEST_ELEMENT * _WIDEST_ELEMENT
    blocks = (max(x.data_ptr() + byte_span(x) for x in (mine, theirs)) - start) // _WIDEST_ELEMENT + 1
    memory = torch.empty(blocks * _WIDEST_ELEMENT, dtype=torch.uint8, device=mine.device)
    places = [
        memory.view(x.dtype).as_strided(x.shape, x.stride(), (x.data_ptr() - start) // x.itemsize)
        for x in (mine, theirs)
    ]
    fill(places[0], old.detach())
    fill(places[1], new.detach())
    return places[0].clone()


definitions.type_rule(unversioned, rebase)(lambda x: x.type)


@implementation(unversioned)
def _unversioned(x: Tensor) -> Tensor:
    return x.data


@implementation(rebase)
def _rebase(view: Tensor) -> Tensor:
    _ = view.grad_fn  # until this is read, `retain_grad` takes the view for a leaf
    return view


@definitions.alias_rule(unversioned, rebase)
def _(x: Any) -> int:
    return 0


@implementation(written)
def _written(tensors: Sequence[Tensor]) -> None:
    torch.autograd.graph.increment_version(tensors)


# Memory that lasts between calls.

workspace = Op("memory.workspace")
"""`workspace(weight, layout, nbytes)`: bytes in which a kernel keeps a frozen weight, in the layout of that name.

The first 64 are a header, which starts as zeros, so the kernel can tell whether it has filled the rest.
"""

WORKSPACE_HEADER = 64

definitions.type_rule(workspace)(lambda weight, layout, nbytes: TensorType.dense(torch.uint8, (nbytes,), weight.device))


@implementation(workspace)
def _workspace(weight: Tensor, layout: str, nbytes: int) -> Tensor:
    memory = torch.empty(nbytes, dtype=torch.uint8, device=weight.device)
    memory[:WORKSPACE_HEADER] = 0
    return memory
