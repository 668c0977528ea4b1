"""Twenty architectures of many kinds beside eager, in inference and in training: `make bench-architectures`.

Each has its usual widths, but few layers and a small batch.
"""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import diffusers
import timm
import torch
import torchvision.models as vision
import transformers

from benchmarks.measure import make_ready, step_seconds
from benchmarks.workloads import Workload

Built = tuple[Any, ...]  # a model, and its arguments


class Architecture(Workload):
    def outcome(self, f: Callable[..., Any]) -> tuple[torch.Tensor, ...]:
        """The gradients count as one vector, since some are zero but for rounding. Dropout draws the same each time."""
        torch.manual_seed(1)
        result, *gradients = self.step(f)
        return (result, torch.cat([each.flatten() for each in gradients])) if gradients else (result,)


def images(count: int, side: int) -> torch.Tensor:
    return torch.randn(count, 3, side, side)


def tokens(count: int, length: int) -> torch.Tensor:
    return torch.randint(3, 2000, (count, length))


def from_config(name: str, **settings: Any) -> torch.nn.Module:
    """A model of transformers, by the name of its class."""
    kind = getattr(transformers, name)
    return kind(kind.config_class(**settings))


def video_resnet() -> Built:
    parts = vision.video.resnet
    model = parts.VideoResNet(parts.BasicBlock, [parts.Conv3DSimple] * 4, [1] * 4, parts.BasicStem)
    return model, torch.randn(1, 3, 4, 48, 48)


def inception() -> Built:
    parts = vision.inception
    blocks = parts.InceptionA(192, 32), parts.InceptionB(256), parts.InceptionC(736, 128)
    return torch.nn.Sequential(*blocks), torch.randn(2, 192, 35, 35)


class Segmenter(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = vision.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)["out"]


def video_autoencoder() -> Built:
    blocks = {"down_block_types": ("CogVideoXDownBlock3D",) * 2, "up_block_types": ("CogVideoXUpBlock3D",) * 2}
    model = diffusers.AutoencoderKLCogVideoX(block_out_channels=(64, 128), layers_per_block=1, **blocks)
    return model.decoder, torch.randn(1, 16, 2, 8, 8)


def flux() -> Built:
    sizes = {"num_attention_heads": 4, "joint_attention_dim": 512, "pooled_projection_dim": 256}
    model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes)
    latents, text, pooled = torch.randn(1, 196, 64), torch.randn(1, 32, 512), torch.randn(1, 256)
    return model, latents, text, pooled, torch.rand(1), torch.rand(196, 3), torch.rand(32, 3)


TEXT = {"vocab_size": 2000, "hidden_size": 384, "num_hidden_layers": 2, "use_cache": False}
LAYERS = TEXT | {"intermediate_size": 1024, "num_attention_heads": 6}
SPEECH = LAYERS | {"conv_dim": (256,) * 7, "layerdrop": 0.0, "mask_time_prob": 0.0}

ARCHITECTURES: dict[str, Callable[[], Built]] = {
    "convnext": lambda: (timm.create_model("convnext_tiny", depths=(1, 1, 2, 1), ls_init_value=0.5), images(2, 128)),
    "efficientnet": lambda: (vision.efficientnet_b0(), images(2, 128)),
    "mobilenet": lambda: (vision.mobilenet_v3_large(), images(4, 128)),
    "densenet": lambda: (vision.DenseNet(block_config=(3, 4, 12)), images(2, 128)),
    "swin": lambda: (timm.create_model("swin_tiny_patch4_window7_224", depths=(2, 1, 1, 1)), images(1, 224)),
    "segformer": lambda: (from_config("SegformerForSemanticSegmentation", depths=[1] * 4), images(2, 128)),
    "video_resnet": video_resnet,
    "hubert": lambda: (from_config("HubertModel", **SPEECH), torch.randn(1, 16000)),
    "deberta": lambda: (
        from_config("DebertaV2Model", relative_attention=True, pos_att_type=["p2c", "c2p"], **LAYERS),
        tokens(2, 96),
    ),
    "mixtral": lambda: (
        from_config("MixtralForCausalLM", num_key_value_heads=2, num_local_experts=4, **LAYERS),
        tokens(2, 64),
    ),
    "inception": inception,
    "shufflenet": lambda: (vision.shufflenet_v2_x1_0(), images(4, 128)),
    "lraspp": lambda: (Segmenter(), images(2, 160)),
    "nfnet": lambda: (timm.create_model("nf_regnet_b0"), images(2, 128)),
    "maxvit": lambda: (timm.create_model("maxvit_pico_rw_256", depths=(1, 1, 1, 1)), images(1, 256)),
    "encodec": lambda: (from_config("EncodecModel").decoder, torch.randn(1, 128, 40)),
    "conformer": lambda: (from_config("Wav2Vec2ConformerModel", **SPEECH).encoder, torch.randn(2, 100, 384)),
    "mamba2": lambda: (
        from_config("Mamba2Model", num_heads=12, n_groups=1, state_size=32, chunk_size=32, **TEXT),
        tokens(2, 64),
    ),
    "video_autoencoder": video_autoencoder,
    "flux": flux,
}


def workload(name: str, training: bool, dtype: torch.dtype) -> Workload:
    torch.manual_seed(0)
    model, *args = ARCHITECTURES[name]()
    args = [x.to(dtype) if x.is_floating_point() else x for x in args]
    # Batch norms of few elements magnify rounding, and a ReLU that flips moves the gradients.
    tolerance = 0.1 if dtype != torch.float32 else 5e-2 if training else 2e-3
    return Architecture(model.to(dtype), tuple(args), training=training, tolerance=tolerance)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(ARCHITECTURES)}")
    parser.add_argument("--bfloat16", action="store_true", help="time inference alone, in bfloat16")
    options = parser.parse_args()
    if unknown := set(options.names) - ARCHITECTURES.keys():
        parser.error(f"no architecture is called {min(unknown)}. They are: {', '.join(ARCHITECTURES)}")
    modes = {"Inference": False} if options.bfloat16 else {"Inference": False, "Training": True}
    ratios: dict[str, list[float]] = {mode: [] for mode in modes}
    print("| Architecture |", *(f"{mode}: eager, ms | Sferic / eager | Ready, s |" for mode in modes))
    print("|---|" + "--:|" * 3 * len(modes))
    for name in options.names or ARCHITECTURES:
        cells = []
        for mode, training in modes.items():
            work = workload(name, training, torch.bfloat16 if options.bfloat16 else torch.float32)
            compiled, ready = make_ready(work, "sferic")
            step = step_seconds(work, {"eager": work.target, "sferic": compiled}, rounds=7)
            ratios[mode].append(step["eager"] / step["sferic"])
            cells.append(f"{1e3 * step['eager']:.0f} | {ratios[mode][-1]:.2f}× | {ready:.1f} |")
        print(f"| `{name}` |", *cells, flush=True)
    for mode, each in ratios.items():
        print(f"\n{mode} runs {statistics.geometric_mean(each):.2f}× as fast as eager (geometric mean).", end="")
    print()


if __name__ == "__main__":
    main()
