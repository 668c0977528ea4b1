"""Functions of two matrices, which between them save tensors for backward in every way."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


@torch.library.custom_op("sferic_tests::gated", mutates_args=())
def gated(x: torch.Tensor, score: torch.Tensor) -> torch.Tensor:
    return x * x * (score > 0)


gated.register_autograd(
    lambda ctx, grad: (grad * 2 * ctx.saved_tensors[0], None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        result = (a * b).exp()
        ctx.save_for_backward(a, b, result)
        return result

    @staticmethod
    def backward(ctx, grad):
        a, b, result = ctx.saved_tensors
        return grad * result * b, grad * result * a


def two_matrices():
    return nn.Parameter(torch.randn(3, 3) / 2), nn.Parameter(torch.randn(3, 3) / 2)


def copied_into(x, w):
    canvas = torch.empty(3, 3)
    canvas.copy_(x)
    return canvas * w


def written_first(x, w):
    with torch.no_grad():
        x.mul_(2)
    return x * w


def through_a_view_without_grad(x, w):
    with torch.no_grad():
        row = w[0]
    return x * row.sin()


def rectified_in_part(x, w):
    result = x + w
    result[1:].relu_()
    return result


FUNCTIONS = {
    "product": lambda x, w: (x * w).sin(),
    "linear": lambda x, w: F.linear(x, w).sin(),
    "one tensor twice": lambda x, w: F.linear(x, x) + w,
    "linear of a copy": lambda x, w: F.linear(x.expand(2, 3, 3).transpose(0, 1), w),
    "convolution": lambda x, w: F.conv2d(x[None, None], w[None, None], padding=1),
    "scaled": lambda x, w: F.linear(x, w * 0.1),
    "sum": lambda x, w: (x + w).sin(),
    "clone": lambda x, w: x.clone() * w.clone().detach(),
    "same numbers": lambda x, w: (x * 1) * w.double().float(),
    "copied into": copied_into,
    "saved result": lambda x, w: (x - w).tanh(),
    "cloned result": lambda x, w: (x - w).tanh().clone(),
    "view of a result": lambda x, w: (x - w).exp().t()[1:],
    "rectified in part": rectified_in_part,
    "written first": written_first,
    "view without grad": through_a_view_without_grad,
    "norm": lambda x, w: F.layer_norm(x, (3,), w[0], w[1]) * x,
    "loss": lambda x, w: F.mse_loss(x, w, reduction="none"),
    "reduced": lambda x, w: torch.linalg.vector_norm(x[None] * w, dim=1),
    "several at once": lambda x, w: sum(torch._foreach_mul([x + 1, x], [w, w * 2])),
    "root mean square": lambda x, w: F.rms_norm(x, (3,), w[0]),
    "saves a part": lambda x, w: F.logsigmoid(x) + F.max_pool2d(w[None], 3, 1, 1)[0],
    "data": lambda x, w: x * w.data,
    "data on a tape": lambda x, w: torch.atan2(x, w.data) + Product.apply(x, w.data),
    "generic rule": lambda x, w: torch.atan2(x, w.clone()).cumprod(0),
    "custom op": lambda x, w: gated(x, w * 2) + gated(w.clone(), x),
    "custom function": lambda x, w: Product.apply(x.clone(), w[0].expand(3, 3)),
    "checkpoint": lambda x, w: checkpoint(lambda t: (t + w).sin() @ w, x, use_reentrant=False),
}
