"""Random programs whose outside state changes between calls find no missing guard, unless one is planted."""

import os

import pytest
from hypothesis import HealthCheck, Phase, given, settings

from sferic.frontends.bytecode.outside import Outside
from sferic.frontends.guards.boundary import GuardKind
from tests.support import stateful_programs

LONG_RUN = int(os.environ.get("SFERIC_PROGRAMS", "20000"))


def run_programs(count, shrink=True, derandomize=True, bodies=stateful_programs.bodies, rounds=1):
    hits = []

    @settings(
        max_examples=count,
        derandomize=derandomize,
        database=None,
        deadline=None,
        phases=[Phase.generate, *[Phase.shrink] * shrink],
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
    @given(bodies, stateful_programs.calls)
    def run(body, plan):
        hits.append(stateful_programs.check(body, plan * rounds))

    run()
    assert sum(hits) > len(hits)


def test_random_programs_match_eager():
    run_programs(100)


@pytest.mark.slow
def test_many_random_programs_match_eager():
    run_programs(LONG_RUN, derandomize=False)


def test_random_programs_with_opaque_calls_match_eager():
    run_programs(40, bodies=stateful_programs.opaque_bodies, rounds=2)


@pytest.mark.slow
def test_many_random_programs_with_opaque_calls_match_eager():
    run_programs(LONG_RUN // 4, derandomize=False, bodies=stateful_programs.opaque_bodies, rounds=2)


@pytest.mark.parametrize("dropped", [GuardKind.EQUALS, GuardKind.LACKS, GuardKind.SAME])
def test_a_planted_missing_guard_is_caught(monkeypatch, dropped):
    guard = Outside.guard
    monkeypatch.setattr(Outside, "guard", lambda self, test, *rest: test is dropped or guard(self, test, *rest))
    with pytest.raises(AssertionError, match=r"^(?!assert \d+ > \d+)"):
        run_programs(400, shrink=False)
