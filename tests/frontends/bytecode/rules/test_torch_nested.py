"""`nn.TransformerEncoder` on a padded batch, which eager packs into a nested tensor."""

import pytest
import torch
from torch import nn

import sferic
from tests.support.eager import assert_same, without_kernels

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


def encoder(**options):
    torch.manual_seed(0)
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2, **options).eval()


def padded(*lengths, width):
    padding = torch.arange(width) >= torch.tensor(lengths)[:, None]
    return torch.randn(len(lengths), width, 8), padding


@torch.no_grad()
@pytest.mark.parametrize("executors", [["torch"], None])
def test_any_padding_and_any_size(executors):
    model = encoder(norm=nn.LayerNorm(8))
    fast = sferic.compile(model, strict=True, executors=executors)
    for lengths, width in [((3, 5), 5), ((2, 6, 1), 6), ((4, 0, 7, 2), 7), ((1, 3), 9)]:
        x, padding = padded(*lengths, width=width)
        x[padding] = torch.nan  # eager never reads these
        assert_same(fast(x, src_key_padding_mask=padding), model(x, src_key_padding_mask=padding), 1e-4)
    assert sferic.stats(fast).hits == 2


@torch.no_grad()
@pytest.mark.parametrize("mask_check", [True, False])
def test_a_mask_with_holes(mask_check):
    """With the check, eager leaves the nested path. Without it, it takes the first so many places."""
    model = encoder(mask_check=mask_check)
    fast = sferic.compile(model, strict=True)
    for call in range(4):
        x, padding = padded(5, 3, 0, width=5)
        padding[0, 1] = call > 1
        assert_same(fast(x, src_key_padding_mask=padding), model(x, src_key_padding_mask=padding), 1e-4)
    assert sferic.stats(fast).hits >= 2


@torch.no_grad()
def test_a_hook_that_sees_the_nested_tensor_runs_eagerly():
    model, lengths = encoder(), []
    model.layers[0].register_forward_hook(lambda _, args, out: lengths.append([len(row) for row in out.unbind()]))
    fast = without_kernels(model)
    with pytest.warns(sferic.SfericWarning, match="nested"):
        for length in (1, 2, 3):
            x, padding = padded(4, length, width=4)
            assert_same(fast(x, src_key_padding_mask=padding), model(x, src_key_padding_mask=padding))
    assert lengths == [[4, length] for length in (1, 1, 2, 2, 3, 3)]
