"""What a test case is: a function, and a way to draw inputs for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from attrs import frozen

_EDGES = (0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, 1e-20, 88.0, -88.0, 100.0, -110.0, 3e4, 1e30, -1e30)


class Draw:
    """Makes the inputs of one call. Each `turn` has other values, and other sizes where `size` is asked."""

    def __init__(self, turn: int, device: torch.device) -> None:
        self.turn, self.device = turn, device
        self._generator = torch.Generator().manual_seed(turn)

    def size(self, *sizes: int) -> int:
        """A size that changes from call to call."""
        return sizes[self.turn % len(sizes)]

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float64).to(self.device, dtype)

    def leaf(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Normal values whose gradient is compared too."""
        return self.normal(*shape, dtype=dtype).requires_grad_()

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.randint(low, high, shape, generator=self._generator).to(self.device, dtype)

    def mask(self, *shape: int) -> torch.Tensor:
        return self.integers(0, 2, *shape, dtype=torch.bool)

    def edges(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Zeros of both signs, ties, huge and tiny values, infinities and NaN, in a new order."""
        values = torch.tensor([*_EDGES, torch.inf, -torch.inf, torch.nan], dtype=torch.float64)
        return values[torch.randperm(len(values), generator=self._generator)].to(self.device, dtype)


@frozen
class Case:
    function: Callable[..., Any]
    inputs: Callable[[Draw], Sequence[Any]]
    kernels: int | None = None  # how many the `cpu` executor's planning gives, backward included
    dynamic: bool = False  # compiled for symbolic sizes
    exact: bool = False  # the very values of eager, and its signs of zero
    raises: type[Exception] | None = None  # what the inputs of the last turn make eager raise
