"""`check=True`: comparing a program's first call with eager's ops, run on copies of the same inputs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from attrs import evolve

from sferic.ir.graph import Effect, Graph, Node
from sferic.ir.ops.backward import goes_backward
from sferic.ir.reference import evaluate, run_node
from sferic.ir.types import PLAIN_TENSORS
from sferic.registry import Kernel
from sferic.registry.building import merged_graph
from sferic.runtime import Run
from sferic.runtime.misses import Mismatch, default_generators, restore_random_state, save_random_state
from sferic.runtime.modes import without_autocast

# Allowed error as a share of a tensor's root mean square. Kernels sum in other orders than eager does.
_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 6e-2, torch.float64: 1e-8, torch.complex128: 1e-8}
_DEFAULT_TOLERANCE = 1e-3
_PROGRAM_SLACK = 10  # a whole program may be off by this many times as much as one kernel


def checked_kernel(kernel: Kernel, node: Node, link: Callable[[Graph], Run]) -> Kernel:
    """Wrap a kernel so that its first result is compared with that of the ops which it stands for."""
    if node.effect is Effect.EXTERNAL:
        return kernel
    several = kernel.gives_tuple(node)
    passed = False

    def call(*args: Any) -> Any:
        nonlocal passed
        if passed:
            return kernel.run(args)
        before = _copies(args)
        with _without_side_effects(args):
            wanted = run_node(node, _copies(args))
        result = kernel.run(args)
        results = (result if several else [result]) if node.outputs else []
        for output, got, want in zip(node.outputs, results, wanted, strict=True):
            if difference := _difference(got, want):
                if merged := merged_graph(node):
                    link(merged)(*before)  # raises, if one of the merged kernels is wrong by itself
                raise Mismatch(
                    f"check=True: executor {node.executor!r} differs from eager at {output}"
                    f"{f' ({node.source})' if node.source else ''}: {difference}. The node is\n{node}"
                )
        passed = True
        return result

    return evolve(kernel, call=call, arguments=None)


def check_first_call(run: Run, stages: dict[str, Graph], autocast: Sequence[str]) -> Run:
    """Wrap a program so that its first result is compared with the captured graph's. This checks the passes."""
    if goes_backward(stages["captured"]):  # which has no nodes that could run until it is differentiated
        names = [*stages]
        stages = {name: stages[name] for name in names[names.index("autograd") :]}
    captured = next(iter(stages.values()))
    if any(node.effect is Effect.EXTERNAL for node in captured.walk()):
        return run  # a reference run would repeat the effect
    passed = False
    # The comparison reads everything at once, so it must wait for copies and for other streams.
    is_asynchronous = any(node.effect is Effect.SYNC for node in stages["autograd"].walk())
    wait: Callable[[], None] = torch.cuda.synchronize if is_asynchronous else lambda: None

    def run_reference(graph: Graph, inputs: Sequence[Any], state: Any) -> list[Any]:
        reference: Run = functools.partial(evaluate, graph)
        for device_type in autocast:
            reference = without_autocast(reference, device_type)
        copies = _copies(inputs)
        with _without_side_effects(inputs):
            restore_random_state(state)
            wait()
            results = [*reference(*copies), *copies]
            wait()
            return results

    def run_and_compare(*inputs: Any) -> tuple[Any, ...]:
        nonlocal passed
        if passed:
            return run(*inputs)
        wait()
        before, state = _copies(inputs), save_random_state(_generators(inputs))
        outputs = run(*inputs)
        wanted = run_reference(captured, before, state)
        labels = [f"output {value}" for value in captured.outputs] + [f"input {value}" for value in captured.inputs]
        for position, (got, want) in enumerate(zip((*outputs, *inputs), wanted, strict=True)):
            if difference := _difference(got, want, _PROGRAM_SLACK):
                results = ((name, run_reference(graph, before, state)[position]) for name, graph in stages.items())
                blamed = next((name for name, result in results if _difference(result, want, _PROGRAM_SLACK)), None)
                cause = f"the pass {blamed!r} is the first to change it" if blamed else "small errors of kernels add up"
                raise Mismatch(f"check=True: {labels[position]} differs from eager: {difference}; {cause}")
        passed = True
        return outputs

    return run_and_compare


def _generators(inputs: Sequence[Any]) -> list[object]:
    return [*default_generators(x.device for x in inputs if isinstance(x, torch.Tensor)), *inputs]


@contextlib.contextmanager
def _without_side_effects(inputs: Sequence[Any]) -> Iterator[None]:
    state = save_random_state(_generators(inputs))
    try:
        with torch.no_grad():
            yield
    finally:
        restore_random_state(state)


def _copies(arguments: Sequence[Any], storages: dict[int, Any] | None = None) -> list[Any]:
    """Copies that share memory with each other as the originals do."""
    storages = {} if storages is None else storages
    copies = []
    for argument in arguments:
        if type(argument) in PLAIN_TENSORS:  # a subclass only gives its sizes
            storage = argument.untyped_storage()
            if storage.data_ptr() not in storages:
                storages[storage.data_ptr()] = storage.clone()
            layout = argument.storage_offset(), argument.shape, argument.stride()
            argument = argument.new_empty(0).set_(storages[storage.data_ptr()], *layout)
        elif type(argument) is tuple:
            argument = tuple(_copies(argument, storages))
        copies.append(argument)
    return copies


def _difference(got: Any, want: Any, slack: float = 1) -> str | None:
    if isinstance(want, float):
        got, want = torch.tensor(got), torch.tensor(want)
    if type(want) not in PLAIN_TENSORS:
        is_opaque = not isinstance(want, int | complex | None)  # such as the context of a custom Function
        return None if is_opaque or got == want else f"{got!r} in place of {want!r}"
    tolerance = scale = 0.0
    if want.is_floating_point() or want.is_complex():
        tolerance = slack * _TOLERANCES.get(want.dtype, _DEFAULT_TOLERANCE)
        magnitudes = want.detach().abs().double()
        scale = float(magnitudes[magnitudes < 1e30].square().mean().sqrt().nan_to_num())  # but a mask's fill
    try:
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance * (scale + 1e-3), equal_nan=True)
    except (AssertionError, TypeError) as error:
        return "; ".join(filter(None, str(error).splitlines()))
    return None
