"""Make real frames that stand for interpreted ones, so that tracebacks, warnings and logs name the user's line."""

from __future__ import annotations

import os
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any, NamedTuple

import torch

from sferic import frontends
from sferic.ir import graph

_OURS = tuple(os.path.dirname(path) + os.sep for path in (frontends.__file__, graph.__file__))
_PACKAGE = os.path.dirname(str(sys.modules["sferic"].__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep


def is_library(filename: str) -> bool:
    """Whether a line of this file would tell the user less than the line that called it."""
    in_standard_library = filename.startswith(_STANDARD) and "-packages" not in filename
    return in_standard_library or filename.startswith((_TORCH, _PACKAGE, *_OURS, "<frozen ", "<string>"))


class Site(NamedTuple):
    filename: str
    name: str
    line: int
    globals: dict[str, Any]


# All on one line, so that moving the first line moves it all.
_FORWARD = (lambda _function, /, *_args, **_kwargs: _function(*_args, **_kwargs)).__code__


def _idle() -> Iterator[None]:
    yield


@lru_cache(maxsize=1024)
def _moved(template: CodeType, filename: str, name: str, line: int) -> CodeType:
    flags = template.co_flags & ~annotations.compiler_flag  # which `exec` would inherit
    return template.replace(co_flags=flags, co_filename=filename, co_name=name, co_qualname=name, co_firstlineno=line)


def called_from(sites: Sequence[Site], function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, as called through these frames, innermost first."""
    for filename, name, line, globals_ in sites:
        function = partial(FunctionType(_moved(_FORWARD, filename, name, line), globals_), function)
    return function


def stand_in(site: Site) -> FrameType:
    frame: FrameType = FunctionType(_moved(_idle.__code__, *site[:3]), site.globals)().gi_frame
    return frame


def without_interpreter(traceback: TracebackType | None) -> TracebackType | None:
    """The traceback less its leading entries that only show the interpreter at work."""
    while traceback is not None:
        code = traceback.tb_frame.f_code
        if not code.co_filename.startswith(_OURS) and code.co_varnames != _FORWARD.co_varnames:
            break
        traceback = traceback.tb_next
    return traceback
