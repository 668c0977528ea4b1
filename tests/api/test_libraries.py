"""Whole entry points of other libraries, each compiled as one function, with their tokenizers and logs."""

import contextlib
import copy
import sys

import pytest
import torch
from torch import nn

import sferic
from tests.support.eager import assert_same, served

pytestmark = pytest.mark.slow

SENTENCES = [
    ["The soup was cold.", "What a fine morning it is!"],
    ["Nobody came to the party.", "I would gladly read this book again, and again."],
    ["It works.", "The train was late for the third time."],
    ["She plays the cello beautifully.", "Never again."],
    ["The film was long and dull.", "A small room, but a clean and friendly one."],
    ["We had a lovely time.", "The screen broke within a week of use."],
    ["This is my favourite song.", "They lost my luggage, and then they lost my form."],
    ["The coffee is good here.", "Nothing in the manual was of any use."],
]


@contextlib.contextmanager
def native_layers():
    """Gives a list with an entry for each `nn.Linear` whose Python code runs in the block."""
    ran, code = [], nn.Linear.forward.__code__
    sys.setprofile(lambda frame, event, _: event == "call" and frame.f_code is code and ran.append(code))
    try:
        yield ran
    finally:
        sys.setprofile(None)


def served_with_layers(fast, *args):
    with native_layers() as ran:
        result = served(fast, *args)
    assert not ran, sferic.explain(fast)
    return result


def test_a_transformers_pipeline():
    transformers = pytest.importorskip("transformers")
    classify = transformers.pipeline(
        "text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )
    fast = sferic.compile(lambda text: classify(text))
    *first, last = SENTENCES
    for text in (text for pair in first[:3] for text in pair):
        assert_same(fast(text), classify(text))
    for text in last:
        assert_same(served_with_layers(fast, text), classify(text))


def test_encode_of_a_sentence_transformer():
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    fast = sferic.compile(model.encode)
    for texts in SENTENCES[:4]:
        torch.testing.assert_close(fast(texts), model.encode(texts))
    for texts in SENTENCES[4:]:
        torch.testing.assert_close(served_with_layers(fast, texts), model.encode(texts))


def test_a_lightning_training_step_that_logs():
    lightning = pytest.importorskip("lightning")

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 3))
            self.logged = []

        def training_step(self, batch, batch_idx):
            logits = self.layers(batch[0])
            loss = nn.functional.cross_entropy(logits, batch[1])
            self.log("loss", loss, on_step=True, on_epoch=True, prog_bar=True)
            self.log("accuracy", (logits.argmax(1) == batch[1]).float().mean())
            return loss

        def on_train_batch_end(self, *_):
            self.logged.append({name: value.item() for name, value in self.trainer.callback_metrics.items()})

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(model):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, **quiet)
        trainer.fit(model, torch.utils.data.DataLoader(data, batch_size=4))
        return model.logged, dict(trainer.callback_metrics), dict(model.state_dict())

    data = torch.utils.data.TensorDataset(torch.randn(40, 8), torch.randint(3, (40,)))
    model = Classifier()
    twin = copy.deepcopy(model)
    fast = model.training_step = sferic.compile(model.training_step)
    with native_layers() as ran:
        got = fit(model)
    assert_same(got, fit(twin))
    assert sferic.stats(fast).hits >= 16 and len(ran) <= 4, sferic.explain(fast)  # of 20 steps, with two layers each
