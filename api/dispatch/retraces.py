"""Saying why a call needs a new trace, and warning of a function that is traced more often than it is served."""

from __future__ import annotations

from typing import Any

import torch

from sferic.dispatch.dynamic import DynamicPolicy
from sferic.dispatch.variants import Args, Kwargs
from sferic.frontends.bytecode.kinds import ATOMS, is_numpy_number
from sferic.frontends.guards.boundary import Guard, GuardKind
from sferic.frontends.guards.failures import Failure
from sferic.frontends.guards.paths import MISSING, fetch, show
from sferic.ir.errors import reraise_interruption, warn_or_raise
from sferic.report import Report

WARNING_TRACES = 8

_ADVICE = {
    GuardKind.EQUALS: "Each value needs a trace: keep to a few, or use it outside the compiled function",
    GuardKind.IS: "Each such object needs a trace: make it once, and pass the same one",
    GuardKind.LENGTH: "Each length needs a trace: pass one tensor, or pad to a few lengths",
}


def reason_for(
    failure: Failure | None, args: Args, kwargs: Kwargs, policy: DynamicPolicy, is_first: bool = False
) -> str:
    """Why the nearest variant turns this call down. Ask before the call runs, since it may change the value."""
    if failure is None:
        return "the first call" if is_first else "no variant has been kept"
    guard, sentences = failure.explain, [" ".join(str(failure).split())]
    if isinstance(guard, Guard):
        try:
            sentences[0] += _found_text(guard.kind, fetch(guard.path, args, kwargs))
        except Exception as error:  # the path may lead nowhere in this call
            reraise_interruption(error)
        if guard.where:
            sentences.append(f"The code at {guard.where} reads it")
        if guard.kind is GuardKind.EQUALS and policy.will_vary(guard.path):
            sentences.append("It is left free from here on")
        elif guard.kind in _ADVICE and not any(guard.expected is flag for flag in (None, True, False, MISSING)):
            sentences.append(_ADVICE[guard.kind])
    if policy.dynamic is False:
        sentences.append("Without `dynamic=False`, sizes and numbers that change would share a variant")
    return ". ".join(sentences)


def _found_text(kind: GuardKind, found: Any) -> str:
    if kind is GuardKind.TYPE:
        return f": it is {show(type(found))}"
    if kind is GuardKind.LENGTH and type(found) in (list, tuple, torch.Size):
        return f": it is {len(found)}"
    return f": it is {show(found)}" if kind in (GuardKind.EQUALS, GuardKind.IS) and _is_plain(found) else ""


def _is_plain(value: object) -> bool:
    """Whether showing the value runs none of the user's code."""
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return type(value) in ATOMS or is_numpy_number(type(value))


def warn_if_wasteful(report: Report, traces: int, reason: str) -> None:
    """It is no fallback, so `strict=True` doesn't make it an error."""
    if traces >= WARNING_TRACES and report.hits < traces and warn_if_wasteful not in report.warned:
        report.warned.add(warn_if_wasteful)
        problem = f"{report.name} keeps being traced, with {traces} traces and {report.hits} hits. This time, {reason}"
        warn_or_raise(problem, "`sferic.explain` gives the reason for each trace")
