"""Choosing the frontend for a callable."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sferic.options import Options
from sferic.report import Report


def compile_callable(function: Callable[..., Any], options: Options, report: Report | None = None) -> Any:
    if options.frontend == "fx":
        from sferic.backend import compile_with_fx

        return compile_with_fx(function, options, report)
    from sferic.function import compile_function

    return compile_function(function, options, report)
