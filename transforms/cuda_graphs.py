"""The `cuda_graphs` pass, which wraps the nodes that a CUDA graph can replay in regions."""

from collections import defaultdict
from collections.abc import Collection, Iterator

import torch
from attrs import evolve

from sferic.ir import traits
from sferic.ir.graph import Effect, Graph, Node, dependencies, users
from sferic.ir.inference import unwrapped
from sferic.ir.operators import active_builder, scalar
from sferic.ir.ops.streams import switch
from sferic.ir.regions import AutogradRegion, CompiledPiece, CudaGraphRegion, Region
from sferic.ir.rewriting import outline, replace_inputs, rewrite
from sferic.ir.types import ObjectType, ScalarType
from sferic.ir.values import Argument, Value, values_in

__all__ = ["capture_cuda_graphs", "hoist_numbers", "obstacles"]


def capture_cuda_graphs(graph: Graph) -> Graph:
    """Wrap the capturable nodes in as few regions as their order allows, in forward and backward graphs too."""
    nodes = [_capture_training(node) if _is_training(node) else node for node in graph.nodes]
    return _capture(evolve(graph, nodes=tuple(nodes)))


def hoist_numbers(graph: Graph) -> Graph:
    """Move out of each region the arithmetic on Python numbers that claiming has put there. No replay would do it."""

    def hoist(node: Node) -> tuple[Value, ...] | None:
        if not isinstance(node.op, CudaGraphRegion) or not any(map(_is_arithmetic, node.op.graph.nodes)):
            return None
        builder, inner = active_builder(), node.op.graph
        outside: dict[Value, Argument] = dict(zip(inner.inputs, node.args, strict=True))
        kept = []
        for part in inner.nodes:
            if _is_arithmetic(part) and outside.keys() >= set(part.inputs):
                outputs = tuple(builder.value(value.type, value.name) for value in part.outputs)
                builder.append(evolve(replace_inputs(part, outside), outputs=outputs))
                outside.update(zip(part.outputs, outputs, strict=True))
            else:
                kept.append(part)
        region = evolve(node.op, graph=evolve(inner, inputs=tuple(outside), nodes=tuple(kept)))
        return builder.append(evolve(node, op=region, args=tuple(outside.values()))).outputs

    return rewrite(graph, hoist) if any(isinstance(node.op, CudaGraphRegion) for node in graph.nodes) else graph


def obstacles(graph: Graph) -> Iterator[tuple[Node, str]]:
    """The nodes that work on CUDA tensors but stay outside every region, each with the reason."""
    static = _static_values(graph)
    for node in graph.nodes:
        if isinstance(node.op, AutogradRegion):
            for inner in node.op.compiled_graphs:
                yield from obstacles(inner)
        elif not isinstance(node.op, CudaGraphRegion) and _launches(node) and (reason := _obstacle(node, static)):
            yield node, reason


def _is_arithmetic(node: Node) -> bool:
    return node.op.name.startswith("scalar.") and not node.symbols and node.op != scalar.none


def _is_training(node: Node) -> bool:
    return isinstance(node.op, AutogradRegion)


def _capture_training(node: Node) -> Node:
    assert isinstance(node.op, AutogradRegion)
    forward = node.op.forward
    slots = forward.inputs + forward.outputs
    saved = {slots[slot] for piece in node.op.pieces if isinstance(piece, CompiledPiece) for slot in piece.private}
    saved -= {slots[slot] for slot in node.op.outputs if slot >= 0}
    return evolve(node, op=node.op.map_graphs(lambda graph: _capture(graph, saved if graph is forward else ())))


def _capture(graph: Graph, saved: Collection[Value] = ()) -> Graph:
    if not any(_launches(node) for node in graph.nodes):
        return graph
    static = _static_values(graph)
    graph = _static_writes_first(graph, static)
    devices = [None if _obstacle(node, static) else _device(node) for node in graph.nodes]
    # A node's level counts the uncapturable nodes that must run in turn before it. Each level becomes one region.
    levels: list[int] = []
    groups: dict[tuple[int, torch.device], list[int]] = defaultdict(list)
    for position, before in enumerate(dependencies(graph)):
        device = devices[position]
        levels.append(max((levels[at] + (devices[at] not in (None, device)) for at in before), default=0))
        if device is not None:
            groups[levels[-1], device].append(position)
    worthwhile = [group for group in groups.values() if any(_launches(graph.nodes[at]) for at in group)]
    return _mark_uncopied_outputs(outline(graph, worthwhile, CudaGraphRegion), saved)


def _mark_uncopied_outputs(graph: Graph, saved: Collection[Value]) -> Graph:
    """List in each region the outputs that only backward and other regions read, which can stay in its memory."""
    inside = {at for at, node in enumerate(graph.nodes) if isinstance(node.op, CudaGraphRegion)}
    read_at = users(graph)
    # That memory may be reused once its last reader is launched, which is too early if that is on another stream.
    has_one_stream = all(node.op != switch for node in graph.nodes)

    def is_internal(value: Value) -> bool:
        return has_one_stream and value.is_tensor and (value in saved or inside.issuperset(read_at[value]))

    nodes = list(graph.nodes)
    for at in inside:
        uncopied = tuple(k for k, output in enumerate(nodes[at].outputs) if is_internal(output))
        region = nodes[at].op
        assert isinstance(region, CudaGraphRegion)
        nodes[at] = evolve(nodes[at], op=evolve(region, uncopied_outputs=uncopied))
    return evolve(graph, nodes=tuple(nodes))


def _static_values(graph: Graph) -> set[Value]:
    """The static inputs, and the detached aliases through which the write-back writes to them."""
    static = {value for value in graph.inputs if value.is_tensor and value.tensor.static}
    for node in graph.nodes:
        if node.op in traits.detaches and node.args[0] in static:
            static.add(node.output)
    return static


def _static_writes_first(graph: Graph, static: set[Value]) -> Graph:
    """Move the capturable writes ahead of the others. No node may cross a write, so they would split the region."""
    start = next((at for at, node in enumerate(graph.nodes) if node.writes), len(graph.nodes))
    early, late = list(graph.nodes[:start]), []
    waiting: set[Value] = set()
    for node in graph.nodes[start:]:
        is_write_back = node.op.packet == "aten.copy_" or node.op in traits.detaches
        if is_write_back and node.args[0] in static and waiting.isdisjoint(node.inputs):
            early.append(node)
        else:
            late.append(node)
            waiting.update(node.outputs)
    return evolve(graph, nodes=(*early, *late))


def _tensors(node: Node) -> list[Value]:
    return [value for value in (*node.inputs, *node.outputs) if value.is_tensor]


def _device(node: Node) -> torch.device:
    return _tensors(node)[0].device


def _launches(node: Node) -> bool:
    is_view = bool(node.aliases) and None not in node.aliases and not node.writes
    does_work = not is_view and node.op not in traits.only_allocates
    return does_work and any(value.device.type == "cuda" for value in _tensors(node))


def _obstacle(node: Node, static: set[Value]) -> str | None:
    """Why the node can't be captured, or None if it can."""
    devices = {value.device for value in _tensors(node)}
    if len(devices) != 1 or devices.pop().type != "cuda":
        return "it doesn't work on the tensors of one GPU alone"
    if _is_training(node) or node.op.name.startswith("autograd.") or any(v.requires_grad for v in node.outputs):
        return "torch's autograd must see it run"
    if node.effect >= Effect.CHECK:
        return "it is a check, or has an effect outside the GPU"
    if any(isinstance(value.type, ObjectType) for value in (*node.inputs, *node.outputs)):
        return "it takes or gives a Python object"
    if any(name.startswith("u") for name in node.symbols):
        return "a size depends on data"
    if not static.issuperset(values_in(node.args[at] for at in node.writes)):
        return "it writes to an input that isn't static (see sferic.mark_static)"
    if node.executor and not node.writes and static.isdisjoint(node.outputs):
        return "it rebuilds a view that the caller must get as a view"
    if isinstance(node.op, Region):
        nested = (inner for inner in node.op.graph.nodes if _tensors(inner))
        return next(filter(None, (_obstacle(inner, set()) for inner in nested)), None)
    if traits.reads_address.holds(*unwrapped(node)):
        return "it depends on where its argument lies in memory"
    return "it makes the host wait for the GPU" if _waits(node) else None


def _waits(node: Node) -> bool:
    gives_numbers = bool(node.outputs) and all(isinstance(output.type, ScalarType) for output in node.outputs)
    return gives_numbers or traits.waits_for_device.holds(*unwrapped(node))
