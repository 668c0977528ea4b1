"""Reading a printed graph back. No part of the text is ever evaluated."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from sferic.ir.errors import IRError
from sferic.ir.facts import Condition
from sferic.ir.graph import Effect, Graph, Node, Region, Source
from sferic.ir.operators import Op
from sferic.ir.overloads import bind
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
    graph = _GraphParser(tokens).graph()
    tokens.take("the end of the text", "end")
    return graph


class _GraphParser:
    def __init__(self, tokens: Tokens) -> None:
        self.tokens = tokens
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

    def arguments(self) -> tuple[tuple[Argument, ...], dict[str, Argument]]:
        tokens = self.tokens
        positional: list[Argument] = []
        named: dict[str, Argument] = {}

        def one() -> None:
            if tokens.after_next.text == "=":
                name = tokens.take("an argument's name", "word")
                tokens.expect("=")
                if name.text in named:
                    tokens.fail(f"{name.text} is given twice", name)
                named[name.text] = self.argument()
            elif named:
                tokens.unexpected("a named argument")
            else:
                positional.append(self.argument())

        tokens.listed("(", one, ")")
        return tuple(positional), named

    def node(self) -> Node:
        tokens, start = self.tokens, self.tokens.next
        outputs = []
        if start.kind == "value":
            outputs.append(self.declaration())
            while tokens.accept(","):
                outputs.append(self.declaration())
            tokens.expect("=")
        name = tokens.take("an op, or 'return'", "word")
        args, named = self.arguments()
        effect = self.effect()
        writes = self.positions("writes", (int,))
        aliases = self.positions("aliases", (int, type(None)))
        executor = None
        if tokens.accept("by"):
            executor = parse_string(tokens) if tokens.next.kind == "string" else tokens.take("a name", "word").text
        is_region = name.text.startswith("region.")
        if is_region:
            tokens.expect("{")
        place = _SOURCE.fullmatch(tokens.previous.comment)
        op: Op | Region
        if is_region:
            op = Region(name.text.removeprefix("region."), self.nested_graphs(), tuple(named.items()))
        else:
            op = Op(f"{name.text}.default" if re.fullmatch(r"aten\.\w+", name.text) else name.text)
            with self.blaming(name):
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

    def nested_graphs(self) -> tuple[Graph, ...]:
        graphs = []
        with self.tokens.nested():
            while not self.tokens.accept("}"):
                graphs.append(_GraphParser(self.tokens).graph())
        return tuple(graphs)

    @contextmanager
    def blaming(self, token: Token) -> Iterator[None]:
        try:
            yield
        except ParseError:
            raise
        except IRError as error:
            self.tokens.fail(str(error), token)
