"""The helpers that keep a pass short: rewriting node by node, inlining, and dropping what is left unused."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from attrs import evolve

from sferic.ir.analysis import binders
from sferic.ir.builder import Builder, normalize
from sferic.ir.definitions import Rule, decomposition
from sferic.ir.errors import IRError
from sferic.ir.facts import assuming
from sferic.ir.graph import Effect, Graph, Node
from sferic.ir.operators import active_builder, prims, scalar
from sferic.ir.regions import Region
from sferic.ir.sizes import symbols_of
from sferic.ir.types import ScalarType, TensorType, dense_strides
from sferic.ir.values import Argument, Value, map_values

__all__ = ["Pass", "eliminate_dead_code", "expand", "inline", "map_nested", "replace_inputs", "rewrite"]

Pass: TypeAlias = Callable[[Graph], Graph]

_FLOAT = ScalarType(float)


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
    if not replaced or replaced.keys().isdisjoint(node.inputs):
        return node
    args = map_values(node.args, lambda value: replaced.get(value, value))
    effects = node.effect, node.writes, node.aliases
    return Node(node.op, args, node.outputs, node.source, *effects, node.executor, node.saves)


def map_nested(graph: Graph, transform: Pass, *kinds: type[Region]) -> Graph:
    """Apply a pass to the compiled graphs of the regions of these kinds that stand directly in `graph`."""

    def visit(node: Node) -> Node:
        return evolve(node, op=node.op.map_graphs(transform)) if isinstance(node.op, kinds) else node

    return evolve(graph, nodes=tuple(map(visit, graph.nodes)))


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
    if rule is None or node.writes:
        return None
    builder = active_builder()
    start = len(builder.nodes)
    try:
        result = rule(*fitted_arguments(node))
    except IRError:
        if not node.symbols:
            raise
        result = NotImplemented  # it doesn't hold for every size that is served, so torch must judge each call
    if result is NotImplemented:
        del builder.nodes[start:]
        return None
    results = as_tuple(result)
    if not node.aliases:
        results = _kept_private(results, node, builder.nodes[start:])
    relaid = {
        new: Value(new.name, evolve(new.tensor, strides=old.strides))
        for new, old in zip(results, node.outputs, strict=True)
        if _can_take_layout(new, old, builder.nodes[start:])
    }
    if relaid:
        for position in range(start, len(builder.nodes)):
            emitted = replace_inputs(builder.nodes[position], relaid)
            if not relaid.keys().isdisjoint(emitted.outputs):
                emitted = evolve(emitted, outputs=tuple(relaid.get(value, value) for value in emitted.outputs))
            builder.nodes[position] = emitted
    return tuple(relaid.get(value, value) for value in results)


def fitted_arguments(node: Node) -> tuple[Argument, ...]:
    """The arguments for a decomposition. Eager refuses a `Scalar` that overflows, where a kernel would get infinity."""
    args, op = normalize(node.args), node.op
    if isinstance(op, Region) or op.is_own or not any(value.type == _FLOAT for value in node.inputs):
        return args
    dtype = next((value.dtype for value in node.outputs if value.is_tensor), None)
    if dtype not in (torch.float32, torch.bfloat16):
        return args
    return tuple(
        scalar.fit(arg, dtype) if "number" in parameter.type and type(arg) is Value and arg.type == _FLOAT else arg
        for parameter, arg in zip(op.schema.parameters, args, strict=True)
    )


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


def _kept_private(results: tuple[Value, ...], node: Node, emitted: Sequence[Node]) -> tuple[Value, ...]:
    """An op that gives fresh memory still does when it turns out to have nothing to compute, as `pow(x, 1)`."""
    roots: dict[Value, Value | None] = {}
    for part in emitted:
        for output in part.outputs:
            is_whole_view = part.op.name in ("prims.reshape", "prims.permute")
            is_shared = part.aliases or part.op.name == "prims.constant"
            roots[output] = roots.get(part.inputs[0]) if is_whole_view else None if is_shared else output
    private, taken = [], set()
    for new, old in zip(results, node.outputs, strict=True):
        if isinstance(new, Value) and new.is_tensor and old.is_tensor:
            if roots.get(new) is None or roots[new] in taken:
                new = prims.copy(new, dense_strides(new.shape, old.tensor.order))
            taken.add(roots.get(new))
        private.append(new)
    return tuple(private)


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
