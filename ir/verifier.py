"""Checking a graph before anything relies on it.

`verify` checks the structure: each value is defined once and before it is used, and each node's arguments suit its op.
`require_types` and `unproven_type` check the types that a person wrote against the ops' rules, since native kernels
trust those types.
"""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from attrs import evolve

from sferic.ir.builder import Builder, legal_name, normalize, strongest_effect
from sferic.ir.definitions import decomposition, implementation, type_rule, view_rule
from sferic.ir.errors import IRError, Undecided, require, reraise_interruption
from sferic.ir.facts import Condition, assuming, equal
from sferic.ir.graph import Graph, Node, bindings
from sferic.ir.inference import infer_on_meta, out_of_place, writes_of
from sferic.ir.operators import Op
from sferic.ir.records import check_field_types
from sferic.ir.regions import Region
from sferic.ir.rewriting import expand, substitute_arguments, substitute_type
from sferic.ir.sizes import Dim, Size, symbol, symbols_of
from sferic.ir.types import NoneType, ScalarType, TensorType, Type, format_type, size_hint
from sferic.ir.values import Argument, Literal, Value, values_in

_LEAVES = (
    Value, Size, Literal, int, float, bool, complex, str, type(None),
    torch.dtype, torch.device, torch.layout, torch.memory_format,
)  # fmt: skip


def verify(graph: Graph) -> Graph:
    """Raise an IRError that names the first broken rule; else give the graph back."""
    pending = [graph]
    while pending:
        current = pending.pop()
        _verify_flat(current)
        pending += [inner for node in current.nodes if isinstance(node.op, Region) for inner in node.op.graphs]
    return graph


def _verify_flat(graph: Graph) -> None:
    scope = Scope()
    where: object = "its inputs"
    try:
        scope.define(graph.inputs)
        for node in graph.nodes:
            where = node
            scope.add(node)
        where = "its outputs"
        require(all(isinstance(output, Value) for output in graph.outputs), "an output is not a value")
        scope.use(graph.outputs)
        where = "its assumptions"
        for fact in graph.assumptions:
            scope.assume(fact)
    except IRError as error:
        place = f"`{str(where).splitlines()[0]}`" if isinstance(where, Node) else where
        raise IRError(f"graph {graph.name} is ill-formed at {place}: {error}") from None


class Scope:
    """The values and symbols of one graph so far."""

    def __init__(self) -> None:
        self.defined: dict[str, Value] = {}
        self.bound: set[str] = set()

    def add(self, node: Node) -> None:
        self.use(node.inputs)
        _verify_node(node)
        self.define(node.outputs)
        if unbound := node.symbols - self.bound:
            raise IRError(f"nothing binds {', '.join(sorted(unbound))}")

    def assume(self, fact: Condition) -> None:
        require(symbols_of(fact.size) <= self.bound, f"nothing binds the symbols of `{fact}`")

    def define(self, values: tuple[Value, ...]) -> None:
        bindings(values, self.bound)
        for value in values:
            require(value.name not in self.defined, f"{value} is defined twice")
            require(value.name == legal_name(value.name), f"{value.name!r} is not a legal name")
            require(value.type.symbols <= self.bound, f"nothing binds a symbol in the type of {value}")
            if isinstance(value.type, TensorType):
                require(len(value.shape) == len(value.strides), f"{value} needs one stride for each axis")
                valid = all(type(dim) is Size or (type(dim) is int and dim >= 0) for dim in value.shape + value.strides)
                require(valid, f"{value} has a size or stride that is neither a Size nor an int from 0 up")
            self.defined[value.name] = value

    def use(self, values: tuple[Value, ...]) -> None:
        for value in values:
            require(value.name in self.defined, f"{value} is used before it is defined")
            require(self.defined[value.name] == value, f"{value} is used with another type than it was defined with")


def require_known(op: Op) -> None:
    if op.is_own:
        require(implementation.find(op) is not None, f"there is no op called {op}")
        return
    try:
        op.schema  # noqa: B018
    except (AttributeError, ValueError, RuntimeError) as error:
        reraise_interruption(error)
        raise IRError(f"torch has no op called {op}. If it is a custom op, import its library first") from None


def _verify_node(node: Node) -> None:
    _verify_argument(node.args)
    for value in node.outputs:
        require(not (isinstance(value.type, TensorType) and value.type.static), f"{value} is static, but no input")
    require(len(node.aliases) in (0, len(node.outputs)), "`aliases` needs one entry for each output")
    for position in (*node.writes, *node.aliases):
        if position is not None:
            require(0 <= position < len(node.args), f"there is no argument {position} to write to or alias")
    require(all(v.is_tensor for v in values_in(node.args[at] for at in node.writes)), "only tensors can be written to")
    if isinstance(node.op, Region):
        _verify_region(node, node.op)
        return
    require_known(node.op)
    if not node.op.is_own:
        count = len(node.op.schema.parameters)
        require(len(node.args) == count, f"{node.op} takes {count} arguments, not {len(node.args)}")


def _verify_argument(argument: Argument) -> None:
    if type(argument) is tuple:
        for item in argument:
            _verify_argument(item)
    elif type(argument) is Op:
        require_known(argument)
    else:
        require(type(argument) in _LEAVES, f"an argument can't be a {type(argument).__name__}")


def _verify_region(node: Node, region: Region) -> None:
    check_field_types(region)
    region.verify(node)
    inner = region.graph
    require(len(node.args) == len(inner.inputs), "the arguments don't match the region's inputs")
    require(len(node.outputs) == len(inner.outputs), "the outputs don't match the region's")
    require(node.effect >= strongest_effect(inner.nodes), "the region hides an effect")
    for outer, value in (*zip(node.args, inner.inputs, strict=True), *zip(node.outputs, inner.outputs, strict=True)):
        if isinstance(outer, Value):
            require(_agree(outer.type, value.type), f"{outer} and the region's {value} differ in type")
        else:
            require(not value.is_tensor, f"the region's {value} needs a tensor")
    for outer, value in zip(node.args, inner.inputs, strict=True):
        if value.is_tensor and value.tensor.static:
            require(outer.tensor.static, f"the region's {value} is static, but {outer} is not")


def _agree(outer: Type, inner: Type) -> bool:
    if isinstance(outer, TensorType) and isinstance(inner, TensorType):
        if (outer.dtype, outer.device, outer.ndim) != (inner.dtype, inner.device, inner.ndim):
            return False
        # Two expressions may be equal only under the assumptions.
        return all(a == b or Size in (type(a), type(b)) for a, b in zip(outer.shape, inner.shape, strict=True))
    if isinstance(outer, ScalarType) and isinstance(inner, ScalarType):
        return outer.kind is inner.kind
    return type(outer) is type(inner)


# Types.


def wrong_types(graph: Graph, skipped: Collection[Node] = ()) -> Iterator[tuple[Node, str]]:
    """The nodes whose outputs can't have the types that they state, each with the reason."""
    return ((node, str(error)) for node, error in _type_errors(graph, skipped) if not isinstance(error, Undecided))


def require_types(graph: Graph, skipped: Collection[Node] = ()) -> Graph:
    for node, reason in wrong_types(graph, skipped):
        raise IRError(f"graph {graph.name} is ill-typed at `{node}`: {reason}")
    return graph


def unproven_type(graph: Graph) -> str | None:
    """Why a type can't be proved, or None if all can. The graph's only symbols are the sizes that depend on data."""
    reasons = (f"at `{node}`, {error}" for node, error in _type_errors(graph, exact=True))
    return next(reasons, None) or (_unproven_view(graph) if any(node.writes for node in graph.nodes) else None)


def _unproven_view(graph: Graph) -> str | None:
    """A reshape is a view at some sizes and a copy at others, which decides whether a write shows through it."""
    with assuming(graph.assumptions):
        for node in graph.nodes:
            try:
                if (rule := view_rule.find(node.op)) and rule(*normalize(node.args)) != bool(node.aliases):
                    return f"`{node}` {'copies' if node.aliases else 'is a view'} at these sizes"
            except Undecided:
                return f"whether `{node}` copies depends on data"
    return None


class _ScratchBuilder(Builder):
    """Its fresh symbols stand for the sizes that only a run can give."""

    def __init__(self) -> None:
        super().__init__()
        self.unknown: set[str] = set()

    def fresh_symbol(self, letter: str) -> Size:
        name = f"{letter}0{len(self.unknown)}"
        self.unknown.add(name)
        return symbol(name)


def _type_errors(graph: Graph, skipped: Collection[Node] = (), exact: bool = False) -> Iterator[tuple[Node, IRError]]:
    bound: set[str] = set()
    bindings(graph.inputs, bound)
    for node in graph.nodes:
        binds = {each.symbol for each in bindings(node.outputs, bound)}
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
        with _ScratchBuilder() as scratch:
            scratch.reserve(node.inputs + node.outputs)
            _check_by_rules(node, pure, binds, scratch, exact)
    except Undecided:
        raise
    except IRError:
        if not _torch_agrees(node, op):
            raise
    except Exception as error:  # a rule doesn't check the number or the kinds of its arguments
        reraise_interruption(error)
        raise Undecided(f"its arguments don't suit its rules ({error!r})") from None


def _check_by_rules(node: Node, op: Op, binds: set[str], scratch: _ScratchBuilder, exact: bool) -> None:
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
    is_kernel = op.namespace == "prims" or expand(node) is not None  # expanding runs the primitives' stricter rules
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
    """Whether torch's meta kernel gives the stated types. A rule may refuse constant sizes that the real op took."""
    sizes = {name: size_hint(symbol(name)) for name in node.symbols}
    try:
        given = infer_on_meta(op, substitute_arguments(node.args, sizes))
        pairs = zip(node.outputs, given if isinstance(given, tuple) else (given,), strict=True)
        for value, kind in pairs:
            _compare(Value(value.name, substitute_type(value.type, sizes)), kind, set(), set())
    except Exception as error:
        reraise_interruption(error)
        return False
    return True
