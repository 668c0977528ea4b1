"""Models that torchao or `torch.ao` has quantised."""

import pytest
import torch
from torch import nn

import sferic
from tests.support.eager import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*quantize.*:UserWarning")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(8, 8, 2, bidirectional=True), nn.GRU(16, 8)
        self.cell, self.head = nn.LSTMCell(8, 8), nn.Linear(8, 4)

    def forward(self, x):
        sequence, (hidden, _) = self.lstm(x)
        return self.head(self.cell(self.gru(sequence)[0][-1])[0]).softmax(-1), hidden


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_dynamic_quantisation(dtype):
    if torch.backends.quantized.engine not in ("x86", "fbgemm"):
        pytest.skip("this processor has no such kernels")
    torch.manual_seed(0)
    model = torch.ao.quantization.quantize_dynamic(Recurrent().eval(), dtype=dtype)
    fast = sferic.compile(model, strict=True, executors=["torch"])
    for length in (3, 4, 5, 6):
        x = torch.randn(length, 2, 8)
        assert_same(fast(x), model(x))
    model.head.set_weight_bias(model.head.weight(), torch.randn(4))
    assert_same(fast(x), model(x))
    assert sferic.stats(fast).hits == 3


def configuration(name):
    ao = pytest.importorskip("torchao.quantization")
    if name == "packed int4":
        workflow = pytest.importorskip("torchao.prototype.quantization.int4.inference_workflow")
        return workflow.PrototypeInt4WeightOnlyConfig(group_size=32)
    return {
        "int8": ao.Int8WeightOnlyConfig(),
        "int4": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
        "int8 activations": ao.Int8DynamicActivationInt8WeightConfig(),
    }[name]


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("name", ["int8", "int4", "packed int4", "int8 activations"])
def test_generate_with_torchao(name):
    transformers, config = pytest.importorskip("transformers"), configuration(name)
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1)).eval()
    pytest.importorskip("torchao.quantization").quantize_(model, config)
    fast = sferic.compile(model, strict=True)
    options = {"min_new_tokens": 5, "max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    for length in (4, 6, 7, 9):
        prompt, traces = torch.randint(3, 64, (1, length)), sferic.stats(fast).traces
        got, want = (each.generate(prompt, **options).logits for each in (fast, model))
        assert_same(got, want, 1e-2 if name == "int8 activations" else 1e-4)  # rounding may tip an activation
    assert sferic.stats(fast).traces == traces
    assert "torchao" not in str([node.op for node in sferic.graphs(fast)["captured"].nodes])
