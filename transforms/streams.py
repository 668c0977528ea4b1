"""Keeping non-blocking copies, and work on other CUDA streams, in eager's order.

The user's own waits are enough for the ops that the user wrote. But passes drop copies, add others and reuse memory,
so `order.py` runs these steps before and after them.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator

from attrs import evolve

from sferic.ir import traits
from sferic.ir.builder import Builder
from sferic.ir.errors import SfericError
from sferic.ir.graph import Effect, Graph, Node, producer_positions
from sferic.ir.operators import Op
from sferic.ir.ops import streams
from sferic.ir.ops.memory import conform, own
from sferic.ir.regions import AutogradRegion, Region
from sferic.ir.storage import storages
from sferic.ir.types import CPU, dense_strides
from sferic.ir.values import Value, map_values, values_in

__all__ = ["order_streams", "own_early", "protect_transfers"]


def protect_transfers(graph: Graph) -> Graph:
    """Before functionalization: keep the passes away from pinned memory, which the GPU uses asynchronously."""
    pinned = {output for node in graph.nodes if _allocates_pinned(node) for output in node.outputs}
    if not pinned and not any(map(_is_asynchronous, graph.nodes)):
        return graph
    roots = storages(graph)
    written = {roots.get(value, value) for node in graph.nodes for value in _written(node)}
    if not written.isdisjoint(pinned & {roots.get(output, output) for output in graph.outputs}):
        raise SfericError("it fills pinned memory that it has made, and that outlives the call")
    maybe_pinned = pinned | {value for value in graph.inputs if value.is_tensor and value.device == CPU}
    read = {value for node in graph.nodes for value in node.inputs}
    is_training = any(output.requires_grad for output in graph.outputs)

    def source(value: Value) -> Value:
        """Keep a copy on the host. Without it, the GPU would read pinned memory that the caller may be changing."""
        is_direct = roots.get(value, value) in maybe_pinned - written
        is_safe = not value.is_tensor or value.device != CPU or is_direct or not maybe_pinned
        return value if is_safe else own(value, dense_strides(value.shape, value.tensor.order))

    with Builder.like(graph) as builder:
        for node in graph.nodes:
            builder.source = node.source
            if _is_asynchronous(node) and _allocates_pinned(node):
                # Changing the result's layout, or saving it for backward, would copy it before it has arrived.
                args = (conform(node.args[0], node.args[0].strides), *node.args[1:])
                blocking = _position(node.op, "non_blocking") if is_training and node.output in read else None
                node = evolve(node, args=tuple(False if at == blocking else arg for at, arg in enumerate(args)))
            elif _is_asynchronous(node):
                args = node.args[: len(node.writes)] + map_values(node.args[len(node.writes) :], source)
                reads_pinned = any(roots.get(value, value) in pinned for value in node.inputs)
                node = evolve(node, args=args, effect=Effect.SYNC if reads_pinned and not node.writes else node.effect)
            builder.append(evolve(node, effect=Effect.SYNC) if _allocates_pinned(node) and not node.effect else node)
        return builder.finish(graph.outputs)


def own_early(graph: Graph) -> Graph:
    """After functionalization: own each output as soon as it is computed, since an event may announce it."""
    if not any(node.effect is Effect.SYNC for node in graph.nodes):
        return graph
    made_at = producer_positions(graph)

    def place(at: int) -> tuple[int, int]:
        node = graph.nodes[at]
        return made_at.get(node.args[0], at) if node.op == own and node.output.device != CPU else at, at

    return evolve(graph, nodes=tuple(graph.nodes[at] for at in sorted(range(len(graph.nodes)), key=place)))


def order_streams(graph: Graph, outermost: bool = True) -> Graph:
    """After re-inplacing: add the waits between streams that the final nodes need, and their `record_stream`s."""
    nodes = list(graph.nodes)
    if first := next((node for node in nodes if node.op == streams.switch), None):
        nodes = list(_StreamTracker(graph, home=first.args[1]).nodes())
    if outermost and any(output.requires_grad for node in graph.nodes for output in node.outputs):
        nodes[:0] = _waits_at_entry(graph)
    return evolve(graph, nodes=tuple(nodes))


def _waits_at_entry(graph: Graph) -> list[Node]:
    """The graph's waits, to repeat at its start: training may copy an input before any other node runs."""
    regions = [node.op for node in graph.nodes if isinstance(node.op, AutogradRegion)]
    nodes = [*graph.nodes, *(node for region in regions for node in region.graph.nodes)]
    waits = [(n.op, n.args) for n in nodes if n.op in (streams.synchronize, streams.wait_event, streams.wait_stream)]
    switches = [node.args for node in nodes if node.op == streams.switch]
    waits += [(streams.wait_stream, (switches[0][1], new)) for new, _ in switches if new != switches[0][1]]
    return [_node(op, *args) for op, args in dict.fromkeys(waits)]


class _StreamTracker:
    """Tracks which streams use each storage, to insert waits between them. Times are positions in the graph."""

    def __init__(self, graph: Graph, home: Value) -> None:
        self.graph = graph
        self.home = self.current = home
        self.roots = storages(graph)
        self.writes: dict[Value, dict[Value, int]] = defaultdict(dict)  # when each stream last wrote a storage
        self.touches: dict[Value, dict[Value, int]] = defaultdict(dict)  # and last read or wrote it
        self.recorded_on: dict[Value, set[Value]] = {}  # the streams on which the allocator knows a storage is in use
        self.latest: dict[Value, int] = {}  # each stream's last work
        self.waited_until: dict[tuple[Value, Value], int] = {}  # up to when one stream has waited for another

    def nodes(self) -> Iterator[Node]:
        events: dict[Value, tuple[Value, int]] = {}
        for at, node in enumerate(self.graph.nodes):
            if node.op == streams.switch:
                self.current = node.args[0]
            elif node.op == streams.record:
                events[node.args[0]] = node.args[1], at
            elif node.op == streams.wait_stream:
                self.waited_until[node.args[0], node.args[1]] = at
            elif node.op == streams.wait_event and node.args[1] in events:
                other, recorded = events[node.args[1]]
                self.waited_until[node.args[0], other] = max(recorded, self.waited_until.get((node.args[0], other), -1))
            else:
                yield from self._before(node, at)
            yield node
        # The caller and backward expect everything to have run on their own stream.
        end = len(self.graph.nodes)
        yield from self._wait_for(self.latest, end)
        yield from self._record_stream(_on_gpu(self.graph.outputs))

    def _before(self, node: Node, at: int) -> Iterator[Node]:
        read, made = _on_gpu(node.inputs), [value for value in _on_gpu(node.outputs) if value not in self.roots]
        written = {*made, *map(self._root, _written(node))}
        for root in dict.fromkeys(map(self._root, read + made)):
            yield from self._wait_for((self.touches if root in written else self.writes)[root], at)
            self.touches[root][self.current] = self.latest[self.current] = at
            if root in written:
                self.writes[root][self.current] = at
        yield from self._record_stream(read)
        self.recorded_on.update({value: {self.current} for value in made})

    def _wait_for(self, times: dict[Value, int], now: int) -> Iterator[Node]:
        for other, time in times.items():
            if other != self.current and self.waited_until.get((self.current, other), -1) <= time:
                self.waited_until[self.current, other] = now
                yield _node(streams.wait_stream, self.current, other)

    def _record_stream(self, values: list[Value]) -> Iterator[Node]:
        """Tell the allocator that this stream uses the values, which may be freed earlier than in eager."""
        for value in values:
            known = self.recorded_on.get(self._root(value))
            if known is not None and self.current not in known:
                known.add(self.current)
                yield _node(streams.uses, self.current, value)

    def _root(self, value: Value) -> Value:
        return self.roots.get(value, value)


def _node(op: Op | Region, *args: object) -> Node:
    return Node(op, args, (), effect=Effect.SYNC, executor="torch")


def _on_gpu(values: tuple[Value, ...]) -> list[Value]:
    return [value for value in values if value.is_tensor and value.device.type == "cuda"]


def _written(node: Node) -> list[Value]:
    return values_in(node.args[at] for at in node.writes)


@functools.cache
def _position(op: Op, parameter: str) -> int | None:
    names = [each.name for each in op.schema.parameters] if op.namespace == "aten" else []
    return names.index(parameter) if parameter in names else None


def _is_set(node: Node, parameter: str) -> bool:
    at = _position(node.op, parameter) if isinstance(node.op, Op) else None
    return at is not None and node.args[at] is True


def _is_asynchronous(node: Node) -> bool:
    """Whether the node copies between the host and a device, and returns before it is done."""
    if not _is_set(node, "non_blocking") or (node.aliases and not node.writes):
        return False
    return len({value.device == CPU for value in node.inputs + node.outputs if value.is_tensor}) == 2


def _allocates_pinned(node: Node) -> bool:
    """Whether the node's result lies in fresh pinned memory, as that of a non-blocking copy to the host does."""
    if node.aliases or node.writes:
        return False
    downloads = _is_asynchronous(node) and node.output.device == CPU and node.args[0].device != CPU
    return downloads or node.op in traits.pins_memory or _is_set(node, "pin_memory")
