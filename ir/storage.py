"""Which values of a graph may share a storage, and how long each storage stays in memory."""

from __future__ import annotations

import functools
import itertools

from sferic.ir import traits
from sferic.ir.graph import Graph, Node
from sferic.ir.operators import Op
from sferic.ir.ops.memory import overlay
from sferic.ir.regions import FrozenRegion
from sferic.ir.sizes import Dim, evaluate
from sferic.ir.types import size_hint
from sferic.ir.values import Value, values_in

SLACK_BYTES = 8 << 20  # extra memory that a faster plan may always use
FEW_BYTES = 256 << 10  # the lifetime of a tensor up to this size doesn't matter
_HUGE = 1 << 24


def shared_arguments(node: Node) -> tuple[Value | None, ...]:
    """For each output, the argument whose memory it may share in any layout. Empty if all are fresh.

    A `reshape` or `contiguous` that copied while it was recorded may not need to later.
    """
    if node.aliases:
        shared = (None if at is None else node.args[at] for at in node.aliases)
        return tuple([argument if type(argument) is Value else None for argument in shared])
    if type(node.op) is Op and _may_return_argument(node.op.name) and len(node.outputs) == 1:
        source, result = node.args[0], node.outputs[0]
        is_tensor = type(source) is Value and source.is_tensor
        if is_tensor and (source.dtype, source.device) == (result.dtype, result.device):
            return (source,)
    return ()


@functools.cache
def _may_return_argument(name: str) -> bool:
    op = Op(name)
    return not op.is_own and (op.schema.aliases == (0,) or op in traits.may_return_argument)


def storages(graph: Graph) -> dict[Value, Value]:
    """For each value that may be a view, the input or fresh value whose memory it lies in."""
    roots: dict[Value, Value] = {}
    for node in graph.nodes:
        for output, source in zip(node.outputs, shared_arguments(node), strict=False):
            if source is not None:
                roots[output] = roots.get(source, source)
    return roots


def written_inputs(graph: Graph) -> frozenset[Value]:
    """The inputs whose memory the graph writes to, through views or through other inputs too."""
    targets = [value for node in graph.nodes if node.writes for value in values_in(node.args[at] for at in node.writes)]
    if not targets:
        return frozenset()
    targets += [node.args[2] for node in graph.nodes if node.op.name == overlay.name]
    roots = storages(graph)
    return frozenset(roots.get(target, target) for target in targets).intersection(graph.inputs)


def returns_history(captured: Graph) -> bool:
    """Whether the caller of a graph that still has its writes can go backward into it."""
    if any(output.requires_grad for output in captured.outputs):
        return True
    writes = (node for node in captured.nodes if node.writes and node.op not in traits.updates_statistics)
    tracked = [node for node in writes if any(value.requires_grad for value in node.inputs)]
    roots = storages(captured) if tracked else {}
    held = {roots.get(value, value) for value in captured.inputs + captured.outputs} if tracked else set()
    return any(roots.get(v, v) in held for node in tracked for v in values_in(node.args[at] for at in node.writes))


class Lifetimes:
    """From which node to which each storage is in use. A storage is named by the value that first has it."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._storages = graph, storages(graph)
        self._spans = {value: [0, 0] for value in graph.inputs if value.is_tensor}
        for position, node in enumerate(graph.nodes):
            for storage in self.touched(node):
                self._spans.setdefault(storage, [position, position])[1] = position
        kept = [value for node in graph.nodes if isinstance(node.op, FrozenRegion) for value in node.outputs]
        for value in (*graph.outputs, *kept):
            if value.is_tensor:
                self._spans[self.storage(value)][1] = len(graph.nodes)
        for value in graph.inputs:
            if value.is_tensor and value.tensor.static:
                self._spans[value][1] = len(graph.nodes)

    def storage(self, value: Value) -> Value:
        return self._storages.get(value, value)

    def touched(self, node: Node) -> list[Value]:
        """The storages that a node reads or makes."""
        return [self.storage(value) for value in (*node.inputs, *node.outputs) if value.is_tensor]

    def end(self, value: Value) -> int:
        """The position of the last node that needs the value's memory, or one past all nodes."""
        return self._spans[self.storage(value)][1]

    def far_exceeds(self, other: Lifetimes) -> bool:
        """Whether this graph may need much more memory than another that does the same."""
        pairs = zip(self.peaks, other.peaks, strict=True)
        return any(own > others + max(others // 4, SLACK_BYTES) for own, others in pairs)

    @functools.cached_property
    def peaks(self) -> list[int]:
        """The most bytes held at once, beyond the inputs, in each of the cases that the graph may have to serve.

        Its symbols may be small or huge, and its inputs may be freed as it goes, as a backward graph's are, or not.
        """
        inputs, found = set(self._graph.inputs), []
        for measure, frees_inputs in itertools.product((estimated_bytes, most_bytes), (False, True)):
            changes = [0] * (len(self._graph.nodes) + 2)
            for storage, (first, last) in self._spans.items():
                size = measure(storage)
                if storage not in inputs:
                    changes[first] += size
                if storage not in inputs or frees_inputs:
                    changes[last + 1] -= size
            found.append(max(itertools.accumulate(changes)))
        return found


def is_large(value: Value) -> bool:
    return value.is_tensor and most_bytes(value) > FEW_BYTES


def estimated_bytes(value: Value) -> int:
    """The size, with `size_hint` for each symbol."""
    return _counts(value.shape)[0] * value.dtype.itemsize


def most_bytes(value: Value) -> int:
    """The size if each symbol is huge, as it may be on a later call."""
    return _counts(value.shape)[1] * value.dtype.itemsize


@functools.lru_cache(maxsize=1024)
def _counts(shape: tuple[Dim, ...]) -> tuple[int, int]:
    usual = most = 1
    for size in shape:
        usual *= max(size_hint(size), 0)
        most *= size if isinstance(size, int) else max(evaluate(size, dict.fromkeys(size.symbols, _HUGE)), 0)
    return usual, max(usual, most)
