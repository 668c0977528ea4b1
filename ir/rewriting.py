"""Making one graph from another: the helpers that keep a pass short.

They rewrite node by node, inline graphs and decompositions, drop dead code, replace symbols, and wrap nodes in regions.
"""

import collections
import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from attrs import evolve

from sferic.ir._torch import Parameter
from sferic.ir.builder import Builder, normalize, strongest_effect
from sferic.ir.definitions import Rule, decomposition
from sferic.ir.errors import IRError
from sferic.ir.facts import Condition, assuming, follows
from sferic.ir.graph import Effect, Graph, Node, binders, bindings, dependencies, users
from sferic.ir.inference import is_untyped
from sferic.ir.operators import active_builder, prims, scalar
from sferic.ir.regions import Region
from sferic.ir.sizes import Dim, Size, substitute, symbol, symbols_of
from sferic.ir.types import ScalarType, TensorType, Type, dense_strides
from sferic.ir.values import Argument, Value, map_values, symbols_in, values_in

Pass: TypeAlias = Callable[[Graph], Graph]

_FLOAT = ScalarType(float)
_COMPARISONS = {"==": scalar.eq, "!=": scalar.ne, ">=": scalar.ge}


def rewrite(graph: Graph, rule: Callable[[Node], Value | Sequence[Value] | None]) -> Graph:
    """Rebuild a graph, offering each node to `rule` with its arguments already replaced.

    The rule gives None to keep the node, or else the values that replace its outputs. It may emit ops either way.
    """
    builder = Builder.like(graph)
    replaced: dict[Value, Value] = {}
    with builder, assuming(graph.assumptions):
        for node in graph.nodes:
            node = replace_inputs(node, replaced)
            builder.source = node.source
            builder.stem = node.outputs[0].name if node.outputs else None
            result = rule(node)
            if result is None:
                builder.append(node)
            else:
                results = as_tuple(result)
                if len(results) != len(node.outputs):
                    raise IRError(f"a rewrite gave {len(results)} values for the {len(node.outputs)} of `{node}`")
                replaced.update((old, new) for old, new in zip(node.outputs, results, strict=True) if old is not new)
    return builder.finish([replaced.get(output, output) for output in graph.outputs])


def replace_inputs(node: Node, replaced: Mapping[Value, Argument]) -> Node:
    """The node, reading `replaced[value]` wherever it read `value`."""
    if not replaced or replaced.keys().isdisjoint(node.inputs):
        return node
    args = map_values(node.args, lambda value: replaced.get(value, value))
    effects = node.effect, node.writes, node.aliases
    return Node(node.op, args, node.outputs, node.source, *effects, node.executor, node.saves)


def inline(graph: Graph, args: Sequence[Argument], executor: str | None = None) -> tuple[Value, ...]:
    """Copy a graph's nodes into the active builder under new names. Symbols keep theirs."""
    builder = active_builder()
    renamed: dict[Value, Any] = dict(zip(graph.inputs, args, strict=True))
    for node in graph.nodes:
        arguments = map_values(node.args, renamed.__getitem__)
        outputs = tuple([builder.value(output.type, builder.stem or output.name) for output in node.outputs])
        renamed.update(zip(node.outputs, outputs, strict=True))
        source, claimant = node.source or builder.source, node.executor or executor
        builder.append(Node(node.op, arguments, outputs, source, node.effect, node.writes, node.aliases, claimant))
    return tuple(renamed[output] for output in graph.outputs)


def expand(node: Node, rule: Rule | None = None) -> tuple[Value, ...] | None:
    """Emit the node's decomposition (or `rule`'s), one level deep. Gives None, and emits nothing, if none applies.

    A freshly computed result takes the layout that the node's own had.
    """
    rule = rule or decomposition.find(node.op)
    if rule is None or node.writes or is_untyped(node):
        return None
    builder = active_builder()
    start = len(builder.nodes)
    try:
        result = rule(*fitted_arguments(node))
    except IRError:
        if not node.symbols:
            raise
        result = NotImplemented  # it isn't valid for every value of the symbols, so torch runs the op
    if result is NotImplemented:
        del builder.nodes[start:]
        return None
    results = as_tuple(result)
    if not node.aliases:
        results = _with_own_memory(results, node, builder.nodes[start:])
    restrided = {
        new: Value(new.name, evolve(new.tensor, strides=old.strides))
        for new, old in zip(results, node.outputs, strict=True)
        if _can_take_layout(new, old, builder.nodes[start:])
    }
    if restrided:
        for position in range(start, len(builder.nodes)):
            emitted = replace_inputs(builder.nodes[position], restrided)
            if not restrided.keys().isdisjoint(emitted.outputs):
                emitted = evolve(emitted, outputs=tuple(restrided.get(value, value) for value in emitted.outputs))
            builder.nodes[position] = emitted
    return tuple(restrided.get(value, value) for value in results)


def fitted_arguments(node: Node) -> tuple[Argument, ...]:
    """The arguments for a decomposition. Eager refuses a `Scalar` that overflows, where a kernel would get infinity."""
    args, op = normalize(node.args), node.op
    if isinstance(op, Region) or op.is_own or not any(value.type == _FLOAT for value in node.inputs):
        return args
    dtype = next((value.dtype for value in node.outputs if value.is_tensor), None)
    if dtype not in (torch.float32, torch.bfloat16):
        return args
    return tuple(
        scalar.fit(arg, dtype) if _is_element(parameter) and type(arg) is Value and arg.type == _FLOAT else arg
        for parameter, arg in zip(op.schema.parameters, args, strict=True)
    )


def _is_element(parameter: Parameter) -> bool:
    """Whether the op converts the parameter to a tensor's dtype. `pad` declares its value a float, yet does so."""
    return "number" in parameter.type or parameter.name == "value"


def eliminate_dead_code(
    graph: Graph, raises: Callable[[Node], bool] | None = None, *, only: Callable[[Node], bool] | None = None
) -> Graph:
    """Drop the nodes that no output, effect or assumption depends on.

    An unused node for which `raises` is true stays, and becomes a check. `only` limits which nodes may be dropped.
    """
    nodes = list(graph.nodes)

    def stays(position: int) -> bool:
        node = nodes[position]
        if node.has_effect or (only and not only(node)):
            return True
        if raises and raises(node):
            nodes[position] = evolve(node, effect=Effect.CHECK)
            return True
        return False

    assumed = {name for fact in graph.assumptions for name in symbols_of(fact.size)}
    live = live_nodes(graph, graph.outputs, stays, assumed)
    return evolve(graph, nodes=tuple([nodes[position] for position in sorted(live)]))


def live_nodes(
    graph: Graph, values: Iterable[Value], stays: Callable[[int], bool] | None = None, symbols: Iterable[str] = ()
) -> set[int]:
    """The positions of the nodes that `values` and `symbols` depend on.

    `stays` is asked about each remaining position, last first. A node that it keeps brings its dependencies along.
    """
    bound_at = binders(graph)
    wanted, live = set(values), {bound_at[name] for name in symbols if name in bound_at}
    for position in reversed(range(len(graph.nodes))):
        node = graph.nodes[position]
        if position in live or not wanted.isdisjoint(node.outputs) or (stays and stays(position)):
            live.add(position)
            wanted.update(node.inputs)
            if bound_at:
                live.update(bound_at[name] for name in node.symbols if name in bound_at)
    return live


def as_tuple(result: Value | Sequence[Value]) -> tuple[Value, ...]:
    return (result,) if isinstance(result, Value) else tuple(result)


def _with_own_memory(results: tuple[Value, ...], node: Node, emitted: Sequence[Node]) -> tuple[Value, ...]:
    """Copy each result that shares memory. `pow(x, 1)` decomposes to `x`, but must still give a new tensor."""
    roots: dict[Value, Value | None] = {}
    for part in emitted:
        for output in part.outputs:
            is_whole_view = part.op.name in ("prims.reshape", "prims.permute")
            is_shared = part.aliases or part.op.name == "prims.constant"
            roots[output] = roots.get(part.inputs[0]) if is_whole_view else None if is_shared else output
    owned, taken = [], set()
    for new, old in zip(results, node.outputs, strict=True):
        if isinstance(new, Value) and new.is_tensor and old.is_tensor:
            if roots.get(new) is None or roots[new] in taken:
                new = prims.copy(new, dense_strides(new.shape, old.tensor.order))
            taken.add(roots.get(new))
        owned.append(new)
    return tuple(owned)


def _can_take_layout(new: Value, old: Value, emitted: Sequence[Node]) -> bool:
    if not (isinstance(new, Value) and isinstance(new.type, TensorType) and isinstance(old.type, TensorType)):
        return False
    if new.strides == old.strides or new.shape != old.shape or not old.type.is_dense:
        return False
    producer = next((node for node in emitted if new in node.outputs), None)
    if producer is None or producer.aliases or producer.op.name == "prims.copy":
        return False
    # A view's type was derived from the old strides.
    return producer.op.name.startswith("prims.") and not any(node.aliases and new in node.inputs for node in emitted)


# Symbols.


def check_assumptions(graph: Graph) -> Graph:
    """Check each assumption about data as soon as its symbols are bound, before any kernel relies on it."""
    bound_at = binders(graph)
    due: dict[int, list[Condition]] = collections.defaultdict(list)
    for fact in graph.assumptions:
        due[max((bound_at.get(name, -1) for name in symbols_of(fact.size)), default=-1)].append(fact)
    if due.keys() <= {-1}:
        return graph
    with Builder.like(graph) as builder:
        for position, node in enumerate(graph.nodes):
            builder.source = builder.append(node).source
            for fact in due[position]:
                prims.check(_COMPARISONS[fact.relation](fact.size, 0), str(fact))
    return builder.finish(graph.outputs)


def substitute_type(kind: Type, values: Mapping[str, Dim]) -> Type:
    if kind.symbols.isdisjoint(values):
        return kind
    if isinstance(kind, TensorType):
        shape, strides = (tuple(substitute(dim, values) for dim in dims) for dims in (kind.shape, kind.strides))
        return evolve(kind, shape=shape, strides=strides)
    assert isinstance(kind, ScalarType) and kind.size is not None
    return evolve(kind, size=substitute(kind.size, values))


def substitute_arguments(arguments: Iterable[Argument], values: Mapping[str, Dim]) -> tuple[Argument, ...]:
    def visit(argument: Argument) -> Argument:
        if type(argument) is Value:
            kind = substitute_type(argument.type, values)
            return argument if kind is argument.type else Value(argument.name, kind)
        if type(argument) is Size:
            return substitute(argument, values)
        return tuple(map(visit, argument)) if type(argument) is tuple else argument

    return tuple(map(visit, arguments))


def specialize(graph: Graph, values: Mapping[str, Dim]) -> Graph:
    """The graph with these symbols replaced, in nested graphs too."""

    def visit(node: Node) -> Node:
        op = node.op
        if isinstance(op, Region):
            op = op.map_graphs(lambda inner: specialize(inner, values), compiled_only=False)
        args, outputs = substitute_arguments(node.args, values), substitute_arguments(node.outputs, values)
        return evolve(node, op=op, args=args, outputs=outputs)

    if not values:
        return graph
    facts = dict.fromkeys(Condition(substitute(fact.size, values), fact.relation) for fact in graph.assumptions)
    inputs, outputs = substitute_arguments(graph.inputs, values), substitute_arguments(graph.outputs, values)
    assumptions = tuple(fact for fact in facts if not follows(fact))
    return evolve(graph, inputs=inputs, nodes=tuple(map(visit, graph.nodes)), outputs=outputs, assumptions=assumptions)


# Regions.


def map_nested(graph: Graph, transform: Pass, *kinds: type[Region]) -> Graph:
    """Apply a pass to the compiled graphs of the regions of these kinds that stand directly in `graph`."""

    def visit(node: Node) -> Node:
        return evolve(node, op=node.op.map_graphs(transform)) if isinstance(node.op, kinds) else node

    return evolve(graph, nodes=tuple(map(visit, graph.nodes)))


def extract(
    name: str, nodes: Sequence[Node], outputs: Sequence[Value], assumptions: Sequence[Condition] = ()
) -> tuple[Graph, tuple[Argument, ...]]:
    """A closed graph that does what `nodes` do, and its arguments: the values that they read, then their symbols."""
    defined = {output for node in nodes for output in node.outputs}
    read = [value for node in nodes for value in node.inputs] + list(outputs)
    inputs = tuple(dict.fromkeys(value for value in read if value not in defined))
    outside = symbols_in(inputs)
    inside: set[str] = set()
    for node in nodes:
        outside |= symbols_in(node.args) - inside
        inside.update(each.symbol for each in bindings(node.outputs, outside | inside))
        outside |= symbols_in(node.outputs) - inside
    sizes = tuple(symbol(name) for name in sorted(outside))
    taken = {value.name for value in (*inputs, *defined)}
    scalars = tuple(Value(_unused_name(size.text, taken), ScalarType(int, size)) for size in sizes)
    relevant = tuple(fact for fact in assumptions if symbols_of(fact.size) <= outside | inside)
    return Graph(name, inputs + scalars, tuple(nodes), tuple(outputs), relevant), inputs + sizes


def wrap(
    kind: type[Region],
    nodes: Sequence[Node],
    outputs: Sequence[Value],
    assumptions: Sequence[Condition] = (),
    executor: str | None = None,
    **fields: Any,
) -> Node:
    """A region node that does what `nodes` do. `fields` are the region's, besides its graph."""
    graph, args = extract(kind.kind, nodes, outputs, assumptions)
    writes, aliases = _memory_use(graph)
    source = next((node.source for node in reversed(nodes) if node.source), None)
    return Node(kind(graph, **fields), args, graph.outputs, source, strongest_effect(nodes), writes, aliases, executor)


def outline(graph: Graph, groups: Sequence[Sequence[int]], kind: type[Region]) -> Graph:
    """Replace each group of node positions by one region, which stands where its last member stood, if it can.

    A region's outputs are the values that are read outside it.
    """
    leader = list(range(len(graph.nodes)))
    replacement = dict(enumerate(graph.nodes))
    read_at = users(graph)
    for group in groups:
        members, last = set(group), max(group)
        nodes = [graph.nodes[position] for position in sorted(members)]
        outputs = [value for node in nodes for value in node.outputs if not members.issuperset(read_at[value])]
        for position in members:
            leader[position] = last
            del replacement[position]
        replacement[last] = wrap(kind, nodes, outputs, graph.assumptions)
    waits: dict[int, set[int]] = {position: set() for position in replacement}
    for position, before in enumerate(dependencies(graph)):
        waits[leader[position]].update(leader[other] for other in before if leader[other] != leader[position])
    return evolve(graph, nodes=tuple(replacement[position] for position in _schedule(waits)))


def _schedule(waits: dict[int, set[int]]) -> list[int]:
    """A topological order, as near to the numbering as it can be. `waits` gives what each position must follow."""
    followers: dict[int, list[int]] = {position: [] for position in waits}
    for position, before in waits.items():
        for other in before:
            followers[other].append(position)
    ready = sorted(position for position, before in waits.items() if not before)
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for follower in followers[order[-1]]:
            waits[follower].remove(order[-1])
            if not waits[follower]:
                heapq.heappush(ready, follower)
    if len(order) != len(waits):
        raise IRError("these groups can't become regions: they depend on each other in a cycle")
    return order


def _memory_use(graph: Graph) -> tuple[tuple[int, ...], tuple[int | None, ...]]:
    """The inputs that a graph writes to, and the input that each output may be a view of."""
    origin = {value: position for position, value in enumerate(graph.inputs)}
    writes: set[int] = set()
    for node in graph.nodes:
        if node.writes:
            writes.update(origin[v] for v in values_in(node.args[at] for at in node.writes) if v in origin)
        for output, at in zip(node.outputs, node.aliases, strict=False):
            if at is not None and isinstance(node.args[at], Value) and node.args[at] in origin:
                origin[output] = origin[node.args[at]]
    aliases = tuple(origin.get(output) for output in graph.outputs)
    return tuple(sorted(writes)), aliases if any(at is not None for at in aliases) else ()


def _unused_name(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    return name
