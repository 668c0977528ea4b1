"""Layers with a cross-entropy behind them, and what became of them."""

import torch
import torch.nn.functional as F

import sferic
from sferic.ir.ops import losses
from sferic.ir.regions import BlocksRegion
from sferic.transforms.autograd import region
from sferic.transforms.logits import heads

BATCH, LENGTH, WIDTH, CLASSES = 4, 12, 8, 40


def count_as_large(monkeypatch):
    """Small logits count as large. A cached program would not know that, but verifying keeps them out of the cache."""
    monkeypatch.setenv("SFERIC_VERIFY", "1")
    monkeypatch.setattr(region, "MANY_LOGITS", 1000)
    for module in (losses, heads):
        monkeypatch.setattr(module, "MANY_LOGITS", 1000)
        monkeypatch.setattr(module, "MANY_ROWS", 16)


def arguments(seed, batch=BATCH, length=LENGTH, width=WIDTH, classes=CLASSES, device="cpu"):
    torch.manual_seed(seed)
    labels = torch.randint(classes - 3, (batch, length))
    labels[0, :3] = -100
    hidden, weight, bias = torch.randn(batch, length, width), torch.randn(classes, width) / width, torch.randn(classes)
    return *(tensor.to(device).requires_grad_() for tensor in (hidden, weight, bias)), labels.to(device)


def regions(fast, kind):
    return [node.op for node in sferic.graphs(fast)["finish"].walk() if isinstance(node.op, kind)]


def products(fast):
    """How many products with the weight a call and its backward make."""
    nodes = [node for loop in regions(fast, BlocksRegion) for node in loop.graph.nodes]
    return sum(node.op.name in heads.ROWS_AT for node in nodes)


def flat(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), **options)


def shifted(hidden, weight, bias, labels):
    return flat(F.linear(hidden, weight).float()[..., :-1, :].contiguous(), labels[..., 1:]) / 4


def as_step(loss_of):
    def step(*args):
        loss = loss_of(*args).sum()
        loss.backward()
        return loss.detach()

    return step
