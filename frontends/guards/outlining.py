"""Moving the guards of a long entry into small functions, which equal layers share.

Python takes about 5 kB for each line of a function while it compiles it, and a deep model has thousands of guards.
"""

import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, TracebackType

from sferic.ir.emitter import PythonEmitter

MOST_INLINE = 2500  # lines. Fewer take little memory, and the calls would cost a hit more than sharing saves
SHORTEST, LONGEST = 64, 384  # lines in a stretch
_TITLE = "sferic guards"

# Strings, and words that don't follow a dot.
_TOKEN = re.compile(r"""('(?:[^'\\]+|\\.)*+'|"(?:[^"\\]+|\\.)*+"|(?<![.\w])\w+)""")
# What has a digit may differ between layers: a variable, a constant, an index or a child's name.
_IS_PASSED = re.compile(r"\d|^(?:args|kwargs|same)$").search

_functions: weakref.WeakValueDictionary[str, FunctionType] = weakref.WeakValueDictionary()  # by their text


def outline(entry: PythonEmitter, span: range, rank: Callable[[int], int]) -> None:
    """Replace these lines by calls. Each is `name = ...` or `if ...: return failures[its number]`.

    A call stands where its stretch began, and blank lines fill the rest, so each guard keeps its line's number.
    """
    if len(span) <= MOST_INLINE:
        return
    lines, stretches = entry.lines, list(_stretches(span, rank))
    needed = set(_TOKEN.findall("\n".join(lines[stretches[-1].stop :]))) if stretches else set()
    for stretch in reversed(stretches):
        first = lines[stretch.start]
        indent = first.removesuffix(first.lstrip())
        function, arguments, results = _as_function([lines[at].lstrip() for at in stretch], needed)
        needed.update(arguments)
        call = f"{entry.constant(function)}({', '.join(arguments)})"
        lines[stretch.start : stretch.stop] = [
            f"{indent}if type(found := {call}) is int: return failures[{stretch.start + 1} + found]",
            f"{indent}[{', '.join(results)}] = found",
            *[""] * (len(stretch) - 2),
        ]


def failed_line(traceback: TracebackType) -> int:
    """The number of the entry's line that raised, as it was before outlining."""
    inner = traceback.tb_next
    is_outlined = inner is not None and inner.tb_frame.f_code.co_filename.startswith(f"<{_TITLE} ")
    return traceback.tb_lineno + (inner.tb_lineno - 2 if inner and is_outlined else 0)


def _stretches(span: range, rank: Callable[[int], int]) -> Iterator[range]:
    """Each ends before the line of highest rank within reach, so lines that repeat are cut in the same places."""
    start = span.start
    while span.stop - start > LONGEST:
        stop = max(range(start + SHORTEST, start + LONGEST), key=rank)
        yield range(start, stop)
        start = stop


def _as_function(lines: Sequence[str], needed: set[str]) -> tuple[FunctionType, list[str], list[str]]:
    """The function, its arguments, and the `needed` variables that it returns, unless it returns where it failed."""
    checks = {at for at, line in enumerate(lines) if line.startswith("if ")}
    made = dict.fromkeys(line.partition(" = ")[0] for at, line in enumerate(lines) if at not in checks)
    heads = [line.rpartition(": return ")[0] if at in checks else line for at, line in enumerate(lines)]
    pieces = _TOKEN.split("\n".join(heads))
    tokens = pieces[1::2]
    names = {token: f"p{at}" for at, token in enumerate(filter(_IS_PASSED, dict.fromkeys(tokens)))}
    pieces[1::2] = map(names.get, tokens, tokens)
    arguments, results = [name for name in names if name not in made], [name for name in made if name in needed]
    emitter = PythonEmitter()
    with emitter.block(f"def guards({', '.join(names[name] for name in arguments)})"):
        renamed = enumerate("".join(pieces).split("\n"))
        emitter.line(*(f"{line}: return {at}" if at in checks else line for at, line in renamed))
        emitter.line(f"return ({''.join(f'{names[name]}, ' for name in results)})")
    if (function := _functions.get(text := emitter.text)) is None:
        function = _functions[text] = emitter.define(_TITLE)
    return function, arguments, results
