"""The history that a result gets once the call's own backward has freed its real one.

No gradient can reach a leaf from it. One can still reach another result, as from a loss to a term of it, if the ops
between the two have lost nothing. Those ops are a *remnant*, which runs again if anyone asks for that gradient.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from attrs import evolve
from torch import Tensor

from sferic.frontends._torch.tensors import with_view_origin
from sferic.ir._torch import will_run
from sferic.ir.builder import Builder
from sferic.ir.graph import Effect, Graph, Node, bindings
from sferic.ir.inference import out_of_place
from sferic.ir.operators import Op
from sferic.ir.ops.autograd import observe
from sferic.ir.ops.backward import receive
from sferic.ir.reference import evaluate
from sferic.ir.sizes import Size, symbol
from sferic.ir.types import ScalarType
from sferic.ir.values import Value, map_values, symbols_in, values_in


class Remnant(NamedTuple):
    """The graph takes the results that a gradient can reach, then its other operands, then its `sizes`."""

    graph: Graph
    ends: int  # how many such results there are
    saves: bool  # or else its gradients depend on no operand's values
    sizes: tuple[Size, ...]  # the symbols that its ops read and no operand gives, as in `loss * len(batch)`

    @property
    def operands(self) -> tuple[Value | Size, ...]:
        """What the step must give it, besides the ends."""
        inputs = self.graph.inputs
        return *inputs[self.ends : len(inputs) - len(self.sizes)], *self.sizes


def find_remnant(graph: Graph, result: Value, ends: Sequence[Value], others: Collection[Value]) -> Remnant | None:
    """The ops that lead from `ends` to `result`, past none of the `others`. None if they can't run again."""
    roots: dict[Value, Value] = {}
    made_at: dict[Value, int] = {}
    written_at: dict[Value, int] = {}  # by root
    extended_at: dict[Value, int] = {}  # the same, for the writes that put an end in the root's history
    reached, found, unsupported = set(ends), list[Node](), set[Value]()

    def is_stale(value: Value, writes: dict[Value, int]) -> bool:
        return writes.get(roots.get(value, value), -1) > made_at.get(value, -1)

    for position, node in enumerate(graph.nodes):
        # No edge of the graph shows the history of a gradient, or what a write through another view adds to one.
        is_hidden = node.op == receive or any(is_stale(value, extended_at) for value in node.inputs)
        tracked = {output for output in node.outputs if output.requires_grad}
        if is_reached := bool(tracked) and (is_hidden or not reached.isdisjoint(node.inputs)):
            reached |= tracked.difference(others)
            unsupported |= tracked if is_hidden else set()
            found.append(node)
        made_at.update(dict.fromkeys(node.outputs, position))
        for output, at in zip(node.outputs, node.aliases, strict=False):
            if at is not None and type(source := node.args[at]) is Value:
                roots[output] = roots.get(source, source)
        for root in (roots.get(value, value) for value in values_in(node.args[at] for at in node.writes)):
            written_at[root] = position
            if is_reached or (not node.outputs and not reached.isdisjoint(node.inputs)):
                extended_at[root] = position

    needed, nodes = {result}, list[Node]()
    for node in reversed(found):
        if not needed.difference(ends).isdisjoint(node.outputs):
            needed |= reached.intersection(node.inputs)
            nodes.insert(0, node)
    is_hooked = any(node.op == observe and node.args[0] in needed for node in graph.nodes)
    if is_hooked or needed & unsupported or not needed.issuperset(ends) or is_stale(result, extended_at):
        return None
    made = [output for node in nodes for output in node.outputs]
    inputs = tuple(dict.fromkeys([*ends, *(value for node in nodes for value in node.inputs if value not in made)]))
    saves = any(node.saves or (node.saves is None and not node.aliases) for node in nodes)
    pure = [each for node in nodes if (each := _without_write(node))]
    if len(pure) < len(nodes) or (saves and any(is_stale(value, written_at) for value in inputs)):
        return None
    read = symbols_in(map_values(node.args, lambda _: None) for node in nodes)
    sizes = tuple(map(symbol, sorted(read - {each.symbol for each in bindings([*inputs, *made], set())})))
    builder = Builder.like(graph)
    numbers = (builder.value(ScalarType(int, size), size.text) for size in sizes)
    return Remnant(Graph("remnant", (*inputs, *numbers), tuple(pure), (result,)), len(ends), saves, sizes)


def _without_write(node: Node) -> Node | None:
    if not isinstance(node.op, Op) or node.op.namespace != "aten" or node.effect not in (Effect.NONE, Effect.CHECK):
        return None
    if not node.writes:
        return evolve(node, saves=None)
    op = out_of_place(node.op)
    return None if op is None else evolve(node, op=op, writes=(), aliases=(), saves=None)


class _Unread(NamedTuple):
    """What is kept of an operand whose values don't matter."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


class _Spent(torch.autograd.Function):
    """Its inputs are the remnant's ends, then the tensors to which the way is blocked."""

    @staticmethod
    def forward(ctx: Any, state: tuple[Tensor, str, Remnant | None, Sequence[Any]], *edges: Tensor) -> Tensor:
        tensor, ctx.message, ctx.remnant, operands = state
        ctx.operands = [
            _Unread(x.shape, x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else x for x in operands
        ]
        if ctx.remnant and ctx.remnant.saves:
            ctx.save_for_backward(*[x for x in operands if isinstance(x, Tensor)])
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        remnant, wanted = ctx.remnant, [node is not None and will_run(node) for node, _ in ctx.next_functions]
        if remnant is None or any(wanted[remnant.ends :]) or not any(wanted):
            raise RuntimeError(ctx.message)
        saved, create_graph = iter(ctx.saved_tensors), torch.is_grad_enabled()
        operands = [(next(saved) if remnant.saves else x.empty()) if type(x) is _Unread else x for x in ctx.operands]
        with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
            ends = [x.view_as(x) if remnant.saves else x.requires_grad_() for x in operands[: remnant.ends]]
            (result,) = evaluate(remnant.graph, *ends, *operands[remnant.ends :])
        found = torch.autograd.grad(result, ends, grad, create_graph=create_graph, allow_unused=True)
        return None, *found, *[None] * (len(wanted) - remnant.ends)


def with_spent_history(
    tensor: Tensor, message: str, remnant: Remnant | None, retains_grad: bool, origin: str | None, *rest: Any
) -> Tensor:
    """`rest` has the remnant's operands, then the tensors on the way to which a backward raises `message`."""
    count, ends = (len(remnant.graph.inputs), remnant.ends) if remnant else (0, 0)
    blocked = rest[count:] or [torch.empty(0, requires_grad=True)]
    with torch.enable_grad():
        spent: Tensor = _Spent.apply((tensor, message, remnant, rest[:count]), *rest[:ends], *blocked)
        spent = with_view_origin(spent, origin) if origin else spent
    if retains_grad:
        spent.retain_grad()
    return spent
