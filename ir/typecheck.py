"""Holding a graph to the types and assumptions that it states, on which native kernels rely."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator
from typing import Any

from attrs import evolve

from sferic.ir.analysis import binders
from sferic.ir.builder import Builder, normalize
from sferic.ir.definitions import decomposition, type_rule, view_rule
from sferic.ir.errors import IRError, Undecided
from sferic.ir.facts import Condition, assuming, equal
from sferic.ir.graph import Graph, Node, bindings
from sferic.ir.inference import infer_on_meta, out_of_place, writes_of
from sferic.ir.operators import Op, prims, scalar
from sferic.ir.rewriting import expand
from sferic.ir.sizes import Dim, Size, symbol, symbols_of
from sferic.ir.specialize import substitute_arguments, substitute_type
from sferic.ir.text.printer import format_type
from sferic.ir.types import NoneType, ScalarType, TensorType, Type, typical
from sferic.ir.values import Value

_COMPARISONS = {"==": scalar.eq, "!=": scalar.ne, ">=": scalar.ge}


def checking_assumptions(graph: Graph) -> Graph:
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


def wrong_types(graph: Graph, skipped: Collection[Node] = ()) -> Iterator[tuple[Node, str]]:
    """The nodes whose outputs can't have the types that they state, each with the reason."""
    return ((node, str(error)) for node, error in _doubts(graph, skipped) if not isinstance(error, Undecided))


def require_types(graph: Graph, skipped: Collection[Node] = ()) -> Graph:
    for node, reason in wrong_types(graph, skipped):
        raise IRError(f"graph {graph.name} is ill-typed at `{node}`: {reason}")
    return graph


def unproven_type(graph: Graph) -> str | None:
    """Why no kernel may trust this graph, in which only the sizes that depend on data are symbols."""
    doubts = (f"at `{node}`, {error}" for node, error in _doubts(graph, exact=True))
    return next(doubts, None) or (_unproven_view(graph) if any(node.writes for node in graph.nodes) else None)


def _unproven_view(graph: Graph) -> str | None:
    """A write shows through a reshape only at the sizes where that is a view."""
    with assuming(graph.assumptions):
        for node in graph.nodes:
            try:
                if (rule := view_rule.find(node.op)) and rule(*normalize(node.args)) != bool(node.aliases):
                    return f"`{node}` {'copies' if node.aliases else 'is a view'} at these sizes"
            except Undecided:
                return f"whether `{node}` copies depends on data"
    return None


class _Scratch(Builder):
    """Its fresh symbols stand for the sizes that only a run can give."""

    def __init__(self) -> None:
        super().__init__()
        self.unknown: set[str] = set()

    def fresh_symbol(self, letter: str) -> Size:
        name = f"{letter}0{len(self.unknown)}"
        self.unknown.add(name)
        return symbol(name)


def _doubts(graph: Graph, skipped: Collection[Node] = (), exact: bool = False) -> Iterator[tuple[Node, IRError]]:
    bound: set[str] = set()
    bindings(graph.inputs, bound)
    for node in graph.nodes:
        binds = {name for name, *_ in bindings(node.outputs, bound)}
        if not isinstance(node.op, Op) or node in skipped:
            continue
        try:
            with assuming(graph.assumptions):
                _check_node(node, node.op, binds, exact)
        except IRError as error:
            yield node, error


def _check_node(node: Node, op: Op, binds: set[str], exact: bool) -> None:
    if missing := [at for at in writes_of(op) if at not in node.writes and node.args[at] is not None]:
        raise IRError(f"{op} writes to its argument {missing[0]}, so it needs `writes{missing}`")
    for name, value, *_ in bindings(node.outputs, set()):
        if name in binds and name[0] != "n" and not (name[0] == "u" and value.is_tensor):
            raise Undecided(f"nothing checks that {name} lies in its range")
    pure = op if op.is_own else out_of_place(op) or op
    if type_rule.find(pure) is None or not (op.is_own or op.namespace == "aten" or decomposition.find(op)):
        return  # the program checks such an op's results as it runs
    try:
        with _Scratch() as scratch:
            scratch.reserve(node.inputs + node.outputs)
            _check_by_rules(node, pure, binds, scratch, exact)
    except Undecided:
        raise
    except IRError:
        if not _torch_agrees(node, op):
            raise
    except Exception as error:  # rules take their arguments' number and kind on trust
        raise Undecided(f"its arguments don't suit its rules ({error!r})") from None


def _check_by_rules(node: Node, op: Op, binds: set[str], scratch: _Scratch, exact: bool) -> None:
    args = normalize(node.args)
    given: Any = type_rule.find(op)(*args)  # type: ignore[misc]
    if given is NotImplemented:
        raise Undecided("its type rule doesn't cover these arguments")
    kinds = list(given) if isinstance(given, tuple | list) else [given]
    if op is not node.op:  # it writes in place
        _compare(args[0], evolve(kinds[0], dtype=args[0].dtype), binds, scratch.unknown)
        kinds = [args[0].type][: len(node.outputs)]
    if len(kinds) != len(node.outputs):
        raise IRError(f"it gives {len(kinds)} results, not {len(node.outputs)}")
    for value, kind in zip(node.outputs, kinds, strict=True):
        _compare(value, kind, binds, scratch.unknown)
    if not exact:
        return
    is_kernel = op.namespace == "prims" or expand(node) is not None  # primitives refuse what other rules let pass
    for value, kind in zip(node.outputs, kinds, strict=True):
        if is_kernel and value.is_tensor and not node.aliases and kind.is_dense and not value.tensor.is_dense:
            raise Undecided(f"{value} is new memory, but its strides leave gaps or overlap")


def _compare(value: Value, given: Type, binds: set[str], unknown: set[str]) -> None:
    stated = value.type
    if NoneType in (type(stated), type(given)):
        return
    message = f"{value} is said to be {format_type(stated)}, but the op gives {format_type(given)}"
    pairs: list[tuple[Dim, Dim | None]] = []
    if isinstance(stated, TensorType) and isinstance(given, TensorType):
        if (stated.dtype, stated.ndim, stated.device.type) != (given.dtype, given.ndim, given.device.type):
            raise IRError(message)
        pairs += zip(stated.shape, given.shape, strict=True)
    elif isinstance(stated, ScalarType) and isinstance(given, ScalarType):
        pairs += [] if stated.size is None else [(stated.size, given.size)]
    elif type(stated) is not type(given):
        raise IRError(message)
    for size, actual in pairs:
        if actual is None or symbols_of(actual) & unknown:
            if str(size) not in binds:
                raise Undecided(f"a size of {value} depends on data, so it needs a new symbol")
        elif not equal(size, actual):
            raise IRError(message)


def _torch_agrees(node: Node, op: Op) -> bool:
    """A second opinion, since a recorded type is a real result's, which a rule has only to match at symbolic sizes."""
    sizes = {name: typical(symbol(name)) for name in node.symbols}
    try:
        given = infer_on_meta(op, substitute_arguments(node.args, sizes))
        pairs = zip(node.outputs, given if isinstance(given, tuple) else (given,), strict=True)
        for value, kind in pairs:
            _compare(Value(value.name, substitute_type(value.type, sizes)), kind, set(), set())
    except Exception:
        return False
    return True
