"""What an autograd region takes over from a functional graph's tail, and what it must know of the rest."""

from __future__ import annotations

from typing import NamedTuple

from attrs import evolve

from sferic.ir import traits
from sferic.ir.autograd.markers import rebase, watch
from sferic.ir.autograd.pieces import needed_nodes
from sferic.ir.builder import Builder
from sferic.ir.graph import Graph, Node
from sferic.ir.inference import as_output
from sferic.ir.operators import aten, prims
from sferic.ir.ops.memory import unversioned
from sferic.ir.rewriting import replace_inputs
from sferic.ir.storage import storages
from sferic.ir.values import Value
from sferic.transforms.autograd.rules import unchecked


class WriteBack(NamedTuple):
    """How the tail writes to an input, after the region has run."""

    is_counted: bool = False  # its version advances
    is_tracked: bool = False  # it gets the call in its history, which must then not hold it


def write_backs(tail: Graph) -> dict[Value, WriteBack]:
    roots = storages(tail)
    uncounted = {node.output for node in tail.nodes if node.op == unversioned}
    copies: list[tuple[Value, ...]] = [node.args[:2] for node in tail.nodes if node.writes]
    return {roots.get(old, old): WriteBack(old not in uncounted, new.requires_grad) for old, new in copies}


def take_watched(core: Graph, tail: Graph) -> tuple[Graph, Graph]:
    """Move into the core what makes the tensors that its gradient must pass through. Also gives what is left."""
    watches = [node for node in core.nodes if node.op == watch]
    if not watches:
        return core, tail
    roots, counted = storages(tail), {value for value, write in write_backs(tail).items() if write.is_counted}
    targets = {n.output: tail.outputs[n.args[1]] if n.args[1] >= 0 else tail.inputs[~n.args[1]] for n in watches}
    tail, now = _rebasing(core, tail, counted.intersection(roots.get(out, out) for out in targets.values()))
    targets = {value: now.get(out, out) for value, out in targets.items() if now.get(out, out).requires_grad}
    moving = needed_nodes(tail, targets.values())
    moved = [node for at, node in enumerate(tail.nodes) if at in moving]
    outputs = core.outputs + tuple(output for node in moved for output in node.outputs)
    position = {output: at for at, output in enumerate(outputs)}

    def aimed(node: Node) -> Node:
        if targets.get(node.output) in position:
            return evolve(node, args=(node.args[0], position[targets[node.output]]))
        return evolve(node, op=prims.reshape, args=(node.args[0], node.output.shape), aliases=(0,))

    nodes = [aimed(node) if node.op == watch else node for node in core.nodes]
    rest = tuple(node for at, node in enumerate(tail.nodes) if at not in moving)
    return evolve(core, nodes=(*nodes, *moved), outputs=outputs), evolve(tail, nodes=rest)


def _rebasing(core: Graph, tail: Graph, inputs: set[Value]) -> tuple[Graph, dict[Value, Value]]:
    """Part the writes to these inputs in two: what autograd sees, which the region can do, and then the numbers."""
    roots = storages(tail)
    now: dict[Value, Value] = {}
    if not inputs:
        return tail, now
    # The writes come first, so that no view that is watched has a history which is out of date.
    first = needed_nodes(tail, (node.output for node in tail.nodes if node.writes))
    nodes = [node for _, node in sorted(enumerate(tail.nodes), key=lambda pair: pair[0] not in first)]
    with Builder.like(evolve(core, nodes=core.nodes + tail.nodes)) as builder:
        for node in nodes:
            if node.writes and (target := roots.get(node.args[0], node.args[0])) in inputs:
                now[target] = rebase(target, node.args[1])
                aten.copy_.default(unchecked(target), aten.detach(node.args[1]))
                continue
            node = replace_inputs(node, now)
            if any(value in now.values() and value.requires_grad for value in node.inputs) and node.op != unversioned:
                kinds = [as_output(output.type, node.op not in traits.stops_gradient) for output in node.outputs]
                now.update((old, Value(old.name, kind)) for old, kind in zip(node.outputs, kinds, strict=True))
            builder.append(evolve(node, outputs=tuple(now.get(output, output) for output in node.outputs)))
    claimed = tuple(evolve(node, executor="torch") for node in builder.nodes)
    return evolve(tail, nodes=claimed, outputs=tuple(now.get(output, output) for output in tail.outputs)), now
