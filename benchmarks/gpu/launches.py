"""Count a step's launches and time its host code, on the stand-in: `make gpu-launches`.

No kernel computes anything, so a model of any size will do. Nothing here says how fast a GPU would be.
"""

import argparse
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import sferic
from benchmarks.gpu import workloads
from benchmarks.gpu.jobs import table
from benchmarks.gpu.race import stepwise
from tests.support import standin

Compiler = Callable[[Any], Any]
Step = Callable[[], Any]
WARM_UPS, REPEATS = 8, 30
KERNELS = 100
PROMPT, CACHE = 300, 1024  # tokens
LLAMA_1B = {
    "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
    "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True,
}  # fmt: skip


@dataclass
class Count:
    replayed: int  # kernels, copies and fills inside CUDA graphs
    direct: int  # those that the host launches one by one
    graphs: int
    copied: int  # bytes, by the runtime's copies

    @property
    def launches(self) -> int:
        return self.replayed + self.direct


def count(step: Step) -> Count:
    with standin.activities() as found:
        step()
    work = [each for each in found if each.kind in ("kernel", "copy", "fill")]
    replayed, copied = sum(each.is_replayed for each in work), sum(each.bytes for each in work if each.kind == "copy")
    return Count(replayed, len(work) - replayed, sum(each.kind == "graph" for each in found), copied)


def host_seconds(step: Step) -> float:
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return min(times)


def decoding(config: Any, compiler: Compiler, is_static: bool) -> Step:
    """One token of a bfloat16 model, after a prompt."""
    import transformers

    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        token = torch.zeros(1, 1, dtype=torch.long)
    cache = (
        transformers.StaticCache(config, max_cache_len=CACHE) if is_static else transformers.DynamicCache(config=config)
    )

    @torch.no_grad()
    def step(forward: Callable[..., Any], tokens: torch.Tensor) -> Any:
        return forward(input_ids=tokens, past_key_values=cache, use_cache=True)

    step(model, token.repeat(1, PROMPT))
    return functools.partial(step, compiler(model), token)


def llama(compiler: Compiler, layers: int | None, is_static: bool) -> Step:
    import transformers

    sizes = LLAMA_1B | ({"num_hidden_layers": layers} if layers else {})
    return decoding(transformers.LlamaConfig(**sizes), compiler, is_static)


def gpt2(layers: int | None) -> tuple[Any, dict[str, Any]]:
    """The model and the batch of `make gpu-check`'s training step."""
    workload = workloads.gpt2_train(workloads.Setting("cuda"))
    del workload.target.transformer.h[layers or len(workload.target.transformer.h) :]
    return workload.target, workload.kwargs


def gpt2_train(compiler: Compiler, layers: int | None) -> Step:
    """Only the model is compiled. As in a loop, its last result is held until it has given the next."""
    model, batch = gpt2(layers)
    forward, held = compiler(model), [None]

    def step() -> None:
        model.zero_grad()
        held[0] = result = forward(**batch)
        result.loss.backward()

    return step


def gpt2_whole_step(compiler: Compiler, layers: int | None) -> Step:
    """Forward, backward, clipping and AdamW in one compiled function, with a learning rate that changes."""
    model, batch = gpt2(layers)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    @compiler
    def train() -> torch.Tensor:
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    def step() -> None:
        optimizer.param_groups[0]["lr"] *= 0.99
        train()

    return step


def adamw(compiler: Compiler, _: int | None, **options: Any) -> Step:
    """An optimizer's step on 20 parameters, whose gradients stay where they are."""
    shapes = [shape for at in range(1, 11) for shape in ((256 * at, 768), (256 * at,))]
    parameters = [torch.nn.Parameter(torch.zeros(shape, device="cuda")) for shape in shapes]
    for parameter in parameters:
        parameter.grad = sferic.mark_static(torch.zeros_like(parameter))
    step: Step = compiler(torch.optim.AdamW(parameters, **options).step)
    return step


def small_kernels(compiler: Compiler, _: int | None) -> Step:
    """As many fused kernels as `KERNELS`. Each needs all of the last one's result, so no two share a launch."""

    def powers(matrix: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        for _ in range(KERNELS):
            x = (matrix * x).amax(1)
        return x

    return functools.partial(compiler(powers), torch.zeros(64, 64, device="cuda"), torch.zeros(64, device="cuda"))


def torch_compile(target: Any, mode: str | None = None) -> Any:
    """Its kernels take their first configuration, since there is nothing to time."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    CachingAutotuner.autotune_to_one_config = lambda self, *_, **__: setattr(self, "launchers", self.launchers[:1])
    compiled = torch.compile(target, mode=mode)
    return stepwise(compiled) if mode else compiled


CONTENDERS: dict[str, Compiler] = {
    "eager": lambda target: target,
    "sferic": functools.partial(sferic.compile, executors=["triton"], cuda_graphs=True, strict=True),
    "reduce-overhead": functools.partial(torch_compile, mode="reduce-overhead"),
    "sferic-no-graphs": functools.partial(sferic.compile, executors=["triton"], strict=True),
    "torch.compile": torch_compile,
}
GRAPHED, UNGRAPHED = ["eager", "sferic", "reduce-overhead"], ["eager", "sferic-no-graphs", "torch.compile"]
# How to make each step, and who can run it. `reduce-overhead` would overwrite a growing cache, which is an output.
STEPS: dict[str, tuple[Callable[[Compiler, int | None], Step], Sequence[str]]] = {
    "llama_static_cache": (functools.partial(llama, is_static=True), GRAPHED),
    "llama_growing_cache": (functools.partial(llama, is_static=False), ["eager", "sferic"]),
    "gpt2_train": (gpt2_train, GRAPHED),
    "gpt2_whole_step": (gpt2_whole_step, ["eager", "sferic"]),
    "adamw": (adamw, [*UNGRAPHED, "sferic"]),
    "adamw_fused": (functools.partial(adamw, fused=True), ["eager", "sferic-no-graphs", "sferic"]),
    "small_kernels": (small_kernels, UNGRAPHED),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(STEPS), help=f"steps: {', '.join(STEPS)}")
    parser.add_argument("--contenders", nargs="+", default=list(CONTENDERS), choices=CONTENDERS)
    parser.add_argument("--layers", type=int, help="in place of each model's own number")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in STEPS]:
        parser.error(f"there is no step called {unknown[0]}. The steps are: {', '.join(STEPS)}")
    if not standin.is_active():
        parser.error("this runs on the stand-in: make gpu-launches")
    rows = [["step", "contender", "launches", "outside graphs", "graphs", "copied MB", "host ms"]]
    with standin.without_numbers():
        for name in options.names:
            make, able = STEPS[name]
            for contender in (each for each in options.contenders if each in able):
                step = make(CONTENDERS[contender], options.layers)
                for _ in range(WARM_UPS):
                    step()
                found = count(step)
                figures = found.launches, found.direct, found.graphs, f"{found.copied / 1e6:.1f}"
                rows.append([name, contender, *map(str, figures), f"{host_seconds(step) * 1e3:.2f}"])
    print(table(rows))


if __name__ == "__main__":
    main()
