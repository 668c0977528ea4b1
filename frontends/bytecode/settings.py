"""Call a pure native function, and notice when it also reads a setting of the process, such as the locale."""

from __future__ import annotations

import copy
import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from sferic.frontends.guards.boundary import GuardKind
from sferic.frontends.guards.paths import CallResult
from sferic.ir.errors import reraise_interruption

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter

# The decimal context, with its flags; the time zone, and the locale's names for days and months.
_STATEFUL_PACKAGES = ("decimal", "datetime")
_PRINTING = ("str", "repr", "ascii", "format", "mod", "__str__", "__repr__", "__format__", "__mod__")
_LOCALE_FORMAT = re.compile(r"n(}|$)")
_FEWEST_DIGITS = sys.int_info.str_digits_check_threshold  # to which `sys.set_int_max_str_digits` can lower the limit
_LONG_INT = 10 ** (_FEWEST_DIGITS - 1)
_NUMPY_ERRORS = {"divide by zero": "divide", "overflow": "over", "underflow": "under", "invalid value": "invalid"}


def compute(vm: Interpreter, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function on guarded arguments. If the result depends on more than them, the guards make the call again."""
    if not vm.recording:
        return function(*args, **kwargs)
    values = list(_flattened((getattr(function, "__self__", None), function, args, kwargs)))
    packages = {str((value if isinstance(value, type) else type(value)).__module__) for value in values}
    name = getattr(function, "__name__", "")
    is_stateful = not packages.isdisjoint(_STATEFUL_PACKAGES) or _follows_settings(name, values)
    if "numpy" in packages or str(getattr(function, "__module__", "")).startswith("numpy"):
        is_stateful = is_stateful or name in _PRINTING or _reports_errors(vm, function, args, kwargs)
    if not is_stateful:
        return function(*args, **kwargs)
    again = functools.partial(function, *map(_snapshot, args), **kwargs)
    try:
        result = function(*args, **kwargs)
    except Exception:
        vm.refuse(f"`{name}` raises an error that may depend on the process's settings", transient=True)
        raise
    if vm.outside.is_constant(result):
        repeated = CallResult(functools.update_wrapper(again, function, updated=()), ())
        vm.outside.guard(GuardKind.EQUALS, repeated, result)
    else:
        vm.refuse(f"what `{name}` does here depends on the process's settings")
    return result


def _flattened(value: Any) -> Iterator[Any]:
    if type(value) in (tuple, list, dict):
        for item in value.values() if type(value) is dict else value:
            yield from _flattened(item)
    else:
        yield value


def _snapshot(value: Any) -> Any:
    """What the function may write to is copied: arrays, and the containers that could hold them."""
    if type(value) in (tuple, list):
        return type(value)(map(_snapshot, value))
    if type(value) is dict:
        return {key: _snapshot(item) for key, item in value.items()}
    return copy.copy(value) if type(value).__name__ == "ndarray" else value


def _follows_settings(name: str, values: list[Any]) -> bool:
    """The locale, or the limit on the digits of an int."""
    formats_number = "format" in name and any(type(value) in (int, float, complex) for value in values)
    for value in values:
        if type(value) is int and abs(value) > _LONG_INT and name in (*_PRINTING, "dumps"):
            return True
        if type(value) is str and formats_number and _LOCALE_FORMAT.search(value):
            return True
        if type(value) in (str, bytes) and name in ("int", "loads") and len(value) >= _FEWEST_DIGITS:
            return True
        if isinstance(value, re.Pattern) and value.flags & re.LOCALE:
            return True
    return False


def _reports_errors(vm: Interpreter, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether NumPy would warn or raise. A trial on copies shows it, so only such calls guard the error state."""
    numpy, met = sys.modules["numpy"], set()
    with numpy.errstate(all="call", call=lambda kind, _: met.add(_NUMPY_ERRORS[kind])):
        try:
            function(*_snapshot(args), **_snapshot(kwargs))
        except Exception as error:  # the real call raises it too
            reraise_interruption(error)
            return False
    return any(vm.outside.guarded_call(_numpy_handling, kind) != "ignore" for kind in sorted(met))


def _numpy_handling(kind: str) -> Any:
    return sys.modules["numpy"].geterr()[kind]
