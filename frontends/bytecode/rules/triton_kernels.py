"""Rules for launching a user's own Triton kernel. Triton is recognised by its names, and is never imported here.

`kernel[grid]` and `heuristics` are plain Python, and are interpreted. They end in a kernel's or an autotuner's `run`.
"""

from __future__ import annotations

import inspect
import itertools
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from attrs import evolve
from torch import Tensor

from sferic.frontends.bytecode.calls import DECLINE, Args, Kwargs, Rule, call_unknown, call_unrecorded, family
from sferic.frontends.bytecode.deferred import DeferredText
from sferic.frontends.bytecode.interpreter import Interpreter, Opacity
from sferic.frontends.bytecode.torch_recorder import TorchRecorder
from sferic.frontends.recording import concrete, is_symbolic
from sferic.frontends.recording.triton_pointers import pointer_use
from sferic.ir import traits
from sferic.ir.operators import Op
from sferic.ir.ops.memory import ViewPath, unversioned
from sferic.ir.ops.triton_kernels import MEMORY_OFFSET, grid_for, is_interpreted, launch, layers, name_for
from sferic.ir.types import byte_span
from sferic.ir.values import Argument, Value

_LAUNCHERS = ("JITFunction.run", "InterpretedFunction.run", "Autotuner.run")
_KERNELS = ("JITFunction", "InterpretedFunction")
_PLAIN = (bool, int, float, str, type(None))


@family
def _find(function: Any) -> Rule | None:
    triton = sys.modules.get("triton")
    if triton is None:
        return None
    if function is getattr(triton, "cdiv", None):
        return _cdiv
    if function is getattr(triton, "next_power_of_2", None):
        return _next_power_of_2
    is_tritons = type(function) is FunctionType and str(function.__module__).startswith("triton.runtime.")
    return _run if is_tritons and function.__qualname__ in _LAUNCHERS else None


def _cdiv(vm: Interpreter, callee: Any, x: Any, y: Any, /) -> Any:
    return (x + y - 1) // y if all(type(concrete(number)) is int for number in (x, y)) else DECLINE


def _next_power_of_2(vm: Interpreter, callee: Any, n: Any, /) -> Any:
    """The comparisons become guards, so one graph serves all the sizes that round up to the same power."""
    if type(concrete(n)) is not int:
        return DECLINE
    power = callee(concrete(n))
    return power if power // 2 < n <= power else callee(vm.outside.specialize(n))


def _run(vm: Interpreter, callee: Any, kernel: Any, /, *args: Any, grid: Any, warmup: Any, **kwargs: Any) -> Any:
    vm.outside.guard_identity(kernel)
    node = _LaunchNode(vm, kernel)
    if warmup or not node.describe(args, kwargs):
        return call_unknown(vm, callee, kernel, *args, grid=grid, warmup=warmup, **kwargs)
    if not node.guard_whole_inputs():
        vm.refuse("a Triton kernel takes a part of a larger tensor, and can reach the rest", opacity=Opacity.REQUIRED)
        return call_unrecorded(vm, callee, (kernel, *args), {"grid": grid, "warmup": False, **kwargs})
    grids = _grids(vm, kernel, grid, args, kwargs)
    node.append(grids)
    vm.notice_failure()
    if not vm.recording:
        keywords = {"grid": grid if _is_tuner(kernel) else grids[0][1], "warmup": False, **kwargs}
        return call_unrecorded(vm, callee, (kernel, *args), keywords)

    def chosen_grid(meta: Kwargs) -> Any:
        if (found := grid_for(grids, meta)) is None:
            vm.recorder.fail("a Triton autotuner tries a config that isn't in its list")
        return concrete(found or (grid(meta) if callable(grid) else grid))

    try:
        with vm.recorder.paused():
            return callee(kernel, *concrete(args), grid=chosen_grid, warmup=False, **concrete(kwargs))
    except Exception as error:
        vm.recorder.fail(f"a Triton kernel raised {type(error).__name__}", transient=True)
        raise


def _is_tuner(kernel: Any) -> bool:
    return type(kernel).__name__ == "Autotuner"


def _grids(vm: Interpreter, kernel: Any, grid: Any, args: Args, kwargs: Kwargs) -> list[tuple[Kwargs, Any]]:
    """Each config's settings and grid. Later calls may tune for new sizes, and so choose any of them."""
    effects, grids = vm.effect_count(), []
    positional = dict(zip(kernel.arg_names, args, strict=False))
    for config in kernel.configs if _is_tuner(kernel) else [None]:
        keywords = kwargs | (config.all_kwargs() if config else {})
        layer = kernel
        for _ in layers(kernel)[1:-2]:  # heuristics. The autotuner runs them too, but this guards what they read
            layer = vm.getattr(layer, "fn")
            for name, heuristic in vm.items(vm.call(dict.items, (vm.getattr(layer, "values"),))):
                keywords[name] = vm.call(heuristic, (positional | keywords,))
        meta = _bind(kernel, args, keywords)
        sizes = vm.items(vm.call(grid, (meta,)) if callable(grid) else grid)
        grids.append((dict(config.kwargs) if config else {}, tuple(sizes)))
    if _is_tuner(kernel) and vm.effect_count() > effects:
        vm.refuse("the grid or a heuristic of an autotuned Triton kernel changes state outside itself")
    return grids


def _bind(kernel: Any, args: Args, kwargs: Kwargs) -> Kwargs:
    """The arguments by name, with the defaults, and without options such as `num_warps`."""
    parameters = inspect.signature(layers(kernel)[-1]).parameters
    given = dict(zip(parameters, args, strict=False)) | kwargs
    found = {name: given.get(name, parameter.default) for name, parameter in parameters.items()}
    return {name: value for name, value in found.items() if value is not inspect.Parameter.empty}


class _LaunchNode:
    """Builds the node for one launch."""

    def __init__(self, vm: Interpreter, kernel: Any) -> None:
        self.vm = vm
        self.kernel = kernel
        self.memory: dict[Value, list[Tensor]] = {}  # the tensors that are passed, by the value that they are views of
        self.written: set[Value] = set()
        self.arguments: tuple[Argument, ...] = ()

    def describe(self, args: Args, kwargs: Kwargs) -> bool:
        """Find the arguments and the writes. False if a node can't say all that the launch does."""
        vm, kernel = self.vm, self.kernel
        if id(kernel) not in vm.outside.paths or not _runs_only_tritons_code(kernel):
            return False
        if not all(map(self.can_pass, _leaves((*args, *kwargs.values())))):
            return False
        if not is_interpreted(kernel) and not _is_result_dropped(vm):  # it is the binary, which varies with the sizes
            return False
        use = pointer_use(kernel, vm.rule_state.setdefault(pointer_use, {}))
        bound = {name: list(_leaves(value)) for name, value in _bind(kernel, args, kwargs).items()}
        pointers = {name for name, items in bound.items() if any(x is None or isinstance(x, Tensor) for x in items)}
        if use.has_other_effects or any(pointers.isdisjoint(address) for address in use.addresses):
            return False
        self.arguments = tuple(map(self.encode, args)), self.encode_pairs(kwargs)
        reset = (*kernel.reset_to_zero, *kernel.restore_value) if _is_tuner(kernel) else ()
        targets = {id(item) for name in (*use.written, *reset) for item in bound.get(name, ())}
        self.written = {root for root, views in self.memory.items() if not targets.isdisjoint(map(id, views))}
        has_gaps = any(not root.tensor.is_dense for root in self.written)  # a write to those would be lost
        return bool(self.memory) and not has_gaps and not self.has_hidden_alias()

    def guard_whole_inputs(self) -> bool:
        """Whether each input fills its storage. A graph may work on a copy, which lacks whatever lies around it."""
        outside = self.vm.outside
        pairs = zip(self.vm.recorder.builder.inputs, outside.inputs, strict=False)
        return all(outside.guarded_call(_fills_storage, real) for value, (_, real) in pairs if value in self.memory)

    def can_pass(self, value: Any) -> bool:
        if type(value) in (*_PLAIN, DeferredText) or is_symbolic(value):
            return True
        if isinstance(value, Tensor):
            return self.vm.recorder.value(value) is not None
        self.vm.outside.guard_identity(value)
        is_constant = type(value).__name__ in (*_KERNELS, "dtype", "constexpr")
        return is_constant and self.vm.outside.path_of(value) is not None

    def has_hidden_alias(self) -> bool:
        """Whether a written tensor overlaps one that the graph takes for separate memory, as two inputs may."""
        with self.vm.recorder.paused():
            spans = [(x.data_ptr(), byte_span(x), root) for root, views in self.memory.items() for x in views]
        return any(
            root in self.written and root != other and start < begin + length and begin < start + span
            for (start, span, root), (begin, length, other) in itertools.permutations(spans, 2)
        )

    def encode(self, value: Any) -> Argument:
        if type(value) is tuple:
            return ("tuple", *map(self.encode, value))
        if type(value) is DeferredText:
            return self.vm.outside.specialize(value)
        if type(value) in _PLAIN or is_symbolic(value):
            return self.vm.recorder.value(value)
        if not isinstance(value, Tensor):
            return "object", name_for(value)
        root, path = _origin(self.vm.recorder, value)
        self.memory.setdefault(root, []).append(value)
        return "pointer", list(self.memory).index(root), path

    def encode_pairs(self, values: Kwargs) -> Argument:
        return tuple((name, self.encode(value)) for name, value in values.items())

    def append(self, grids: list[tuple[Kwargs, Any]]) -> None:
        recorder = self.vm.recorder
        if any(type(concrete(size)) is not int for _, grid in grids for size in grid):
            recorder.fail("the grid of a Triton kernel holds something other than ints")
        if not self.vm.recording or recorder.failure:
            return
        table = tuple((self.encode_pairs(settings), recorder.value(grid)) for settings, grid in grids)
        memory = [self.data_of(root) if root in self.written or root.requires_grad else root for root in self.memory]
        writes = tuple(MEMORY_OFFSET + at for at, root in enumerate(self.memory) if root in self.written)
        recorder.append(launch, (name_for(self.kernel), table, *self.arguments, *memory), (), writes=writes)
        nodes = recorder.builder.nodes
        nodes[-1] = evolve(nodes[-1], source=self.vm.users_line() or nodes[-1].source)  # not the line in Triton
        inputs = [self.memory[root][0] for root in self.written if root.name in recorder.builder.origins]
        recorder.writes_inference_input |= any(map(Tensor.is_inference, inputs))
        if recorder.rehearsal:
            with recorder.paused():
                for tensor in inputs:
                    recorder.rehearsal.before_write(tensor)

    def data_of(self, root: Value) -> Value:
        """Autograd sees nothing of a kernel, and versions don't advance: it acts as if through `.data`."""
        kind = evolve(root.tensor, requires_grad=False, static=False)
        return self.vm.recorder.builder.add(unversioned, (root,), [kind], aliases=(0,))[0]


def _fills_storage(tensor: Tensor) -> bool:
    return byte_span(tensor) == tensor.untyped_storage().nbytes() <= tensor.nbytes


def _leaves(value: Any) -> Iterator[Any]:
    return itertools.chain.from_iterable(map(_leaves, value)) if type(value) is tuple else iter([value])


def _runs_only_tritons_code(kernel: Any) -> bool:
    """Whether the kernel has no hook, and no decorator but heuristics under an autotuner."""
    *decorators, jit, _ = layers(kernel)
    if type(jit).__name__ not in _KERNELS or getattr(jit, "pre_run_hooks", None):
        return False
    if not decorators:
        return True
    if not _is_tuner(kernel) or any(type(inner).__name__ != "Heuristics" for inner in decorators[1:]):
        return False
    has_hook = kernel.user_defined_pre_hook or kernel.user_defined_post_hook
    return not has_hook and not any(config.pre_hook for config in kernel.configs)


def _is_result_dropped(vm: Interpreter) -> bool:
    """Whether the running call's result is only passed up by `return`s, and then discarded."""
    following = (frame.code.decoded.instructions[frame.next][0] for frame in reversed(vm.frames))
    return next((name for name in following if name != "return_value"), None) == "pop"


def _origin(recorder: TorchRecorder, tensor: Tensor) -> tuple[Value, ViewPath]:
    """The value that a tensor is a view of, and the path from that to the tensor."""
    value = recorder.argument(tensor)
    path: ViewPath = ()
    while value.name in recorder.builder.views:
        node, index = recorder.builder.views[value.name]
        source = node.aliases[index]
        assert isinstance(node.op, Op) and source is not None
        if not node.writes and node.op not in traits.detaches:
            if node.op.namespace != "aten":
                recorder.fail(f"a Triton kernel takes a view that {node.op} returned")
                break
            step = node.op, node.args[1:]
            path = ((*step, index) if "List" in node.op.schema.returns[0] else step, *path)
        value = node.args[source]
    return value, path
