"""The private names behind `torch.func`."""

from __future__ import annotations

import importlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from sferic.frontends._torch.state import function_modes
from sferic.ir._torch import private


def _native(name: str) -> Any:
    return private(f"torch._C:_functorch.{name}")


def _in_vmap(name: str) -> Any:
    return private(f"torch._functorch.vmap:{name}")


def _in_transforms(name: str) -> Any:
    return private(f"torch._functorch.eager_transforms:{name}")


# --- Wrappers

is_wrapper = _native("is_functorch_wrapped_tensor")
is_batched, _batch_axis, _inside = map(_native, ("is_batchedtensor", "maybe_get_bdim", "get_unwrapped"))


def unwrap(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """The plain tensor inside all wrappers, and those of its axes that the outermost wrapper shows."""
    if not is_wrapper(tensor):
        return tensor, list(range(tensor.ndim))
    plain, axes = unwrap(_inside(tensor))
    if is_batched(tensor):
        del axes[_batch_axis(tensor)]
    return plain, axes


# --- What the Python of `torch.func` calls. Some of the native functions have a Python one in front, for export.

BEGIN_VMAP = {_in_vmap("_vmap_increment_nesting"): _native("_vmap_increment_nesting")}
BEGIN = {_in_transforms(name): _native(name) for name in ("_grad_increment_nesting", "_jvp_increment_nesting")}
END = {_in_transforms(name): _native(name) for name in ("_grad_decrement_nesting", "_jvp_decrement_nesting")}
END |= {_in_vmap("_vmap_decrement_nesting"): _native("_vmap_decrement_nesting")}
WRAPPING = {_in_vmap(name): _native(name) for name in ("_add_batch_dim", "_remove_batch_dim")}
WRAPPING |= {_in_transforms(name): _native(name) for name in ("_wrap_for_grad", "_unwrap_for_grad")}
WRAPPING |= {_native("_unwrap_batched"): _native("_unwrap_batched")}

GO_BACKWARD = _in_transforms("_autograd_grad")
LOAD_BATCHING_RULES = _in_vmap("lazy_load_decompositions")
SWITCHES = [
    *map(_in_transforms, ("get_inplace_requires_grad_allowed", "set_inplace_requires_grad_allowed")),
    private("torch._C:_set_fwd_grad_enabled"),
]

_why_no_hooks = private("torch._C:_autograd._saved_tensors_hooks_get_disabled_error_message")
_disable_hooks = private("torch._C:_autograd._saved_tensors_hooks_disable")
_enable_hooks = private("torch._C:_autograd._saved_tensors_hooks_enable")
HOOK_SWITCHES = [_why_no_hooks, _disable_hooks, _enable_hooks]


@contextmanager
def allowing_saved_tensor_hooks() -> Iterator[None]:
    message = _why_no_hooks()
    _enable_hooks()
    try:
        yield
    finally:
        if message is not None:
            _disable_hooks(message)


# --- Ops that transforms run for their own needs

LAZY_ZEROS = private("torch:ops.aten._efficientzerotensor.default")
_QUESTIONS = [
    private(f"torch:ops.{name}.default")
    for name in ("aten.is_same_size", "aten._has_same_storage_numel", "prim.device")
]


def is_bookkeeping(overload: Any, tensors: Sequence[Tensor], kwargs: Mapping[str, Any]) -> bool:
    """Whether the op runs only to find a shape, a layout or a device."""
    device = kwargs.get("device")
    return overload in _QUESTIONS or any(t.is_meta for t in tensors) or (device and device.type) == "meta"


# --- The stack of transforms

is_active = private("torch._C:_are_functorch_transforms_active")
without_transforms = private("torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack")
_innermost, _layers, _Kind = map(_native, ("peek_interpreter_stack", "get_interpreter_stack", "TransformType"))
_pop_layer, _push_layer = _native("pop_dynamic_layer_stack"), _native("push_dynamic_layer_stack")


def is_in_jvp() -> bool:
    """Whether the innermost transform is `jvp`."""
    return bool(is_active() and _innermost().key() == _Kind.Jvp)


def is_in_vmap() -> bool:
    return any(layer.key() == _Kind.Vmap for layer in _layers() or ())


def vmap_layer(batch_size: int, randomness: str) -> tuple[int, Any]:
    """The level and the layer of a `vmap` that would begin now."""
    (begin,) = BEGIN_VMAP.values()
    return begin(batch_size, randomness), _pop_layer()


@contextmanager
def replacing_vmaps(layers: Mapping[int, Any]) -> Iterator[None]:
    """Put these layers in place of the `vmap`s at their levels."""

    def pop_all() -> list[tuple[bool, int, Any]]:
        popped = []
        while (top := _innermost()) is not None:
            popped.append((top.key() == _Kind.Vmap, top.level(), _pop_layer()))
        return popped[::-1]

    stack = pop_all()
    try:
        for is_vmap, level, layer in stack:
            _push_layer(layers[level] if is_vmap else layer)
        yield
    finally:
        pop_all()
        for *_, layer in stack:
            _push_layer(layer)


# --- Modes

_pop_mode, _push_mode = private("torch.overrides:_pop_mode"), private("torch.overrides:_push_mode")


@contextmanager
def hiding_mode(mode: object) -> Iterator[None]:
    """Take a function mode off, if it is the innermost one."""
    is_on = function_modes()[-1:] == [mode]
    if is_on:
        _pop_mode()
    try:
        yield
    finally:
        if is_on:
            _push_mode(mode)


_FAKES = "torch._subclasses.fake_tensor"


def fake_mode() -> Any:
    """A dispatch mode whose tensors have a device, but no data."""
    return importlib.import_module(_FAKES).FakeTensorMode(allow_fallback_kernels=False, allow_non_fake_inputs=True)


@contextmanager
def faking(mode: Any) -> Iterator[None]:
    """Enter a `fake_mode`, which would log each error as well as raise it."""
    log = logging.getLogger(_FAKES)
    was_disabled, log.disabled = log.disabled, True
    try:
        with mode:
            yield
    finally:
        log.disabled = was_disabled
