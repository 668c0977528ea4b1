"""The interpreter against native execution."""

import dis
import functools
from types import FunctionType

import pytest

import sferic
from sferic.frontends.bytecode import calls, decoder, frames
from sferic.frontends.bytecode.frames import is_library
from tests.support.eager import assert_same, served, without_kernels
from tests.support.programs import LANGUAGE, LIBRARY, library

# No function holds these: they belong to modules, to the prompt, or to CPython's own machinery.
NOT_IN_FUNCTIONS = {
    "CACHE", "RESERVED", "IMPORT_STAR", "PRINT_EXPR", "INTERPRETER_EXIT", "ENTER_EXECUTOR", "EXIT_INIT_CHECK",
}  # fmt: skip


@pytest.mark.parametrize("name", LANGUAGE)
def test_language(name):
    program = LANGUAGE[name]
    fast = without_kernels(program, strict=True)
    assert_same(fast(), program())
    assert_same(served(fast), program())


@pytest.mark.parametrize("name", LANGUAGE)
def test_language_after_a_refusal(name, monkeypatch):
    """Frames that are running when the recording stops are finished by the interpreter."""
    start = calls.start

    def interpret_all(vm, function, args, kwargs):
        if type(function) is FunctionType and not is_library(function.__code__.co_filename):
            vm.refuse("the test says so")
            return calls.enter(vm, function, args, kwargs)
        return start(vm, function, args, kwargs)

    monkeypatch.setattr(calls, "start", interpret_all)
    with pytest.warns(sferic.SfericWarning, match="the test says so"):
        assert_same(without_kernels(LANGUAGE[name])(), LANGUAGE[name]())


@pytest.mark.parametrize("name", LIBRARY)
def test_library(name):
    program = LIBRARY[name]
    program(library.State())  # fills the caches of the standard library
    fast = without_kernels(program, strict=True)
    for count in (3, 1):
        got_state, want_state = library.State(), library.State()
        for _ in range(count):
            assert_same(fast(got_state), program(want_state))
            assert_same(got_state, want_state)
    assert sferic.stats(fast).hits


def test_the_programs_reach_every_opcode(monkeypatch):
    reached = set()

    def watch(operation, vm, frame, arg):
        reached.add((frame.code, frame.code.decoded.offsets[frame.next - 1]))
        return operation(vm, frame, arg)

    watched = {name: functools.partial(watch, operation) for name, operation in frames.OPERATIONS.items()}
    monkeypatch.setattr(frames, "OPERATIONS", watched)
    frames.prepared_code.cache_clear()
    try:
        for program in LANGUAGE.values():
            without_kernels(program, strict=True)()
    finally:
        frames.prepared_code.cache_clear()
    seen = set()
    for code in {code for code, _ in reached}:
        for name, _, start, following in decoder.opcodes(code.native):
            leaves_no_instruction = following - 2 not in code.decoded.offsets
            if leaves_no_instruction or (code, following - 2) in reached:
                seen.add(name)
                seen.add(dis.opname[code.native.co_code[start]])
    real = {name for name, number in dis.opmap.items() if number < 256 and not name.startswith("INSTRUMENTED")}
    assert real - seen - NOT_IN_FUNCTIONS == set()
