import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sferic.ir import facts, sizes
from sferic.ir.errors import Undecided
from sferic.ir.facts import Condition

s0, s1, u0, n0 = map(sizes.symbol, ["s0", "s1", "u0", "n0"])
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (operator.floordiv, operator.floordiv),
    (operator.mod, operator.mod),
    (sizes.maximum, max),
    (sizes.minimum, min),
]
TREES = st.recursive(
    st.sampled_from(["s0", "s1", "u0", "n0"]) | st.integers(-6, 6),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=8,
)
VALUES = st.fixed_dictionaries(
    {"s0": st.integers(2, 9), "s1": st.integers(2, 9), "u0": st.integers(0, 5), "n0": st.integers(-5, 5)}
)


def fold(tree, leaf, side):
    if isinstance(tree, tuple):
        return tree[0][side](fold(tree[1], leaf, side), fold(tree[2], leaf, side))
    return leaf(tree) if isinstance(tree, str) else tree


@settings(max_examples=600, derandomize=True, deadline=None)
@given(TREES, VALUES)
def test_symbolic_arithmetic_agrees_with_integers(tree, values):
    try:
        want = fold(tree, values.get, 1)
    except ZeroDivisionError:
        return
    size = fold(tree, sizes.symbol, 0)
    assert sizes.evaluate(size, values) == want
    assert eval(str(size), dict(values)) == want
    bound = sizes.lower_bound(size)
    assert bound is None or bound <= want


def test_exact_divisions_simplify():
    assert (4 * s0 * s1 + 4 * s1) // (s0 + 1) == 4 * s1
    assert (8 * s0) % 4 == 0
    assert s0 + 1 - s0 == 1


def test_ranges_answer_without_an_oracle():
    assert not facts.equal(s0, 1)
    assert facts.at_least(s0 * s1, s0)
    assert facts.at_least(u0, 0)
    for question in (lambda: facts.equal(u0, 1), lambda: facts.at_least(n0, 0), lambda: facts.equal(s0, s1)):
        with pytest.raises(Undecided):
            question()


def test_assumptions_answer_what_follows_from_them():
    with facts.assuming((Condition(s0 - 10, ">="), Condition(s0 - s1, "!="))):
        assert facts.at_least(s0, 7)
        assert not facts.equal(s0, 3)
        assert not facts.equal(s1, s0)
        assert not facts.known_at_least(s0, 11)


def test_the_oracle_hears_only_open_questions():
    asked = []
    with facts.consulting(lambda condition: asked.append(str(condition)) or True):
        assert facts.at_least(s0, 2)
        assert facts.equal(s0, s1)
    assert asked == ["s0 - s1 == 0"]
