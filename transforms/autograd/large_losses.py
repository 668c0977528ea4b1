"""Computing a large loss and its gradients a block of rows at a time, for a backward that comes after the call.

Backward would have to compute the logits again. To spare that product, forward *guesses* the gradients: it computes
them while it has each block, for a seed of 1, and backward multiplies them by the real seed. The guess is wrong only if
an exposed tensor has been written to meanwhile, so backward compares each with a private copy.
"""

from collections.abc import Callable, Collection

import torch
from attrs import evolve

from sferic.ir.builder import Builder, as_computed
from sferic.ir.facts import assuming, known_at_least
from sferic.ir.graph import Effect, Graph, Node, producers
from sferic.ir.ops.autograd import reread
from sferic.ir.ops.terms import filled, term
from sferic.ir.regions import GuessRegion
from sferic.ir.rewriting import eliminate_dead_code, extract, inline, replace_inputs
from sferic.ir.saves import ExposedTensor
from sferic.ir.types import size_hint
from sferic.ir.values import Value, values_in
from sferic.transforms import Claims
from sferic.transforms.autograd.joint import JointGraph, can_recompute, is_light
from sferic.transforms.autograd.replay import GraphCopier
from sferic.transforms.logits.heads import ROWS_AT, Head, candidates, follow_head, renaming
from sferic.transforms.logits.loops import in_loops


def block_joint_logits(joint: JointGraph, claims: Claims, value_of: Callable[[ExposedTensor], Value]) -> JointGraph:
    """The nodes on the whole logits stay, for the replays. `value_of` gives an exposed tensor in the lowered graph."""
    for logits in candidates(joint.graph):
        kept = [
            *joint.forward_outputs,
            *(grad for piece in joint.pieces.values() for grad in values_in(piece.gradients)),
        ]
        head = follow_head(joint.graph, logits, kept, claims)
        if head is None or _is_smaller_than_weight(head):
            continue
        late = _made_from(head.graph, head.graph.inputs[len(joint.forward_inputs) :])
        originals = {
            value: joint.returned.get(value_of(exposed), value_of(exposed))
            for value, exposed in joint.exposed.items()
            if not exposed.is_written
        }
        guessed = _with_guesses(head, kept, late, originals)
        guessing = guessed and follow_head(guessed, logits, kept, claims)
        looped = (guessing and in_loops(guessing, 1)) or in_loops(head, 2, late)
        joint = evolve(joint, graph=eliminate_dead_code(looped)) if looped else joint
    return joint


def _is_smaller_than_weight(head: Head) -> bool:
    """Then the logits are cheaper to save than the copy of the weight that backward needs in their place."""
    return known_at_least(head.product.args[ROWS_AT[head.product.op.name]].shape[-1], head.rows)


def _made_from(graph: Graph, values: Collection[Value]) -> set[Value]:
    """The values, and all that only backward can have for depending on them or on a `reread`."""
    found = set(values)
    for node in graph.nodes:
        if node.op == reread or not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def _with_guesses(head: Head, kept: Collection[Value], late: set[Value], originals: dict[Value, Value]) -> Graph | None:
    """The graph with a `GuessRegion` in place of backward's exits. None unless they scale with a single number."""
    graph, made_by = head.graph, producers(head.graph)
    exits = {node.output for node in head.exits} & late
    needed = _behind(kept, made_by, lambda value: value not in exits)
    gradients = [node.output for node in head.exits if node.output in exits & needed]
    logits = head.product.output

    def is_recomputed(value: Value) -> bool:
        if value in late or value in head.forms:
            return True
        is_large = value.is_tensor and 2 * size_hint(value.tensor.numel) >= size_hint(logits.tensor.numel)
        return is_large and is_light(made_by[value]) and value not in head.product.inputs

    behind = _behind(gradients, made_by, is_recomputed)
    inside = {value for value in behind if value in made_by and is_recomputed(value)}
    nodes = [node for node in graph.nodes if not inside.isdisjoint(node.outputs)]
    seeds = [value for value in behind & late if value not in made_by and value not in originals]
    if len(seeds) != 1 or seeds[0].tensor.numel != 1 or not _made_from(graph, seeds).issuperset(gradients):
        return None
    # A float16 gradient underflows unless it is scaled before it is rounded.
    if not all(map(can_recompute, nodes)) or any(value.dtype is torch.float16 for value in inside):
        return None
    last = max(at for at, node in enumerate(graph.nodes) if not set(gradients).isdisjoint(node.outputs))
    with Builder.like(graph) as builder, assuming(graph.assumptions):
        one = filled(seeds[0], 1)
        nodes = [builder.nodes.pop(), *(replace_inputs(node, {seeds[0]: one}) for node in nodes)]
        before, waiting, pending = [], [], set(gradients)
        for node in graph.nodes[: last + 1]:
            if pending.isdisjoint(node.inputs + node.outputs) and not (exits - pending).intersection(node.outputs):
                before.append(node)
            elif set(gradients).isdisjoint(node.outputs):
                waiting.append(node)
                pending.update(node.outputs)
        builder.nodes += before
        outputs = _guessed(builder, nodes, gradients, late | {one}, originals)
        for output, gradient in zip(outputs, gradients, strict=True):
            scaled = (term(output) * term(seeds[0], output.dtype).reshape(())).into(output.dtype)
            builder.append(renaming(scaled, gradient, made_by[gradient]))
        builder.nodes += [*waiting, *graph.nodes[last + 1 :]]
    return eliminate_dead_code(builder.finish(graph.outputs))


def _guessed(
    builder: Builder, nodes: list[Node], gradients: list[Value], late: set[Value], originals: dict[Value, Value]
) -> tuple[Value, ...]:
    """Emit what `nodes` give as `gradients`, from forward's values. Backward checks those that users can write to."""
    again, args = extract("guess", nodes, gradients)
    backward, given = extract("guess", [node for node in nodes if node.outputs[0] in late], gradients)
    guesses = inline(backward, [originals.get(arg, arg) for arg in given])
    exposed = [arg for arg in again.inputs if arg in originals]
    if not exposed:
        return guesses
    added = [*guesses, *(value for each in exposed for value in (each, originals[each]))]
    copier = GraphCopier("guess")
    for value in (*added, *again.inputs):  # the nodes read the last copy of each
        copier.take(value, as_computed(evolve(value.tensor, requires_grad=False)) if value.is_tensor else None)
    for node in nodes:
        copier.copy(node)
    region = GuessRegion(copier.finish(map(copier.copies.__getitem__, gradients)), len(exposed))
    outputs = tuple(builder.value(guess.type, guess.name) for guess in guesses)
    aliases = tuple(range(len(guesses)))
    # As a check it stays outside CUDA graphs, which can't branch.
    return builder.append(Node(region, (*added, *args), outputs, nodes[-1].source, Effect.CHECK, (), aliases)).outputs


def _behind(values: Collection[Value], made_by: dict[Value, Node], passes: Callable[[Value], bool]) -> set[Value]:
    """The values and what they are computed from, as far as the values for which `passes` is false."""
    found, pending = set(values), list(values)
    while pending:
        value = pending.pop()
        if value in made_by and passes(value):
            pending += (new := set(made_by[value].inputs) - found)
            found |= new
    return found
