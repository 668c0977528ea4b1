"""The modules that a compiled module's methods call are compiled too."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sferic
from tests.support.eager import served, without_kernels


class Exact(nn.Linear):
    def scaled(self, x):
        return self(x) * (2 if type(self) is Exact else 0)

    def kept(self):
        kind = type(self)
        return self if nn.Module is not kind and Exact is kind else None

    def named(self, x):
        return self(x), getattr(type(self), "named", None) is Exact.named


def test_a_method_that_tests_its_exact_type_gets_eagers_answer():
    model, x = Exact(2, 2), torch.randn(2)
    fast = without_kernels(model)
    assert_close(fast.scaled(x), model.scaled(x))
    assert fast.kept() is fast
    outer = without_kernels(lambda x: fast.scaled(x))
    outer(x)
    assert_close(served(outer, x + 1), model.scaled(x + 1))
    hits = [fast.named(x)[1] and sferic.stats(fast).hits for _ in range(2)]
    assert hits[1] == hits[0] + 1  # any other use of the type leaves `self(x)` compiled


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 3), nn.Tanh())
        self.decoder = nn.Sequential(nn.Linear(3, 4), nn.Sigmoid())

    def forward(self, x):
        return self.decode(self.encoder(x))

    def decode(self, z, scale=1.0):
        """Its own words."""
        return self.decoder(z) * scale

    def training_step(self, x):
        return nn.MSELoss()(self.decode(self.encoder(x)), x)

    def either(self, x, encode):
        return self.encoder(x) if encode else self.decoder(x[:, :3])

    def twice(self, x):
        return self(self.forward(x))

    def stream(self, x):
        while (x := (yield self.encoder(x))) is not None:
            pass
        return "done"


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Autoencoder()


def test_a_methods_modules_are_served_and_the_original_stays_eager(model):
    fast = without_kernels(model)
    fast.decode(torch.randn(2, 3))
    z = torch.randn(2, 3)
    assert_close(fast.decode(z, scale=2.0), model.decode(z, 2.0))
    assert sferic.stats(fast) == sferic.Stats(calls=2, hits=1, traces=1, fallbacks=0)
    assert "decoder: 2 calls, 1 hits, 1 traces, 0 fallbacks" in sferic.explain(fast)
    assert not any("_compiled_call_impl" in vars(part) for part in model.modules())


def test_a_training_step_gives_eagers_gradients(model):
    eager, fast = copy.deepcopy(model), without_kernels(model)
    for _ in range(5):
        x = torch.randn(2, 4)
        eager.training_step(x).backward()
        fast.training_step(x).backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in eager.parameters()])
    assert sferic.stats(fast) == sferic.Stats(calls=10, hits=8, traces=2, fallbacks=0)  # the new losses stay eager


def test_the_modules_own_forward_is_counted_once(model):
    fast = without_kernels(model)
    for _ in range(5):
        x = torch.randn(2, 4)
        with torch.no_grad():
            assert_close(fast.twice(x), model.twice(x))
    assert sferic.stats(fast) == sferic.Stats(calls=10, hits=9, traces=1, fallbacks=0)


def test_a_users_pass_reaches_a_module_on_its_first_call(model):
    seen = []
    fast = without_kernels(model, transforms=[lambda graph: seen.append(str(graph)) or graph])
    for encode in (True, True, False):
        fast.either(torch.randn(2, 4), encode)
    assert ["tanh" in text for text in seen] == [True, False]


def test_a_generator_is_served_only_while_it_runs(model):
    fast, xs = without_kernels(model), torch.randn(3, 2, 4)
    assert inspect.isgeneratorfunction(fast.stream)
    stream = fast.stream(xs[0])
    assert_close([next(stream), stream.send(xs[1]), stream.send(xs[2])], [model.encoder(x) for x in xs])
    assert sferic.stats(fast) == sferic.Stats(calls=3, hits=2, traces=1, fallbacks=0)
    with pytest.raises(StopIteration, match="done"):
        next(stream)


def test_a_method_looks_like_the_originals(model):
    fast = without_kernels(model)
    assert inspect.signature(fast.decode) == inspect.signature(model.decode)
    assert inspect.ismethod(fast.decode) and fast.decode == fast.decode and fast.decode.__doc__ == "Its own words."
    assert type(fast).decode is Autoencoder.decode
    z = torch.randn(2, 3)
    assert_close(pickle.loads(pickle.dumps(fast.decode))(z), model.decode(z))


def test_a_replaced_method_is_used(model, monkeypatch):
    fast, z = without_kernels(model), torch.randn(2, 3)
    fast.decode(z)
    monkeypatch.setattr(Autoencoder, "decode", lambda self, z: -self.decoder(z))
    assert_close(fast.decode(z), -model.decoder(z))
    assert sferic.stats(fast).hits == 1
    monkeypatch.setattr(Autoencoder, "decode", staticmethod(torch.neg))
    assert_close(fast.decode(z), -z)
    fast.decode = torch.abs
    assert_close(fast.decode(z), z.abs())


def test_a_compiled_function_takes_the_method_into_its_own_graph(model):
    fast = without_kernels(model)
    outer = without_kernels(lambda z: fast.decode(z) + 1, strict=True)
    for _ in range(2):
        outer(torch.randn(2, 3))
    z = torch.randn(2, 3)
    assert_close(served(outer, z), model.decode(z) + 1)
    assert not sferic.stats(fast).calls


def test_the_off_switch_reaches_methods(model, monkeypatch):
    monkeypatch.setenv("SFERIC_DISABLE", "1")
    fast = without_kernels(model)
    fast.decode(torch.randn(2, 3))
    assert not sferic.stats(fast).calls


@pytest.mark.usefixtures("no_collector")
def test_dropping_the_model_frees_it_without_the_collector():
    fast = without_kernels(Autoencoder())
    for _ in range(5):
        fast.decode(torch.randn(2, 3))
    gc.collect()
    weight = weakref.ref(fast.decoder[0].weight)
    del fast
    assert weight() is None


def test_generate_compiles_the_encoder():
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(
        d_model=16, d_ff=32, d_kv=8, num_heads=2, num_layers=1, vocab_size=50, decoder_start_token_id=0
    )
    torch.manual_seed(0)
    model = transformers.T5ForConditionalGeneration(config).eval()
    fast = without_kernels(model)
    for _ in range(3):
        ids, before = torch.randint(2, 50, (2, 6)), sferic.stats(fast)
        assert_close(*(each.generate(ids, min_new_tokens=4, max_new_tokens=4) for each in (fast, model)))
    assert sferic.stats(fast).hits - before.hits == 1 + 4
