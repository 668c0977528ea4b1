"""A pass of your own: int8 weight-only quantisation of every `linear`. Run it with `python examples/quantize.py`."""

import torch
from torch.utils.weak import WeakTensorKeyDictionary

import sferic
from sferic.ir import Op, TensorType, aten, type_rule
from sferic.ir.patterns import replace_pattern

_packed = WeakTensorKeyDictionary()


def packed(weight):
    """The weight as int8, with a scale for each row. It is packed again after a write, unless through `.data`."""
    if weight not in _packed or _packed[weight][0] != weight._version:
        scales = weight.abs().amax(dim=1).clamp(min=1e-12) / 127
        _packed[weight] = weight._version, (weight / scales[:, None]).round().to(torch.int8), scales
    return _packed[weight][1:]


def int8_matmul(x, weight):
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    return torch._weight_int8pack_mm(rows, *packed(weight)).reshape(*x.shape[:-1], len(weight))


# A graph holds types, not weights, so the packing happens at run time, behind an op.
library = torch.library.Library("quantize", "DEF")
library.define("int8_matmul(Tensor x, Tensor weight) -> Tensor")
library.impl("int8_matmul", int8_matmul, "CompositeExplicitAutograd")
INT8_MATMUL = Op.of(torch.ops.quantize.int8_matmul.default)


@type_rule(INT8_MATMUL)
def _(x, weight):
    return TensorType.dense(x.dtype, (*x.shape[:-1], weight.shape[0]), x.device)


def quantize(graph):
    def replacement(x, weight, bias):
        if not weight.type.static or weight.ndim != 2 or weight.requires_grad or x.requires_grad:
            return None  # only parameters, and only for inference
        product = INT8_MATMUL(x, weight)
        return product if bias is None else product + bias

    return replace_pattern(graph, lambda x, weight, bias: aten.linear(x, weight, bias), replacement)


def main():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 256))
    fast = sferic.compile(model, transforms=[quantize])
    with torch.no_grad():
        x = torch.randn(8, 256)
        error = (fast(x) - model(x)).norm() / model(x).norm()
    print(sferic.graphs(fast)["quantize"])
    print(f"relative error against float32: {error:.2%}")


if __name__ == "__main__":
    main()
