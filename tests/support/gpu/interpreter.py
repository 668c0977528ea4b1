"""The `triton` executor on CPU tensors: its real source, run by Triton's own interpreter."""

import contextlib
import types
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from sferic.executors.triton import TritonExecutor, define
from sferic.executors.triton.writer import signature
from tests.support.gpu import OnHost

_cast = interpreter.InterpreterBuilder.cast_impl
_load = interpreter.InterpreterBuilder.create_masked_load
_dot = interpreter.InterpreterBuilder.create_dot
_patch_tensor = interpreter._patch_lang_tensor


class Interpreted(OnHost, TritonExecutor):
    def compile(self, source, capability):
        names = define(source)
        names["libdevice"] = LIBDEVICE
        return names[source.name].fn

    def load(self, source, binary, device):
        kinds = list(signature(source.parameters).values())

        def launch(grid, values):
            self.launched.append(source)
            with _mended(), np.errstate(all="ignore"):
                try:
                    interpreter.GridExecutor(binary, [p.name for p in source.parameters], grid)(
                        *map(_argument, kinds, values)
                    )
                except interpreter.InterpreterError as error:
                    raise error.__cause__ from None

        return launch


def interpret(kernel, grid, kinds, values, constants):
    """Run a `triton.jit` function on raw addresses and numbers, of these kinds."""
    arguments = {name: _argument(kinds[name], value) for name, value in values.items()}
    with _mended(), np.errstate(all="ignore"):
        interpreter.InterpretedFunction(kernel.fn)[grid](**arguments, **constants)


def _call_interpreted(function, *args, **kwargs):
    """Triton's own way leaves its language patched, after which it can't compile."""
    patches = interpreter._patch_lang(function.fn)
    try:
        return interpreter.InterpretedFunction(function.fn).rewrite()(*args, **kwargs)
    finally:
        patches.restore()


def _argument(kind, value):
    dtype = tl.str_to_ty(kind, None)
    return tl.tensor(interpreter.TensorHandle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)


def _from_torch(function):
    def call(*operands):
        result = function(*(torch.from_numpy(np.array(operand.handle.data)) for operand in operands))
        shaped = max(operands, key=lambda operand: len(operand.shape))
        kind = tl.block_type(shaped.dtype, list(result.shape)) if shaped.shape else shaped.type
        return tl.tensor(interpreter.TensorHandle(result.numpy(), shaped.handle.dtype), kind)

    return call


_NAMES = ("exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "rsqrt", "floor", "ceil", "trunc")
_NAMES += ("pow", "copysign")
LIBDEVICE = types.SimpleNamespace(rint=_from_torch(torch.round), **{n: _from_torch(getattr(torch, n)) for n in _NAMES})


def _exact_cast(builder, source, target):
    """The interpreter truncates to bfloat16, where the hardware rounds."""
    if target.scalar == tl.bfloat16:
        rounded = torch.from_numpy(np.array(source.data)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
    if source.dtype.scalar == tl.bfloat16:
        return interpreter.TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    return _cast(builder, source, target)


def _poisoned_load(builder, pointers, mask, other, *rest):
    """On a GPU a masked element holds anything, not the zero that would hide a missing mask in a sum."""
    dtype = pointers.get_element_ty()
    poison = interpreter.TensorHandle(np.full(pointers.data.shape, 77, interpreter._get_np_dtype(dtype)), dtype)
    return _load(builder, pointers, mask, poison if other is None else other, *rest)


def _reduce_by_halves(ops, operands):
    """Call the kernel's own combining function on whole halves of the tile, and not once for each element."""
    data = [tile.handle.data for tile in operands]
    while data[0].shape[ops.axis] > 1:
        pairs = [np.split(each, 2, ops.axis) for each in data]
        halves = [_tensor(pair[side], tile) for side in (0, 1) for pair, tile in zip(pairs, operands, strict=True)]
        results = ops.combine_fn.fn(*halves)
        data = [result.handle.data for result in (results if isinstance(results, tuple) else [results])]
    data = data if ops.keep_dims else [each.squeeze(ops.axis) for each in data]
    return [_tensor(each, tile) for each, tile in zip(data, operands, strict=True)]


def _tensor(data, like):
    return tl.tensor(interpreter.TensorHandle(data, like.dtype), tl.block_type(like.dtype, list(data.shape)))


def _wide_dot(builder, a, b, *rest):
    """The interpreter would multiply the bits of bfloat16s as integers."""
    a, b = (x if x.dtype.scalar == tl.float32 else _exact_cast(builder, x, tl.float32) for x in (a, b))
    return _dot(builder, a, b, *rest)


_INSTRUCTIONS = {
    "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;": _from_torch(lambda x: x.bfloat16().float()),
    "ex2.approx.ftz.f32 $0, $1;": _from_torch(torch.exp2),
    "rcp.approx.ftz.f32 $0, $1;": _from_torch(torch.reciprocal),
    "{ .reg .b32 pair; mov.b32 pair, $2; shl.b32 $0, pair, 16; and.b32 $1, pair, 0xffff0000; }": lambda x: _wide(x),
    "fma.rn.bf16x2 $0, $1, $2, $3;": lambda a, b, c: (_wide(a) * _wide(b) + _wide(c)).to(tl.bfloat16),
}


def _wide(x):
    return x.to(tl.float32)


def _instruction(text, constraints, operands, dtype, is_pure, pack):
    return _INSTRUCTIONS[text](*operands)


def _device_assert(condition, message):
    if not condition.handle.data.all():
        raise IndexError(message)


def _patch_with_index(tensor, scope):
    """Triton 3.6 calls `int` on an array of one element, which NumPy 2.4 refuses."""
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


@contextlib.contextmanager
def _mended():
    builder = interpreter.InterpreterBuilder
    with (
        mock.patch.object(interpreter, "_patch_lang_tensor", _patch_with_index),
        mock.patch.object(builder, "cast_impl", _exact_cast),
        mock.patch.object(builder, "create_dot", _wide_dot),
        mock.patch.object(triton.JITFunction, "__call__", _call_interpreted),
        mock.patch.object(builder, "create_masked_load", _poisoned_load),
        mock.patch.object(interpreter.ReduceOps, "generic_reduce", _reduce_by_halves),
        mock.patch.multiple(tl, device_assert=_device_assert, inline_asm_elementwise=_instruction),
    ):
        yield
