"""The symbols of a recording: their values in this call, and what the call has assumed about them."""

import logging
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

from sferic.frontends.recording.building import TOO_LATE, RecordingBuilder
from sferic.ir.facts import Condition, follows
from sferic.ir.graph import Source
from sferic.ir.rewriting import substitute_arguments, substitute_type
from sferic.ir.sizes import Dim, Size, evaluate, never_negative, substitute, symbol, symbols_of
from sferic.ir.types import Type
from sferic.ir.values import Argument

log = logging.getLogger("sferic")


class Cause(NamedTuple):
    """Why a fact was assumed: the user's line, and the op that needed it, unless Python code asked."""

    fact: Condition
    where: Source | None
    op: str | None


class Symbols:
    """Answers each question about a size from its value in this call, its *hint*, and keeps the answer as a fact.

    A fact about the inputs' symbols becomes a guard, and an equation among them eliminates a symbol.
    A fact about a symbol that the graph computes becomes a check node, right after the node that binds it. But an
    equation for a size of an untyped node's result goes into that result's type, which the program checks anyway.
    """

    def __init__(self, builder: RecordingBuilder) -> None:
        self.builder = builder
        self.hints: dict[str, int] = {}
        self.computed: set[str] = set()  # the symbols that nodes bind, rather than inputs
        self.unchanged: set[str] = set()  # the sizes of inputs that are symbolic only because they may change
        self.replacements: dict[str, Dim] = {}  # each eliminated symbol, in terms of those that remain
        self.facts: tuple[Condition, ...] = ()
        self.causes: list[Cause] = []
        self.defined: set[str] = set()  # the symbols that stand for unwieldy polynomials
        self.postponed: dict[int, Any] | None = None  # while a binding runs, the numbers that it would specialize
        self.rule_cache: dict[Hashable, Sequence[Type]] = {}  # the types that type rules have given
        self.has_numbers = False  # whether any symbolic number has been handed out
        self._shared: dict[Hashable, Size] = {}
        self._late: set[str] = set()  # computed after an effect that can't be undone
        self._solvable: dict[str, Collection[str]] = {}  # for untyped nodes' sizes, what each may be put in terms of
        self._answers: dict[Condition, bool] = {}

    def for_input(self, letter: str, hint: int, key: Hashable = None) -> Size:
        """A symbol that an input binds. Equal hints with equal keys share one. A size's key is its last value."""
        if key is not None and (hint, key) in self._shared:
            return self._shared[hint, key]
        size = self._shared[hint, key] = self.builder.fresh_symbol(letter)
        self.hints[size.text] = hint
        if letter == "s" and key in (None, hint):
            self.unchanged.add(size.text)
        return size

    def for_result(self, size: Size, hint: int) -> Size:
        """Register a fresh symbol that a node binds."""
        self.hints[size.text] = hint
        self.computed.add(size.text)
        if self.builder.is_irreversible:
            self._late.add(size.text)
        return size

    def for_untyped_result(self, hint: int, in_terms_of: Collection[str]) -> Size:
        """A symbol that an untyped node binds, unless it turns out to be a constant or to follow from these symbols."""
        size = self.for_result(self.builder.fresh_symbol("u"), hint)
        self._solvable[size.text] = in_terms_of
        return size

    def hint(self, dim: Dim) -> int:
        if not isinstance(dim, Size):
            return dim
        return self.hints[dim.text] if dim.is_symbol else evaluate(dim, self.hints)

    def current(self, dim: Dim) -> Dim:
        """The size in terms of the symbols that remain."""
        return substitute(dim, self.replacements)

    def current_type(self, kind: Type) -> Type:
        return substitute_type(kind, self.replacements) if self.replacements else kind

    def current_arguments(self, arguments: tuple[Argument, ...]) -> tuple[Argument, ...]:
        """The arguments with their sizes, and their values' types, brought up to date."""
        return substitute_arguments(arguments, self.replacements) if self.replacements else arguments

    def decide(self, condition: Condition) -> bool:
        """Whether the condition holds in this call. Later calls must then agree."""
        if condition not in self._answers:
            answer = self._answers[condition] = condition.holds(self.hints)
            if self.builder.is_open:
                self._learn(condition if answer else condition.negated())
        return self._answers[condition]

    def specialize(self, dim: Dim) -> int:
        """The size's value in this call. The graph then serves only that value."""
        hint = self.hint(dim)
        if isinstance(dim, Size):
            self.decide(Condition(dim - hint, "=="))
        return hint

    def is_known(self, dim: Dim) -> bool:
        """Whether the size follows from the inputs, so that a fact about it can be guarded."""
        return self.computed.isdisjoint(symbols_of(dim))

    def _learn(self, fact: Condition) -> None:
        fact = Condition(self.current(fact.size), fact.relation)
        if not isinstance(fact.size, Size) or follows(fact, self.facts):
            return
        self.causes.append(Cause(fact, self.builder.locate(), self.builder.op))
        if not self._late.isdisjoint(fact.size.symbols):
            self.builder.fail(TOO_LATE)
        if fact.relation == "==" and (solution := self._solve(fact.size)):
            self._replace(*solution)
        else:
            self.facts += (fact,)

    def _solve(self, zero: Size) -> tuple[str, Dim] | None:
        """A symbol that the equation `zero == 0` gives in terms of the others."""
        solutions: list[tuple[str, Dim]] = []
        is_known = self.is_known(zero)
        for monomial, coefficient in zero.terms:
            if len(monomial) != 1 or not isinstance(name := monomial[0], str):
                continue
            rest = zero - Size(((monomial, coefficient),))
            if not (is_known or self._can_be_put_in(name, symbols_of(rest))):
                continue
            if not isinstance(rest, Size):
                return name, self.hints[name]
            if abs(coefficient) == 1 and name not in rest.symbols:
                solutions.append((name, rest * -coefficient))
        # Prefer s1 = s0 + 1, which implies s1 >= 2, to s0 = s1 - 1. Then prefer to keep the older symbol.
        return max(solutions, key=lambda s: (_keeps_range(*s), s[0][0] != "s", int(s[0][1:])), default=None)

    def _can_be_put_in(self, name: str, others: frozenset[str]) -> bool:
        if name not in self._solvable:
            return False
        return others <= {each for old in self._solvable[name] for each in symbols_of(self.current(symbol(old)))}

    def _replace(self, name: str, value: Dim) -> None:
        if not isinstance(value, Size):
            log.debug("%s is specialized to %d at %s", name, value, self.builder.locate())
        self.replacements = {old: substitute(new, {name: value}) for old, new in self.replacements.items()}
        self.replacements[name] = value
        facts = [Condition(self.current(fact.size), fact.relation) for fact in self.facts]
        if not _keeps_range(name, value):
            facts.append(Condition(value - 2, ">="))
        self.facts = tuple(dict.fromkeys(fact for fact in facts if not follows(fact)))


def _keeps_range(name: str, value: Dim) -> bool:
    """Whether `value` is sure to be at least 2, where it replaces an input size."""
    return name[0] != "s" or never_negative(value - 2)
