"""Taking back a compiled call that can't finish."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from sferic.ir.errors import CheckFailed, SfericError

RandomState = list[tuple[torch.Generator, torch.Tensor]]


class Miss(SfericError):
    """The program stopped before it changed anything. `error` is what an op raised, or None if a check failed."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(str(cause))
        self.error = None if isinstance(cause, CheckFailed) else cause


class Mismatch(SfericError):
    """`check=True` found a result that differs from eager's. Never taken for a miss."""


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(device)
    generator: torch.Generator = module.default_generators[device.index or 0]
    return generator


def save_random_state(candidates: Sequence[object]) -> RandomState:
    return [(generator, generator.get_state()) for generator in candidates if isinstance(generator, torch.Generator)]


def restore_random_state(state: RandomState) -> None:
    for generator, saved in state:
        generator.set_state(saved)


def take_back(error: Exception, state: RandomState) -> Exception:
    """What to raise in place of `error`."""
    # A checkpoint around the call ends its recomputation by raising from a saved-tensor hook.
    if isinstance(error, Mismatch) or type(error).__module__ == "torch.utils.checkpoint":
        return error
    restore_random_state(state)
    # The traceback would keep the program's tensors alive, in a cycle with the frame that raises.
    return Miss(error.with_traceback(None))
