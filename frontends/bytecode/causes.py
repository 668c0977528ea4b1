"""Put what a recording has assumed into the user's terms: the value, the line and op that needed it, and what to do."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from attrs import evolve

from sferic.frontends.guards.boundary import spell_condition
from sferic.frontends.guards.paths import AccessPath, describe, with_names
from sferic.frontends.recording.symbols import Symbols
from sferic.ir.facts import Condition
from sferic.ir.graph import Graph, Node, Source, bindings
from sferic.ir.operators import prims
from sferic.ir.sizes import Dim, Size
from sferic.ir.values import Argument, Value

_INFIX = {
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
    "add": "+", "sub": "-", "mul": "*", "div": "/", "truediv": "/", "pow": "**",
}  # fmt: skip
_UNWRITTEN = ("item", "is_nonzero", "_local_scalar_dense", "detach", "float")  # the user needn't have spelled these
_DEEPEST = 4
_LONGEST = 100  # characters of one expression


def places(inputs: Iterable[Value], labels: Iterable[str]) -> list[tuple[str, str]]:
    """Each symbol of these values, with each place that holds it, such as `x.shape[0]`."""
    return [
        (symbol, label + {"value": "", "size": f".shape[{axis}]", "stride": f".stride()[{axis}]"}[part])
        for value, label in zip(inputs, labels, strict=True)
        for symbol, _, part, axis in bindings([value], set())
    ]


def explain_recording(
    graph: Graph, symbols: Symbols, paths: Sequence[AccessPath]
) -> tuple[Graph, dict[str | Condition, str]]:
    """The graph with its checks in the user's terms, and a cause for each check, condition and fixed size or number."""
    labels = list(map(describe, paths)) if symbols.causes or any(map(_is_check, graph.nodes)) else None
    if labels is None:
        return graph, {}
    causes: dict[str | Condition, str] = {}
    fixed: dict[str, str] = {}
    for fact, where, op in symbols.causes:
        text = _cause(where, op, fact.relation == "==")
        causes.setdefault(Condition(symbols.current(fact.size), fact.relation), text)
        if fact.relation == "==" and isinstance(fact.size, Size):
            fixed |= dict.fromkeys(fact.size.symbols & symbols.replacements.keys(), text)
    causes |= {place: fixed[symbol] for symbol, place in places(symbols.builder.inputs, labels) if symbol in fixed}
    for node in symbols.builder.nodes if fixed else ():  # the program checks an untyped op's result against its type
        for symbol, *_ in bindings(node.outputs, set()):
            if symbol in fixed and symbol in symbols.computed:
                causes.setdefault(str(node.op), fixed[symbol])
    speller, facts = _Speller(graph, labels), {str(fact): fact for fact in graph.assumptions}

    def reword(check: Node) -> Node:
        condition, message = check.args
        if fact := facts.get(str(message)):
            text, cause = spell_condition(fact, speller.names_in(fact.size)), causes.get(fact)
        else:
            op, needs, _ = str(message).partition(" needs ")
            text, cause = speller.spell(condition), None
            if needs or str(message).startswith("a number is"):
                cause = _cause(check.source, op if needs else None, True)
        causes.setdefault(text, cause or _cause(check.source, None, False))
        return evolve(check, args=(condition, text))

    return evolve(graph, nodes=tuple(reword(node) if _is_check(node) else node for node in graph.nodes)), causes


def _is_check(node: Node) -> bool:
    return bool(node.op == prims.check)


def _cause(where: Source | None, op: str | None, fixes: bool) -> str:
    user = f"{op} at {where}" if op and where else op or f"The code at {where or 'an unknown line'}"
    if fixes:
        culprit = "call that op" if op else "move that line"
        return f"{user} needs it fixed. Pad or round it to a few values, or {culprit} outside the compiled function"
    remedy = "" if op else ": if there are many, use `torch.where` in place of the branch"
    return f"{user} depends on this. Each outcome is traced once{remedy}"


class _Speller:
    """Writes a value of a graph as the Python that computes it, down to the user's variables."""

    def __init__(self, graph: Graph, labels: Sequence[str]) -> None:
        self.labels = {value.name: label for value, label in zip(graph.inputs, labels, strict=True)}
        self.producers = {output.name: node for node in graph.nodes for output in node.outputs}
        bound: set[str] = set()
        groups = (graph.inputs, *(node.outputs for node in graph.nodes))
        self.holders = {binding.symbol: binding.value for values in groups for binding in bindings(values, bound)}

    def names_in(self, size: Dim, depth: int = _DEEPEST) -> dict[str, str]:
        holders = [self.holders[name] for name in (size.symbols if isinstance(size, Size) else ())]
        return dict(places(holders, [self._operand(holder, depth) for holder in holders]))

    def spell(self, argument: Argument, depth: int = _DEEPEST) -> str:
        if isinstance(argument, Size):
            return with_names(argument, self.names_in(argument, depth))
        if not isinstance(argument, Value):
            return "..." if isinstance(argument, tuple) else repr(argument)
        node = self.producers.get(argument.name)
        if node is None:
            return self.labels[argument.name]
        name = node.op.name.split(".")[1]
        if not depth or not node.args or not argument.name.startswith(name.strip("_")):
            return argument.name
        if name in _UNWRITTEN:
            return self.spell(node.args[0], depth)
        if name == "not_":
            return f"not {self._operand(node.args[0], depth)}"
        if name in _INFIX:
            return f" {_INFIX[name]} ".join(self._operand(operand, depth - 1) for operand in node.args[:2])
        return f"{name}({self.spell(node.args[0], depth - 1)})"

    def _operand(self, argument: Argument, depth: int) -> str:
        text = self.spell(argument, depth)
        if len(text) > _LONGEST:
            return argument.name if isinstance(argument, Value) else "..."
        outermost = text.partition("(")[0] + text.rpartition(")")[2]
        return f"({text})" if " " in outermost else text
