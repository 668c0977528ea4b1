"""Python programs for the interpreter's tests. Each public function of these modules is one program."""

import sys
import types

from tests.support.programs import language, library


def programs_in(module):
    members = vars(module).items()
    return {
        name: member
        for name, member in members
        if type(member) is types.FunctionType and member.__module__ == module.__name__ and name[0] != "_"
    }


def _from_text(name, text):
    """Syntax that older Pythons can't parse stays text until it is needed."""
    module = types.ModuleType(name)
    exec(compile(text, f"{name}.py", "exec"), vars(module))
    return programs_in(module)


_TYPE_PARAMETERS = """
def type_parameters():
    def first[T: int, U: (int, str), *Ts, **P](items: list[T]) -> T:
        return items[0]
    type Pair[K] = tuple[K, K]
    return first([3]), [parameter.__name__ for parameter in first.__type_params__], Pair.__name__

def annotation_scope_in_class():
    outer = int
    class Box:
        inner = str
        def method[T](self, a: inner, b: outer, c: float): ...
    return Box.method.__annotate__(1) if hasattr(Box.method, "__annotate__") else Box.method.__annotations__
"""
_TEMPLATES = """
from __future__ import annotations

def annotations_as_text():
    class Box:
        size: int = 1
    return Box.__annotations__

def template_strings():
    width = 3
    template = t"a {width!r:>{width}} b {width}"
    return template.strings, template.values
"""

LANGUAGE = programs_in(language)
if sys.version_info >= (3, 12):
    LANGUAGE |= _from_text("type_parameters", _TYPE_PARAMETERS)
if sys.version_info >= (3, 14):
    LANGUAGE |= _from_text("templates", _TEMPLATES)
LIBRARY = programs_in(library)
