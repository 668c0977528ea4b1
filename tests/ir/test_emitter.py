"""Generated Python keeps users' text as data, and shows its lines only for as long as it lives."""

import inspect
import linecache
import traceback
import weakref

import pytest

from sferic.ir.emitter import PythonEmitter


def returning(value, hint="constant"):
    emitter = PythonEmitter()
    with emitter.block("def generated()"):
        name = emitter.fresh(hint)
        emitter.line(f"{name} = {emitter.constant(value, hint)}", f"return {name}")
    return emitter.define("test")


@pytest.mark.parametrize("text", ["", "0", "class", "a b", "x'\"\n\\", "ﬁ"])
def test_any_text_can_be_a_name_or_a_constant(text):
    assert returning(text, text)() is text


def test_a_function_takes_its_lines_and_constants_with_it():
    held = {1}
    function, duplicate, reference = returning(held), returning(held), weakref.ref(held)
    filename = function.__code__.co_filename
    del held, duplicate
    assert inspect.getsource(function).startswith("def generated():")
    del function
    assert reference() is None and filename not in linecache.cache


def test_a_long_function_shows_its_lines_too():
    emitter = PythonEmitter()
    with emitter.block("def generated()"):
        emitter.line(*[f"x = '{'-' * 1000}'"] * 200, "raise ValueError")
    function = emitter.define("test")
    assert inspect.getsource(function) == emitter.text
    with pytest.raises(ValueError) as raised:
        function()
    assert "    raise ValueError\n" in traceback.format_tb(raised.tb)[-1]
