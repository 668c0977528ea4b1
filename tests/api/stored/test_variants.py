"""A saved variant serves the first call of equal code, and never that of code which has changed."""

import random
import sys
import types
import zlib

import pytest
import torch
from torch import nn

import sferic
from sferic.stored import fingerprints
from tests.support.eager import assert_call_matches, assert_same
from tests.support.saving import assert_only_hits, one_warning, python, saved, script

X = torch.linspace(-1, 1, 4)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.sferic"


PROGRAMS = {
    "a lambda": "f = lambda x: x.sin() * 2",
    "a closure": "f = (lambda k: lambda x: x * k + torch.tensor([1.0, 2, 3, 4]))(3)",
    "a partial": "import functools; f = functools.partial(lambda k, x, p: (x * k) ** p, 2, p=2)",
    "a builtin": "f = torch.sin",
    "a branch on data": "f = lambda x: x * 2 if x.abs().sum() > 0 else x",
    "a write": "def f(x): x.detach().mul_(2); return x + 1",
    "a draw": "f = lambda x: x + torch.rand(4)",
    "a callable object": """
        class Scale:
            __slots__ = ("k",)
            def __init__(self): self.k = 1.5
            def __call__(self, x): return x * self.k
        f = Scale()
    """,
    "local classes": """
        import collections, dataclasses, enum
        def make():
            Mode, Pair = enum.IntEnum("Mode", "A B"), collections.namedtuple("Pair", "a b")
            @dataclasses.dataclass
            class Box:
                value: object
            return lambda x: Pair(Box(x * Mode.B).value, isinstance(x, Box | int)).a
        f = make()
    """,
    "values": """
        import fractions, re, numpy as np
        NAMES, WORD = frozenset("abcdefgh"), re.compile("a+")
        PARTS = fractions.Fraction(1, 2), np.float32(2), torch.finfo(torch.half), torch.device("cpu"), ..., slice(2)
        def f(x):
            return x[PARTS[5]] * float(PARTS[0]) * PARTS[2].eps * ("a" in NAMES) * bool(WORD.match("aa")), PARTS[1]
    """,
    "addresses as keys": """
        def double(x): return x * 2
        def f(x):
            table = {}
            table[id(double)] = 3
            return x * table.get(id(double)) * (id(double) in table)
    """,
    "modes": """
        def f(x):
            with torch.no_grad(), torch.autocast("cpu"):
                y = x[None] @ x[:, None]
            return x * y.float()
    """,
    "a custom gradient": """
        class Twice(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x): ctx.save_for_backward(x); return x * x
            @staticmethod
            def backward(ctx, grad): return grad * 3 * ctx.saved_tensors[0]
        f = lambda x: Twice.apply(x.sin()) + 1
    """,
    "a checkpoint": """
        from torch.utils.checkpoint import checkpoint
        f = lambda x: checkpoint(lambda y: y.sin().exp(), x, use_reentrant=False) * 2
    """,
    "a compiled callee": "inner = sferic.compile(lambda x: x.cos()); f = lambda x: inner(x) * 2",
    "an opaque call": """
        import zlib
        def idle(key): return zlib.crc32(key) % 3 + 1
        def inner(x): return (x + 1) * idle(b"key")
        def f(x):
            for _ in range(2):
                x = inner(x.sin()).cos()
            return x
    """,
}


@pytest.mark.parametrize("source", PROGRAMS.values(), ids=PROGRAMS)
def test_the_first_call_of_equal_code_is_a_hit(path, source):
    saved(path, script(source).f, *[(X.clone().requires_grad_(),) for _ in range(6)])
    function = script(source).f
    fast = sferic.load(path, function)
    for _ in range(2):
        assert_call_matches(function, fast, torch.randn(4, requires_grad=True))
    assert_only_hits(fast)


def test_effects_reach_this_processs_objects(path):
    source = """
        import dataclasses, random
        log, dice = [], random.Random(0)
        @dataclasses.dataclass
        class Result:
            value: object
            again: object
        def f(x):
            log.append(x.sum())
            return Result(x * dice.random(), lambda: log)
    """
    first, second = script(source), script(source)
    saved(path, first.f, (X,))
    fast = sferic.load(path, second.f)
    result = fast(X + 1)
    assert type(result) is second.Result and result.again() is second.log
    assert_same([result.value, second.log], [(X + 1) * random.Random(0).random(), [torch.tensor(4.0)]])
    assert len(first.log) == 1
    assert_only_hits(fast)


def test_every_variant_is_saved_with_its_symbolic_sizes(path):
    source = "f = lambda x, flag: x.sum(0) if flag else x * 2"
    saved(path, script(source).f, (torch.ones(3), True), (torch.ones(4), True), (torch.ones(2, 2), False))
    fast = sferic.load(path, function := script(source).f)
    for args in (torch.randn(9), True), (torch.randn(2, 2), False):
        assert_call_matches(function, fast, *args)
    assert_only_hits(fast)
    assert "loaded a variant" in sferic.explain(fast) and "captured" in sferic.graphs(fast)


@pytest.mark.parametrize(
    "make",
    [
        lambda: X.double(),
        lambda: X[:3],
        lambda: X[None],
        lambda: X.clone().requires_grad_(),
        lambda: torch.ones(8)[::2],
    ],
)
def test_a_new_kind_of_call_is_traced_with_no_warning(path, make):
    fast = sferic.load(saved(path, torch.neg, (X,)), torch.neg)
    assert_call_matches(torch.neg, fast, make()) if make().is_contiguous() else fast(make())
    assert sferic.stats(fast).traces == 1
    fast(X)
    assert sferic.stats(fast).hits == 1


def test_another_mode_is_traced(path):
    function = script("f = lambda x: x * (2 if torch.is_inference_mode_enabled() else 3)").f
    with torch.no_grad():
        fast = sferic.load(saved(path, function, (X,)), function)
    with torch.inference_mode():
        assert_same(fast(X), X * 2)


MODEL = """
    import enum
    SCALE = 2
    class Level(enum.IntEnum):
        HIGH = 5
    class Marked: pass
    class Base(nn.Module):
        power = 2
    def helper(x, shift=1, *, step=7):
        return x + shift + step
    def scaled(k):
        return lambda x: x * k
    act = scaled(3)
    class Model(Base):
        def __init__(self):
            super().__init__()
            self.linear, self.eps = nn.Linear(4, 4), 0.25
        def forward(self, x):
            y = act(helper(self.linear(x).sin())) * SCALE * Level.HIGH + self.eps
            return y**self.power + isinstance(self, Marked)
"""
CHANGES = {
    "the function": (".sin()", ".cos()", "the code of Model.forward has changed"),
    "a callee": ("x + shift", "x - shift", "the code of helper has changed"),
    "a closure's code": ("x * k", "x / k", "<lambda> has changed"),
    "a closure's value": ("scaled(3)", "scaled(4)", "== 3"),
    "a default": ("shift=1", "shift=2", "__defaults__"),
    "a keyword's default": ("step=7", "step=8", "== 7"),
    "a global": ("SCALE = 2", "SCALE = 3", "SCALE == 2"),
    "a global function": ("act = scaled(3)", "act = helper", "act"),
    "an enum's value": ("HIGH = 5", "HIGH = 6", "Level.HIGH has changed"),
    "a class attribute": ("power = 2", "power = 3", "power == 2"),
    "an attribute": ("0.25", "0.5", "self.eps == 0.25"),
    "a base class": ("Model(Base)", "Model(Base, Marked)", "the class Model has changed"),
    "a child's class": ("nn.Linear(4, 4)", "nn.PReLU()", "self.linear"),
}


@pytest.mark.parametrize(("old", "new", "words"), CHANGES.values(), ids=CHANGES)
def test_changed_code_gives_one_warning_and_a_trace(path, old, new, words):
    saved(path, script(MODEL).Model(), (X,))
    model = script(MODEL.replace(old, new)).Model()
    with one_warning(words):
        fast = sferic.load(path, model)
        for _ in range(3):
            assert_same(fast(X), model(X), 1e-4)
    assert (sferic.stats(fast).traces, sferic.stats(fast).hits) == (1, 2)


def test_code_that_has_only_moved_is_served_with_other_weights(path):
    saved(path, script(MODEL).Model(), (X,))
    model = script("\n    # a comment\n    def unused(): pass\n" + MODEL).Model()
    fast = sferic.load(path, model)
    assert_same(fast(X), model(X), 1e-4)
    assert_only_hits(fast)


def test_the_same_code_with_other_globals_reads_those(path, monkeypatch):
    first, second = (script(f"K = {k}\ndef f(x): return x * K") for k in (2, 3))
    monkeypatch.setitem(sys.modules, first.__name__, first)
    with one_warning("K == 2"):
        assert_same(sferic.load(saved(path, first.f, (X,)), second.f)(X), X * 3)


def test_changed_code_around_an_opaque_call_is_noticed(path):
    source = PROGRAMS["an opaque call"]
    saved(path, script(source).f, *[(X,)] * 6)
    function = script(source.replace("x + 1", "x + 2")).f
    with one_warning("the code of inner has changed"):
        fast = sferic.load(path, function)
        for _ in range(4):
            assert_call_matches(function, fast, X)


def test_a_replaced_function_of_torch_is_noticed(path, monkeypatch):
    source = "f = lambda x: torch.sin(x)"
    saved(path, script(source).f, (X,))
    monkeypatch.setattr(torch, "sin", torch.cos)
    with one_warning("torch.sin"):
        assert_same(sferic.load(path, script(source).f)(X), X.cos())


def test_another_version_of_a_library_is_noticed(path, monkeypatch):
    library = types.ModuleType("layers")
    vars(library).update(__file__="/site-packages/layers.py", __version__="1.0")
    exec("def double(x): return x * 2", vars(library))
    monkeypatch.setitem(sys.modules, "layers", library)
    source = "from layers import double; f = lambda x: double(x)"
    saved(path, script(source).f, (X,))
    library.__version__ = "1.1"
    with one_warning("saved with layers 1.0, and this process has layers 1.1"):
        fast = sferic.load(path, script(source).f)
        fast(X)
    assert sferic.stats(fast).traces == 1


def test_a_module_that_has_since_been_installed_is_noticed(path, monkeypatch):
    source = """
        def f(x):
            try:
                import saved_extra
            except ImportError:
                return x
            return x * saved_extra.K
    """
    saved(path, script(source).f, (X,))
    (path.parent / "saved_extra.py").write_text("K = 3")
    monkeypatch.syspath_prepend(path.parent)
    with one_warning("saved with no module saved_extra"):
        assert_same(sferic.load(path, script(source).f)(X), X * 3)
    del sys.modules["saved_extra"]


def test_another_answer_about_the_machine_is_noticed(path, monkeypatch):
    source = "f = lambda x: x * 2 if torch.xpu.is_available() else x + 1"
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 0)
    saved(path, script(source).f, (X,))
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 1)
    with one_warning("this process has `torch.xpu.is_available() == True`"):
        assert_same(sferic.load(path, script(source).f)(X), X * 2)


@pytest.mark.parametrize("options", [{}, {"freeze": True}, {"check": True}], ids=str)
def test_each_option_serves_other_weights(path, options):
    def make():
        return nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.Linear(2, 3)).eval()

    with torch.no_grad():
        fast = sferic.load(saved(path, make(), *[(X.view(1, 2, 2),)] * 2, **options), model := make())
        assert_same(fast(X.view(1, 2, 2)), model(X.view(1, 2, 2)), 1e-4)
    assert_only_hits(fast)


def test_a_whole_training_step_is_saved(path):
    source = """
        torch.manual_seed({})
        net = nn.Linear(4, 2)
        optimizer = torch.optim.AdamW(net.parameters(), 0.1)
        def f(x):
            net(x).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    saved(path, script(source.format(0)).f, *[(X,)] * 3)
    got, want = script(source.format(1)), script(source.format(1))
    fast = sferic.load(path, got.f)
    for _ in range(3):
        fast(X), want.f(X)
    assert_same(got.net.state_dict(), want.net.state_dict(), 1e-4)
    assert_only_hits(fast)


@torch.library.custom_op("saved::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def test_a_custom_op_is_served_until_its_definition_changes(path, monkeypatch):
    source = "f = lambda x: torch.ops.saved.double(x) + x"
    saved(path, script(source).f, (X,))
    fast = sferic.load(path, script(source).f)
    assert_same(fast(X), X * 3)
    assert_only_hits(fast)
    monkeypatch.setattr(double, "_backward_fn", lambda context, grad: grad * 2)
    with one_warning("the op saved.double has changed"):
        assert_same(sferic.load(path, script(source).f)(X), X * 3)


def test_a_set_is_iterated_in_this_processs_order(path):
    source = "KEYS = frozenset({})\nf = lambda x: torch.stack([x * key for key in KEYS])"
    first, second = script(source.format([0, 8])), script(source.format([8, 0]))
    assert list(first.KEYS) != list(second.KEYS)
    assert_same(sferic.load(saved(path, first.f, (X,)), second.f)(X), second.f(X))


def test_a_set_that_the_call_makes_is_iterated_in_this_processs_order(path):
    code = """
        looped = lambda x: torch.stack([x * ord(key) for key in set("abcdefgh")])
        ordered = lambda x: torch.stack([x * ord(key) for key in sorted(set("abcd").union(set("efgh")))])
        warnings.simplefilter("ignore", sferic.SfericWarning)
        for name, function in (("looped", looped), ("ordered", ordered)):
            path, x, is_saving = sys.argv[1] + name, torch.ones(2), sys.argv[2] == "save"
            fast = sferic.compile(function, executors=["torch"]) if is_saving else sferic.load(path, function)
            assert fast(x).equal(function(x))
            assert not is_saving or sferic.save(fast, path) == []
            print(sferic.stats(fast).hits)
    """
    python(code, path, "save", PYTHONHASHSEED=1)
    assert python(code, path, "load", PYTHONHASHSEED=2).split() == ["0", "1"]


def test_a_saved_step_passes_gradients_between_its_results(path):
    source = """
        def step(x):
            rows = x.square()
            (loss := rows.mean()).backward()
            return loss, rows
    """
    saved(path, script(source).step, (X.clone().requires_grad_(),))
    fast = sferic.load(path, script(source).step)
    assert torch.autograd.grad(*fast(X.clone().requires_grad_()))[0].tolist() == [0.25] * 4
    assert_only_hits(fast)


def test_what_cannot_be_named_is_left_out_with_its_reason(path):
    module = script("thing = []\nf = lambda x, flag: x * (id(thing) % 7 if flag else 2)")
    fast = sferic.compile(module.f, executors=["torch"])
    fast(X, True), fast(X, False)
    with one_warning("leaves out a variant of <lambda>: it depends on the address of an object"):
        assert len(sferic.save(fast, path)) == 1
    loaded = sferic.load(path, module.f)
    assert_same([loaded(X, False), loaded(X, True)], [module.f(X, False), module.f(X, True)])
    assert (sferic.stats(loaded).hits, sferic.stats(loaded).traces) == (1, 1)


def test_a_loaded_function_is_saved_with_old_and_new_variants(path):
    source = "f = lambda x: x * 2"
    fast = sferic.load(saved(path, script(source).f, (X,), (X.double(),)), script(source).f)
    fast(X), fast(X.half())
    sferic.save(fast, path)
    again = sferic.load(path, script(source).f)
    for x in X, X.double(), X.half():
        assert_same(again(x), x * 2)
    assert_only_hits(again)


def test_a_decorated_function_or_method_is_loaded_for_itself(path):
    source = """
        @sferic.compile(executors=["torch"])
        def f(x): return x * 2
        class Model:
            @sferic.compile(executors=["torch"])
            def run(self, x): return x * 2
    """
    for pick in (lambda module: module.f), (lambda module: module.Model().run):
        (first := pick(script(source)))(X)
        sferic.save(first, path)
        fast = sferic.load(path, pick(script(source)))
        assert_same(fast(X), X * 2)
        assert_only_hits(fast)


def test_the_modules_under_a_method_and_under_a_fallback_are_saved(path):
    source = """
        import sys
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.second = nn.Linear(4, 3), nn.Linear(3, 2)
            def encode(self, x):
                return self.second(self.first(x))
            def forward(self, x):
                sys._getframe()
                return self.second(self.first(x))
    """
    fast, model = sferic.compile(script(source).Model(), executors=["torch"]), script(source).Model()
    with pytest.warns(sferic.SfericWarning, match="can't be compiled"):
        for _ in range(3):
            fast.encode(X), fast(X)
    sferic.save(fast, path)
    loaded = sferic.load(path, model)
    with one_warning("can't be compiled"):
        assert_same([loaded.encode(X), loaded(X)], [model.encode(X), model(X)])
    stats = sferic.stats(loaded)
    assert (stats.hits, stats.traces, stats.fallbacks) == (4, 0, 1)


def test_an_fx_graph_is_served_only_if_it_is_equal(path):
    saved(path, torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4), nn.ReLU())), (X,))
    model = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4), nn.ReLU()))
    fast = sferic.load(path, model)
    assert_same(fast(X), model(X))
    assert_only_hits(fast)
    model = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Tanh()))
    with one_warning("the FX graph has changed"):
        assert_same(sferic.load(path, model)(X), model(X))


REPLACEMENT = ["cos"]


def swap_sines(graph):
    swapped = getattr(sferic.ir.aten, REPLACEMENT[0])
    return sferic.ir.rewrite(graph, lambda node: swapped(node.args[0]) if node.op.packet == "aten.sin" else None)


def test_a_users_pass_runs_again_so_it_is_never_stale(path, monkeypatch):
    monkeypatch.setitem(sys.modules, __name__, sys.modules.get(__name__) or types.SimpleNamespace(**globals()))
    saved(path, torch.sin, (X,), transforms=[swap_sines])
    monkeypatch.setitem(globals(), "REPLACEMENT", ["exp"])
    fast = sferic.load(path, torch.sin)
    assert_same(fast(X), X.exp())
    assert_only_hits(fast)


def test_the_file_holds_no_data_of_any_tensor(path):
    module = script("TABLE = torch.full((4,), 1234.5678)\nlinear = nn.Linear(4, 4)\nf = lambda x: linear(x) * TABLE")
    nn.init.constant_(module.linear.weight, 1234.5678)
    data = saved(path, module.f, (module.TABLE.clone(),)).read_bytes()
    texts = [data]
    for start in (at for at in range(len(data)) if data[at : at + 2] == b"\x78\x01"):
        try:
            texts.append(zlib.decompressobj().decompress(data[start:]))
        except zlib.error:
            continue
    assert any(b"aten.linear" in text for text in texts)
    assert not any(module.TABLE[:1].numpy().tobytes() in text or b"1234.5" in text for text in texts)


def test_code_that_runs_with_no_guards_is_digested_with_all_that_it_reaches():
    source = "K = 2\nclass A:\n def g(self): return K\nTABLE = {'a': A()}\ndef f(): return TABLE['a'].g()"
    first, same, other = (fingerprints.fingerprint(script(s).f) for s in (source, source, source.replace("2", "3")))
    assert first == same != other
