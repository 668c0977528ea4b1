"""The names that random programs call, besides torch's."""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

__all__ = [
    "F", "Skewed", "batched_grad", "checkpoint", "double", "fused_step", "gate", "grad", "hooked", "loss",
    "positive_places", "positives", "positives_with_fake", "retained", "second_grad", "slope",
    "take_positives", "torch", "total", "tracked_positives",
]  # fmt: skip


def _select(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


positives = torch.library.custom_op("random_programs::positives", _select, mutates_args=())
positives_with_fake = torch.library.custom_op("random_programs::positives_with_fake", _select, mutates_args=())
positives_with_fake.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))
tracked_positives = torch.library.custom_op("random_programs::tracked_positives", _select, mutates_args=())
tracked_positives.register_autograd(
    lambda ctx, grad: grad.new_zeros(ctx.mask.shape).masked_scatter(ctx.mask, grad),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "mask", inputs[0] > 0),
)


@torch.library.custom_op("random_programs::take_positives", mutates_args=("x",))
def take_positives(x: torch.Tensor) -> torch.Tensor:
    taken = x[x > 0]
    x.sub_(1)
    return taken


@torch.library.custom_op("random_programs::positive_places", mutates_args=())
def positive_places(x: torch.Tensor) -> torch.Tensor:
    return (x.flatten() > 0).nonzero()[:, 0].clone()


@torch.library.custom_op("random_programs::gate", mutates_args=())
def gate(x: torch.Tensor, score: torch.Tensor) -> torch.Tensor:
    return x + score.sum()


gate.register_autograd(lambda ctx, grad: (grad, None))


class Skewed(torch.autograd.Function):
    """Its backward is not its forward's derivative, and gives the second input nothing."""

    @staticmethod
    def forward(ctx, x, other):
        ctx.save_for_backward(x)
        return x + other.sum()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


def double(grad):
    return None if grad is None else grad * 2


def hooked(x):
    if x.requires_grad:
        x.register_hook(double)
    return x


def retained(x):
    x.retain_grad()
    return x


def total(x):
    """A sum with unequal weights, which can be compiled."""
    return (x * (torch.arange(x.numel()).view(x.shape) % 5 - 1.5)).sum()


def slope(y, x, **options):
    return torch.autograd.grad(total(y), x, **options)[0]


def fused_step(leaf):
    """A fused optimizer writes without moving the version counter."""
    held, leaf.grad = leaf.grad, torch.ones_like(leaf)
    torch.optim.SGD([leaf], lr=0.5, fused=True).step()
    leaf.grad = held


def _weights(shape, like, seed):
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(seed)).to(like.dtype)


def loss(*tensors):
    return sum((tensor * _weights(tensor.shape, tensor, seed)).sum() for seed, tensor in enumerate(tensors))


def grad(outputs, inputs, *seeds, **options):
    return torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], *seeds, allow_unused=True, **options)


def batched_grad(output, inputs):
    return grad(output, inputs, _weights((2, *output.shape), output, 0), is_grads_batched=True, retain_graph=True)


def second_grad(output, first_by, then_by):
    """The first derivatives, then the gradients of a penalty on them."""
    slopes = grad(output, first_by, create_graph=True)
    penalty = sum(slope.square().sum() for slope in slopes if slope is not None)
    return *slopes, *grad(output + penalty, then_by, retain_graph=True)
