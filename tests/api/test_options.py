import pytest
import torch

import sferic
from sferic.executors import cpu
from sferic.registry import BUILT_IN


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "fast"}, "no option 'mode'. The options are: executors, frontend, transforms"),
        ({"executors": ["tritton"]}, f"no executor 'tritton'. The executors are: {', '.join(BUILT_IN)}"),
        ({"executors": "cpu"}, r"write executors=\['cpu'\]"),
        ({"executors": [3]}, "no executor 3"),
        ({"frontend": "dynamo"}, "It can be: 'bytecode', 'fx'"),
        ({"dynamic": 1}, "It can be: None, True, False"),
    ],
)
def test_a_wrong_option_lists_the_valid_ones(options, message):
    with pytest.raises(sferic.SfericError, match=message):
        sferic.compile(**options)


@pytest.mark.parametrize("target", [None, 3, torch.ones(2)])
def test_only_callables_and_graphs_compile(target):
    with pytest.raises(TypeError, match="takes a function, a module or a graph"):
        sferic.compile(target)


@pytest.mark.parametrize("reader", [sferic.stats, sferic.graphs, sferic.explain])
def test_reports_are_for_compiled_things(reader):
    with pytest.raises(TypeError, match=r"sferic\.compile returned"):
        reader(torch.nn.ReLU())


@pytest.mark.parametrize("executor", ["cpu", cpu, cpu.executor])
def test_an_executor_is_named_by_string_module_or_object(executor):
    @sferic.compile(executors=[executor, torch])
    def double(x):
        return x.exp() * 2

    for _ in range(2):
        x = torch.randn(5)
        torch.testing.assert_close(double(x), x.exp() * 2)
    assert sferic.stats(double).hits == 1
    assert [node.executor for node in sferic.graphs(double)["finish"].nodes] == ["cpu"]
