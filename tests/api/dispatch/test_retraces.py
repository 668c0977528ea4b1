"""A retrace says which value changed, which line and op needed it fixed, and what to do."""

import inspect
import warnings

import pytest
import torch

import sferic
from tests.support.eager import served, without_kernels

X = torch.arange(8.0)


def last_reason(function, *calls, **options):
    fast = without_kernels(function, **options)
    for args in calls:
        fast(*args)
    events = str(sferic.explain(fast)).split("\n\n")[1]
    return " ".join(events.split(f"call {len(calls)}: traced: ")[1].split())


def line(function, offset=1):
    return f"test_retraces.py:{inspect.getsourcelines(function)[1] + offset}"


def test_a_number_that_python_needs():
    def repeat(x, times):
        return [x + at for at in range(times)]

    reason = last_reason(repeat, (X, 2), (X, 3), (X, 4))
    assert "`times == 3` failed: `times` is 4" in reason
    assert f"{line(repeat)} needs it fixed" in reason and "a few values" in reason
    assert "it is 3 It is left free from here on" in last_reason(repeat, (X, 2), (X, 3))
    assert "Without `dynamic=False`" in last_reason(repeat, (X, 2), (X, 3), dynamic=False)


def test_a_size_that_python_needs():
    def rows(x):
        return list(x)

    reason = last_reason(rows, (X[:3],), (X[:4],), (X[:5],))
    assert "`x.shape == (4)` failed: it is (5,)" in reason
    assert line(rows) in reason and "outside the compiled function" in reason


def test_a_size_that_an_op_depends_on():
    def head(x):
        return x[:5] * 2

    reason = last_reason(head, (X[:3],), (X[:4],), (X[:7],))
    assert f"aten.slice at {__file__}" in reason and line(head) in reason and "`x.shape[0]` is 7" in reason


def test_a_branch_on_a_size():
    def crop(x):
        return x[:5] if x.shape[0] > 5 else x

    reason = last_reason(crop, (X[:3],), (X[:4],), (X[:7],))
    assert "`x.shape[0] <= 5` failed: `x.shape[0]` is 7" in reason and f"{line(crop)} depends on this" in reason


def test_a_size_that_comes_from_data():
    def each(x):
        kept = x[x > 0]
        return list(range(len(kept)))

    reason = last_reason(each, (X,), (X - 2,))
    assert "the check `kept.shape[0] == 7` failed" in reason and f"{line(each, 2)} needs it fixed" in reason


def test_a_branch_on_data():
    def clip(x):
        peak = x.abs().max()
        return x / peak if peak > 1 else x

    reason = last_reason(clip, (X,), (X * 0,))
    assert "the check `peak > 1` failed" in reason and line(clip, 2) in reason and "torch.where" in reason


def test_a_branch_on_a_float():
    def scale(x, rate):
        return x * rate if rate * 2 < 1.5 else x

    reason = last_reason(scale, (X, 0.1), (X, 0.2), (X, 0.9))
    assert "the check `(rate * 2) < 1.5` failed" in reason and line(scale) in reason


def test_the_length_of_a_list():
    def total(parts):
        return sum(parts)

    reason = last_reason(total, ([X],), ([X, X + 1],))
    assert "`len(parts) == 1` failed: it is 2" in reason and line(total) in reason and "pad" in reason


def count(x, times):
    return x * len(range(times))


@pytest.mark.parametrize(("repeats", "expected"), [(1, 1), (3, 0)])
def test_one_warning_when_traces_outnumber_hits(repeats, expected):
    fast = without_kernels(count, strict=True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for times in range(2, 14):
            for _ in range(repeats):
                fast(X, times)
    assert len(caught) == expected
    for warning in caught:
        assert warning.category is sferic.SfericWarning
        assert "8 traces and 0 hits" in str(warning.message) and line(count) in str(warning.message)


def test_max_traces_sets_the_limit():
    fast = without_kernels(count, max_traces=2)
    with pytest.warns(sferic.SfericWarning, match="traced 2 times.*max_traces.*`times` is 4"):
        for times in range(2, 6):
            assert fast(X, times).equal(X * times)
    assert (sferic.stats(fast).traces, sferic.stats(fast).fallbacks) == (2, 2)
    assert served(fast, X + 1, 3).equal((X + 1) * 3)


@pytest.mark.parametrize("limit", [0, -1, 2.0, True, None])
def test_a_limit_that_is_no_count(limit):
    with pytest.raises(sferic.SfericError, match="max_traces can't be"):
        sferic.compile(count, max_traces=limit)
