"""Reading a printed graph back. No part of the text is ever evaluated."""

from __future__ import annotations

import enum
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import attrs

from sferic.ir.errors import IRError
from sferic.ir.facts import Condition
from sferic.ir.graph import Effect, Graph, Node, Source
from sferic.ir.operators import Op
from sferic.ir.overloads import bind
from sferic.ir.regions import KINDS, Region, classes_in, make_record, region_by_name
from sferic.ir.text.migration import migrate_op, migrate_region
from sferic.ir.text.printer import FORMAT
from sferic.ir.text.terms import parse_constant, parse_size, parse_string, parse_type
from sferic.ir.text.tokens import ParseError, Token, Tokens
from sferic.ir.typecheck import wrong_types
from sferic.ir.values import Argument, Value
from sferic.ir.verifier import Scope, require_known

__all__ = ["parse"]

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
        with self.blaming(name):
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
            with self.blaming(token):
                self.scope.assume(fact)
        graph = Graph(name.text, inputs, tuple(nodes), tuple(outputs), tuple(fact for _, fact in assumptions))
        for node, reason in wrong_types(graph):
            tokens.fail(reason, starts[nodes.index(node)])
        return graph

    def condition(self) -> Condition:
        left = parse_size(self.tokens)
        for relation in ("==", "!=", ">="):
            if self.tokens.accept(relation):
                return Condition(left - parse_size(self.tokens), relation)
        self.tokens.unexpected("'==', '!=' or '>='")

    def declaration(self) -> Value:
        name = self.tokens.take("a value such as %x", "value").text[1:]
        self.tokens.expect(":")
        return Value(name, parse_type(self.tokens))

    def value(self) -> Value:
        token = self.tokens.take("a value such as %x", "value")
        if token.text[1:] not in self.scope.defined:
            self.tokens.fail(f"{token.text[:100]} is not defined", token)
        return self.scope.defined[token.text[1:]]

    def argument(self) -> Argument:
        if self.tokens.next.text == "[":
            return self.tokens.listed("[", self.argument, "]")
        return self.value() if self.tokens.next.kind == "value" else parse_constant(self.tokens)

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
            return parse_constant(tokens)
        tokens.expect(name)
        values: dict[str, Any] = {}
        tokens.listed("(", lambda: self.add_named(values, lambda: self.field(classes)), ")")
        with self.blaming(token):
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
            executor = parse_string(tokens) if tokens.next.kind == "string" else tokens.take("a name", "word").text
        if kind is not None:
            tokens.expect("{")
        place = _SOURCE.fullmatch(tokens.previous.comment)
        op: Op | Region
        with self.blaming(name):
            if kind is not None:
                op = self.region(kind, named, classes)
            else:
                spelled, args = migrate_op(name.text, args) if self.format == 1 else (name.text, args)
                op = Op(f"{spelled}.default" if re.fullmatch(r"aten\.\w+", spelled) else spelled)
                require_known(op)
                if op.is_own and named:
                    raise IRError(f"{op} takes its arguments by position")
                args = args if op.is_own else bind(op, args, named)
        source = Source(place[1], int(place[2])) if place else None
        node = Node(op, args, tuple(outputs), source, effect, writes, aliases, executor)
        with self.blaming(start):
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
        items = self.tokens.listed("[", lambda: parse_constant(self.tokens), "]")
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

    @contextmanager
    def blaming(self, token: Token) -> Iterator[None]:
        try:
            yield
        except ParseError:
            raise
        except IRError as error:
            self.tokens.fail(str(error), token)
