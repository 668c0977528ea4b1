"""Running a program under the modes, and on the stream, that its graph assumes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from sferic.ir.graph import Graph, tracks_gradients
from sferic.ir.ops.streams import switch
from sferic.runtime import Run


def under_modes(run: Run, functional: Graph, grad_enabled: bool | None, autocast: Sequence[str]) -> Run:
    """Wrap `run` only where the caller's modes would do harm, since a wrapper costs as much as a small kernel."""
    wanted = tracks_gradients(functional)
    if grad_enabled is not wanted and (wanted or any(value.requires_grad for value in functional.inputs)):
        run = _with_grad_mode(run, wanted)
    for device_type in autocast:
        run = without_autocast(run, device_type)
    return _keeping_stream(run) if any(node.op == switch for node in functional.nodes) else run


def without_autocast(run: Run, device_type: str) -> Run:
    """Autocast's casts are nodes of the graph already, so it must not add them again."""

    def run_without_autocast(*inputs: Any) -> tuple[Any, ...]:
        before = torch.is_autocast_enabled(device_type)
        torch.set_autocast_enabled(device_type, False)
        try:
            return run(*inputs)
        finally:
            torch.set_autocast_enabled(device_type, before)

    return run_without_autocast


def _keeping_stream(run: Run) -> Run:
    """Return to the caller's stream if a check fails, or an op raises, while another is current."""

    def run_and_return_to_stream(*inputs: Any) -> tuple[Any, ...]:
        stream = torch.cuda.current_stream()
        try:
            return run(*inputs)
        except BaseException:
            torch.cuda.set_stream(stream)
            raise

    return run_and_return_to_stream


def _with_grad_mode(run: Run, enabled: bool) -> Run:
    def run_in_grad_mode(*inputs: Any) -> tuple[Any, ...]:
        with torch.set_grad_enabled(enabled):
            return run(*inputs)

    return run_in_grad_mode
