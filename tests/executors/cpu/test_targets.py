"""Generated C under sanitizers, and for other compilers and processors."""

import pytest

import sferic.testing
from tests.support.primitive_programs import check_program
from tests.support.standalone import TARGETS, StandaloneExecutor, build_program

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=TARGETS)
def executor(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    (folder / "empty.c").write_text("int main(void) { return 0; }")
    build_program(request.param, [folder / "empty.c"], folder / "empty")
    return StandaloneExecutor(request.param, folder)


@pytest.mark.parametrize("name", sferic.testing.CASES)
def test_suite(executor, name):
    assert sferic.testing.check(executor, name).claimed


@pytest.mark.parametrize("seed", range(2000, 2020))
def test_random_programs(executor, seed):
    check_program(seed, executor)
