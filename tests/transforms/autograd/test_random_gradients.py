"""Random programs with many outputs, hooks, checkpoints and custom Functions give eager's gradients, None included."""

import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.support.training import agree


class Gate(torch.autograd.Function):
    """Its backward is not its forward's derivative, and gives the second input nothing."""

    @staticmethod
    def forward(ctx, x, other):
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(other)
        return x + other

    @staticmethod
    def backward(ctx, grad):
        return None if grad is None else grad * ctx.saved_tensors[0].cos(), None


def hooked(a, b):
    result = a.sin() + b
    if result.requires_grad:
        result.register_hook(lambda grad: None if grad is None else grad * 0.5 + 0.1)
    return result


def overwritten(a, b):
    result = a * 0.5
    result[0] = b[1]
    result[:, 1].add_(b[0])
    return result


STEPS = [
    lambda a, b: a.tanh(),
    lambda a, b: a * b,
    lambda a, b: a - b[0],
    lambda a, b: (a @ b).sin(),
    lambda a, b: a.t(),
    lambda a, b: a[0].expand(3, 3),
    lambda a, b: a.softmax(0) + b.detach(),
    lambda a, b: torch.nn.functional.layer_norm(a, (3,), b[0], eps=0.1),
    lambda a, b: torch.nn.functional.dropout(a + b, 0.3),
    lambda a, b: torch.where(a > 0.1, a, b.exp()),
    lambda a, b: torch.linalg.matrix_exp(a.sin()),
    lambda a, b: torch.cat([a, b]).chunk(3, 1)[1].reshape(2, 3)[[0, 1, 0]],
    lambda a, b: checkpoint(lambda a: (a.cos() @ b).sigmoid() * a, a, use_reentrant=False),
    Gate.apply,
    hooked,
    overwritten,
]


def check_program(seed):
    chance = random.Random(seed)
    steps = [(chance.choice(STEPS), *chance.choices(range(max(0, at - 5), at), k=2)) for at in range(4, 14)]
    returned = sorted(chance.sample(range(4, 14), chance.randint(1, 4)))
    seeded = chance.sample(range(len(returned)), chance.randint(1, len(returned)))
    twice = chance.random() < 0.25 and not any(step in (hooked, Gate.apply) for step, *_ in steps)

    def program(*values):
        values = list(values)
        for step, a, b in steps:
            values.append(step(values[a], values[b]))
        return [*(values[at] for at in returned), values[0] * 2]

    def use(run, *inputs):
        outputs = run(*inputs)
        loss = sum(outputs[at].square().sum() for at in [*seeded, -1])
        tracked = [tensor for tensor in (*inputs, *outputs) if tensor.requires_grad]
        grads = torch.autograd.grad(loss, tracked, allow_unused=True, create_graph=twice)
        if twice:
            sum(grad.square().sum() for grad in grads if grad is not None).backward()
        return outputs, grads

    def inputs():
        return [torch.randn(3, 3, dtype=torch.float64, requires_grad=at < 3) for at in range(4)]

    agree(program, inputs, use, calls=2, tolerance=1e-8)


@pytest.mark.parametrize("seed", range(25))
def test_random_gradients(seed):
    check_program(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(25, 600))
def test_many_random_gradients(seed):
    check_program(seed)
