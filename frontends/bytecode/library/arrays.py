"""NumPy: arrays that a call computes from constants are constants; an outside array is never taken for one."""

from __future__ import annotations

import contextlib
import sys
from types import BuiltinFunctionType, FunctionType
from typing import TYPE_CHECKING, Any

import torch

from sferic.frontends.bytecode.intercepts import DECLINE, family, intercept
from sferic.frontends.bytecode.kinds import C_METHODS, Kind, array_root, is_array, kind_of
from sferic.frontends.bytecode.library.pure import call_pure, is_plain
from sferic.ir.values import Value

if TYPE_CHECKING:
    from sferic.frontends.bytecode.interpreter import Interpreter

_FUNCTIONS = """
    all allclose amax amin any append arange argmax argmin argsort around array array_equal asarray ascontiguousarray
    clip concatenate cumprod cumsum diff dot einsum empty expand_dims eye flip full full_like interp isclose isscalar
    linspace logspace max mean meshgrid min ndim nonzero ones ones_like outer pad prod repeat reshape roll round shape
    sort squeeze stack std sum tile transpose tril triu unique var where zeros zeros_like finfo iinfo
"""
_NAMES = frozenset(_FUNCTIONS.split())
_READERS = ("__getitem__", "__len__", "item", "sum", "mean", "min", "max")
_WRITING_FILES = ("tofile", "dump")


def _call_method(vm: Interpreter, method: Any, array: Any, /, *args: Any, **kwargs: Any) -> Any:
    if id(array) not in vm.outside.paths:
        return call_pure(vm, method, array, *args, **kwargs)
    # The guards read one number again. More would have to be copied or compared on each call.
    args = vm.outside.fix(args)
    if method.__name__ in _READERS and is_array(array) and not kwargs and vm.outside.is_constant(args):
        with contextlib.suppress(Exception):
            if vm.outside.is_constant(method(array, *args)):
                return vm.outside.ask(method, array, *args, may_vary=True)
    return DECLINE


@family
def _numpy(function: Any) -> Any:
    numpy = sys.modules.get("numpy")
    if numpy is None:
        return None
    if type(function) in C_METHODS:
        is_arrays = function.__objclass__ in (numpy.ndarray, numpy.generic) and function.__name__ not in _WRITING_FILES
        return _call_method if is_arrays and not function.__name__.endswith(("attr__", "attribute__")) else None
    if type(function) is numpy.ufunc:
        return call_pure
    is_numpys = kind_of(type(function)) is Kind.FIXED or type(function) in (FunctionType, BuiltinFunctionType)
    name = getattr(function, "__name__", None) if is_numpys else None
    return call_pure if name in _NAMES and vars(numpy).get(name) is function else None


@intercept(
    torch.from_numpy, torch.as_tensor, torch.asarray, torch.tensor, torch.FloatTensor, torch.LongTensor, told=True
)
def _to_tensor(vm: Interpreter, function: Any, array: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The tensor is a literal of the graph. It may share the array's memory, so the array may not be used again."""
    if not is_array(array) or kwargs.get("requires_grad") or not is_plain(vm, (array, *args, *kwargs.values())):
        return DECLINE
    with vm.recorder.paused():
        tensor = function(array, *args, **kwargs)
    if not tensor.is_contiguous():
        return DECLINE
    if function is not torch.tensor:
        vm.outside.lent[id(array_root(array))] = array
    literal = torch.tensor(array.ravel().tolist(), dtype=tensor.dtype, device=tensor.device).view(tensor.shape)
    if isinstance(value := vm.recorder.value(literal.clone()), Value):
        vm.recorder.bind(tensor, value)
    return tensor
