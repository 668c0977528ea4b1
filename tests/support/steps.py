"""What the tests of a function that goes backward itself share: steps of training, followed beside eager's."""

import copy

import torch
from torch import nn

import sferic
from tests.support.eager import assert_same, served


def mlp(activation=nn.Tanh, outputs=2):
    return nn.Sequential(nn.Linear(3, 5), activation(), nn.Linear(5, outputs))


def state_of(net):
    grads = [p.grad for p in net.parameters()]
    return net.state_dict(), grads, [None if each is None else each.stride() for each in grads]


def follow(make, net=mlp, calls=4, rows=lambda call: 4, after=lambda result, net: None, **options):
    """`make(net)` gives a step of a batch. Compiled, it does as it does in eager, and its last call is served."""
    torch.manual_seed(0)
    nets = [original := net().double(), copy.deepcopy(original)]
    fast = sferic.compile(make(nets[1]), **{"strict": True, "executors": ["torch"], **options})
    steps = [make(nets[0]), fast]
    for call in range(calls):
        seen = []
        for step, each in zip(steps, nets, strict=True):
            torch.manual_seed(call)
            x = torch.randn(rows(call), 3, dtype=torch.float64)
            result = served(fast, x) if step is fast and call == calls - 1 else step(x)
            seen.append([result, after(result, each), state_of(each), torch.rand(())])
        assert_same(seen[1], seen[0])
    return fast


def stepping(loss, optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1, weight_decay=0.1)):
    def make(net):
        updater = optimizer(net.parameters())

        def step(x):
            updater.zero_grad()
            value = loss(net, x)
            value.backward()
            updater.step()
            return value

        return step

    return make


def ops_of(fast, stage="finish"):
    return [node.op.name for node in sferic.graphs(fast)[stage].walk()]


def splits(make, reason, **options):
    fast = follow(make, calls=6, strict=False, **options)
    assert reason in str(sferic.explain(fast)).partition("Opaque calls")[2] and not sferic.stats(fast).fallbacks


def squared(net, x):
    return net(x).square().mean()


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale, unused):
        out = x**3 * scale
        ctx.save_for_backward(x, out)
        ctx.scale = scale
        return out, x.sign()

    @staticmethod
    def backward(ctx, grad, other):
        x, out = ctx.saved_tensors
        return grad * (x * x + out / x) * ctx.scale + other, None, None
