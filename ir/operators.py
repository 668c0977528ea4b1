"""The names of ops. Calling one adds a node to the active builder."""

from __future__ import annotations

import functools
import zlib
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from attrs import frozen

from sferic.ir._torch import Schema, find_overload, overload_name, schema_of
from sferic.ir.errors import IRError

if TYPE_CHECKING:
    from sferic.ir.builder import Builder

__all__ = ["Op", "Packet", "aten", "prims", "scalar"]

OWN_NAMESPACES = ("prims", "scalar")
builders: ContextVar[tuple[Builder, ...]] = ContextVar("sferic_builders", default=())


def active_builder() -> Builder:
    stack = builders.get()
    if not stack:
        raise IRError("no graph is being built: call ops inside `with Builder() as builder:`, or inside a pass")
    return stack[-1]


@frozen(eq=False, repr=False)
class Op:
    """One of our own ops ("prims.add"), or an overload that torch's dispatcher knows ("aten.add.Tensor")."""

    name: str

    @staticmethod
    @functools.cache
    def of(overload: Any) -> Op:
        """The op for a `torch.ops` overload."""
        return Op(overload_name(overload))

    @property
    def is_own(self) -> bool:
        """Whether the op is Sferic's rather than torch's. Ours have no overloads, and no schema."""
        return self.name.count(".") == 1

    @property
    def is_custom(self) -> bool:
        """Whether the op is neither Sferic's nor ATen's, as one from `torch.library` is."""
        return not self.is_own and self.namespace != "aten"

    @property
    def namespace(self) -> str:
        return self.name.partition(".")[0]

    @property
    def packet(self) -> str:
        """The name without its overload: "aten.add"."""
        return self.name if self.is_own else self.name.rpartition(".")[0]

    @property
    def overload(self) -> Any:
        return find_overload(self.name)

    @property
    def schema(self) -> Schema:
        return schema_of(self.name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return active_builder().emit(self, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return type(other) is Op and self.name == other.name

    def __hash__(self) -> int:
        return zlib.crc32(self.name.encode())

    def __repr__(self) -> str:
        return self.name.removesuffix(".default") if self.namespace == "aten" else self.name


class Packet:
    """All overloads of a torch op. A call picks the one that fits; an attribute names one."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __getattr__(self, overload: str) -> Op:
        if overload.startswith("__"):
            raise AttributeError(overload)
        op = self.__dict__[overload] = Op(f"{self.name}.{overload}")
        return op

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return active_builder().emit(self, *args, **kwargs)

    def __repr__(self) -> str:
        return self.name


class Namespace:
    """`aten.add` is a Packet; `prims.add`, having no overloads, is an Op."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and not hasattr(int, name) and not hasattr(int, name.replace("__i", "__", 1)):
            raise AttributeError(name)  # ATen has `__and__` and `__iand__`, but no `__wrapped__`
        member = (Op if self._name in OWN_NAMESPACES else Packet)(f"{self._name}.{name}")
        self.__dict__[name] = member
        return member


aten = Namespace("aten")
prims = Namespace("prims")
scalar = Namespace("scalar")
