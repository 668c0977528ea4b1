"""The private torch names through which a recording stands inside torch's dispatcher."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from sferic.ir._torch import (
    DispatchMode,
    Handler,
    count_dispatch_modes,
    innermost_mode,
    missing_names,
    private,
)

# --- Seeing ops before autograd does

_is_excluded = private("torch._C:_dispatch_tls_is_dispatch_key_excluded")
_set_excluded = private("torch._C:_dispatch_tls_set_dispatch_key_excluded")
excluded_keys = private("torch._C:_dispatch_tls_local_exclude_set")
included_keys = private("torch._C:_dispatch_tls_local_include_set")
callers_keys = private("torch._C:_RestorePythonTLSSnapshot")
forced_keys = private("torch._C:_ForceDispatchKeyGuard")
_has_any_kernel = private("torch._C:_dispatch_has_kernel")
_has_kernel_for = private("torch._C:_dispatch_has_kernel_for_dispatch_key")
_key_for_device = private("torch._C:_dispatch_key_for_device")
_Key = private("torch._C:DispatchKey")
_KeySet = private("torch._C:DispatchKeySet")

COMPOSITE = "CompositeImplicitAutograd"


def _keys(names: str) -> list[Any]:
    return [private(f"torch._C:DispatchKey.{name}") for name in names.split()]


def key_set(names: str) -> Any:
    keys = _keys(names)
    return None if missing_names else functools.reduce(operator.or_, map(_KeySet, keys))


_AUTOGRAD_KEYS = _keys("AutogradFunctionality AutogradOther AutogradNestedTensor ADInplaceOrView")
MODE_KEYS = key_set("Python PythonTLSSnapshot")
_VIEW_KEY = key_set("ADInplaceOrView")


class Interceptor(DispatchMode):
    """A mode that turns autograd off for its caller, so that composite ops arrive whole.

    `handle` then runs each op in the state that eager would have had, autograd included.
    """

    def __init__(self, handle: Handler) -> None:
        super().__init__(handle)
        self._hidden: list[Any] = []
        self._hidden_set = _VIEW_KEY

    def __enter__(self) -> None:
        self._hidden = [key for key in _AUTOGRAD_KEYS if not _is_excluded(key)]
        before = excluded_keys()
        for key in self._hidden:
            _set_excluded(key, True)
        self._hidden_set = excluded_keys() - before
        super().__enter__()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        for key in self._hidden:
            _set_excluded(key, False)

    def __torch_dispatch__(self, overload: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with callers_keys():
            included = included_keys() if count_dispatch_modes() else included_keys() - MODE_KEYS
            hidden = _VIEW_KEY if torch.is_inference_mode_enabled() else self._hidden_set
            with forced_keys(included, excluded_keys() - hidden):
                return self.handle(overload, args, kwargs or {})


def dispatch_restorer() -> Callable[[], None]:
    """A function that undoes what interceptors have left since now, as they do if a signal cuts their work short."""
    depth, inference = count_dispatch_modes(), torch.is_inference_mode_enabled()
    active_keys = [key for key in _AUTOGRAD_KEYS if not _is_excluded(key)]

    def restore() -> None:
        while count_dispatch_modes() > depth and type(mode := innermost_mode()) is Interceptor:
            mode.__exit__()
        for key in active_keys if torch.is_inference_mode_enabled() == inference else ():
            _set_excluded(key, False)

    return restore


def has_kernel(overload: Any, key: str) -> bool:
    name = overload.name()
    return bool(_has_any_kernel(name) and _has_kernel_for(name, key))


def positions_of(overload: Any, kind: str) -> tuple[int, ...]:
    """The parameters of this type, or lists of it. Unlike our schemas, this tells `int` from `SymInt`."""
    arguments = overload._schema.arguments
    return tuple(at for at, argument in enumerate(arguments) if argument.real_type.str().strip("[]?") == kind)


def run_kernel(overload: Any, key: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run the C++ kernel that is registered under `key`, whatever the arguments' own keys."""
    return overload._op_dk(getattr(_Key, key), *args, **kwargs)


def backend_key(device: torch.device) -> str:
    return str(_key_for_device(device.type))


# --- Symbolic numbers inside C++


class NumberNode:
    """What C++ sees inside a `torch.SymInt` or `torch.SymFloat`. Whatever it asks about the number specializes it."""

    def __init__(self, number: Any, hint: Any, specialize: Callable[[], Any]) -> None:
        self.number = number
        self.hint = hint
        self.specialize = specialize

    @staticmethod
    def wrap_int(value: Any) -> NumberNode:
        return NumberNode(value, value, lambda: value)

    wrap_float = wrap_bool = wrap_int

    def is_int(self) -> bool:
        return type(self.hint) is int

    def is_float(self) -> bool:
        return type(self.hint) is float

    def is_bool(self) -> bool:
        return type(self.hint) is bool

    def is_nested_int(self) -> bool:
        return False

    def has_hint(self) -> bool:
        return True

    def maybe_as_int(self) -> None:
        return None

    def clone(self) -> NumberNode:
        return self

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name in _QUESTIONS:
            return lambda *_: self.specialize()
        if name in ("str", "_graph_repr"):
            return lambda: str(self.hint)
        if name not in _ARITHMETIC:
            raise AttributeError(name)
        return lambda *others: self.wrap_int(_ARITHMETIC[name](*(node.specialize() for node in (self, *others))))


_QUESTIONS = frozenset([
    "int_", "bool_", "guard_int", "guard_float", "guard_bool", "guard_or_false", "guard_or_true",
    "guard_size_oblivious", "expect_true", "statically_known_true",
])  # fmt: skip
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "neg", "eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _OPERATORS},
    "int_floordiv": operator.floordiv,
    "int_truediv": operator.truediv,
    "float_truediv": operator.truediv,
    "sym_min": min,
    "sym_max": max,
    "sym_and": operator.and_,
    "sym_or": operator.or_,
    "sym_not": operator.not_,
    "sym_float": float,
}
