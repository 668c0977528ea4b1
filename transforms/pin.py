"""The `pin` pass, which fixes the layouts that a pure graph has left open.

Elsewhere a type's strides are only a preference. But outputs must have eager's strides, and so must the arguments of
an op whose result depends on them, such as `rand_like` or a custom op.
"""

from attrs import evolve

from sferic.ir.builder import Builder
from sferic.ir.graph import Graph, Node, producers, users
from sferic.ir.operators import prims
from sferic.ir.ops.autograd import grad_via
from sferic.ir.ops.memory import conform, depends_on_layout, own
from sferic.ir.rewriting import replace_inputs
from sferic.ir.storage import storages, written_inputs
from sferic.ir.values import Value, map_values

__all__ = ["pin"]


def pin(graph: Graph) -> Graph:
    """Give eager's layout to the ops that depend on it. An `own` that must copy becomes a fusible `copy`."""
    free, needless = owned_already(graph), _only_copied_again(graph)
    builder = Builder.like(graph)
    replaced: dict[Value, Value] = {}

    def in_layout(value: Value, reader: Node) -> Value:
        if not value.is_tensor or not value.ndim:
            return value
        pinned = builder.value(evolve(value.tensor, static=False), value.name)
        args = (value, value.strides)
        builder.append(Node(conform, args, (pinned,), reader.source, aliases=(0,), executor=reader.executor))
        return pinned

    for node in graph.nodes:
        node = replace_inputs(node, replaced)
        if node.op.name == own.name:
            output = node.output
            if output in needless:
                replaced[output] = node.args[0]
                continue
            if output.tensor.is_dense and not (output in free and node.args[0].tensor.has_strides(output.strides)):
                node = evolve(node, op=prims.copy)
        elif depends_on_layout(node):
            pinned = {value: in_layout(value, node) for value in dict.fromkeys(node.inputs)}
            node = evolve(node, args=map_values(node.args, pinned.__getitem__))
        builder.append(node)
    return builder.finish(graph.outputs)


def owned_already(graph: Graph) -> set[Value]:
    """The outputs of the `own` nodes that need no copy: each is the first to own all of a fresh tensor."""
    roots, made_by = storages(graph), producers(graph)
    taken: set[Value] = set()
    free = set()
    for node in graph.nodes:
        if node.op.name == own.name:
            value: Value = node.args[0]
            root = roots.get(value, value)
            is_fresh = root in made_by and made_by[root].op.name not in ("prims.constant", own.name, grad_via.name)
            if is_fresh and root not in taken and (value is root or _covers(node.output, root)):
                taken.add(root)
                free.add(node.output)
    return free


def _covers(value: Value, root: Value) -> bool:
    return value.tensor.is_dense and value.dtype == root.dtype and value.tensor.numel == root.tensor.numel


def _only_copied_again(graph: Graph) -> set[Value]:
    """The outputs of the `own` nodes that take an unchanged input, and are only copied into other inputs."""
    written = written_inputs(graph)
    if not written:
        return set()
    unchanged, roots, readers = set(graph.inputs) - written, storages(graph), users(graph)
    writes = {at for at, node in enumerate(graph.nodes) if node.op.name == "aten.copy_.default"}
    return {
        node.output
        for node in graph.nodes
        if node.op.name == own.name
        and roots.get(node.args[0], node.args[0]) in unchanged
        and writes.issuperset(readers[node.output])
    }
