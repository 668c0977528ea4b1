"""Every private torch name that Sferic uses, so that a torch release which moves one is mended in one place.

A name that is read at import comes through `find`. If it is gone, Sferic still imports, and runs every call eagerly.
"""

from __future__ import annotations

import pkgutil
from typing import Any

import torch

from sferic.ir.errors import SfericError

missing: list[str] = []


class _Gone(type):
    """Stands for a missing name. As a class with every attribute, it fits into any table that is built at import."""

    def __getattr__(cls, name: str) -> Any:
        return cls

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        raise SfericError(why_unusable())


def find(path: str) -> Any:
    """The object at `module:attribute.attribute`."""
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        missing.append(path.replace(":", ".").rstrip("."))
        return _Gone("Gone", (), {})


def why_unusable() -> str | None:
    return f"torch {torch.__version__} has no `{missing[0]}`, which Sferic relies on" if missing else None
