"""Marking the reads of a tensor that users also hold, so that its gradient passes where they can see it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from attrs import evolve

from sferic.ir.autograd import leaf, observe, watch
from sferic.ir.builder import Builder
from sferic.ir.errors import SfericError
from sferic.ir.graph import Graph, Node
from sferic.ir.inference import as_output
from sferic.ir.operators import aten
from sferic.ir.ops.memory import unversioned
from sferic.ir.rewriting import replace_inputs
from sferic.ir.values import Value, values_in
from sferic.transforms.autograd.views import bases_of

_DETACHING = (aten.detach.default, unversioned)


def watch_outputs(graph: Graph) -> Graph:
    """Make the nodes that read an output, or a tensor with a gradient hook, read it through `autograd.watch`.

    This runs on the captured graph, where one tensor is still one value. Later passes merge values, and part an
    output from the views that it was made by.
    """
    if not any(output.requires_grad for node in graph.nodes for output in node.outputs):
        return graph
    roots = bases_of(graph.nodes)
    writes: dict[Value, list[int]] = {}
    tracked: dict[Value, int] = {}  # the last write that gives a new history, even where a type says that there is none
    for position, node in enumerate(graph.nodes):
        for value in values_in(node.args[at] for at in node.writes):
            writes.setdefault(roots.get(value, value), []).append(position)
            if any(other.requires_grad for other in node.inputs):
                tracked[roots.get(value, value)] = position

    def span(value: Value, position: int) -> range:
        """The positions around this one between which the tensor isn't written to."""
        written = writes.get(roots.get(value, value), [])
        after = min((at for at in written if at > position), default=len(graph.nodes))
        return range(max((at + 1 for at in written if at < position), default=0), after)

    def final_spans(value: Value) -> list[range]:
        """Those in which it has its last history. A write with grad mode off changes only that of a view."""
        if value in roots:
            return [span(value, len(graph.nodes))]
        last = tracked.get(value, -1)
        cuts = [last, *(at for at in dict.fromkeys(writes.get(value, ())) if at > last), len(graph.nodes)]
        return [range(before + 1, after) for before, after in itertools.pairwise(cuts) if before + 1 < after]

    # An observation of a tensor's final state is that tensor. One of an earlier state is a copy.
    observed: dict[Value, Value] = {}
    states: dict[tuple[Value, range], Value] = {}
    for position, node in enumerate(graph.nodes):
        if node.op == leaf:
            is_written = node.output in writes or span(node.args[0], position).stop < len(graph.nodes)
            if is_written or any(roots.get(output, output) == node.output for output in graph.outputs):
                raise SfericError(f"a tensor that is made to require grad at {node.source} is written to or kept")
        elif node.op == observe:
            value, during = node.args[0], span(node.args[0], position)
            if during in final_spans(value):
                states.update(((value, each), value) for each in final_spans(value))
            observed[node.output] = states.setdefault((value, during), node.output)
    outputs = tuple(observed.get(output, output) for output in graph.outputs)
    read = {value for node in graph.nodes for value in node.inputs}.difference(graph.inputs)
    finals = _final_inputs(graph)
    for output in graph.outputs:
        if output in read and (output.requires_grad or roots.get(output, output) in tracked):
            states.update(((output, during), output) for during in final_spans(output))
    for value in finals:
        # Any write gives an input that is a view a new history. A weight is none.
        root = roots.get(value, value)
        if root in tracked or (root in writes and root.requires_grad and not root.tensor.static):
            during = span(value, len(graph.nodes))
            if any(value in node.inputs for node in graph.nodes[during.start :]):
                states.setdefault((value, during), value)
    return _reroute(evolve(graph, outputs=outputs), states, roots, finals) if states else graph


def _final_inputs(graph: Graph) -> dict[Value, int]:
    """The position of each input, by the value that stands for it after the in-place ops on it."""
    finals = {value: position for position, value in enumerate(graph.inputs)}
    for node in graph.nodes:
        for output, at in zip(node.outputs, node.aliases if node.writes else (), strict=False):
            if at is not None and type(node.args[at]) is Value and node.args[at] in finals:
                finals[output] = finals.pop(node.args[at])
    return finals


def _reroute(
    graph: Graph, states: dict[tuple[Value, range], Value], roots: dict[Value, Value], inputs: dict[Value, int]
) -> Graph:
    """`states` gives the output that stands for a value during a span of positions."""
    defined_at = {output: position for position, node in enumerate(graph.nodes) for output in node.outputs}
    output_at = {value: ~position for value, position in inputs.items()}
    output_at.update((output, position) for position, output in enumerate(graph.outputs))
    starting: dict[int, list[tuple[Value, Value]]] = {}
    ending: dict[int, list[tuple[Value, Value]]] = {}
    for (value, during), output in states.items():
        start = max(during.start, defined_at.get(value, -1) + 1)
        if start < during.stop or output != value:
            starting.setdefault(start, []).append((value, output))
            ending.setdefault(during.stop, []).append((value, output))
    read_as: dict[Value, Value] = {}

    def ancestry(value: Value) -> Iterator[tuple[Node, Value]]:
        """The views and in-place ops that lead to a value, the last first, each with the tensor that it takes."""
        while value in roots:
            node = graph.nodes[defined_at[value]]
            value = node.args[node.aliases[node.outputs.index(value)] or 0]
            yield node, value

    def follow(view: Value) -> None:
        """A view that is older than a write has its history from the tensor as that is now."""
        way: list[tuple[Node, Value]] = []
        step = view
        for node, source in ancestry(view):
            if node.effect or node.op in _DETACHING or "as_strided" in node.op.name:
                return
            way += [] if node.writes else [(node, step)]
            step = source
            if source in read_as:
                break
        else:
            return
        watched = read_as[step]
        for node, step in reversed(way):
            outputs = tuple(builder.value(as_output(out.type, True), out.name) for out in node.outputs)
            builder.append(evolve(node, args=(watched, *node.args[1:]), outputs=outputs))
            watched = outputs[node.outputs.index(step)]
        read_as[view] = watched

    with Builder.like(graph) as builder:
        for position, node in enumerate(graph.nodes):
            builder.source = node.source
            for value, output in starting.get(position, ()):
                if output != value:
                    builder.append(Node(aten.clone.default, (value, None), (output,), node.source))
                watched = builder.value(evolve(value.tensor, requires_grad=True, static=False), value.name)
                builder.append(Node(watch, (value, output_at[output]), (watched,), node.source))
                earlier = itertools.takewhile(lambda step: bool(step[0].writes), ancestry(value))
                read_as.update(dict.fromkeys([value, *(source for _, source in earlier)], watched))
            for value, output in ending.get(position, ()):
                if output != value:  # what is written now builds on the watched state
                    aten.copy_(value, read_as[value])
            if position in ending:  # views made of that state are out of date
                stale = {roots.get(value, value) for value, _ in ending[position]}
                read_as = {old: new for old, new in read_as.items() if roots.get(old, old) not in stale}
            for value in node.inputs if read_as else ():
                if value not in read_as:
                    follow(value)
            if node.op != observe:
                _read(node, read_as, builder)
    return builder.finish(graph.outputs)


def _read(node: Node, read_as: dict[Value, Value], builder: Builder) -> None:
    is_view = not node.has_effect and any(at is not None and node.args[at] in read_as for at in node.aliases)
    if read_as.keys().isdisjoint(node.inputs) or "as_strided" in node.op.name:
        builder.append(node)
    elif is_view:  # it may be an output itself, and must then still share its base's memory
        builder.append(node)
        _twin(node, read_as, builder)
    else:
        builder.append(replace_inputs(node, read_as))


def _twin(view: Node, read_as: dict[Value, Value], builder: Builder) -> None:
    twins = tuple(builder.value(output.type, output.name) for output in view.outputs)
    builder.append(evolve(replace_inputs(view, read_as), outputs=twins))
    read_as.update(zip(view.outputs, twins, strict=True))
