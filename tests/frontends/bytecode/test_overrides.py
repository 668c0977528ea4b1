"""Subclasses that hold their own data, and differ from a tensor only by `__torch_function__` and their attributes."""

import pytest
import torch
import torch.nn.functional as F

import sferic
from tests.support.eager import assert_same, without_kernels


class Tagged(torch.Tensor):
    """Torch's default override keeps the class."""


class Labelled(torch.Tensor):
    """Its results keep its label."""

    @staticmethod
    def __new__(cls, data, label):
        made = torch.Tensor._make_subclass(cls, data)
        made.label = label
        return made

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, cls):
            result.label = next(arg.label for arg in args if isinstance(arg, cls)) + "+" * (func is torch.Tensor.add)
        return result


def described(tensor):
    return type(tensor).__name__, dict(vars(tensor)), tensor.as_subclass(torch.Tensor)


@pytest.mark.parametrize("wrap", [lambda x: x.as_subclass(Tagged), lambda x: Labelled(x, "metres")])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.layer_norm(2 - x.sin() + x, x.shape[1:])[1:].T,
        lambda x: x.mul_(2).sum(0) * len(x),
        lambda x: Labelled(x.as_subclass(torch.Tensor).cos(), "seconds") + 1,
    ],
)
def test_the_class_and_its_attributes_reach_the_result(wrap, function):
    fast = without_kernels(function, strict=True)
    for size in (3, 4, 5, 6):
        data, outcomes = torch.randn(size, 4), []
        for run in (fast, function):
            x = wrap(data.clone())
            outcomes.append([described(run(x)), described(x)])
        assert_same(*outcomes)
    assert sferic.stats(fast).hits == 2


def test_a_gradient_reaches_a_leaf_of_a_subclass():
    fast = without_kernels(lambda x: (x.sin() * x).sum(), strict=True)
    for _ in range(3):
        x = torch.randn(4).as_subclass(Tagged).requires_grad_()
        fast(x).backward()
        assert_same(x.grad.as_subclass(torch.Tensor), (x.cos() * x + x.sin()).detach().as_subclass(torch.Tensor))
    assert sferic.stats(fast).hits == 2
