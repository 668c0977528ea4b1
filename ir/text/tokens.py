"""Cutting printed IR into tokens, which know their line and column for a `ParseError`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, NoReturn, TypeVar

from sferic.ir.errors import IRError

MAX_NESTING = 48
T = TypeVar("T")


TOKEN = re.compile(
    r"""(?P<space>\s+)
      | (?P<comment>\#[^\r\n]*)
      | (?P<value>%[\w.]+)
      | (?P<device>@\w+(?::[0-9]+)?)
      | (?P<string>"(?:[^"\\\r\n]|\\.)*+")
      | (?P<number>[0-9]+(?:\.[0-9]*)?(?:[eE][+-]?[0-9]+)?(?![\w.]))
      | (?P<word>[\w.]+)
      | (?P<mark>//|[=!>]=|[-+*=!:,()\[\]{}])
      | (?P<stray>.)""",
    re.VERBOSE,
)
_LINE_BREAK = re.compile(r"\r\n|\r|\n")


class ParseError(IRError):
    """Text that isn't a graph. `line` and `column` count from 1."""

    def __init__(self, problem: str, line: int, column: int) -> None:
        super().__init__(problem, line, column)
        self.line, self.column = line, column

    def __str__(self) -> str:
        return f"line {self.line}, column {self.column}: {self.args[0]}"


class Token(NamedTuple):
    kind: str
    text: str
    offset: int
    comment: str = ""  # the one that follows on the same line


class Tokens:
    """A text cut into tokens, and the position of the next one to read."""

    def __init__(self, text: str) -> None:
        self._text = text = text.removeprefix("\ufeff")
        self._tokens: list[Token] = []
        self._position = self._depth = 0
        same_line = False
        for found in TOKEN.finditer(text):
            kind = found.lastgroup or ""
            if kind == "comment" and same_line:
                self._tokens[-1] = self._tokens[-1]._replace(comment=found[0])
            elif kind == "space":
                same_line = same_line and not _LINE_BREAK.search(found[0])
            elif kind != "comment":
                self._tokens.append(Token(kind, found[0], found.start()))
                same_line = True
        self._tokens.append(Token("end", "", len(text)))

    @property
    def next(self) -> Token:
        return self._tokens[self._position]

    @property
    def previous(self) -> Token:
        return self._tokens[self._position - 1]

    @property
    def after_next(self) -> Token:
        return self._tokens[min(self._position + 1, len(self._tokens) - 1)]

    def accept(self, text: str) -> bool:
        found = self.next.text == text
        self._position += found
        return found

    def expect(self, text: str) -> None:
        if not self.accept(text):
            self.unexpected(repr(text))

    def take(self, description: str, *kinds: str) -> Token:
        if self.next.kind not in kinds:
            self.unexpected(description)
        self._position += 1
        return self.previous

    def listed(self, opening: str, item: Callable[[], T], closing: str) -> tuple[T, ...]:
        """Items between brackets, parted by commas, with one allowed after the last."""
        self.expect(opening)
        items = []
        with self.nested():
            while not self.accept(closing):
                items.append(item())
                if self.next.text != closing and not self.accept(","):
                    self.unexpected(f"',' or {closing!r}")
        return tuple(items)

    @contextmanager
    def nested(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > MAX_NESTING:
            self.fail(f"brackets and regions nest at most {MAX_NESTING} deep", self.previous)
        yield
        self._depth -= 1

    @contextmanager
    def blaming(self, token: Token) -> Iterator[None]:
        """Report an IRError from inside the block at this token."""
        try:
            yield
        except ParseError:
            raise
        except IRError as error:
            self.fail(str(error), token)

    def unexpected(self, description: str) -> NoReturn:
        found = "the end of the text" if self.next.kind == "end" else repr(self.next.text[:40])
        self.fail(f"expected {description}, but found {found}", self.next)

    def fail(self, problem: str, token: Token) -> NoReturn:
        lines = _LINE_BREAK.split(self._text[: token.offset])
        raise ParseError(problem, len(lines), len(lines[-1]) + 1) from None
