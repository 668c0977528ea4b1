"""Tensor subclasses, written as users and libraries write them."""

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map, tree_map_only

aten = torch.ops.aten


class Quantised(torch.Tensor):
    """A weight that knows `linear` through `__torch_function__`, and no op at all below that."""

    def __new__(cls, codes, scales, shift=0.0):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scales.dtype, device=codes.device)

    def __init__(self, codes, scales, shift=0.0):
        self.codes, self.scales, self.shift = codes, scales, shift

    @classmethod
    def of(cls, dense):
        scales = dense.abs().amax(-1, keepdim=True) / 127
        return cls((dense / scales).round().to(torch.int8), scales)

    def __tensor_flatten__(self):
        return ["codes", "scales"], self.shift

    @staticmethod
    def __tensor_unflatten__(parts, shift, size, strides):
        return Quantised(parts["codes"], parts["scales"], shift)

    def dense(self):
        return self.codes * self.scales + self.shift

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.linear:
            return F.linear(*[arg.dense() if isinstance(arg, cls) else arg for arg in args])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


class Pair(torch.Tensor):
    """Two tensors to which every op is applied alike. Either may be a wrapper in its turn."""

    def __new__(cls, left, right, requires_grad=False):
        layout = {"strides": left.stride(), "storage_offset": left.storage_offset(), "dtype": left.dtype}
        return torch.Tensor._make_wrapper_subclass(cls, left.shape, **layout, requires_grad=requires_grad)

    def __init__(self, left, right, requires_grad=False):
        self.left, self.right = left, right

    def __repr__(self):
        return f"Pair({self.left}, {self.right})"

    def __tensor_flatten__(self):
        return ["left", "right"], None

    @staticmethod
    def __tensor_unflatten__(parts, context, size, strides):
        return Pair(parts["left"], parts["right"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        sides = []
        for side in ("left", "right"):
            given, options = tree_map_only(Pair, lambda pair, side=side: getattr(pair, side), (args, kwargs))
            sides.append(func(*given, **options))
        result = tree_map(lambda left, right: Pair(left, right) if isinstance(left, torch.Tensor) else left, *sides)
        return return_and_correct_aliasing(func, args, kwargs, result)


class Rounding(torch.Tensor):
    """A weight whose products round their other operand, so that its gradient is not that of its inner ops."""

    step = 0.25
    products = 0

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(parts, context, size, strides):
        return Rounding(parts["inner"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func in (aten.t.default, aten.detach.default):
            return Rounding(func(args[0].inner))
        if func is aten.mm.default:
            Rounding.products += 1
            return func(*[x.inner if isinstance(x, cls) else (x / cls.step).round() * cls.step for x in args])
        raise NotImplementedError(func)


def pair(*shape, requires_grad=False):
    return Pair(torch.randn(shape), torch.randn(shape), requires_grad)


def unwrapped(value):
    """The class, flags and inner tensors of each wrapper in a result, for comparing."""
    if isinstance(value, list | tuple):
        return [unwrapped(item) for item in value]
    if not hasattr(value, "__tensor_flatten__"):
        return value.clone() if isinstance(value, torch.Tensor) else value  # a later step may write to it
    inner = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
    traits = type(value).__name__, tuple(value.shape), value.stride(), value.dtype, value.requires_grad
    parts = [part.detach().clone() for part in inner if isinstance(part, torch.Tensor)]
    return [traits, getattr(value, "placements", None) and str(value.placements), unwrapped(parts)]
