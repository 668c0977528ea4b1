"""The `simplify` pass, which makes a pure graph smaller without changing one bit of its results.

One sweep applies exact identities, merges common subexpressions, and folds constants. Dead code goes last.
"""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

import torch
from attrs import evolve

from sferic.ir import traits
from sferic.ir._torch import restricts_attention
from sferic.ir.graph import Effect, Graph, Node, tracks_gradients
from sferic.ir.operators import Op, aten, prims
from sferic.ir.ops.autograd import leaf
from sferic.ir.ops.memory import paths_of
from sferic.ir.raising import may_raise
from sferic.ir.regions import WriteBackRegion
from sferic.ir.rewriting import eliminate_dead_code, map_nested, replace_inputs
from sferic.ir.storage import Lifetimes, is_large
from sferic.ir.values import Value, argument_key
from sferic.transforms.constant_folding import ConstantFolder

Producers: TypeAlias = Mapping[Value, Node]
Identity: TypeAlias = Callable[[Node, Producers], Value | Node | None]

_WIDER = {
    torch.float16: (torch.float32, torch.float64),
    torch.bfloat16: (torch.float32, torch.float64),
    torch.float32: (torch.float64,),
    torch.int32: (torch.int64,),
}
_ATTENTION = "aten.scaled_dot_product_attention.default"


def simplify(graph: Graph, keep_errors: bool = True) -> Graph:
    """Simplify a pure graph. With `keep_errors`, an unused op that may raise stays, as a check.

    A merged result stays alive until its last reader. If that raises peak memory much, large results aren't merged.
    """
    result, has_merged_large = _sweep(graph, keep_errors, may_merge_large=True)
    if has_merged_large and Lifetimes(result).far_exceeds(Lifetimes(graph)):
        return _sweep(graph, keep_errors, may_merge_large=False)[0]
    return result


def _sweep(graph: Graph, keep_errors: bool, may_merge_large: bool) -> tuple[Graph, bool]:
    has_merged_large = False
    replaced: dict[Value, Value] = {}
    producers: dict[Value, Node] = {}
    seen: dict[Hashable, Node] = {}
    constants = ConstantFolder()
    nodes = []
    for node in graph.nodes:
        node = replace_inputs(node, replaced)
        name = node.op.name
        if node.effect is Effect.SYNC:  # a non-blocking copy may have changed memory since
            seen.clear()
        if name == _ATTENTION and node.executor is None:
            node = _simplify_attention(node, producers, constants.known)
        elif name == "prims.check" and constants.known.get(node.args[0]) is True:
            continue
        if node.saves:  # each needs its own backward, as in eager; the autograd pass merges their forwards
            producers.update(dict.fromkeys(node.outputs, node))
        elif node.executor is None and not node.has_effect and node.op in traits.mergeable:
            result = _apply_identity(node, producers)
            if isinstance(result, Value):
                replaced[node.output] = result
                continue
            node = result or node
            earlier = seen.setdefault((node.op.name, argument_key(node.args)), node)
            if earlier is not node and [out.type for out in earlier.outputs] == [out.type for out in node.outputs]:
                takes_memory = not node.aliases and any(map(is_large, node.outputs))
                if may_merge_large or not takes_memory:
                    has_merged_large |= takes_memory
                    replaced.update(zip(node.outputs, earlier.outputs, strict=True))
                    continue
            producers.update(dict.fromkeys(node.outputs, node))
            constants.fold(node)
        nodes.append(node)
    graph = evolve(graph, nodes=tuple(nodes), outputs=tuple([replaced.get(value, value) for value in graph.outputs]))

    def raises(node: Node) -> bool:
        is_folded = node.outputs and node.outputs[0] in constants.known
        return not is_folded and may_raise(node, graph.assumptions)

    return constants.embed(eliminate_dead_code(graph, raises if keep_errors else None)), has_merged_large


def without_gradients(graph: Graph) -> Graph:
    """Clear every `requires_grad` if no gradient can leave the graph, which then runs with grad mode off."""
    return graph if tracks_gradients(graph) else _clear_requires_grad(graph)


def _clear_requires_grad(graph: Graph) -> Graph:
    plain = {
        value: Value(value.name, evolve(value.tensor, requires_grad=False))
        for value in (*graph.inputs, *(output for node in graph.nodes for output in node.outputs))
        if value.requires_grad
    }
    if not plain:
        return graph
    graph = map_nested(graph, _clear_requires_grad, WriteBackRegion)

    def retyped(values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple([plain.get(value, value) for value in values])

    nodes = [replace_inputs(evolve(n, op=aten.detach.default) if n.op == leaf else n, plain) for n in graph.nodes]
    nodes = [
        node if plain.keys().isdisjoint(node.outputs) else evolve(node, outputs=retyped(node.outputs)) for node in nodes
    ]
    return evolve(graph, inputs=retyped(graph.inputs), nodes=tuple(nodes), outputs=retyped(graph.outputs))


# Identities. Each holds bit for bit, for NaN, infinity and signed zero too.


def _apply_identity(node: Node, producers: Producers) -> Value | Node | None:
    """An earlier value that equals the node's output, or a cheaper node that defines it."""
    rule = _identity_for(node.op) if isinstance(node.op, Op) else None
    if rule is None or len(node.outputs) != 1 or type(node.args[0]) is not Value or not node.args[0].is_tensor:
        return None
    result = rule(node, producers)
    return None if isinstance(result, Value) and not _can_stand_for(result, node.output) else result


def _can_stand_for(value: Value, output: Value) -> bool:
    """Whether the types agree. Strides count, since the program may have changed the layout for speed."""
    have, want = value.tensor, output.tensor
    same = (have.dtype, have.shape, have.device) == (want.dtype, want.shape, want.device)
    return same and have.requires_grad == want.requires_grad and have.has_strides(want.strides)


def _operand(node: Node, producers: Producers) -> Value:
    return node.args[0]  # type: ignore[no-any-return]


def _producer_with(node: Node, producers: Producers, trait: traits.Trait) -> Node | None:
    producer = producers.get(node.args[0])
    return producer if producer is not None and producer.op in trait else None


def _reshape(node: Node, producers: Producers) -> Value | Node | None:
    x, output = node.args[0], node.output
    producer = _producer_with(node, producers, traits.reshapes)
    if producer is None or not producer.aliases or not producer.args[0].dtype == x.dtype == output.dtype:
        return _operand(node, producers)
    if _can_stand_for(producer.args[0], output):
        return _operand(producer, producers)
    return Node(prims.reshape, (producer.args[0], output.shape), node.outputs, node.source, aliases=(0,))


def _permute(node: Node, producers: Producers) -> Value | None:
    producer = _producer_with(node, producers, traits.permutes)
    if producer is None or not _can_stand_for(producer.args[0], node.output):
        return None
    axes = list(range(node.output.ndim))
    for op, args, *_ in paths_of(producer)[0] + paths_of(node)[0]:
        if op != prims.permute:
            return None
        axes = [axes[axis] for axis in args[0]]
    return _operand(producer, producers) if axes == sorted(axes) else None


def _cast(node: Node, producers: Producers) -> Value:
    producer = _producer_with(node, producers, traits.casts)
    # Gradients from other readers of the wide value are summed before they are rounded.
    is_from_wider = node.args[0].dtype in _WIDER.get(node.output.dtype, ())
    if producer is not None and is_from_wider and not node.output.requires_grad:
        return _operand(producer, producers)
    return _operand(node, producers)


def _neutral(number: int, floats: bool = True) -> Identity:
    def rule(node: Node, producers: Producers) -> Value | None:
        x, operand, *options = node.args
        if type(operand) not in (int, float) or repr(float(operand)) != repr(float(number)) or x.dtype.is_complex:
            return None
        plain = all(option is None or (type(option) is int and option == 1) for option in options)
        return x if plain and (floats or not x.dtype.is_floating_point) else None

    return rule


def _whole_update(node: Node, producers: Producers) -> Value | None:
    root, value, path = node.args
    return None if path or root.requires_grad else value


@functools.cache
def _identity_for(op: Op) -> Identity | None:
    return next((rule for trait, rule in _BY_TRAIT.items() if op in trait), _BY_PACKET.get(op.packet))


_BY_TRAIT: dict[traits.Trait, Identity] = {
    **dict.fromkeys((traits.keeps_elements, traits.slices, traits.broadcasts), _operand),
    traits.reshapes: _reshape,
    traits.permutes: _permute,
    traits.casts: _cast,
}
_BY_PACKET: dict[str, Identity] = {
    **dict.fromkeys(("aten.mul", "aten.div", "aten.pow", "prims.mul", "prims.div", "prims.pow"), _neutral(1)),
    **dict.fromkeys(("aten.sub", "prims.sub"), _neutral(0)),
    **dict.fromkeys(("aten.add", "prims.add"), _neutral(0, floats=False)),  # -0.0 + 0 is +0.0
    "memory.update": _whole_update,
}


# Attention.


def _simplify_attention(node: Node, producers: Producers, known: Mapping[Value, Any]) -> Node:
    """Drop a constant mask that hides nothing, and pass grouped keys and values without repeating their heads."""
    query, key, value, mask, dropout, causal, scale, grouped = node.args
    on_cpu = query.device.type == "cpu"
    if not on_cpu and (dropout != 0 or restricts_attention()):
        return node  # other arguments may need another kernel, which draws other numbers or is turned off
    # A triangular mask stays: it lets a NaN among the later keys through, where `is_causal` would not.
    if mask in known and causal is False and _hides_nothing(known[mask]):
        mask = None
    # On a GPU only the flash kernels take groups; the others would leave the work to the slowest one.
    if query.ndim == 4 and (on_cpu or (mask is None and query.dtype.itemsize == 2)):
        keys, values = _unrepeated(key, producers), _unrepeated(value, producers)
        if keys and values and keys.shape[1] == values.shape[1] and key.shape[1] == value.shape[1] == query.shape[1]:
            key, value, grouped = keys, values, True
    return evolve(node, args=(query, key, value, mask, dropout, causal, scale, grouped))


def _hides_nothing(mask: torch.Tensor) -> bool:
    for axis, stride in enumerate(mask.stride()[:-2]):
        if stride == 0:
            mask = mask.narrow(axis, 0, min(1, mask.shape[axis]))
    return bool((mask if mask.dtype is torch.bool else mask == 0).all())


def _unrepeated(heads: Value, producers: Producers) -> Value | None:
    """The tensor that this one was made from by repeating each head, if there is one."""
    node = producers.get(heads)
    if node is None or heads.ndim != 4:
        return None
    if node.op.name == "aten.repeat_interleave.self_int" and node.args[2] in (1, -3):
        return node.args[0]  # type: ignore[no-any-return]
    chain = []
    for trait in (traits.reshapes, traits.broadcasts, traits.reshapes):
        if node is None or node.op not in trait or node.args[0].dtype != heads.dtype:
            return None
        chain.append(node.args[0])
        node = producers.get(node.args[0])
    repeated, spaced, source = chain
    if source.ndim != 4 or repeated.ndim != 5:
        return None
    (batch, groups, *rest), copies = source.shape, repeated.shape[2]
    expected = (batch, groups, 1, *rest), (batch, groups, copies, *rest), (batch, groups * copies, *rest)
    return source if (spaced.shape, repeated.shape, heads.shape) == expected else None
