import inspect
import io
import time

import pytest
import torch
from attrs import evolve
from torch.testing import assert_close

import sferic
from sferic import pipeline
from sferic.__main__ import main
from sferic.ir import aten, parse, rewrite


def block(x, weight):
    hidden = (x * 2).tanh()
    return (hidden @ weight).cumsum(0).exp() + 1


LINE = inspect.getsourcelines(block)[1]


def called(function, times=2, **options):
    fast = sferic.compile(function, **options)
    for _ in range(times):
        fast(torch.randn(4, 8), torch.randn(8, 8) / 8)
    return fast


def test_every_stage_prints_with_the_users_names_and_reads_back():
    fast = sferic.compile(block, dynamic=True)
    fast(torch.randn(4, 8), torch.randn(8, 8, requires_grad=True))
    stages = sferic.graphs(fast)
    assert "%hidden:" in str(stages["captured"]) and f"# test_explanation.py:{LINE + 1}" in str(stages["captured"])
    assert len(stages) > 8
    for graph in stages.values():
        assert parse(str(graph)) == graph


def test_explain_gives_claims_refusals_retraces_and_times():
    fast = called(block)
    fast(torch.randn(4, 8).double(), torch.randn(8, 8).double())
    text = str(sferic.explain(fast))
    assert text.startswith("block: 3 calls, 1 hits, 2 traces, 0 fallbacks")
    retrace = next(line for line in text.splitlines() if "call 3: traced" in line)
    assert "x" in retrace and "float" in retrace
    claims, declined = text.split("Claims")[-1].split("Declined")
    assert "aten.tanh*" in claims and "torch: " in claims
    assert "cpu: " in declined and "aten.cumsum" in declined and "memory.own" not in declined
    assert "ms  functionalize" in text and "ms  build" in text


def test_explain_gives_a_fallback_with_its_line():
    def exported(x, weight):
        return eval("x * 2")

    with pytest.warns(sferic.SfericWarning):
        text = str(sferic.explain(called(exported)))
    assert "fell back" in text and f"test_explanation.py:{inspect.getsourcelines(exported)[1] + 1}" in text


def test_kernels_are_timed_by_name_and_line():
    fast, args = called(block), (torch.randn(4, 8), torch.randn(8, 8))
    with torch.profiler.profile() as profiler:
        assert_close(fast(*args), block(*args), rtol=1e-4, atol=1e-4)
    assert any(event.key.startswith("sferic::cpu::") for event in profiler.key_averages())
    timed = str(sferic.explain(fast, profile=lambda: fast(*args))).split("Run time")[1]
    assert f"torch::aten.cumsum (test_explanation.py:{LINE + 2})" in timed


def test_explain_covers_a_variant_that_no_later_call_has_needed(capsys):
    def step(x, state):
        state.append(x.cumsum(0) if not state else x.flip(0))

    fast, state = sferic.compile(step, executors=["torch"]), []
    for _ in range(3):
        fast(torch.ones(3), state)
    explanation = sferic.explain(fast)
    first, second = str(explanation).split("Claims in the program of call ")[1:]
    assert first.startswith("1") and "x: f32[3]" in first and "aten.cumsum" in first and "aten.flip" in second
    assert list(explanation.programs) == [1, 2] and explanation.program == explanation.programs[2]
    sferic.show(fast, "captured", call=1)
    assert "aten.cumsum" in capsys.readouterr().out and "aten.cumsum" in str(sferic.graphs(fast, call=1)["finish"])
    with pytest.raises(sferic.SfericError, match="The calls that did are: 1, 2"):
        sferic.graphs(fast, call=3)


def test_bookkeeping_is_not_work_left_to_torch():
    def step(x, rate):
        return x.cumsum(0).t()[1:].cumprod(0) if rate * 2 > 0 else x

    fast = sferic.compile(step, dynamic=True)
    fast(torch.ones(3, 4), 0.5)
    text = str(sferic.explain(fast))
    assert "torch: 2 calls, for aten.cumsum, aten.cumprod\n" in text and "bookkeeping: " in text
    assert "scalar." not in text and "prims.check" not in text


def test_the_profile_gives_modules_and_shapes():
    model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Sequential(torch.nn.Linear(6, 2)))
    fast = sferic.compile(model, executors=["torch"], dynamic=True)
    with torch.no_grad():
        fast(torch.ones(3, 4))
        text = str(sferic.explain(fast, profile=lambda: fast(torch.ones(5, 4))))
    assert "in self.0 on [5, 4], [6, 4]" in text and "in self.1.0 on [5, 6], [2, 6]" in text


def raises(graph):
    raise KeyError("missing")


def forgets_to_return(graph):
    pass


def drops_a_node(graph):
    return evolve(graph, nodes=graph.nodes[1:])


@pytest.mark.parametrize("faulty", [raises, forgets_to_return, drops_a_node])
def test_a_faulty_pass_is_named(faulty, monkeypatch):
    monkeypatch.delenv("SFERIC_VERIFY", raising=False)
    with pytest.raises(sferic.SfericError, match=f"the pass '{faulty.__name__}'"):
        called(block, transforms=[faulty])


def test_show_puts_each_kernels_source_under_its_region(capsys):
    fast = called(block)
    sferic.show(fast, kernels=True)
    text = capsys.readouterr().out
    assert "by cpu {" in text and "int kernel(" in text
    assert parse(text) == sferic.graphs(fast)["finish"]
    with pytest.raises(sferic.SfericError, match="The stages are: captured, "):
        sferic.show(fast, "optimised")


def test_check_names_the_node_and_executor_that_differ():
    sloppy = sferic.Executor("sloppy")
    sloppy.claims(aten.tanh)(lambda x: x.clamp(-1, 1))
    with pytest.raises(sferic.SfericError, match=rf"(?s)'sloppy' differs .*test_explanation.py:{LINE + 1}.*aten.tanh"):
        called(block, executors=[sloppy, "cpu"], check=True)


def test_check_names_the_pass_that_differs():
    def drop_tanh(graph):
        return rewrite(graph, lambda node: node.args[0] if node.op.packet == "aten.tanh" else None)

    with pytest.raises(sferic.SfericError, match="the pass 'drop_tanh'"):
        called(block, transforms=[drop_tanh], check=True)


def test_check_repeats_no_side_effect():
    def step(x, total, log):
        log.append("step")
        total.add_(torch.nn.functional.dropout(x, 0.5).exp())
        return (total * x).sum()

    results = []
    for function in (step, fast := sferic.compile(step, check=True)):
        torch.manual_seed(1)
        total, log = torch.zeros(64), []
        outputs = [function(torch.randn(64), total, log) for _ in range(4)]
        results.append((outputs, total, len(log), torch.rand(1)))
    assert_close(*results)
    assert sferic.stats(fast).hits >= 2


def test_a_long_compile_shows_progress_on_a_terminal(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setattr(pipeline, "QUIET_SECONDS", 0)

    def slow(graph):
        for _ in range(500):
            if "slow" in terminal.getvalue():
                break
            time.sleep(0.02)
        return graph

    called(block, times=1, transforms=[slow])
    assert "compiling block: slow" in terminal.getvalue() and terminal.getvalue().endswith("\r\x1b[K")


def test_the_command_line_lists_executors_and_clears_the_cache(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("SFERIC_CACHE_DIR", str(tmp_path / "cache"))
    called(lambda x, y: x * 0.271828 + 31.4159)
    main([])
    text = capsys.readouterr().out
    assert all(name in text for name in ("nvfuser", "triton", "cupy", "cpu", "torch")) and "empty" not in text
    main(["cache", "clear"])
    main(["cache"])
    assert "empty" in capsys.readouterr().out
