"""The `torch` executor, which runs any op as eager does."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sferic.ir._torch import REQUIRED
from sferic.ir.definitions import implementation
from sferic.ir.errors import IRError
from sferic.ir.graph import Node
from sferic.ir.inference import flatten_results
from sferic.ir.operators import Op
from sferic.ir.reference import evaluate
from sferic.ir.regions import Region
from sferic.ir.values import argument_key
from sferic.registry import Executor, Kernel
from sferic.runtime._torch import boxed_call

__all__ = ["executor"]

# A public binding costs about half as much as `torch.ops`. These take their schema's arguments, under the same names.
_PUBLIC = {
    torch: """
        abs add.Tensor addmm baddbmm bmm cat conv1d conv2d conv3d convolution cos div.Tensor embedding exp
        gather index_select log matmul mm mul.Tensor neg relu rsqrt sigmoid sin sqrt stack sub.Tensor tanh where.self
    """,
    torch.Tensor: """
        clone contiguous copy_ detach expand flatten.using_ints permute reshape select.int split.Tensor squeeze.dim
        t transpose.int unbind.int unsqueeze view
    """,
    torch.nn.functional: "gelu linear scaled_dot_product_attention",
}


class TorchExecutor(Executor, built_in=True):
    name = "torch"
    priority = 0
    capture_safe = True

    def declines(self, node: Node) -> None:
        return None

    def build(self, nodes: Sequence[Node]) -> list[Kernel]:
        return [_kernel(node) for node in nodes]


def _kernel(node: Node) -> Kernel:
    op = node.op
    if isinstance(op, Region):
        return Kernel(functools.partial(evaluate, op.graph), op.name)
    if op.is_own:
        return _own_kernel(op)
    passed = []
    named = False
    for position, (parameter, argument) in enumerate(zip(op.schema.parameters, node.args, strict=True)):
        default = parameter.default
        is_default = default is not REQUIRED and argument_key(default) == argument_key(argument)
        named = named or is_default or parameter.keyword_only
        if not is_default:
            passed.append((position, parameter.name if named else None))
    return _torch_kernel(op, tuple(passed))


@functools.cache
def _own_kernel(op: Op) -> Kernel:
    function = implementation.find(op)
    if function is None:
        raise IRError(f"there is no op called {op}")
    if op.namespace in ("prims", "scalar"):
        return Kernel(function, op.name)
    return Kernel(lambda *args: flatten_results(function(*args)), op.name, returns_tuple=True)


@functools.cache
def _torch_kernel(op: Op, passed: tuple[tuple[int, str | None], ...]) -> Kernel:
    function = _binding(op)
    lists = sum(kind.startswith("List[") for kind in op.schema.returns)
    if lists and len(op.schema.returns) > 1:
        return Kernel(lambda *a, **k: flatten_results(function(*a, **k)), str(op), None, passed, returns_tuple=True)
    return Kernel(function, str(op), None, passed, returns_tuple=bool(lists))


def _is_unpatched(function: Any, name: str) -> bool:
    """A user's replacement is in the graph already, as the ops that it ran."""
    if inspect.isfunction(function):
        return function.__code__.co_qualname == f"Tensor.{name}"
    return inspect.isroutine(function) and getattr(function, "__name__", "") == name


_BINDINGS: dict[str, Callable[..., Any]] = {
    f"aten.{name if '.' in name else name + '.default'}": function
    for owner, names in _PUBLIC.items()
    for name in names.split()
    if _is_unpatched(function := getattr(owner, packet := name.partition(".")[0]), packet)
}


def _binding(op: Op) -> Callable[..., Any]:
    """The quickest Python function that runs the op."""
    return _BINDINGS.get(op.name) or boxed_call(op.name)


executor = TorchExecutor()
