"""Fine-tune distilgpt2 twice from one seed, eagerly and compiled, with dropout on: `make finetune`."""

import copy
import statistics
import time

import torch
import transformers

import sferic

MODEL = "distilbert/distilgpt2"
STEPS, BATCH, LENGTH = 30, 2, 24
TEXT = (
    "A sferic is the short burst of radio noise that a stroke of lightning gives off. Most of its energy lies at very "
    "low frequencies, so it is trapped between the ground and the ionosphere, and travels for thousands of kilometres. "
    "A receiver hears it as a click. At night the higher tones arrive first, and the click becomes a chirp, which is "
    "called a tweek. If the pulse escapes along a line of the magnetic field and comes back in the other hemisphere, "
    "it is drawn out into a falling whistle. By timing one sferic at several stations, a network can find the stroke."
)


def load() -> tuple[torch.nn.Module, torch.Tensor]:
    try:
        tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT).input_ids
        return transformers.AutoModelForCausalLM.from_pretrained(MODEL), torch.tensor(tokens)
    except OSError:
        print(f"Can't download {MODEL}: using its architecture with random weights, and bytes as tokens.")
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6)), torch.tensor(list(TEXT.encode()))


def finetune(model: torch.nn.Module, tokens: torch.Tensor, compiled: bool) -> tuple[list[float], float]:
    """Each step's loss, and the median seconds of a step."""
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=5e-5)
    update = optimizer.step
    if compiled:
        model, update = sferic.compile(model, strict=True), sferic.compile(optimizer.step, strict=True)
    torch.manual_seed(0)
    windows = tokens.unfold(0, LENGTH, 1)
    losses, seconds = [], []
    for _ in range(STEPS):
        start = time.perf_counter()
        batch = windows[torch.randint(len(windows), (BATCH,))]
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        update()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return losses, statistics.median(seconds)


def main() -> None:
    transformers.logging.set_verbosity_error()
    model, tokens = load()
    eager, eager_seconds = finetune(copy.deepcopy(model), tokens, compiled=False)
    compiled, compiled_seconds = finetune(model, tokens, compiled=True)
    print("step    eager   sferic")
    for step in (0, *range(4, STEPS, 5)):
        print(f"{step + 1:4} {eager[step]:8.4f} {compiled[step]:8.4f}")
    gap = max(abs(a - b) for a, b in zip(eager, compiled, strict=True))
    print(f"Largest difference in {STEPS} steps: {gap:.1e}")
    print(f"A step takes {eager_seconds:.2f} s eagerly, and {compiled_seconds:.2f} s compiled.")
    if gap > 1e-2:
        raise SystemExit("The compiled model has left eager's path.")


if __name__ == "__main__":
    main()
