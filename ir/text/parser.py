"""Reading a printed graph back. No part of the text is ever evaluated."""

from __future__ import annotations

import base64
import enum
import json
import re
from collections.abc import Callable
from typing import Any

import attrs
import torch

from sferic.ir.builder import bind
from sferic.ir.errors import IRError
from sferic.ir.facts import Condition
from sferic.ir.graph import Effect, Graph, Node, Source
from sferic.ir.operators import Op
from sferic.ir.records import classes_in, make_record
from sferic.ir.regions import KINDS, Region, region_by_name
from sferic.ir.sizes import Dim, Size, maximum, minimum, symbol
from sferic.ir.text.migration import migrate_op, migrate_region
from sferic.ir.text.printer import FORMAT
from sferic.ir.text.tokens import Tokens
from sferic.ir.types import CPU, SHORT_DTYPES, NoneType, ObjectType, ScalarType, TensorType, Type, dense_strides
from sferic.ir.values import Argument, Literal, Value
from sferic.ir.verifier import Scope, require_known, wrong_types

_MAX_RANK = 64  # torch's own limit
_MAX_SIZE_TEXT = 1000  # multiplying out could otherwise take without end
_TORCH_CONSTANTS = {
    str(constant): constant
    for constant in vars(torch).values()
    if type(constant) in (torch.dtype, torch.layout, torch.memory_format)
}
_WORDS = {"None": None, "True": True, "False": False, "inf": float("inf"), "nan": float("nan")} | _TORCH_CONSTANTS
_DTYPES = {name: dtype for dtype, name in SHORT_DTYPES.items()} | {
    name.removeprefix("torch."): dtype for name, dtype in _TORCH_CONSTANTS.items() if isinstance(dtype, torch.dtype)
}
_SCALARS = {kind.__name__: kind for kind in (int, float, bool, complex)}
_SOURCE = re.compile(r"# (.+):([0-9]{1,9})\s*")
_EFFECTS = {effect.name.lower(): effect for effect in Effect if effect}


def parse(text: str) -> Graph:
    """The graph that `str(graph)` printed. Raises a ParseError, with line and column, for any other text."""
    if not isinstance(text, str):
        raise TypeError(f"parse takes text, not a {type(text).__name__}")
    tokens = Tokens(text)
    graph = _GraphParser(tokens, _format(tokens)).graph()
    tokens.take("the end of the text", "end")
    return graph


def _format(tokens: Tokens) -> int:
    if not tokens.accept("format"):
        return 1
    token = tokens.take("the format's number", "number")
    if token.text not in map(str, range(1, FORMAT + 1)):
        tokens.fail(f"this Sferic reads formats 1 to {FORMAT}, not {token.text[:40]}. Try a later release", token)
    return int(token.text)


# Sizes, types and constants.


def _size(tokens: Tokens) -> Dim:
    total = _product(tokens)
    while tokens.next.text in ("+", "-"):
        sign = 1 if tokens.take("a sign", "mark").text == "+" else -1
        total = _bounded(total + sign * _product(tokens), tokens)
    return total


def _product(tokens: Tokens) -> Dim:
    sign = -1 if tokens.accept("-") else 1
    result = sign * _factor(tokens)
    while tokens.next.text in ("*", "//"):
        operator = tokens.take("an operator", "mark")
        right = _factor(tokens)
        if operator.text == "//" and right == 0:
            tokens.fail("division by zero", operator)
        result = _bounded(result * right if operator.text == "*" else result // right, tokens)
    return result


def _factor(tokens: Tokens) -> Dim:
    if tokens.accept("("):
        with tokens.nested():
            inner = _size(tokens)
        tokens.expect(")")
        return inner
    token = tokens.take("a size", "number", "word")
    if token.text in ("max", "min"):
        operands = tokens.listed("(", lambda: _size(tokens), ")")
        if len(operands) != 2:
            tokens.fail(f"{token.text} takes two sizes", token)
        return _bounded((maximum if token.text == "max" else minimum)(*operands), tokens)
    try:
        return _bounded(int(token.text), tokens) if token.kind == "number" else symbol(token.text)
    except ValueError:
        tokens.fail(f"expected a whole number or a symbol such as s0, but found {token.text[:40]!r}", token)


def _bounded(dim: Dim, tokens: Tokens) -> Dim:
    if len(dim.text) > _MAX_SIZE_TEXT if isinstance(dim, Size) else dim.bit_length() > 128:
        tokens.fail("this size is too large", tokens.previous)
    return dim


def _type(tokens: Tokens) -> Type:
    token = tokens.take("a type", "word")
    if tokens.next.text == "[":
        if token.text not in _DTYPES:
            tokens.fail(f"{token.text!r} is no dtype. Some are: {', '.join(SHORT_DTYPES.values())}", token)
        shape = tokens.listed("[", lambda: _size(tokens), "]")
        if len(shape) > _MAX_RANK:
            tokens.fail(f"a tensor has at most {_MAX_RANK} axes", token)
        if tokens.accept("strides"):
            strides = tokens.listed("[", lambda: _size(tokens), "]")
        else:
            elements: Dim = 1
            for dim in shape:
                elements = _bounded(elements * (1 if dim == 0 else dim), tokens)
            strides = dense_strides(shape)
        device = _device(tokens) if tokens.next.kind == "device" else CPU
        return TensorType(_DTYPES[token.text], shape, strides, device, tokens.accept("grad"), tokens.accept("static"))
    if token.text in _SCALARS:
        has_size = token.text == "int" and tokens.next.text == "("
        return ScalarType(_SCALARS[token.text], _factor(tokens) if has_size else None)
    if token.text not in ("object", "none"):
        tokens.fail(f"expected a type such as f32[2, 3] or int, but found {token.text[:40]!r}", token)
    return ObjectType() if token.text == "object" else NoneType()


def _constant(tokens: Tokens) -> Argument:
    token = tokens.next
    if token.text == "[":
        return tokens.listed("[", lambda: _constant(tokens), "]")
    if token.kind == "string":
        return _string(tokens)
    if token.kind == "device":
        return _device(tokens)
    if token.text in _WORDS:
        return _WORDS[tokens.take("a constant", "word").text]
    if tokens.accept("literal"):
        return _literal(tokens)
    if tokens.accept("complex"):
        parts = tokens.listed("(", lambda: _constant(tokens), ")")
        if len(parts) != 2 or not all(type(part) in (int, float) for part in parts):
            tokens.fail("complex takes two numbers", token)
        return complex(*parts)
    if token.kind == "word" and "." in token.text:
        op = _op_named(tokens.take("an op", "word").text)
        with tokens.blaming(token):
            require_known(op)
        return op
    digits = tokens.after_next if token.text == "-" else token
    if digits.text == "inf" or (digits.kind == "number" and not digits.text.isdigit()):
        return (-1 if tokens.accept("-") else 1) * float(tokens.take("a number", "number", "word").text)
    return _size(tokens)


def _op_named(name: str) -> Op:
    """An ATen op prints without its overload if that is `default`."""
    return Op(f"{name}.default" if re.fullmatch(r"aten\.\w+", name) else name)


def _string(tokens: Tokens) -> str:
    token = tokens.take("a string", "string")
    try:
        return str(json.loads(token.text))
    except ValueError:
        tokens.fail("this string has an escape or a character that JSON doesn't allow", token)


def _device(tokens: Tokens) -> torch.device:
    token = tokens.take("a device", "device")
    try:
        return torch.device(token.text[1:])
    except RuntimeError:
        tokens.fail(f"{token.text[1:40]!r} is no device", token)


def _literal(tokens: Tokens) -> Literal:
    start = tokens.previous
    tokens.expect("(")
    with tokens.nested():
        kind: Any = _type(tokens)
        tokens.expect(",")
        contents = _constant(tokens)
    tokens.expect(")")
    if not isinstance(kind, TensorType) or not all(isinstance(size, int) and size >= 0 for size in kind.shape):
        tokens.fail("a literal is a tensor of constant shape", start)
    try:
        if isinstance(contents, str):
            data = base64.b64decode(contents, validate=True)
        else:
            data = Literal.of(torch.tensor(contents, dtype=kind.dtype, device=CPU)).data
        return Literal(kind.dtype, kind.shape, data, kind.device)  # type: ignore[arg-type]
    except (IRError, ValueError, TypeError, RuntimeError, OverflowError) as error:
        tokens.fail(f"this literal's contents don't fit its type: {error}", start)


# Graphs.


class _GraphParser:
    def __init__(self, tokens: Tokens, text_format: int) -> None:
        self.tokens = tokens
        self.format = text_format
        self.scope = Scope()

    def graph(self) -> Graph:
        tokens = self.tokens
        tokens.expect("graph")
        name = tokens.take("the graph's name", "word", "number")
        inputs = tokens.listed("(", self.declaration, ")")
        with self.tokens.blaming(name):
            self.scope.define(inputs)
        tokens.expect("{")
        nodes, assumptions, starts = [], [], []
        while not tokens.accept("return"):
            if tokens.accept("assume"):
                assumptions.append((tokens.previous, self.condition()))
            else:
                starts.append(tokens.next)
                nodes.append(self.node())
        outputs = [] if tokens.next.text == "}" else [self.value()]
        while tokens.accept(","):
            outputs.append(self.value())
        tokens.expect("}")
        for token, fact in assumptions:
            with self.tokens.blaming(token):
                self.scope.assume(fact)
        graph = Graph(name.text, inputs, tuple(nodes), tuple(outputs), tuple(fact for _, fact in assumptions))
        for node, reason in wrong_types(graph):
            tokens.fail(reason, starts[nodes.index(node)])
        return graph

    def condition(self) -> Condition:
        left = _size(self.tokens)
        for relation in ("==", "!=", ">="):
            if self.tokens.accept(relation):
                return Condition(left - _size(self.tokens), relation)
        self.tokens.unexpected("'==', '!=' or '>='")

    def declaration(self) -> Value:
        name = self.tokens.take("a value such as %x", "value").text[1:]
        self.tokens.expect(":")
        return Value(name, _type(self.tokens))

    def value(self) -> Value:
        token = self.tokens.take("a value such as %x", "value")
        if token.text[1:] not in self.scope.defined:
            self.tokens.fail(f"{token.text[:100]} is not defined", token)
        return self.scope.defined[token.text[1:]]

    def argument(self) -> Argument:
        if self.tokens.next.text == "[":
            return self.tokens.listed("[", self.argument, "]")
        return self.value() if self.tokens.next.kind == "value" else _constant(self.tokens)

    def arguments(self, named_value: Callable[[], Any]) -> tuple[tuple[Argument, ...], dict[str, Any]]:
        tokens = self.tokens
        positional: list[Argument] = []
        named: dict[str, Any] = {}

        def one() -> None:
            if tokens.after_next.text == "=":
                self.add_named(named, named_value)
            elif named:
                tokens.unexpected("a named argument")
            else:
                positional.append(self.argument())

        tokens.listed("(", one, ")")
        return tuple(positional), named

    def add_named(self, named: dict[str, Any], value: Callable[[], Any]) -> None:
        name = self.tokens.take("an argument's name", "word")
        self.tokens.expect("=")
        if name.text in named:
            self.tokens.fail(f"{name.text} is given twice", name)
        named[name.text] = value()

    def field(self, classes: dict[str, type]) -> Any:
        """The value of a region's field. `classes` holds the records and enums that its kind mentions."""
        tokens, token = self.tokens, self.tokens.next
        if token.text == "graph" and classes:
            return _GraphParser(tokens, self.format).graph()
        if token.text == "[":
            return tokens.listed("[", lambda: self.field(classes), "]")
        name, _, member = token.text.partition(".")
        found = classes.get(name, object)
        if issubclass(found, enum.Enum) and member in found.__members__:
            tokens.expect(token.text)
            return found[member]
        if not attrs.has(found):
            return _constant(tokens)
        tokens.expect(name)
        values: dict[str, Any] = {}
        tokens.listed("(", lambda: self.add_named(values, lambda: self.field(classes)), ")")
        with self.tokens.blaming(token):
            return make_record(found, values)

    def node(self) -> Node:
        tokens, start = self.tokens, self.tokens.next
        outputs = []
        if start.kind == "value":
            outputs.append(self.declaration())
            while tokens.accept(","):
                outputs.append(self.declaration())
            tokens.expect("=")
        name = tokens.take("an op, or 'return'", "word")
        kind = name.text.removeprefix("region.") if name.text.startswith("region.") else None
        classes = {each.__name__: each for each in classes_in(KINDS[kind])} if kind in KINDS else {}
        args, named = self.arguments(self.argument if kind is None else lambda: self.field(classes))
        effect = self.effect()
        writes = self.positions("writes", (int,))
        aliases = self.positions("aliases", (int, type(None)))
        executor = None
        if tokens.accept("by"):
            executor = _string(tokens) if tokens.next.kind == "string" else tokens.take("a name", "word").text
        if kind is not None:
            tokens.expect("{")
        place = _SOURCE.fullmatch(tokens.previous.comment)
        op: Op | Region
        with self.tokens.blaming(name):
            if kind is not None:
                op = self.region(kind, named, classes)
            else:
                spelled, args = migrate_op(name.text, args) if self.format == 1 else (name.text, args)
                op = _op_named(spelled)
                require_known(op)
                if op.is_own and named:
                    raise IRError(f"{op} takes its arguments by position")
                args = args if op.is_own else bind(op, args, named)
        source = Source(place[1], int(place[2])) if place else None
        node = Node(op, args, tuple(outputs), source, effect, writes, aliases, executor)
        with self.tokens.blaming(start):
            self.scope.add(node)
        return node

    def effect(self) -> Effect:
        if not self.tokens.accept("!"):
            return Effect.NONE
        if self.tokens.next.text not in _EFFECTS:
            self.tokens.unexpected(f"an effect ({', '.join(_EFFECTS)})")
        return _EFFECTS[self.tokens.take("an effect", "word").text]

    def positions(self, keyword: str, kinds: tuple[type, ...]) -> tuple[Argument, ...]:
        token = self.tokens.next
        if not self.tokens.accept(keyword):
            return ()
        items = self.tokens.listed("[", lambda: _constant(self.tokens), "]")
        if not all(type(item) in kinds for item in items):
            self.tokens.fail(f"{keyword} lists positions of arguments", token)
        return items

    def region(self, kind: str, fields: dict[str, Any], classes: dict[str, type]) -> Region:
        """The rest of a region, from after its opening brace."""
        graphs = []
        with self.tokens.nested():
            while not self.tokens.accept("}"):
                if self.tokens.after_next.text == "=":
                    self.add_named(fields, lambda: self.field(classes))
                else:
                    graphs.append(_GraphParser(self.tokens, self.format).graph())
        if self.format == 1:
            kind, fields = migrate_region(kind, fields)
        return region_by_name(kind, graphs, tuple(fields.items()))
