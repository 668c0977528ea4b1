"""Running an FX graph node by node, so that it is recorded like any other code.

A node may call any Python function or module, so the bytecode interpreter makes each call. That gives the same IR,
guards and variants as a Python function has.
"""

import functools
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from sferic.frontends._torch.compiler import INPUT_CHECKER, example_of, higher_order_name
from sferic.frontends.bytecode.calls import rule
from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.frontends.bytecode.outside import Policy
from sferic.frontends.guards.paths import AccessPath, Constant, Item
from sferic.ir.graph import Source
from sferic.ir.inference import flatten_results

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_TORCH = torch.__path__[0]


def run_graph(module: fx.GraphModule, inputs: list[Any]) -> Any:
    """What the graph's output node holds, given its placeholders' values."""
    return _GraphRunner(module).run(inputs)


@rule(run_graph)
def _record_graph(vm: Interpreter, callee: Any, module: fx.GraphModule, inputs: list[Any]) -> Any:
    outside, builder = vm.outside, vm.recorder.builder
    outside.guard_identity(module)
    policy, locate = outside.policy, builder.locate
    if (path := outside.path_of(inputs)) is not None:
        outside.policy = _DeclaredSizes(policy, path, module)
    try:
        return _RecordingRunner(module, vm).run(vm.items(inputs))
    finally:
        outside.policy, builder.locate = policy, locate


class _GraphRunner:
    """Runs the nodes in order, and drops each value after its last use."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module

    def run(self, inputs: Sequence[Any]) -> Any:
        nodes = list(self.module.graph.nodes)
        values = dict(zip((node for node in nodes if node.op == "placeholder"), inputs, strict=True))
        last_reader = {read: node for node in nodes for read in node.all_input_nodes}
        for node in nodes:
            if node.op == "output":
                return _read(node.args[0], values)
            if node.op != "placeholder":
                values[node] = self.run_node(node, _read(node.args, values), _read(node.kwargs, values))
            for read in node.all_input_nodes:
                if last_reader[read] is node:
                    del values[read]
        return None

    def run_node(self, node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        target: Any = node.target
        if node.op == "call_method":
            return self.call(self.attribute(args[0], target), args[1:], kwargs)
        if node.op == "call_function":
            return self.call(_HIGHER_ORDER_OPS.get(higher_order_name(target), target), args, kwargs)
        if node.op == "call_module" and target == INPUT_CHECKER:
            return None  # the caller has run it
        member = functools.reduce(self.attribute, target.split("."), self.module)
        return member if node.op == "get_attr" else self.call(member, args, kwargs)

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    def attribute(self, owner: Any, name: str) -> Any:
        return getattr(owner, name)


class _RecordingRunner(_GraphRunner):
    """Has the interpreter make each call, and gives the IR the FX nodes' names and source lines."""

    def __init__(self, module: fx.GraphModule, vm: Interpreter) -> None:
        super().__init__(module)
        self.vm = vm
        self.locate_caller = vm.recorder.builder.locate

    def run_node(self, node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outside, recorder = self.vm.outside, self.vm.recorder
        recorder.builder.locate = functools.partial(_source_of, node, self.locate_caller)
        if callable(node.target) and outside.path_of(node.target) is None:
            outside.register(Constant(node.target), node.target)
        result = super().run_node(node, args, kwargs)
        recorder.name(result, node.name)
        return result

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.vm.call(function, args, kwargs)

    def attribute(self, owner: Any, name: str) -> Any:
        return self.vm.getattr(owner, name)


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


class _DeclaredSizes:
    """A policy under which the sizes and ints that are symbolic in the FX graph are symbolic from the first trace."""

    def __init__(self, policy: Policy, inputs: AccessPath, module: fx.GraphModule) -> None:
        self.policy = policy
        placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
        self.examples = {Item(inputs, at): example_of(node) for at, node in enumerate(placeholders)}
        self.enabled = getattr(policy, "dynamic", None) is not False

    def varies(self, path: Any, value: float | str) -> bool:
        return self.policy.varies(path, value) or (self.enabled and _is_symbolic(self.examples.get(path)))

    def has_seen_change(self) -> bool:
        return self.policy.has_seen_change()

    def varying_axes(self, path: Any, tensor: torch.Tensor, static: bool) -> tuple[dict[int, Hashable], set[int]]:
        axes, strides = self.policy.varying_axes(path, tensor, static)
        example = self.examples.get(path)
        if self.enabled and isinstance(example, torch.Tensor) and example.ndim == tensor.ndim:
            axes = axes | {axis: str(size) for axis, size in enumerate(example.shape) if _is_symbolic(size)}
            strides = strides | {axis for axis, stride in enumerate(example.stride()) if _is_symbolic(stride)}
        return axes, strides


def _is_symbolic(number: object) -> bool:
    return isinstance(number, torch.SymInt) and not str(number).isdigit()


# Higher-order ops take FX graphs as arguments. Each is written below as the plain PyTorch that it stands for.


def _call(graph: fx.GraphModule, *args: Any) -> Any:
    return run_graph(graph, list(args))


def _cond(condition: Any, if_true: fx.GraphModule, if_false: fx.GraphModule, operands: Sequence[Any]) -> Any:
    return _call(if_true if condition else if_false, *operands)


def _while_loop(test: fx.GraphModule, body: fx.GraphModule, carried: Sequence[Any], others: Sequence[Any]) -> Any:
    while _call(test, *carried, *others):
        carried = _call(body, *carried, *others)
    return tuple(carried)


def _with_grad_mode(enabled: bool, graph: fx.GraphModule, *args: Any) -> Any:
    with torch.set_grad_enabled(enabled):
        return _call(graph, *args)


def _with_autocast(device: str, dtype: Any, enabled: bool, cache: Any, graph: fx.GraphModule, *args: Any) -> Any:
    with torch.autocast(device, dtype, enabled, cache):
        return _call(graph, *args)


def _checkpoint(graph: fx.GraphModule, *args: Any, **options: Any) -> Any:
    # Dynamo passes the tensors that the function closed over as arguments too, so reentrant or not is the same.
    return checkpoint(_call, graph, *args, use_reentrant=False)


class _TracedFunction(torch.autograd.Function):
    """A custom autograd function whose forward and backward Dynamo has traced into graphs."""

    @staticmethod
    def forward(ctx: Any, forward: fx.GraphModule, backward: fx.GraphModule, marks: Any, *args: Any) -> Any:
        ctx.leading = [None] if "args_tensor_mask" in marks else []  # torch 2.10's graphs have a place for `ctx`
        with torch.no_grad():  # the graph ends by turning grad mode on
            outputs, kept = _call(forward, *ctx.leading, *args)
        listed = outputs if isinstance(outputs, tuple | list) else (outputs,)
        ctx.mark_dirty(*[listed[at] for at in marks.get("dirty_idx", ())])
        ctx.mark_non_differentiable(*[listed[at] for at in marks["non_differentiable_idx"]])
        ctx.graph = backward
        saved = marks.get("saved_for_backward_idx", range(len(kept)))
        ctx.saved_at = [at for at in saved if isinstance(kept[at], torch.Tensor)]
        ctx.save_for_backward(*[kept[at] for at in ctx.saved_at])
        ctx.kept = [None if at in ctx.saved_at else value for at, value in enumerate(kept)]
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        kept = list(ctx.kept)
        for at, tensor in zip(ctx.saved_at, ctx.saved_tensors, strict=True):
            kept[at] = tensor
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            found = None, None, None, *flatten_results(_call(ctx.graph, *ctx.leading, *grads, *kept))
        return *found, *[None] * (len(ctx.needs_input_grad) - len(found))


def _custom_function(forward: fx.GraphModule, backward: fx.GraphModule, *args: Any, **marks: Any) -> Any:
    return _TracedFunction.apply(forward, backward, marks, *args)


_HIGHER_ORDER_OPS: dict[str | None, Callable[..., Any]] = {
    "wrap": _call,
    "invoke_subgraph": lambda graph, name, *args: _call(graph, *args),
    "cond": _cond,
    "while_loop": _while_loop,
    "wrap_with_set_grad_enabled": _with_grad_mode,
    "wrap_with_autocast": _with_autocast,
    "tag_activation_checkpoint": _checkpoint,
    "autograd_function_apply": _custom_function,
}
