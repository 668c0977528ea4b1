"""`freeze=True`: what depends on weights alone is computed once, and again when a weight is seen to change."""

import copy
import gc
import pickle

import pytest
import torch
from torch import nn, randn

import sferic
from sferic.runtime import frozen
from tests.support.cpu_kernels import assert_near, final_graph, needs_library
from tests.support.eager import follow_eager, served
from tests.support.subclasses import Pair


class Scaled(nn.Module):
    """One weight is used as it is, and another is computed from parameters."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(40, 50), nn.Linear(50, 30)
        self.register_buffer("gain", randn(30, 1))

    def forward(self, x):
        weight = self.second.weight / self.second.weight.norm(dim=1, keepdim=True) * self.gain
        return self.first(x).relu() @ weight.T


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def folds(monkeypatch):
    """The graphs of the frozen regions, once for each time that they are computed."""
    seen, evaluate = [], frozen.evaluate
    monkeypatch.setattr(frozen, "evaluate", lambda graph, *args: seen.append(graph) or evaluate(graph, *args))
    return seen


def warmed(model, *args, **options):
    fast = sferic.compile(model, freeze=True, **options)
    fast(*args)
    assert_near(served(fast, *args), model(*args))
    return fast


@pytest.mark.parametrize("executors", [["torch"], ["cpu"]])
def test_constants_are_computed_once(executors, folds):
    model = Scaled()
    fast, x = warmed(model, randn(20, 40), executors=executors, check=True), randn(20, 40)
    assert folds
    folds.clear()
    assert_near(served(fast, x), model(x))
    assert not folds and not any(node.op.name.split(".")[1] == "div" for node in final_graph(fast).walk())


@needs_library
def test_weights_are_packed_once():
    model, x = nn.Linear(1700, 70), randn(20, 1700)
    fast, before = warmed(model, x), model(x)
    model.weight.data.zero_()  # which breaks the promise
    assert_near(served(fast, x), before)


CHANGES = {
    "in place": lambda model: model.first.weight.mul_(2),
    "a buffer": lambda model: model.gain.neg_(),
    "through a view": lambda model: model.second.weight[3].add_(1),
    "a checkpoint": lambda model: model.load_state_dict(Scaled().state_dict()),
    "new data": lambda model: setattr(model.first.weight, "data", randn(50, 40)),
    "a new parameter": lambda model: setattr(model.second, "weight", nn.Parameter(randn(30, 50))),
    "a compiled write": lambda model: [sferic.compile(lambda w: w.mul_(2).sum())(model.first.weight) for _ in range(2)],
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_that_torch_shows_is_noticed(name):
    model, x = Scaled(), randn(20, 40)
    fast = warmed(model, x)
    for _ in range(2):
        CHANGES[name](model)
        assert_near(served(fast, x), model(x))


def test_a_write_to_a_wrapper_subclass_is_noticed(folds, tmp_path):
    def function(x):
        return x * weight.left.cumsum(0)

    weight, x = sferic.mark_static(Pair(randn(4), randn(4))), randn(4)
    fast = warmed(function, x)
    sferic.save(fast, tmp_path / "saved")
    for run in (fast, sferic.load(tmp_path / "saved", function)):
        folds.clear()
        weight.copy_(Pair(randn(4), randn(4)))
        for _ in range(2):
            assert_near(served(run, x), function(x))
        assert len(folds) == 1


@needs_library
def test_variants_share_packed_weights(folds):
    model = nn.Linear(40, 50)
    fast = warmed(model, randn(20, 40))
    for x in (randn(30, 40), randn(3, 40), randn(50, 40), randn(2, 9, 40), randn(2, 9, 40)):
        assert_near(fast(x), model(x))
    assert len(folds) == 1 and sferic.stats(fast).traces == 3


def test_one_program_keeps_results_for_each_model_while_it_lives(folds):
    fast, x = sferic.compile(lambda w, x: x * w.cumsum(0), freeze=True), randn(4)
    weights = [nn.Parameter(randn(4)) for _ in range(2)]
    for weight in weights * 3:
        assert_near(fast(weight, x), x * weight.cumsum(0))
    assert len(folds) == 2
    kept = [each for each in frozen._shared.values() if each.results and each.results[0][0].shape == (4,)]
    del weights[1], weight
    gc.collect()
    assert sum(not each.results for each in kept) == 1


def test_each_call_gets_its_own_result():
    weight = nn.Parameter(randn(4, 4))
    fast = sferic.compile(lambda: (weight * 2).T, freeze=True)
    for _ in range(3):
        assert_near(fast().add_(1), weight.T * 2 + 1)


def test_a_buffer_that_the_model_writes_is_no_weight():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), randn(20, 8)
    twin, fast = copy.deepcopy(model), sferic.compile(model, freeze=True)
    for _ in range(3):
        assert_near(fast(x), twin(x))
    assert_near(model[1].running_var, twin[1].running_var)


def test_inference_mode_hides_no_write_to_a_cache():
    with torch.inference_mode():
        model, cache, x = Scaled(), sferic.mark_static(randn(30, 16)), randn(20, 40)
        fast = warmed(lambda x: model(x) @ cache.cumsum(0), x)
        cache.neg_()
        assert_near(served(fast, x), model(x) @ cache.cumsum(0))


def test_a_quantized_weight_is_not_kept_widened(folds):
    weight = nn.Parameter(torch.randint(9, (1024, 512), dtype=torch.int8), requires_grad=False)
    warmed(lambda x: x @ weight.float(), randn(2, 1024), executors=["torch"])
    assert not folds


def test_training_is_unchanged():
    with torch.enable_grad():
        follow_eager(lambda model, x: model(x), [(Scaled(), randn(20, 40))] * 3, freeze=True)


def test_the_option_is_pickled_and_the_graph_printed():
    fast, x = pickle.loads(pickle.dumps(sferic.compile(Scaled(), freeze=True))), randn(20, 40)
    fast(x)
    graph = final_graph(fast)
    assert "region.frozen" in str(graph) and sferic.ir.parse(str(graph)) == graph
