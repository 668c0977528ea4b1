"""Beside a 16-bit CUDA tensor, a number is rounded only where CUDA's own kernel rounds it, which the CPU's may not."""

import pytest
import torch
import torch.nn.functional as F

import sferic
from tests.support import standin
from tests.support.gpu.targets import executor, needs_cuda

pytestmark = needs_cuda

NUMBER = 0.9022  # both dtypes round it up
# Each op, and its meaning for `x` in float32, the number `n`, and `r`, which is that number rounded.
CASES = {
    "add": (lambda x, n: x + n, lambda x, n, r: x + n),
    "sub": (lambda x, n: x - n, lambda x, n, r: x - n),
    "rsub": (lambda x, n: n - x, lambda x, n, r: n - x),
    "add_": (lambda x, n: x.clone().add_(n, alpha=2), lambda x, n, r: x + 2 * n),
    "mul": (lambda x, n: n * x, lambda x, n, r: x * n),
    "div": (lambda x, n: x / n, lambda x, n, r: x * (1 / n)),
    "le": (lambda x, n: x <= n, lambda x, n, r: x <= r),
    "gt": (lambda x, n: x > n, lambda x, n, r: x > r),
    "threshold": (lambda x, n: F.threshold(x, NUMBER, 5.0), lambda x, n, r: torch.where(x <= r, 5.0, x)),
}


def all_of(x, n):
    return [op(x, n) for op, _ in CASES.values()]


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.bfloat16, False), (torch.float16, True)])
def test_each_op_follows_cuda(dtype, dynamic):
    number, rounded = NUMBER, torch.tensor(NUMBER, dtype=dtype).item()
    assert rounded > number
    fast = sferic.compile(all_of, executors=[executor("triton")], dynamic=dynamic, strict=True)
    x = torch.cat([torch.linspace(0.8, 1, 63), torch.tensor([rounded])]).to(dtype)
    fast(x.cuda() + 1, number)
    for (name, (op, meaning)), got in zip(CASES.items(), fast(x.cuda(), number), strict=True):
        want = meaning(x.float(), number, rounded).to(got.dtype)
        assert torch.equal(got.cpu(), want), name
        assert standin.is_active() or torch.equal(op(x.cuda(), number).cpu(), want), f"eager's {name}"
    assert sferic.stats(fast).hits == 1 and "aten.add" not in str(sferic.graphs(fast)["finish"])
