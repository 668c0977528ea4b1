"""Stand-ins that print as the objects of an eager run would."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from attrs import frozen


@frozen(repr=False)
class Shown:
    """An object of which only the text is left."""

    as_str: str
    as_repr: str

    def __str__(self) -> str:
        return self.as_str

    def __repr__(self) -> str:
        return self.as_repr


def with_history(data: torch.Tensor, history: str | bool, is_parameter: bool) -> torch.Tensor:
    """A tensor whose `grad_fn` has the name `history`, or a leaf that requires grad if `history` is true."""
    if is_parameter:
        return torch.nn.Parameter(data, bool(history))
    if not isinstance(history, str):
        return data.requires_grad_() if history else data
    with torch.enable_grad():
        result: torch.Tensor = _identity(history).apply(data.requires_grad_())
    return result


@cache
def _identity(name: str) -> Any:
    function: Any = type("Identity", (torch.autograd.Function,), {"forward": staticmethod(lambda _, x: x.clone())})
    with torch.enable_grad():
        type(function.apply(torch.zeros((), requires_grad=True)).grad_fn).__name__ = name
    return function
