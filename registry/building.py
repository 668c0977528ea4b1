"""Building the kernels of claimed nodes, with a fallback for those that fail when they run."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from attrs import evolve

from sferic.ir.errors import SfericError, reraise_interruption
from sferic.ir.graph import Graph, Node
from sferic.ir.ops.memory import copy_with_strides
from sferic.ir.regions import FusionRegion, Region
from sferic.ir.rewriting import substitute_arguments, substitute_type
from sferic.ir.sizes import Size
from sferic.ir.types import TensorType, Type, format_type
from sferic.ir.values import Argument, Value
from sferic.registry.executor import Executor, ExecutorError, Kernel, blaming


def build_kernels(nodes: Sequence[Node], executors: Sequence[Executor]) -> list[Kernel | ExecutorError]:
    """Each node's kernel, or the error that says why it has none. Raises if an executor's `build` itself raises."""
    kernels: dict[int, Kernel | ExecutorError] = {}
    for executor in executors:
        positions = [at for at, node in enumerate(nodes) if node.executor == executor.name]
        if not positions:
            continue
        with blaming(executor, "building its kernels"):
            built = dict(zip(positions, executor.build([nodes[at] for at in positions]), strict=True))
        for position, kernel in built.items():
            node = nodes[position]
            if isinstance(kernel, Kernel):
                kernels[position] = kernel
            else:
                wrong = TypeError(f"it returned a {type(kernel).__name__}, not a Kernel")
                cause = kernel if isinstance(kernel, Exception) else wrong
                kernels[position] = ExecutorError(executor, f"building {node.op}{_place(node)}", cause)
    for position, node in enumerate(nodes):
        if position not in kernels:
            raise SfericError(f"`{node}` is claimed by {node.executor!r}, which is not among the executors in use")
    return [kernels[position] for position in range(len(nodes))]


def replaceable(
    kernel: Kernel,
    node: Node,
    executor: Executor,
    build_successor: Callable[[], Kernel],
    report: Callable[[ExecutorError], None],
) -> Kernel:
    """Wrap a kernel so that, if a call fails, a *successor* built by the next executors takes over.

    If the successor fails too, the arguments are at fault: its error is raised, and the kernel stays in use.
    """
    if executor.is_built_in and not kernel.loads_late:
        return kernel
    run = kernel.run if executor.is_built_in else _checked(kernel, node)
    direct = kernel.call if executor.is_built_in and kernel.arguments is None else None  # spares a launch one frame
    successor: Kernel | None = None
    has_run = is_replaced = False

    def run_successor(args: Sequence[Any]) -> Any:
        assert successor is not None
        result = successor.run(args)
        results = result if successor.gives_tuple(node) else (result,)
        return results if kernel.gives_tuple(node) else results[0]

    def call(*args: Any) -> Any:
        nonlocal successor, has_run, is_replaced
        if is_replaced:
            return run_successor(args)
        # A plugin may fail halfway through a write, so its first call saves what it will overwrite.
        before = None if has_run or kernel.loads_late else {at: args[at].clone() for at in node.writes}
        try:
            result = run(args) if direct is None else direct(*args)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as cause:
            reraise_interruption(cause)
            error = ExecutorError(executor, f"running {kernel.name}{_place(node)}", cause)
            if node.has_effect and not kernel.loads_late and (node.effect or before is None):
                raise error from cause
            for at, contents in (before or {}).items():
                args[at].data.copy_(contents)
            successor = successor or build_successor()
            result = run_successor(args)
            report(error)
            is_replaced = True
        has_run = True
        return result

    return evolve(kernel, call=call, arguments=None)


def merged_graph(node: Node) -> Graph | None:
    """The graph of a region that `finish` has made of several kernels."""
    if isinstance(node.op, Region) and any(isinstance(part.op, Region) for part in node.op.graph.nodes):
        return node.op.graph
    return None


def _place(node: Node) -> str:
    return f" ({node.source})" if node.source else ""


def _checked(kernel: Kernel, node: Node) -> Callable[[Sequence[Any]], Any]:
    """Run a plugin's kernel and check the types of its results, since native kernels read them unchecked."""
    several, is_symbolic = kernel.gives_tuple(node), bool(node.symbols)

    def run(args: Sequence[Any]) -> Any:
        result = kernel.run(args)
        results = (result if several else (result,)) if node.outputs else ()
        if not isinstance(results, tuple | list) or len(results) != len(node.outputs):
            raise SfericError(f"it returned a {type(result).__name__}, not {len(node.outputs)} values in a tuple")
        sizes = _sizes_in(node.args + node.outputs, (*args, *results)) if is_symbolic else {}
        for output, actual in zip(node.outputs, results, strict=True):
            _require_type(substitute_type(output.type, sizes), actual)
        if isinstance(node.op, FusionRegion):  # the program takes a fusion's strides on trust
            return tuple(
                actual if actual.stride() == strides else copy_with_strides(actual, strides)
                for output, actual in zip(node.outputs, results, strict=True)
                for strides in substitute_arguments([output.strides], sizes)
            )
        return result

    return run


def _sizes_in(arguments: Sequence[Argument], actual: Sequence[Any]) -> dict[str, int]:
    """The value of each symbol that is a whole argument or dimension, read from its first occurrence."""
    found: dict[str, int] = {}
    for argument, real in reversed(list(zip(arguments, actual, strict=False))):
        if isinstance(argument, tuple) and isinstance(real, tuple | list):
            found |= _sizes_in(argument, real)
        elif isinstance(argument, Value) and argument.is_tensor and isinstance(real, torch.Tensor):
            found |= _sizes_in(argument.shape, real.shape)
        elif isinstance(argument, Size) and argument.is_symbol:
            found[argument.text] = real
    return found


def _require_type(wanted: Type, actual: object) -> None:
    if not isinstance(wanted, TensorType):
        return
    if not isinstance(actual, torch.Tensor):
        raise SfericError(f"it returned a {type(actual).__name__}, not {format_type(wanted)}")
    agrees = (actual.dtype, actual.device, actual.ndim) == (wanted.dtype, wanted.device, wanted.ndim)
    if not agrees or any(isinstance(a, int) and a != b for a, b in zip(wanted.shape, actual.shape, strict=True)):
        raise SfericError(f"it returned {format_type(TensorType.of(actual))}, not {format_type(wanted)}")
