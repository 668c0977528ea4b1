"""Compile distilgpt2, check it against eager, look inside, and generate text: `make demo`."""

import inspect
import statistics
import textwrap
import time
from collections.abc import Callable

import torch
import transformers

import sferic

MODEL = "distilbert/distilgpt2"
TEXT = "A sferic is the radio pulse that lightning sends out. It travels around the world, and"
NEW_TOKENS = 40


def load() -> tuple[torch.nn.Module, torch.Tensor, Callable[[torch.Tensor], str]]:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
        return model.eval(), tokenizer(TEXT, return_tensors="pt").input_ids, tokenizer.decode
    except OSError:
        print(f"Can't download {MODEL}: using its architecture with random weights, and bytes as tokens.")
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
        return model.eval(), torch.tensor([list(TEXT.encode())]), lambda ids: str(ids.tolist())


def seconds(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def race(eager: Callable[[], object], compiled: Callable[[], object], rounds: int) -> tuple[float, float]:
    """Median seconds of each. They take turns, so that a busy moment hits both."""
    times = [(seconds(eager), seconds(compiled)) for _ in range(rounds)]
    return statistics.median(t for t, _ in times), statistics.median(t for _, t in times)


def show(title: str, text: str) -> None:
    print(f"\n{title}\n\n{textwrap.indent(textwrap.dedent(text).strip(), '    ')}")


def inner_loop(kernel: str) -> str:
    """The first loop over a kernel's vectors, without the code that unpacks its arguments and shares out its rows."""
    lines = kernel.splitlines()
    first = next(at for at, line in enumerate(lines) if "for (" in line and "LANES" in line)
    end = lines[first][: lines[first].index("for")] + "}"
    return "\n".join(line for line in lines[first : lines.index(end, first) + 1] if "prefetch" not in line)


def look_inside(model: torch.nn.Module) -> None:
    """Follow one small part of the model, its activation, from Python to C."""
    activation = model.transformer.h[0].mlp.act
    fast = sferic.compile(activation)
    fast(torch.randn(16, 3072))
    show("The model's activation function:", inspect.getsource(activation.forward))
    show("Its IR. Eager makes a pass over memory for each of these ops:", str(sferic.graphs(fast)["captured"]))
    for kernel in sferic.explain(fast).kernels.values():
        show("Its kernel makes one pass. A vf32 is a vector register of LANES floats:", inner_loop(kernel))


@torch.no_grad()
def main() -> None:
    transformers.logging.set_verbosity_error()
    model, ids, decode = load()
    fast = sferic.compile(model)

    ready = seconds(lambda: fast(ids))
    other = ids.flip(-1)  # the first call ran eagerly, so check a later one
    got, want = fast(other).logits, model(other).logits
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-3)
    assert sferic.stats(fast).hits == 1
    look_inside(model)
    eager, compiled = race(lambda: model(ids), lambda: fast(ids), rounds=15)
    print(f"\nCompiled in {ready:.1f} s. The logits match eager's to {(got - want).abs().max():.0e}.")
    print(f"Forward: {1e3 * compiled:.1f} ms, eager {1e3 * eager:.1f} ms: {eager / compiled:.2f}x as fast.")

    def generate(generator: torch.nn.Module) -> torch.Tensor:
        length = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return generator.generate(ids, attention_mask=torch.ones_like(ids), no_repeat_ngram_size=3, **length)[0]

    generate(fast)
    tokens = generate(fast)
    assert torch.equal(tokens, generate(model)), "the compiled model chose other tokens than eager"
    print(f"\n{textwrap.fill(decode(tokens), 100)}\n")
    eager, compiled = race(lambda: generate(model), lambda: generate(fast), rounds=3)
    print(f"Generation: {NEW_TOKENS / compiled:.0f} tokens/s, eager {NEW_TOKENS / eager:.0f}, and the same tokens.")
    print(sferic.stats(fast))


if __name__ == "__main__":
    main()
