"""The parts of torch's dispatcher that let the recorder see ops whole, and pass symbolic numbers through C++."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch

from sferic.ir.private import find, missing

# A mode that could be entered but not left would outlive the call, so these are all looked up ahead.
_C = SimpleNamespace(**{
    name: find(f"torch._C:{name}")
    for name in """
        _dispatch_tls_is_dispatch_key_excluded _dispatch_tls_set_dispatch_key_excluded _dispatch_tls_local_exclude_set
        _dispatch_tls_local_include_set _push_on_torch_dispatch_stack _pop_torch_dispatch_stack _get_dispatch_stack_at
        _len_torch_dispatch_stack _RestorePythonTLSSnapshot _ForceDispatchKeyGuard _dispatch_has_kernel
        _dispatch_has_kernel_for_dispatch_key _dispatch_key_for_device
    """.split()  # noqa: SIM905
})  # fmt: skip
_Key = find("torch._C:DispatchKey")
_KeySet = find("torch._C:DispatchKeySet")

Handler: TypeAlias = Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]

COMPOSITE = "CompositeImplicitAutograd"


def _keys(names: str) -> list[Any]:
    return [find(f"torch._C:DispatchKey.{name}") for name in names.split()]


def _key_set(names: str) -> Any:
    keys = _keys(names)
    return None if missing else functools.reduce(operator.or_, map(_KeySet, keys))


_AUTOGRAD_KEYS = _keys("AutogradFunctionality AutogradOther AutogradNestedTensor ADInplaceOrView")
_MODE_KEYS = _key_set("Python PythonTLSSnapshot")
_VIEW_KEY = _key_set("ADInplaceOrView")

any_autocast: Callable[[], bool] = find("torch._C:_is_any_autocast_enabled")
without_autocast: Callable[[], Any] = find("torch._C:_DisableAutocast")
_set_versions = find("torch._C:_autograd._unsafe_set_version_counter")
storage_of: Callable[[torch.Tensor], int] = find("torch._C:_storage_address")
leaves_of: Callable[[Any], list[Any]] = find("torch.utils._pytree:tree_leaves")


class Interceptor:
    """A dispatch mode that gives every op to `handle`.

    With `whole`, autograd is hidden from the caller, so that composite ops arrive undivided, and `handle` runs in
    the state that eager would have had. It isn't a `TorchDispatchMode`, which would import Dynamo.
    """

    def __init__(self, handle: Handler, whole: bool = True) -> None:
        self.handle = handle
        self.whole = whole
        self._hidden: list[Any] = []
        self._hidden_set = _VIEW_KEY

    def __enter__(self) -> None:
        if self.whole:
            self._hidden = [key for key in _AUTOGRAD_KEYS if not _C._dispatch_tls_is_dispatch_key_excluded(key)]
            before = _C._dispatch_tls_local_exclude_set()
            for key in self._hidden:
                _C._dispatch_tls_set_dispatch_key_excluded(key, True)
            self._hidden_set = _C._dispatch_tls_local_exclude_set() - before
        _C._push_on_torch_dispatch_stack(self)

    def __exit__(self, *_: object) -> None:
        depth = _C._len_torch_dispatch_stack()
        if depth and _C._get_dispatch_stack_at(depth - 1) is self:  # Ctrl-C may have cut entering or leaving short
            _C._pop_torch_dispatch_stack(None)
        for key in self._hidden:
            _C._dispatch_tls_set_dispatch_key_excluded(key, False)

    def __torch_dispatch__(self, overload: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.whole:
            return self.handle(overload, args, kwargs or {})
        with _C._RestorePythonTLSSnapshot():
            included = _C._dispatch_tls_local_include_set()
            if not _C._len_torch_dispatch_stack():
                included = included - _MODE_KEYS
            hidden = _VIEW_KEY if torch.is_inference_mode_enabled() else self._hidden_set
            with _C._ForceDispatchKeyGuard(included, _C._dispatch_tls_local_exclude_set() - hidden):
                return self.handle(overload, args, kwargs or {})


def has_kernel(overload: Any, key: str) -> bool:
    name = overload.name()
    return bool(_C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, key))


def run_kernel(overload: Any, key: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run the C++ kernel that is registered under `key`, whatever the arguments' own keys."""
    return overload._op_dk(getattr(_Key, key), *args, **kwargs)


def backend_key(device: torch.device) -> str:
    return str(_C._dispatch_key_for_device(device.type))


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, version: int) -> None:
    if not tensor.is_inference():
        _set_versions((tensor,), (version,))


def identity_of(thing: object) -> int:
    """As `id`, but the same for all wrappers of one generator: the dispatcher makes a new one for each op."""
    return int(thing._cdata) if type(thing) is torch.Generator else id(thing)  # type: ignore[attr-defined]


def is_own_leaf(tensor: torch.Tensor) -> bool:
    """Unlike a view that was made with grad mode off, which passes for a leaf that requires grad if its base does."""
    return not (tensor._base is not None and tensor._base.requires_grad) and tensor.is_leaf


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    return tensor._is_zerotensor()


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
        return lambda *others: self.wrap_int(
            _ARITHMETIC[name](self.specialize(), *(other.specialize() for other in others))
        )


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
