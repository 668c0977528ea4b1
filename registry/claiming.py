"""Claiming: giving each node to the first executor in the list that takes it, whole or decomposed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence, Set

from attrs import evolve, frozen

from sferic.ir.builder import Builder
from sferic.ir.definitions import Rule
from sferic.ir.graph import Effect, Graph, Node
from sferic.ir.inference import is_untyped
from sferic.ir.operators import active_builder
from sferic.ir.patterns import Match, Pattern
from sferic.ir.raising import may_raise
from sferic.ir.regions import AutogradRegion, BlocksRegion, CudaGraphRegion, PatternRegion, Region
from sferic.ir.rewriting import Pass, eliminate_dead_code, expand, inline, map_nested, replace_inputs, rewrite, wrap
from sferic.ir.sizes import Size
from sferic.ir.types import ObjectType, ScalarType, Type
from sferic.ir.values import Argument, Value, argument_key, map_values
from sferic.registry.executor import Claim, Executor, blaming

_DEEPEST_DECOMPOSITION = 16


@frozen
class Decision:
    """Which executor takes the nodes with one op and types, and why the executors before it declined."""

    op: str
    executor: Executor
    refusals: tuple[tuple[str, str], ...]  # each executor's name, with its reason
    decomposition: Graph | None = None


class Claimer:
    """The `Claims` of one compilation. A model's layers repeat, so nodes with equal op and types share one decision."""

    def __init__(self, executors: Sequence[Executor], decisions: dict[Hashable, Decision] | None = None) -> None:
        self.executors = tuple(executors)
        self.decisions = {} if decisions is None else decisions

    def claim(self, graph: Graph) -> Graph:
        """Set every node's executor, and let each executor fuse its own."""
        graph = self._enter_regions(graph, Claimer.claim)
        if all(node.executor or isinstance(node.op, Region) for node in graph.nodes):
            return graph
        graph = self.match_patterns(graph)
        for executor in self.executors:
            with blaming(executor, "preparing the graph"):
                graph = _require_graph(executor.prepare(graph))
            if not executor.fuses and executor is not self.executors[-1]:
                graph = self._reserve(graph, executor.name)
        return self._offer(_drop_unused(rewrite(graph, self._assign)), lambda each: each.fuse, "fusing")

    def freeze(self, graph: Graph, constants: Set[Value]) -> Graph:
        """Tell each executor which values stay the same between calls."""
        return self._offer(graph, lambda each: functools.partial(each.freeze, constants=constants), "freezing")

    def finish(self, graph: Graph) -> Graph:
        """Let each executor make its last rewrites."""
        return self._offer(self._enter_regions(graph, Claimer.finish), lambda each: each.finish, "finishing the graph")

    def arrange(self, graph: Graph) -> Graph:
        """Let each executor choose strides, if the graph is to be differentiated."""
        for executor in self.executors if any(value.requires_grad for value in graph.inputs) else ():
            with blaming(executor, "arranging the graph"):
                graph = _require_graph(executor.arrange(graph))
        return graph

    def training_form(self, node: Node) -> Rule | None:
        """The first form that an executor has for the node."""
        for executor in self.executors:
            with blaming(executor, f"giving the training form of {node.op}"):
                if rule := executor.training_form(node):
                    return rule
        return None

    def gradient(self, node: Node) -> Rule | None:
        """The gradient rule of the executor that will take the node, if it brings one."""
        for executor in self.executors:
            with blaming(executor, f"giving the gradient of {node.op}"):
                rule = executor.gradient(node)
            if rule is not None and self.claimant(node) == executor.name:
                return rule
        return None

    def claimant(self, node: Node) -> str | None:
        """The name of the executor that has taken the node, or will."""
        return node.executor or (None if isinstance(node.op, Region) else self._decide(node).executor.name)

    def decomposes(self, node: Node) -> bool:
        """Whether the node's executor will take it in parts."""
        return not (node.executor or isinstance(node.op, Region)) and self._decide(node).decomposition is not None

    def match_patterns(self, graph: Graph, with_gradient: bool = False) -> Graph:
        """Wrap the matches of executors' patterns, or only of those with a gradient rule, in claimed regions."""
        for rank, executor in enumerate(self.executors):
            higher = {other.name for other in self.executors[:rank]}
            for number, claim in enumerate(executor.registered):
                if isinstance(claim.target, Pattern) and (claim.gradient or not with_gradient):
                    with blaming(executor, f"matching the pattern of {claim.name}"):
                        matches = list(self._matches(graph, claim, higher))
                    graph = _wrap_matches(graph, matches, executor.name, number)
        return graph

    def _reserve(self, graph: Graph, name: str) -> Graph:
        """Mark an executor's nodes now, so that lower executors leave them alone as they prepare."""
        nodes = (evolve(node, executor=name) if self.claimant(node) == name else node for node in graph.nodes)
        return evolve(graph, nodes=tuple(nodes))

    def _offer(self, graph: Graph, rewriting: Callable[[Executor], Pass], doing: str) -> Graph:
        """Let each executor that has claimed a node rewrite the graph."""
        for executor in self.executors:
            if any(node.executor == executor.name for node in graph.nodes):
                with blaming(executor, doing):
                    graph = _require_graph(rewriting(executor)(graph))
        return graph

    def _enter_regions(self, graph: Graph, step: Callable[[Claimer, Graph], Graph]) -> Graph:
        graph = map_nested(graph, lambda inner: step(self, inner), AutogradRegion, BlocksRegion)
        return map_nested(graph, lambda inner: step(self._capture_safe, inner), CudaGraphRegion)

    @functools.cached_property
    def _capture_safe(self) -> Claimer:
        return Claimer([executor for executor in self.executors if executor.capture_safe], self.decisions)

    def _matches(self, graph: Graph, claim: Claim, higher: set[str]) -> Iterator[Match]:
        assert isinstance(claim.target, Pattern)
        for match in claim.target.find(graph):
            if claim.accepts(match.args) and self.claimant(graph.nodes[match.positions[-1]]) not in higher:
                yield match

    def _assign(self, node: Node) -> tuple[Value, ...] | None:
        if node.executor or isinstance(node.op, Region):
            return None
        decision = self._decide(node)
        name = decision.executor.name
        if decision.decomposition is not None:
            return inline(decision.decomposition, list(dict.fromkeys(node.inputs)), name)
        claimed = Node(node.op, node.args, node.outputs, node.source, node.effect, node.writes, node.aliases, name)
        return active_builder().append(claimed).outputs

    def _decide(self, node: Node) -> Decision:
        numbers = {value: (at, value.type) for at, value in enumerate(dict.fromkeys(node.inputs))}
        args = argument_key(map_values(node.args, numbers.__getitem__))
        key = (node.op, args, tuple(output.type for output in node.outputs), node.writes, len(self.executors))
        if key not in self.decisions:
            self.decisions[key] = self._ask_in_order(node)
        return self.decisions[key]

    def _ask_in_order(self, node: Node) -> Decision:
        refusals: list[tuple[str, str]] = []
        for executor in self.executors:
            with blaming(executor, f"claiming {node.op}"):
                cannot_allocate = executor.fuses and node.op.name.startswith("aten.") and is_untyped(node)
                reason = "no rule gives the sizes of its results" if cannot_allocate else executor.declines(node)
                if reason is None:
                    return Decision(str(node.op), executor, tuple(refusals))
                if not isinstance(reason, str):
                    raise TypeError(f"`declines` returned a {type(reason).__name__}, not a reason or None")
                # A custom op is assumed to be random, but its decomposition says what it really does.
                may_decompose = executor.fuses and node.effect <= Effect.RANDOM
                outcome = _decompose_for(executor, node, reason) if may_decompose else reason
            if isinstance(outcome, Graph):
                return Decision(str(node.op), executor, tuple(refusals), outcome)
            refusals.append((executor.name, outcome))
        raise AssertionError("the torch executor takes every node")


def _decompose_for(executor: Executor, node: Node, reason: str) -> Graph | str:
    """The node as a graph of ops that the executor takes, or else why there is none."""
    builder = Builder()
    builder.inputs = list(dict.fromkeys(node.inputs))
    builder.reserve(builder.inputs)

    def lower(whole: Node, reason: str, depth: int) -> tuple[Value, ...] | str:
        start = len(builder.nodes)
        results = expand(whole) if depth < _DEEPEST_DECOMPOSITION else None
        if results is None:
            return f"{whole.op}, a part of it: {reason}" if depth else reason
        parts, builder.nodes[start:] = builder.nodes[start:], []
        replaced: dict[Value, Value] = {}
        for part in parts:
            part = replace_inputs(part, replaced)
            if not any(output.is_tensor for output in part.outputs):
                builder.append(evolve(part, executor="torch"))  # arithmetic on Python numbers
            elif (refusal := executor.declines(part)) is None:
                builder.append(part)
            elif isinstance(outcome := lower(part, refusal, depth + 1), str):
                return outcome
            else:
                replaced.update(zip(part.outputs, outcome, strict=True))
        return map_values(results, lambda value: replaced.get(value, value))

    with builder:
        outcome = lower(node, reason, 0)
    if isinstance(outcome, str):
        return outcome
    return builder.finish(outcome) if all(isinstance(value, Value) for value in outcome) else reason


def _drop_unused(graph: Graph) -> Graph:
    """Clean up after decompositions, which compute all of an op's outputs and may leave an argument unread."""
    graph = eliminate_dead_code(graph, functools.partial(may_raise, assumptions=graph.assumptions))
    # A primitive that stays only because it may raise goes to torch: a fused kernel would never compute it.
    nodes = (evolve(n, executor="torch") if n.effect and n.op.name.startswith("prims.") else n for n in graph.nodes)
    return evolve(graph, nodes=tuple(nodes))


def _wrap_matches(graph: Graph, matches: Sequence[Match], executor: str, claim: int) -> Graph:
    """Each region takes the pattern's arguments first, in the pattern's order."""
    nodes: dict[int, Node] = dict(enumerate(graph.nodes))
    for match in matches:
        members = [nodes.pop(position) for position in match.positions]
        outputs, count = members[-1].outputs, len(match.args)
        node = wrap(PatternRegion, members, outputs, graph.assumptions, executor, claim=claim, parameters=count)
        assert isinstance(node.op, Region)
        inner = node.op.graph
        names = Builder.like(inner)
        leading = [
            arg if isinstance(arg, Value) and arg not in match.args[:at] else names.value(_type_of(arg), "unused")
            for at, arg in enumerate(match.args)
        ]
        rest = [(value, arg) for value, arg in zip(inner.inputs, node.args, strict=True) if value not in leading]
        region = evolve(node.op, graph=evolve(inner, inputs=(*leading, *(value for value, _ in rest))))
        nodes[match.positions[-1]] = evolve(node, op=region, args=(*match.args, *(arg for _, arg in rest)), aliases=())
    return evolve(graph, nodes=tuple(nodes[position] for position in sorted(nodes))) if matches else graph


def _type_of(argument: Argument) -> Type:
    if isinstance(argument, Value):
        return argument.type
    return ScalarType(int, argument) if isinstance(argument, Size) else ObjectType()


def _require_graph(result: object) -> Graph:
    if not isinstance(result, Graph):
        raise TypeError(f"it returned a {type(result).__name__}, not a Graph")
    return result
