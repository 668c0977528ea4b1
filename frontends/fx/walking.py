"""Running an FX graph node by node, under the recorder when there is one.

A node may call any Python function or module, so its call is made by the bytecode frontend's interpreter. That gives
the same IR, guards and variants as any other function has.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import fx

from sferic.frontends._torch import INPUT_CHECKER, example_of, higher_order_name
from sferic.frontends.bytecode.intercepts import intercept
from sferic.frontends.guards.paths import AccessPath, Constant, Item
from sferic.ir.graph import Source

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter
    from sferic.frontends.bytecode.outside import Policy

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_TORCH = torch.__path__[0]


class _Caller(Protocol):
    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def getattr(self, owner: Any, name: str) -> Any: ...


class _Natively:
    getattr = staticmethod(getattr)

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)


def run_graph(module: fx.GraphModule, inputs: list[Any]) -> Any:
    """What the graph's output node holds, given its placeholders' values."""
    return _walk(_Natively(), module, inputs, lambda node: None)


@intercept(run_graph)
def _record(vm: Interpreter, module: fx.GraphModule, inputs: list[Any]) -> Any:
    outside, builder = vm.outside, vm.recorder.builder
    outside.pin(module)
    policy, locate = outside.policy, builder.locate
    if (path := outside.path_of(inputs)) is not None:
        outside.policy = _Declared(policy, path, module)

    def visit(node: fx.Node) -> Callable[[Any], None]:
        builder.locate = functools.partial(_source_of, node, locate)
        if callable(node.target) and outside.path_of(node.target) is None:
            outside.register(Constant(node.target), node.target)
        return lambda result: vm.recorder.name(result, node.name)

    try:
        return _walk(vm, module, vm.items(inputs), visit)
    finally:
        outside.policy, builder.locate = policy, locate


def _walk(
    caller: _Caller,
    module: fx.GraphModule,
    inputs: Sequence[Any],
    visit: Callable[[fx.Node], Callable[[Any], None] | None],
) -> Any:
    nodes = list(module.graph.nodes)
    values = dict(zip((node for node in nodes if node.op == "placeholder"), inputs, strict=True))
    last_reader = {read: node for node in nodes for read in node.all_input_nodes}
    for node in nodes:
        if node.op == "output":
            return _read(node.args[0], values)
        if node.op != "placeholder":
            note = visit(node)
            values[node] = _run(caller, module, node, _read(node.args, values), _read(node.kwargs, values))
            if note is not None:
                note(values[node])
        for read in node.all_input_nodes:
            if last_reader[read] is node:
                del values[read]
    return None


def _run(caller: _Caller, module: fx.GraphModule, node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    target: Any = node.target
    if node.op == "call_method":
        return caller.call(caller.getattr(args[0], target), args[1:], kwargs)
    if node.op == "call_function":
        if name := higher_order_name(target):
            from sferic.frontends.fx.higher_order import LOWERINGS  # they call `run_graph`

            target = LOWERINGS.get(name, target)
        return caller.call(target, args, kwargs)
    if node.op == "call_module" and target == INPUT_CHECKER:
        return None  # the caller has run it
    member = functools.reduce(caller.getattr, target.split("."), module)
    return member if node.op == "get_attr" else caller.call(member, args, kwargs)


def _read(argument: Any, values: dict[fx.Node, Any]) -> Any:
    """The argument with its nodes' values, in plain containers where FX has immutable ones."""
    if isinstance(argument, fx.Node):
        return values[argument]
    if isinstance(argument, dict):
        return {key: _read(item, values) for key, item in argument.items()}
    if isinstance(argument, slice):
        return slice(*_read((argument.start, argument.stop, argument.step), values))
    if not isinstance(argument, list | tuple):
        return argument
    items = [_read(item, values) for item in argument]
    if isinstance(argument, list):
        return items
    return type(argument)(*items) if hasattr(argument, "_fields") else type(argument)(items)


def _source_of(node: fx.Node, otherwise: Callable[[], Source | None]) -> Source | None:
    frames = [frame for frame in _FRAME.findall(node.stack_trace or "") if not frame[0].startswith(_TORCH)]
    return Source(frames[-1][0], int(frames[-1][1])) if frames else otherwise()


class _Declared:
    """Leaves symbolic, from the first trace on, the sizes and ints that are so in the FX graph."""

    def __init__(self, policy: Policy, inputs: AccessPath, module: fx.GraphModule) -> None:
        self.policy = policy
        placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
        self.examples = {Item(inputs, at): example_of(node) for at, node in enumerate(placeholders)}
        self.enabled = getattr(policy, "dynamic", None) is not False

    def varies(self, path: Any, value: float | str) -> bool:
        return self.policy.varies(path, value) or (self.enabled and _is_open(self.examples.get(path)))

    def varying_axes(self, path: Any, tensor: torch.Tensor, static: bool) -> tuple[dict[int, Hashable], set[int]]:
        axes, strides = self.policy.varying_axes(path, tensor, static)
        example = self.examples.get(path)
        if self.enabled and isinstance(example, torch.Tensor) and example.ndim == tensor.ndim:
            axes = axes | {axis: str(size) for axis, size in enumerate(example.shape) if _is_open(size)}
            strides = strides | {axis for axis, stride in enumerate(example.stride()) if _is_open(stride)}
        return axes, strides


def _is_open(number: object) -> bool:
    return isinstance(number, torch.SymInt) and not str(number).isdigit()
