"""Running a program under the grad and autocast modes that its graph assumes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from sferic.ir.graph import Graph

Run = Callable[..., tuple[Any, ...]]


def under_modes(run: Run, functional: Graph, grad_enabled: bool | None, autocast: Sequence[str]) -> Run:
    """`run` itself wherever the caller's modes do no harm, since a wrapper costs as much as a small kernel."""
    if any(value.requires_grad for value in functional.inputs) or _tracks_gradients(functional):
        wanted = _tracks_gradients(functional)
        if grad_enabled is not wanted:
            run = _with_grad_mode(run, wanted)
    for device_type in autocast:
        run = without_autocast(run, device_type)
    return run


def without_autocast(run: Run, device_type: str) -> Run:
    """A graph has its casts written out."""

    def run_without_autocast(*inputs: Any) -> tuple[Any, ...]:
        before = torch.is_autocast_enabled(device_type)
        torch.set_autocast_enabled(device_type, False)
        try:
            return run(*inputs)
        finally:
            torch.set_autocast_enabled(device_type, before)

    return run_without_autocast


def _with_grad_mode(run: Run, enabled: bool) -> Run:
    def run_in_grad_mode(*inputs: Any) -> tuple[Any, ...]:
        with torch.set_grad_enabled(enabled):
            return run(*inputs)

    return run_in_grad_mode


def _tracks_gradients(functional: Graph) -> bool:
    """Whether a gradient can flow into something that the caller sees afterwards."""
    inputs = set(functional.inputs)
    if any(output.requires_grad and output not in inputs for output in functional.outputs):
        return True
    return any(value.requires_grad for node in functional.nodes if node.writes for value in node.inputs)
