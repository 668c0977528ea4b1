"""The ops that stand for a `backward()` or an `autograd.grad` inside a recorded call.

They say only where gradients enter and leave autograd's graph, in the order in which torch's engine showed them to
Python code. Each takes the backward so far, as an object. `transforms/autograd/backward.py` replaces them by the
arithmetic that lies between.
"""

from typing import Any, NoReturn

import torch
from attrs import evolve
from torch import Tensor

from sferic.ir.definitions import alias_rule, decomposition, gradient, implementation, type_rule
from sferic.ir.errors import IRError
from sferic.ir.graph import Graph
from sferic.ir.operators import Op
from sferic.ir.ops.terms import filled
from sferic.ir.types import TensorType
from sferic.ir.values import Value

edge = Op("autograd.edge")
"""`edge(x)` is the place where the gradient of x, with its present history, gathers."""

custom_edge = Op("autograd.custom_edge")
"""`custom_edge(ctx, is_result, position)` is the edge of an input or of an output of an `autograd.custom`."""

backward = Op("autograd.backward")
"""`backward(create_graph)` is a backward that has no gradients yet."""

send = Op("autograd.send")
"""`send(backward, edge, grad, replaces)` adds to an edge's gradient, or replaces it. None stands for ones."""

receive = Op("autograd.receive")
"""`receive(backward, edge, leaves)` is an edge's gradient. In eager its history leads to the edges `leaves`."""

link = Op("autograd.link")
"""`link(x, leaves)` is x, with a history that also gives zeros to `leaves`, as some of eager's formulas do."""


def goes_backward(graph: Graph) -> bool:
    return any(node.op == backward for node in graph.nodes)


@implementation(edge, custom_edge, backward, send, receive)
def _unexpanded(*_: object) -> NoReturn:
    raise IRError("a graph with a backward inside it can run only after the autograd pass")


@type_rule(link)
def _(x: Value, leaves: tuple[Value, ...]) -> TensorType:
    return evolve(x.tensor, static=False)


alias_rule(link)(lambda x, leaves: 0)
decomposition(link)(lambda x, leaves: x)
gradient(link)(lambda grad, out, x, leaves: (grad, tuple(filled(leaf, 0) for leaf in leaves)))


class _ZeroLink(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *leaves: Tensor) -> Tensor:
        ctx.kinds = [(leaf.shape, leaf.dtype, leaf.device) for leaf in leaves]
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad, *[torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in ctx.kinds]


@implementation(link)
def _link(x: Tensor, leaves: tuple[Tensor, ...]) -> Any:
    return _ZeroLink.apply(x, *leaves) if torch.is_grad_enabled() else x
