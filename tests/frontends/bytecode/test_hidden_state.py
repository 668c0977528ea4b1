"""State that a function reads without naming it: replaced methods of tensors, and the settings of the process."""

import contextlib
import datetime
import decimal
import enum
import operator
import os
import sys
import time
import types
import warnings
import weakref
from unittest import mock

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional

import sferic
from tests.support.eager import assert_same, served, without_kernels


def assert_follows(function, change, make=lambda: torch.rand(3) + 1):
    """Compiled code serves it before, during and after a change that shows in its result."""
    fast, results, same = without_kernels(function, strict=True), [], make()
    for context in (contextlib.nullcontext(), change, contextlib.nullcontext()):
        with context:
            fast(make())
            x = make()
            got, want = served(fast, x), function(x)
            results.append(function(same))
        assert_same(got, want)
    assert repr(results[0]) != repr(results[1])


def other_way(self, *_):
    return torch.neg(self).cos()


@pytest.mark.parametrize("owner", [torch.Tensor, nn.Parameter])
@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("__add__", lambda x: x + 1),
        ("__rmul__", lambda x: 2 * x),
        ("__rsub__", lambda x: 2 - x),
        ("__pow__", lambda x: x**2),
        ("__matmul__", lambda x: x @ x),
        ("__gt__", lambda x: 1 < x),  # noqa: SIM300
        ("__neg__", lambda x: -x),
        ("__abs__", abs),
        ("sum", lambda x: x.sum()),
        ("norm", lambda x: x.norm()),
    ],
)
def test_a_replaced_method_of_tensors(owner, name, function):
    def make():
        x = torch.rand(3) + 1
        return x if owner is torch.Tensor else nn.Parameter(x, requires_grad=False)

    assert_follows(function, mock.patch.object(owner, name, other_way), make)


@pytest.mark.parametrize(
    ("name", "function", "replacement"),
    [
        ("__iadd__", lambda x: operator.iadd(x * 1, 1), other_way),
        ("__len__", lambda x: x * len(x), lambda _: 7),
        ("__bool__", lambda x: x if x.sum() else -x, lambda _: False),
        ("__float__", lambda x: x * float(x.sum()), lambda _: 7.0),
        ("__iter__", lambda x: [*x], lambda x: iter([x])),
        ("__contains__", lambda x: 9 in x, lambda *_: True),
        ("__setitem__", lambda x: (y := x * 1, operator.setitem(y, 0, 5))[0], lambda *_: None),
    ],
)
def test_a_replaced_protocol_of_tensors(name, function, replacement):
    assert_follows(function, mock.patch.object(torch.Tensor, name, replacement))


@pytest.mark.parametrize(
    ("owner", "function"), [(torch, lambda x: torch.relu(x)), (functional, nn.ReLU()), (torch, nn.ReLU())]
)
def test_a_replaced_function_of_torch(owner, function):
    assert_follows(function, mock.patch.object(owner, "relu", lambda x, **_: x.cos()))


def test_replaced_indexing():
    # On `Tensor` itself, Python would go on taking tensors for sequences after the replacement is gone.
    change = mock.patch.object(nn.Parameter, "__getitem__", other_way)
    assert_follows(lambda x: x[0], change, lambda: nn.Parameter(torch.rand(3), requires_grad=False))


def test_a_method_that_one_tensor_hides():
    fast, x = without_kernels(lambda x: x.sin()), torch.ones(2)
    fast(x)
    x.sin = x.cos
    fast(x)
    assert_same(served(fast, x), x.cos())


def test_a_replaced_method_that_an_operator_of_torchs_calls():
    fast, x = without_kernels(lambda x: 2 / x), torch.ones(2)
    fast(x)
    with mock.patch.object(torch.Tensor, "reciprocal", other_way), warnings.catch_warnings(action="ignore"):
        assert_same(fast(x), 2 / x)


THIRD = decimal.Decimal(1) / 3


@pytest.mark.parametrize(
    "number",
    [
        lambda: decimal.Decimal(2) / 3,
        lambda: +THIRD,
        lambda: THIRD.sqrt(),
        lambda: sum([THIRD, THIRD]),
        lambda: f"{decimal.Decimal('0.55'):.1f}",
        lambda: round(decimal.Decimal("0.55"), 1),
    ],
)
def test_the_decimal_context(number):
    assert_follows(lambda x: x * float(number()), decimal.localcontext(prec=1, rounding=decimal.ROUND_DOWN))


def test_decimal_flags_are_raised_on_each_call():
    fast = without_kernels(lambda: float(THIRD / 7))
    with decimal.localcontext() as context:
        fast()
        context.clear_flags()
        served(fast)
        assert context.flags[decimal.Inexact]


@contextlib.contextmanager
def time_zone(name):
    try:
        with mock.patch.dict("os.environ", TZ=name):
            time.tzset()
            yield
    finally:
        time.tzset()


@pytest.mark.parametrize(
    "hours",
    [
        lambda: datetime.datetime.fromtimestamp(86400).hour,
        lambda: datetime.datetime(1970, 1, 3).timestamp() / 3600,
        lambda: datetime.datetime(2000, 1, 1, tzinfo=datetime.UTC).astimezone().hour,
    ],
)
def test_the_time_zone(hours):
    assert_follows(lambda x: x * hours(), time_zone("XYZ-7:13"))


def test_a_time_zone_of_ones_own():
    class Zone(datetime.tzinfo):
        def utcoffset(self, _):
            return datetime.timedelta(hours=self.hours)

    zone = Zone()
    zone.hours, noon = 1, datetime.datetime(2000, 1, 1, 12, tzinfo=zone)
    for hours in (lambda: noon.tzinfo.hours, lambda: noon.utcoffset().seconds):
        assert_follows(lambda x, hours=hours: x * hours(), mock.patch.object(zone, "hours", 2))


def test_the_working_directory_and_the_environment(tmp_path):
    assert_follows(lambda x: x * len(os.getcwd()), contextlib.chdir(tmp_path))
    assert_follows(lambda x: x * len(os.path.expanduser("~")), mock.patch.dict(os.environ, HOME=str(tmp_path)))


def test_numpys_print_options():
    assert_follows(lambda x: x * len(str(numpy.arange(3) / 3)), numpy.printoptions(precision=2))


@pytest.mark.parametrize("function", [lambda: numpy.exp(-1e4), lambda: float(numpy.exp(numpy.full(2, -1e4))[0])])
def test_numpys_error_state(function):
    fast = without_kernels(function)
    fast()
    assert served(fast) == 0
    with numpy.errstate(under="raise"), pytest.raises(FloatingPointError):
        fast()


def test_the_limit_on_digits():
    fast, before = without_kernels(lambda: len(str(10**700))), sys.get_int_max_str_digits()
    fast()
    assert served(fast) == 701
    sys.set_int_max_str_digits(640)
    try:
        with pytest.raises(ValueError, match="limit"):
            fast()
    finally:
        sys.set_int_max_str_digits(before)


def test_a_constant_whose_methods_read_state():
    settings = {"scale": 2}

    class Level(enum.Enum):
        HIGH = 1

        def __str__(self):
            return "x" * settings["scale"]

        def __float__(self):
            return float(settings["scale"])

    for number in (lambda: len(f"{Level.HIGH}"), lambda: float(Level.HIGH)):
        assert_follows(lambda x, number=number: x * number(), mock.patch.dict(settings, scale=3))


def test_a_decimal_context_of_ones_own_is_no_constant():
    context = decimal.Context(prec=5)
    fast = without_kernels(lambda: float(context.divide(1, 3)) + context.prec)
    with warnings.catch_warnings(action="ignore", category=sferic.SfericWarning):
        for context.prec in (5, 5, 2, 2):
            assert fast() == float(context.divide(1, 3)) + context.prec


def replaces_what_it_watches(state, x):
    reference = weakref.ref(state.cache)
    state.cache = x * 2
    return reference() is None


def reads_what_it_replaces(state, x):
    state.cache = state.cache + x
    return state.reference() is None


def stores_for_a_while(state, x):
    state.cache = x * 2
    reference = weakref.ref(state.cache)
    state.cache = None
    return reference() is None


def looks_in_a_weak_dict(state, x):
    state.cache = state.cache + x
    return "cache" not in state.table


@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.parametrize(
    "function", [replaces_what_it_watches, reads_what_it_replaces, stores_for_a_while, looks_in_a_weak_dict]
)
def test_a_weak_reference_dies_with_its_tensor(function, is_held):
    def outcome(run):
        state = types.SimpleNamespace(cache=torch.ones(2))
        state.reference, state.table = weakref.ref(state.cache), weakref.WeakValueDictionary(cache=state.cache)
        state.other = state.cache if is_held else None
        return run(state, torch.ones(2))

    fast = without_kernels(function)
    assert [outcome(fast) for _ in range(5)] == [outcome(function)] * 5
    assert sferic.stats(fast).hits
