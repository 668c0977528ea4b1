"""Converting a graph of any stage to a `torch.fx.GraphModule`."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from sferic.ir.definitions import implementation
from sferic.ir.errors import IRError
from sferic.ir.graph import Graph, Node, bindings
from sferic.ir.inference import flatten_results
from sferic.ir.operators import Op
from sferic.ir.regions import Region
from sferic.ir.sizes import Apply, Atom, Size
from sferic.ir.text.migration import migrate_op
from sferic.ir.values import Argument, Value

aten = torch.ops.aten

_APPLICATIONS = {"//": operator.floordiv, "max": torch.sym_max, "min": torch.sym_min}
_READERS = {"size": aten.sym_size.int, "stride": aten.sym_stride.int}


class OwnOp(torch.nn.Module):
    """One of Sferic's own ops. As a module it has a name that FX can print, copy and pickle."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, *args: Any) -> list[Any]:
        # FX can't hold an Op as an argument, so it has the op's name, as text of format 1 does.
        name, args = migrate_op(self.name, args)
        function = implementation.find(Op(name))
        if function is None:
            raise IRError(f"there is no op called {self.name}")
        return flatten_results(function(*args))

    def extra_repr(self) -> str:
        return self.name


def to_graph_module(graph: Graph) -> fx.GraphModule:
    """A module that takes the graph's inputs and returns a tuple of its outputs. A region becomes a submodule.

    It runs op by op, and checks neither its inputs' types nor the graph's assumptions.
    """
    writer = _FxWriter()
    inputs = [writer.graph.placeholder(_identifier(value, at)) for at, value in enumerate(graph.inputs)]
    writer.define(graph.inputs, inputs)
    for node in graph.nodes:
        writer.add(node)
    writer.graph.output(tuple(map(writer.read, graph.outputs)))
    return fx.GraphModule(writer.members, writer.graph)


def _identifier(value: Value, position: int) -> str:
    return f"in{position}_{value.name.replace('.', '_')}"


class _FxWriter:
    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.members: dict[str, Any] = {}
        self.nodes: dict[Value | Atom | Size, Any] = {}
        self.bound: set[str] = set()

    def define(self, values: Sequence[Value], nodes: Sequence[fx.Node]) -> None:
        self.nodes.update(zip(values, nodes, strict=True))
        for name, value, part, axis in bindings(values, self.bound):
            node = self.nodes[value]
            self.nodes[name] = node if part == "value" else self.call(_READERS[part], node, axis)

    def add(self, node: Node) -> None:
        op, args = node.op, [self.read(argument) for argument in node.args]
        if isinstance(op, Region):
            made, is_tuple = self.graph.call_module(self.member(op.kind, to_graph_module(op.graph)), (*args,)), True
        elif op.name == "prims.constant":
            tensor = self.graph.get_attr(self.member("literal", node.args[0].to_tensor()))
            made, is_tuple = self.call(aten.clone.default, tensor), False
        elif op.is_own:
            made, is_tuple = self.graph.call_module(self.member(op.name, OwnOp(op.name)), (*args,)), True
        else:
            pairs = list(zip(op.schema.parameters, args, strict=True))
            keywords = {parameter.name: arg for parameter, arg in pairs if parameter.keyword_only}
            made = self.graph.call_function(op.overload, tuple(args[: len(args) - len(keywords)]), keywords)
            is_tuple = len(op.schema.returns) > 1 or any(kind.startswith("List") for kind in op.schema.returns)
            if len(op.schema.returns) > 1 and any(kind.startswith("List") for kind in op.schema.returns):
                made = self.call(flatten_results, made)
        if node.source is not None:
            made.stack_trace = f'  File "{node.source.file}", line {node.source.line}, in forward\n    \n'
        parts = [self.call(operator.getitem, made, at) if is_tuple else made for at in range(len(node.outputs))]
        self.define(node.outputs, parts)

    def member(self, stem: str, value: Any) -> str:
        name = f"{stem.replace('.', '_')}_{len(self.members)}"
        self.members[name] = value
        return name

    def call(self, function: Any, *args: Any) -> fx.Node:
        return self.graph.call_function(function, args)

    def read(self, argument: Argument) -> Any:
        if isinstance(argument, tuple):
            return tuple(map(self.read, argument))
        if isinstance(argument, Op):
            return argument.name
        if isinstance(argument, Size) and argument not in self.nodes:
            terms = [self.term(monomial, coefficient) for monomial, coefficient in argument.terms]
            self.nodes[argument] = functools.reduce(functools.partial(self.call, operator.add), terms)
        return self.nodes[argument] if isinstance(argument, Value | Size) else argument

    def term(self, monomial: Sequence[Atom], coefficient: int) -> Any:
        for atom in monomial:
            if isinstance(atom, Apply) and atom not in self.nodes:
                self.nodes[atom] = self.call(_APPLICATIONS[atom.kind], self.read(atom.left), self.read(atom.right))
        factors = [self.nodes[atom] for atom in monomial]
        if coefficient != 1 or not monomial:
            factors.append(coefficient)
        return functools.reduce(functools.partial(self.call, operator.mul), factors)
