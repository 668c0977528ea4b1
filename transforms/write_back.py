"""The write-back: the end of a functional graph, which gives the caller eager's side effects and aliasing.

It copies new values into the inputs that the program wrote to, and rebuilds the outputs that are views. The nodes
before it are the graph's *core*, which is pure. The write-back is one region until the autograd pass, so that rewrites
of the core can't reach into it. Later passes see its nodes, since they merge its copies with the kernels before them.
"""

import itertools

from attrs import evolve

from sferic.ir.builder import Builder
from sferic.ir.graph import Graph
from sferic.ir.operators import aten
from sferic.ir.ops.memory import graft, own, rebase, unversioned
from sferic.ir.regions import WriteBackRegion
from sferic.ir.rewriting import replace_inputs, wrap
from sferic.ir.values import Value
from sferic.transforms.aliases import Alias, AliasTable, Storage


def emit_write_back(table: AliasTable, graph: Graph) -> list[Value]:
    """Emit an `own` for each storage that escapes, and then the write-back. Gives the graph's outputs."""
    builder = table.builder
    builder.source = None
    inputs = [table.alias(value) for value in graph.inputs if value.is_tensor]
    chains: dict[Storage, list[list[Alias]]] = {}
    for alias in dict.fromkeys(table.alias(output) for output in graph.outputs if output.is_tensor):
        chains.setdefault(alias.storage, []).append([*alias.ancestry()][::-1])

    rebuilt: dict[Alias, Value] = {alias: alias.recorded for alias in inputs}
    for storage, group in chains.items():
        if storage.input is None:
            owned = _alias_to_own(group)
            builder.stem = owned.recorded.name
            rebuilt[owned] = own(table.current(owned), owned.recorded.strides)
    builder.stem = None
    changes = [(alias, _final_contents(table, alias)) for alias in inputs if alias.storage.written]

    start = len(builder.nodes)
    without_history = []
    # Torch gives a view that is older than a write a new history, straight from the base. So it must be older here too.
    written = (group for storage, group in chains.items() if storage.input and storage.bumps_version)
    for chain in itertools.chain.from_iterable(written):
        older = [alias for alias in chain[1:] if alias.made_at < alias.storage.version]
        are_plain = all(alias.view_node and len(alias.view_node.outputs) == 1 for alias in older)
        if older and are_plain and _is_tracked(chain[0]):
            view = _rebuild(table, older[-1], rebuilt)
            without_history += [] if view.requires_grad else [older[-1]]
    for alias, new in changes:
        aten.copy_.default(_target(table, alias), new)
    rebuilt.update({alias: rebase(rebuilt[alias]) for alias in without_history})
    outputs = [
        _rebuild(table, table.alias(output), rebuilt) if output.is_tensor else table.read(output)
        for output in graph.outputs
    ]
    if nodes := builder.nodes[start:]:
        made = {output for node in nodes for output in node.outputs}
        returned = [output for output in dict.fromkeys(outputs) if output in made]
        # Only torch can give the caller real views, version counters and autograd history.
        builder.nodes[start:] = [wrap(WriteBackRegion, nodes, returned, graph.assumptions, executor="torch")]
    return outputs


def inline_write_back(graph: Graph) -> Graph:
    """Replace the write-back region by its nodes, which stay claimed by the region's executor."""
    if not any(isinstance(node.op, WriteBackRegion) for node in graph.nodes):
        return graph
    builder = Builder.like(graph)
    for node in graph.nodes:
        if not isinstance(node.op, WriteBackRegion):
            builder.append(node)
            continue
        inner = node.op.graph
        outer = dict(zip(inner.inputs + inner.outputs, node.args + node.outputs, strict=True))
        for part in inner.nodes:
            outer.update({value: builder.value(value.type, value.name) for value in part.outputs if value not in outer})
            outputs = tuple([outer[value] for value in part.outputs])
            builder.append(evolve(replace_inputs(part, outer), outputs=outputs, executor=node.executor))
    return builder.finish(graph.outputs)


def split_write_back(graph: Graph) -> tuple[Graph, Graph]:
    """The core, and the write-back as a graph that takes the core's inputs followed by the core's outputs.

    If a user's pass has put a node after the write-back, all counts as the core.
    """
    last = graph.nodes[-1].op if graph.nodes else None
    graph = inline_write_back(graph)
    start = len(graph.nodes) - (len(last.graph.nodes) if isinstance(last, WriteBackRegion) else 0)
    nodes = graph.nodes[start:]
    known = {*graph.inputs, *(output for node in nodes for output in node.outputs)}
    needed = [*(value for node in nodes for value in node.inputs), *graph.outputs]
    passed = tuple(dict.fromkeys(value for value in needed if value not in known))
    core = evolve(graph, nodes=graph.nodes[:start], outputs=passed)
    return core, Graph("write_back", graph.inputs + passed, nodes, graph.outputs)


def _is_tracked(root: Alias) -> bool:
    return root.recorded.requires_grad or root.storage.tracked


def _alias_to_own(chains: list[list[Alias]]) -> Alias:
    """The alias to own: the root, or its `detach` if all outputs come from that, which saves computing a gradient."""
    owned = chains[0][0]
    for level in list(zip(*chains, strict=False))[1:]:
        if len(set(level)) > 1 or level[0].view_node is not None:
            break
        owned = level[0]
    return owned


def _final_contents(table: AliasTable, root: Alias) -> Value:
    """An input's new contents, in memory of their own, so that writing one input can't change what another gets."""
    value = root.value if root.storage.tracked else table.untracked(root.value)
    kind = root.recorded.tensor
    strides = kind.strides if kind.is_dense else kind.dense(kind.dtype, kind.shape, order=kind.order).strides
    return own(value, strides)  # type: ignore[no-any-return]


def _target(table: AliasTable, root: Alias) -> Value:
    """The input, as autograd must see it when it is written back."""
    value = root.recorded
    if not root.storage.bumps_version:
        return _data(table, value)
    return aten.detach(value) if value.requires_grad and not root.storage.tracked else value


def _data(table: AliasTable, value: Value) -> Value:
    kind = evolve(value.tensor, requires_grad=False, static=False)
    return table.builder.emit_typed(unversioned, (value,), (kind,)).output


def _rebuild(table: AliasTable, alias: Alias, rebuilt: dict[Alias, Value]) -> Value:
    missing = []
    for member in alias.ancestry():
        if member in rebuilt:
            source = rebuilt[member]
            break
        missing.append(member)
    for member in reversed(missing):
        if member.view_node is not None:
            source = table.replay(member, source)
        else:
            source = _data(table, source) if member.is_data else aten.detach(source)
            if member.history is not None:
                source = graft(source, member.history)
        rebuilt[member] = source
    return source
