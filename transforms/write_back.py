"""The write-back: the end of a functional graph, which copies new values into inputs and rebuilds returned views."""

from __future__ import annotations

from attrs import evolve

from sferic.ir.graph import Graph
from sferic.ir.operators import aten
from sferic.ir.ops.memory import graft, own, unversioned
from sferic.ir.values import Value
from sferic.transforms.aliases import Alias, Memory, Storage

# The tail's nodes are claimed from the start, which keeps every pass and every other executor away from them.
TAIL_EXECUTOR = "torch"


def emit_tail(memory: Memory, graph: Graph) -> list[Value]:
    """Emit an `own` for each storage that escapes, and then the tail. Gives the graph's outputs."""
    builder = memory.builder
    builder.source = None
    inputs = [memory.alias(value) for value in graph.inputs if value.is_tensor]
    chains: dict[Storage, list[list[Alias]]] = {}
    for alias in dict.fromkeys(memory.alias(output) for output in graph.outputs if output.is_tensor):
        chains.setdefault(alias.storage, []).append([*alias.ancestry()][::-1])

    rebuilt: dict[Alias, Value] = {alias: alias.recorded for alias in inputs}
    for storage, group in chains.items():
        if storage.input is None:
            anchor = _anchor(group)
            builder.stem = anchor.recorded.name
            rebuilt[anchor] = own(memory.current(anchor), anchor.recorded.strides)
    builder.stem = None
    changes = [(alias, _final_numbers(memory, alias)) for alias in inputs if alias.storage.written]

    start = len(builder.nodes)
    # Torch gives a view that is older than a write a new history, straight from the base. So it must be older here too.
    for chain in (chain for storage, group in chains.items() if storage.input and storage.counted for chain in group):
        older = [alias for alias in chain[1:] if alias.made_at < alias.storage.version]
        if older and all(alias.cut and len(alias.cut.outputs) == 1 for alias in older) and _is_tracked(chain[0]):
            _rebuild(memory, older[-1], rebuilt)
    for alias, new in changes:
        aten.copy_.default(_target(memory, alias), new)
    outputs = [
        _rebuild(memory, memory.alias(output), rebuilt) if output.is_tensor else memory.read(output)
        for output in graph.outputs
    ]
    builder.nodes[start:] = [evolve(node, executor=TAIL_EXECUTOR) for node in builder.nodes[start:]]
    return outputs


def _is_tracked(root: Alias) -> bool:
    return root.recorded.requires_grad or root.storage.tracked


def _anchor(chains: list[list[Alias]]) -> Alias:
    """The root, or a detached twin of it if every output comes from that, so that no gradient is made in vain."""
    anchor = chains[0][0]
    for level in list(zip(*chains, strict=False))[1:]:
        if len(set(level)) > 1 or level[0].cut is not None:
            break
        anchor = level[0]
    return anchor


def _final_numbers(memory: Memory, root: Alias) -> Value:
    """An input's new numbers. They are owned, so that writing one input can't change what another is given."""
    value = root.value if root.storage.tracked else memory.untracked(root.value)
    kind = root.recorded.tensor
    strides = kind.strides if kind.is_dense else kind.dense(kind.dtype, kind.shape, order=kind.order).strides
    return own(value, strides)  # type: ignore[no-any-return]


def _target(memory: Memory, root: Alias) -> Value:
    """The input, as autograd must see it when it is written back."""
    value = root.recorded
    if not root.storage.counted:
        return _data(memory, value)
    return aten.detach(value) if value.requires_grad and not root.storage.tracked else value


def _data(memory: Memory, value: Value) -> Value:
    kind = evolve(value.tensor, requires_grad=False, static=False)
    return memory.builder.emit_typed(unversioned, (value,), (kind,)).output


def _rebuild(memory: Memory, alias: Alias, rebuilt: dict[Alias, Value]) -> Value:
    missing = []
    for member in alias.ancestry():
        if member in rebuilt:
            source = rebuilt[member]
            break
        missing.append(member)
    for member in reversed(missing):
        if member.cut is not None:
            source = memory.replay(member, source)
        else:
            source = _data(memory, source) if member.is_data else aten.detach(source)
            if member.history is not None:
                source = graft(source, member.history)
        rebuilt[member] = source
    return source


def split_tail(graph: Graph) -> tuple[Graph, Graph]:
    """The core, and a tail that takes the graph's inputs followed by the core's outputs. Use it before claiming."""
    cut = len(graph.nodes)
    while cut and graph.nodes[cut - 1].executor is not None:
        cut -= 1
    nodes = graph.nodes[cut:]
    known = {*graph.inputs, *(output for node in nodes for output in node.outputs)}
    needed = [*(value for node in nodes for value in node.inputs), *graph.outputs]
    passed = tuple(dict.fromkeys(value for value in needed if value not in known))
    core = evolve(graph, nodes=graph.nodes[:cut], outputs=passed)
    return core, Graph("tail", graph.inputs + passed, nodes, graph.outputs)
