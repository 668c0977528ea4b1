"""Building a graph node by node: each call of an op is matched to a schema, and its types are inferred."""

import functools
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Self

import torch

from sferic.ir._torch import REQUIRED, overloads_of, takes_numbers_as_tensors
from sferic.ir.errors import IRError
from sferic.ir.facts import Condition
from sferic.ir.graph import Effect, Graph, GraphRole, Node, Source
from sferic.ir.inference import aliases_of, effect_of, infer_types, writes_of
from sferic.ir.operators import Op, Packet, active_builder, builders
from sferic.ir.sizes import Size, symbol
from sferic.ir.types import ScalarType, TensorType, Type
from sferic.ir.values import Argument, Value, symbols_in

_NUMBERS = (int, float, bool, complex)
_ACCEPTS: dict[str, tuple[object, ...]] = {
    "Tensor": (torch.Tensor,),
    "number": _NUMBERS,
    "int": (int,),
    "SymInt": (int,),
    "float": (float, int),
    "complex": _NUMBERS,
    "bool": (bool,),
    "str": (str,),
    "ScalarType": (torch.dtype,),
    "Device": (torch.device, str),
    "Layout": (torch.layout,),
    "MemoryFormat": (torch.memory_format,),
}


class Builder:
    """A graph under construction. Inside `with builder:`, calling an op or applying an operator adds to it."""

    def __init__(self, name: str = "graph") -> None:
        self.name = legal_name(name)
        self.role = GraphRole.PLAIN
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self.assumptions: list[Condition] = []
        self.source: Source | None = None  # given to the nodes that are added
        self.stem: str | None = None  # new values are named after this, or else after their op
        self._names: set[str] = set()
        self._counts: dict[str, int] = {}
        self._symbols: set[str] = set()

    @classmethod
    def like(cls, graph: Graph) -> Self:
        """A builder that starts as the graph does, and whose new values clash with none of the graph's."""
        builder = cls(graph.name)
        builder.role = graph.role
        builder.inputs = list(graph.inputs)
        builder.assumptions = list(graph.assumptions)
        builder.reserve(graph.inputs)
        builder.reserve(output for node in graph.nodes for output in node.outputs)
        return builder

    def __enter__(self) -> Self:
        builders.set((*builders.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        builders.set(builders.get()[:-1])

    def reserve(self, values: Iterable[Value]) -> None:
        """Keep new values from taking these names."""
        self._names.update([value.name for value in values])

    def value(self, kind: Type, name: str) -> Value:
        """A new value, with a unique name that is made from `name`. The caller adds the node that defines it."""
        unique = legal_name(name)
        if unique in self._names:
            stem = _without_count(unique)[-88:].lstrip(".")  # with its count, it must still be a legal name
            count = self._counts.get(stem, 0)
            while unique in self._names:
                count += 1
                unique = f"{stem}_{count}"
            self._counts[stem] = count
        self._names.add(unique)
        return Value(unique, _shared(kind) if type(kind) is TensorType else kind)

    def fresh_symbol(self, letter: str) -> Size:
        if letter + "0" not in self._symbols:
            self._symbols |= symbols_in([*self.inputs, *(output for node in self.nodes for output in node.outputs)])
        name = next(name for n in range(len(self._symbols) + 1) if (name := f"{letter}{n}") not in self._symbols)
        self._symbols.add(name)
        return symbol(name)

    def input(self, kind: Type, name: str = "input") -> Value:
        self.inputs.append(self.value(kind, name))
        return self.inputs[-1]

    def append(self, node: Node) -> Node:
        """Add a finished node, whose outputs were reserved or made by `value`."""
        self.nodes.append(node)
        return node

    def emit(self, op: Op | Packet, /, *args: Any, **kwargs: Any) -> Any:
        """Add an op. Gives its output, or a tuple if it has several or returns a list."""
        args = normalize(args)
        if kwargs:
            kwargs = dict(zip(kwargs, normalize(kwargs.values()), strict=True))
        if isinstance(op, Packet):
            op = choose(op.name, args, kwargs)
        if not op.is_own:
            args = bind(op, args, kwargs)
        elif kwargs:
            raise TypeError(f"{op} takes its arguments by position")
        types = infer_types(op, args)
        outputs = self.emit_typed(op, args, types if isinstance(types, tuple) else (types,)).outputs
        return outputs if isinstance(types, tuple) else outputs[0]

    def emit_typed(self, op: Op, args: tuple[Argument, ...], types: Sequence[Type]) -> Node:
        """Add an op whose arguments are already bound, and whose output types are known."""
        stem = self.stem or op.name.split(".")[1].strip("_")
        outputs = tuple([self.value(kind, stem) for kind in types])
        aliases = aliases_of(op, args, len(outputs))
        return self.append(Node(op, args, outputs, self.source, effect_of(op, args), writes_of(op), aliases))

    def finish(self, outputs: Iterable[Value]) -> Graph:
        inputs, nodes = tuple(self.inputs), tuple(self.nodes)
        return Graph(self.name, inputs, nodes, tuple(outputs), tuple(self.assumptions), self.role)


@functools.lru_cache(maxsize=1024)
def _shared(kind: TensorType) -> TensorType:
    """One object for equal types. A deep model has thousands of values, and few types."""
    return kind


def fresh_size(letter: str = "u") -> Size:
    """A new symbol of the active builder, for a type rule whose result depends on data."""
    return active_builder().fresh_symbol(letter)


def strongest_effect(nodes: Iterable[Node]) -> Effect:
    return max((node.effect for node in nodes), default=Effect.NONE)


def as_computed(kind: Type) -> Type:
    """The type without `static`, which only inputs may have."""
    if isinstance(kind, TensorType) and kind.static:
        return TensorType(kind.dtype, kind.shape, kind.strides, kind.device, kind.requires_grad)
    return kind


def normalize(arguments: Iterable[Any]) -> tuple[Argument, ...]:
    """Lists become tuples, and an int value that has a size becomes that size."""
    result = []
    for argument in arguments:
        kind = type(argument)
        if kind is Value:
            if type(argument.type) is ScalarType and argument.type.size is not None:
                argument = argument.type.size
        elif kind in (tuple, list, torch.Size, range):
            argument = normalize(argument)
        result.append(argument)
    return tuple(result)


@functools.lru_cache(maxsize=16384)
def legal_name(name: str) -> str:
    """Names come from users' code and reach generated code, so they keep only letters, digits, `_` and `.`."""
    return re.sub(r"[^A-Za-z0-9_.]+", "_", name).strip(".")[-96:] or "value"


def _without_count(name: str) -> str:
    stem, _, count = name.rpartition("_")
    return stem if stem and count.isdigit() else name


# Matching a call to a schema.


def bind(op: Op, args: Sequence[Argument], kwargs: Mapping[str, Argument]) -> tuple[Argument, ...]:
    """All arguments of a torch op, positional and in schema order, with defaults filled in."""
    parameters = op.schema.parameters
    if len(args) > len(parameters):
        raise IRError(f"{op} takes at most {len(parameters)} arguments, not {len(args)}")
    rest = parameters[len(args) :]
    if kwargs and (unknown := kwargs.keys() - {parameter.name for parameter in rest}):
        raise IRError(f"{op} has no further argument called {min(unknown)!r}")
    bound = [*args, *[kwargs.get(parameter.name, parameter.default) for parameter in rest]]
    for position, parameter in enumerate(parameters):
        argument = bound[position]
        if argument is REQUIRED:
            raise IRError(f"{op} needs its argument {parameter.name!r}")
        if parameter.length and type(argument) in (int, Size):
            bound[position] = (argument,) * parameter.length
        elif type(argument) is str and "Device" in parameter.type:
            bound[position] = torch.device(argument)
    return tuple(bound)


def choose(packet: str, args: Sequence[Argument], kwargs: Mapping[str, Argument]) -> Op:
    """The overload of `packet` that fits these arguments."""
    return _choose(packet, tuple(map(_kind, args)), tuple((name, _kind(a)) for name, a in kwargs.items()))


@functools.lru_cache(maxsize=4096)
def _choose(packet: str, kinds: tuple[Hashable, ...], named: tuple[tuple[str, Hashable], ...]) -> Op:
    namespace, name = packet.split(".")
    try:
        candidates = [Op(f"{packet}.{overload}") for overload in overloads_of(namespace, name)]
    except AttributeError:
        raise IRError(f"torch has no op called {packet}") from None
    # Eager's `x + 1` is add.Tensor too, so one rule serves both.
    lenient = takes_numbers_as_tensors(name)
    for op in sorted(candidates, key=lambda op: (op.schema.is_out, "Scalar" in op.name)):
        if _fits(op, kinds, dict(named), lenient):
            return op
    signatures = "".join(
        f"\n  {op}({', '.join(f'{p.name}: {p.type}' for p in op.schema.parameters)})" for op in candidates
    )
    raise IRError(f"no overload of {packet} takes these arguments. It has:{signatures}")


def _kind(argument: Argument) -> Any:
    if isinstance(argument, Value):
        if isinstance(argument.type, TensorType):
            return torch.Tensor
        return argument.type.kind if isinstance(argument.type, ScalarType) else object
    if isinstance(argument, tuple):
        return frozenset(map(_kind, argument))
    return int if isinstance(argument, Size) else type(argument)


def _fits(op: Op, kinds: tuple[Hashable, ...], named: dict[str, Hashable], lenient: bool) -> bool:
    parameters = op.schema.parameters
    if len(kinds) > len(parameters) or not named.keys() <= {p.name for p in parameters[len(kinds) :]}:
        return False
    if op.schema.is_out and any(parameter.written for parameter in parameters[: len(kinds)]):
        return False  # a stray argument must not become `out=`
    given = {parameter.name: kind for parameter, kind in zip(parameters, kinds, strict=False)} | named
    for parameter in parameters:
        if parameter.name not in given:
            if parameter.default is REQUIRED:
                return False
            continue
        kind = given[parameter.name]
        if lenient and parameter.type == "Tensor" and kind in _NUMBERS:
            continue
        if not _accepts(parameter.type, frozenset([int]) if parameter.length and kind is int else kind):
            return False
    return True


def _accepts(declared: str, kind: Any) -> bool:
    if declared.startswith("Optional["):
        return kind is type(None) or _accepts(declared[9:-1], kind)
    if declared.startswith("List["):
        return isinstance(kind, frozenset) and all(_accepts(declared[5:-1], item) for item in kind)
    return kind in _ACCEPTS.get(declared, (object,))
