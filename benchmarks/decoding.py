"""Race `generate` against llama.cpp on a model of SmolLM2-135M's shapes: `make bench-decoding LLAMA_CPP=FOLDER`.

The folder holds `llama-bench` and `llama-quantize`, built for this processor.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import sferic
from benchmarks.measure import check, seconds
from benchmarks.workloads import prompt, smollm

PROMPT, NEW = 128, 48  # tokens
FORMATS = {"float32": "F32", "bfloat16": "BF16", "int8": "Q8_0"}


def export(model: torch.nn.Module, file: Path) -> None:
    """The model's weights, with no tokenizer, which a timing doesn't need."""
    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    for add, value in {
        writer.add_block_count: config.num_hidden_layers,
        writer.add_context_length: config.max_position_embeddings,
        writer.add_embedding_length: config.hidden_size,
        writer.add_feed_forward_length: config.intermediate_size,
        writer.add_head_count: config.num_attention_heads,
        writer.add_head_count_kv: config.num_key_value_heads,
        writer.add_layer_norm_rms_eps: config.rms_norm_eps,
        writer.add_tokenizer_model: "none",
        writer.add_vocab_size: config.vocab_size,
    }.items():
        add(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp_rates(programs: Path, float32: Path, kind: str) -> list[float]:
    file = float32.with_stem(kind)
    subprocess.run([programs / "llama-quantize", float32, file, kind], capture_output=True, check=True)
    options = f"-p {PROMPT} -n {NEW} -r 4 -t {torch.get_num_threads()} -o json".split()
    done = subprocess.run([programs / "llama-bench", "-m", file, *options], capture_output=True, check=True)
    return [max(test["samples_ts"]) for test in json.loads(done.stdout)]


def sferic_rates(kind: str) -> list[float]:
    model = smollm(torch.bfloat16 if kind == "bfloat16" else torch.float32)
    if kind == "int8":
        quantize_(model, Int8WeightOnlyConfig())
    fast = sferic.compile(model, strict=True)

    def best(length: int, new: int) -> float:
        return min(seconds(lambda: fast.generate(*prompt(length), max_new_tokens=new)) for _ in range(6))

    rates = [PROMPT / best(PROMPT, 1), NEW / (best(8, 1 + NEW) - best(8, 1))]
    settings = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    (ids,), forced = prompt(8), {"prefix_allowed_tokens_fn": lambda _, so_far: [len(so_far)]}
    got, want = (each.generate(ids, **settings, **forced).logits for each in (fast, model))
    check(got, want, 0.1 if kind == "bfloat16" else 2e-3, "sferic")
    return rates


def main() -> None:
    torch.manual_seed(0)
    print("| Weights | Prompt, Sferic | llama.cpp | Ratio | Decoding, Sferic | llama.cpp | Ratio |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        export(smollm(torch.float32), file := Path(folder, "model.gguf"))
        for kind, peers_kind in FORMATS.items():
            pairs = zip(sferic_rates(kind), llama_cpp_rates(Path(sys.argv[1]), file, peers_kind), strict=True)
            cells = [f"{ours:.0f} | {peers:.0f} | {ours / peers:.2f}×" for ours, peers in pairs]
            print(f"| {kind} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
