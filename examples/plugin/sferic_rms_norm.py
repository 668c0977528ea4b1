"""An executor that claims `rms_norm` on the CPU. Install it with `pip install ./examples/plugin`."""

import torch

import sferic
from sferic.ir import Value, aten

executor = sferic.Executor("rms_norm", priority=50)


def fits(x: Value, shape: tuple[int, ...], weight: Value | None, eps: float | None) -> bool:
    weighted = weight is not None and weight.dtype == x.dtype == torch.float32
    return weighted and x.device.type == "cpu" and len(shape) == 1 and x.ndim > 1 and isinstance(eps, float)


def gradient(grad: Value, out: Value, x: Value, shape: tuple[int, ...], weight: Value, eps: float) -> tuple:
    scale = aten.rsqrt(aten.mean(x * x, [-1], True) + eps)
    unit, pulled = x * scale, grad * weight
    x_grad = (pulled - unit * aten.mean(pulled * unit, [-1], True)) * scale
    return x_grad, None, aten.sum(grad * unit, list(range(x.ndim - 1))), None


@executor.claims(aten.rms_norm, check=fits, gradient=gradient)
def rms_norm(x: torch.Tensor, shape: tuple[int, ...], weight: torch.Tensor, eps: float) -> torch.Tensor:
    """Your kernel goes here. This one makes one large tensor, where eager makes three."""
    scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(shape[0]).add_(eps).rsqrt_()
    return (x * scale).mul_(weight)
