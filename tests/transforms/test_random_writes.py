"""Functionalization, simplification and re-inplacing against eager, on seeded random programs of views and writes."""

import random

import pytest

from sferic.ir import evaluate
from sferic.ir.errors import CheckFailed, SfericError
from tests.support.differential import assert_same, observe
from tests.support.lowering import lowered
from tests.support.recording import record
from tests.support.tensor_programs import draw_program


def check(seed):
    """Whether the program could be compared. It is recorded on other numbers than it is run on."""
    program = draw_program(random.Random(seed), gradients=0)
    function, sizes = program.function(), program.settings[0]
    arguments = program.arguments(sizes, 0)[1]
    recording = record(function, *arguments)
    places = [next(at for at, given in enumerate(arguments) if given is value) for value in recording.inputs]
    overlaps = [(0, len(places) - 1)] if program.share and len(places) == len(arguments) else []
    try:
        graph = lowered(recording.graph, overlaps)
        got = observe(lambda *arguments: evaluate(graph, *[arguments[at] for at in places]), program, sizes, 1)
    except SfericError as error:
        if isinstance(error, CheckFailed) or "can't compile" in str(error):
            return False
        raise
    try:
        assert_same(got, observe(function, program, sizes, 1))
    except AssertionError as error:
        raise AssertionError(f"seed {seed}: {error}{program}{graph}") from None
    return True


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_random_programs_match_eager(first):
    assert sum(map(check, range(first, first + 100))) >= 90
