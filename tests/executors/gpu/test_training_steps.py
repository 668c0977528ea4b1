"""Training on CUDA tensors: what a step launches and copies, and that it gets eager's numbers."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sferic
from benchmarks.gpu import launches
from tests.support import standin
from tests.support.gpu.graphs import Unbuilt, graphed, note_regions, randn
from tests.support.gpu.targets import executor, needs_cuda

pytestmark = [needs_cuda, pytest.mark.filterwarnings("ignore::FutureWarning")]
slow = pytest.mark.slow
on_the_standin = pytest.mark.skipif(not standin.is_active(), reason="only the stand-in counts launches")
FORMS = {"default": {}, "foreach": {"foreach": True}, "fused": {"fused": True}, "capturable": {"capturable": True}}


def counted(make, layers=None, warm_ups=5, **options):
    with standin.without_numbers():
        step = make(functools.partial(sferic.compile, executors=[Unbuilt()], strict=True, **options), layers)
        for _ in range(warm_ups):
            step()
        return launches.count(step)


@on_the_standin
@pytest.mark.parametrize("layers", [1, pytest.param(None, marks=slow)])
def test_a_training_step_of_gpt2_copies_at_most_20_mb(layers):
    pytest.importorskip("transformers")
    found = counted(launches.gpt2_train, layers, cuda_graphs=True)
    assert found.replayed > found.direct
    assert found.copied <= 20e6


@slow
@on_the_standin
def test_a_whole_step_of_gpt2_is_one_graph():
    pytest.importorskip("transformers")
    found = counted(launches.gpt2_whole_step, 2, launches.WARM_UPS, cuda_graphs=True)
    assert (found.graphs, found.direct) == (1, 3)  # the tokens, the learning rate and the loss
    assert found.copied < 1000


@on_the_standin
@pytest.mark.parametrize(
    ("form", "expected"), [("default", 1), ("fused", 2), pytest.param("capturable", 2, marks=slow)]
)
def test_adamw_on_20_parameters_takes_as_few_launches_as_eagers_fused_one(form, expected):
    found = counted(functools.partial(launches.adamw, **FORMS[form]), warm_ups=3)
    assert (found.launches, found.copied) == (expected, 0)


class Training:
    def __init__(self, model, make_optimizer):
        self.model, self.optimizer = model, make_optimizer(model.parameters())

    def step(self, x):
        self.optimizer.zero_grad()
        loss = self.model(x).square().sum()
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        return loss

    @property
    def state(self):
        parameters = list(self.model.parameters())
        return parameters, [p.grad for p in parameters], list(self.optimizer.state.values())


def follow_eager(make_optimizer, monkeypatch, rows=(4,) * 9):
    """The last step must be one replay."""
    regions, model = note_regions(monkeypatch), nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 3)).cuda()
    eager, ours = Training(copy.deepcopy(model), make_optimizer), Training(model, make_optimizer)
    compiled = graphed(ours.step, [executor("triton")], dynamic=len(set(rows)) > 1 or None)
    for at, count in enumerate(rows):
        for each in (eager, ours):
            each.optimizer.param_groups[0]["lr"] = 0.1 / (at + 1)
        x, replays = randn(count, 8), sum(region.table.replays for region in regions)
        assert_close(compiled(x), eager.step(x), rtol=1e-3, atol=1e-5)
        assert_close(ours.state, eager.state, rtol=1e-3, atol=1e-5)
    assert sum(region.table.replays for region in regions) == replays + 1
    if standin.is_active():
        found = launches.count(lambda: compiled(x))
        assert (found.graphs, found.direct) == (1, 3), sferic.explain(compiled)  # copies in and out, and the numbers


@pytest.mark.parametrize("form", [name if name == "fused" else pytest.param(name, marks=slow) for name in FORMS])
def test_a_whole_step_with_clipping_and_a_schedule_replays_as_one_graph(form, monkeypatch):
    follow_eager(functools.partial(torch.optim.AdamW, **FORMS[form]), monkeypatch)


@slow
def test_a_schedule_needs_no_new_capture_where_sizes_are_symbolic(monkeypatch):
    follow_eager(torch.optim.AdamW, monkeypatch, rows=(4, 6) * 5)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.Adam, {"weight_decay": 0.1, "amsgrad": True, "maximize": True}),
        (torch.optim.AdamW, {"weight_decay": 0.1, "betas": (0.5, 0.75)}),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (torch.optim.SGD, {"momentum": 0.5, "dampening": 0.25}),
        (torch.optim.SGD, {}),
    ],
)
@pytest.mark.parametrize("is_scaled", [False, True])
def test_the_formulas_of_fused_optimizers(kind, options, is_scaled):
    sides = [[nn.Parameter(torch.linspace(-1, 2, size, device="cuda")) for size in (1, 6)] for _ in range(2)]
    rate = torch.tensor(0.1, device="cuda") if is_scaled else 0.1
    optimizers = [kind(side, lr=rate, fused=True, **options) for side in sides]
    compiled = sferic.compile(optimizers[0].step, executors=["torch"], strict=True)
    for at in range(5):
        grads = [torch.randn_like(p) for p in sides[0]]
        for side, optimizer, step in zip(sides, optimizers, (compiled, optimizers[1].step), strict=True):
            for parameter, grad in zip(side, grads, strict=True):
                parameter.grad = grad.clone()
            if is_scaled:  # as `GradScaler` does
                optimizer.grad_scale, optimizer.found_inf = torch.tensor([4.0, at == 3], device="cuda").unbind()
            step()
        assert_close(
            *([side, [p.grad for p in side], list(o.state.values())] for side, o in zip(sides, optimizers, strict=True))
        )
        assert [p._version for p in sides[0]] == [p._version for p in sides[1]]
    assert sferic.stats(compiled).hits >= 3
    assert "memory.apply" not in str(sferic.graphs(compiled)["functionalize"])
