"""Training frameworks work with one added line: the same losses and weights as eager's, from compiled code."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import sferic

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
slow = pytest.mark.slow

FLOAT32 = {"rtol": 1e-4, "atol": 1e-5}
BFLOAT16 = {"rtol": 1e-2, "atol": 1e-3}


@pytest.fixture(autouse=True)
def fresh_state():
    """Accelerate keeps its precision for the whole process."""
    torch.manual_seed(0)
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, use_cache=False, **sizes))


def with_lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.1))


def assert_served(fast, hits):
    stats = sferic.stats(fast)
    assert stats.hits >= hits and not stats.fallbacks, sferic.explain(fast)


@pytest.mark.parametrize(
    ("adapt", "settings"),
    [
        pytest.param(with_lora, {"bf16": True}, id="lora in bf16"),
        pytest.param(None, {"gradient_accumulation_steps": 2}, id="accumulation", marks=slow),
        pytest.param(None, {"bf16": True}, id="bf16", marks=slow),
        pytest.param(with_lora, {"gradient_checkpointing": True}, id="lora with checkpointing", marks=slow),
    ],
)
def test_trainer(adapt, settings, tmp_path):
    rows = [{"input_ids": ids, "labels": ids, "unused": "text"} for ids in torch.randint(64, (16, 12))]

    def train(model, folder):
        arguments = transformers.TrainingArguments(
            folder, max_steps=6, per_device_train_batch_size=2, optim="sgd", learning_rate=0.1, logging_steps=1,
            save_steps=3, use_cpu=True, report_to=[], disable_tqdm=True, **settings,
        )  # fmt: skip
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        files = sorted(path.name for path in (folder / "checkpoint-6").iterdir())
        return files, torch.tensor([*losses, trainer.evaluate()["eval_loss"]]), dict(model.state_dict())

    model = adapt(llama()) if adapt else llama()
    want_files, *want = train(copy.deepcopy(model), tmp_path / "eager")
    fast = sferic.compile(model)
    got_files, *got = train(fast, tmp_path / "compiled")
    assert got_files == want_files
    assert_close(got, want, **(BFLOAT16 if "bf16" in settings else FLOAT32))
    assert_served(fast, hits=5)


@pytest.mark.parametrize("compiled_first", [True, False])
@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_accelerate(precision, compiled_first):
    data = TensorDataset(torch.randn(32, 8), torch.randint(3, (32,)))

    def train(model, wrap):
        accelerator = accelerate.Accelerator(cpu=True, mixed_precision=precision, gradient_accumulation_steps=2)
        model = wrap(model) if compiled_first else model
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model, optimizer, batches = accelerator.prepare(model, optimizer, DataLoader(data, batch_size=4))
        model = model if compiled_first else wrap(model)
        for x, labels in batches:
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.cross_entropy(model(x), labels))
                optimizer.step()
                optimizer.zero_grad()
        return model, dict(accelerator.unwrap_model(model, keep_fp32_wrapper=False).state_dict())

    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 3))
    _, want = train(copy.deepcopy(model), lambda model: model)
    fast, got = train(model, sferic.compile)
    assert_close(got, want, **(BFLOAT16 if precision == "bf16" else FLOAT32))
    assert_served(fast, hits=6)


def test_accelerates_own_option_refuses_the_backend():
    """The manual says so."""
    with pytest.raises(ValueError, match=r"(?i)sferic"):
        accelerate.Accelerator(cpu=True, dynamo_backend="sferic")


@pytest.mark.parametrize("precision", ["32-true", pytest.param("bf16-mixed", marks=slow)])
def test_lightning(precision, tmp_path):
    lightning, metrics = pytest.importorskip("lightning"), pytest.importorskip("torchmetrics")

    class Classifier(lightning.LightningModule):
        def __init__(self, width=16):
            super().__init__()
            self.save_hyperparameters()
            self.net = nn.Sequential(nn.Linear(8, width), nn.GELU(), nn.Linear(width, 3))
            self.accuracy = metrics.Accuracy("multiclass", num_classes=3)

        def training_step(self, batch, batch_idx):
            logits = self.net(batch[0])
            loss = nn.functional.cross_entropy(logits, batch[1])
            self.accuracy(logits, batch[1])
            self.log_dict({"loss": loss, "accuracy": self.accuracy}, on_epoch=True)
            return loss

        def validation_step(self, batch):
            self.log("validation", nn.functional.cross_entropy(self.net(batch[0]), batch[1]))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(model):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, precision=precision, **quiet)
        trainer.fit(model, DataLoader(data, batch_size=4), DataLoader(data, batch_size=4))
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return dict(trainer.callback_metrics), Classifier.load_from_checkpoint(tmp_path / "last.ckpt").state_dict()

    data = TensorDataset(torch.randn(24, 8), torch.randint(3, (24,)))
    model = Classifier()
    want = fit(copy.deepcopy(model))
    fast = sferic.compile(model)
    assert_close(fit(fast), want, **(FLOAT32 if precision == "32-true" else BFLOAT16))
    assert "net: 26 calls, 24 hits" in sferic.explain(fast)
    assert_served(fast, hits=24)
