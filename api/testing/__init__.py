"""The test suite that every executor is held to, built-in or plugin. It needs no test framework.

```python
@pytest.mark.parametrize("name", sferic.testing.CASES)
def test_against_eager(name):
    sferic.testing.check(my_executor, name)
```
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from attrs import frozen

import sferic
from sferic import registry
from sferic.ir.graph import Node
from sferic.linking import claimed_nodes
from sferic.testing.cases import CASES, Case, Draw

__all__ = ["CASES", "Case", "Draw", "Outcome", "check"]

TURNS = 3  # the first call is the recording, which eager computes
# Relative, and absolute in units of the result's median magnitude.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


@frozen
class Outcome:
    """Who did the work of a case that passed."""

    claimed: tuple[Node, ...]  # one for each kernel of the executor
    left: tuple[Node, ...]  # the other nodes that compute a tensor


def check(executor: Any, case: Case | str, device: str | torch.device = "cpu") -> Outcome:
    """Raise an AssertionError unless compiled calls give eager's values, layouts, gradients, writes and errors.

    What the executor declines is run by `torch`, and is listed in the outcome.
    """
    case = CASES[case] if isinstance(case, str) else case
    compiled = sferic.compile(case.function, executors=[executor], strict=True, dynamic=case.dynamic)
    for turn in range(TURNS):
        inputs, copies = (case.inputs(Draw(turn, torch.device(device))) for _ in range(2))
        if case.raises and turn == TURNS - 1:
            _expect_error(compiled, inputs, case.raises)
            break
        for what, (got, want) in _pairs(_observe(compiled, inputs), _observe(case.function, copies)):
            _compare(got, want, case.exact, f"{what} of call {turn + 1}")
        graph = sferic.graphs(compiled)["reinplace"]
        assert sferic.stats(compiled).hits == turn, f"call {turn + 1} was not served by the first compiled code"
    name = registry.find(executor).name
    nodes = list(filter(_computes_a_tensor, claimed_nodes(graph.nodes)))
    return Outcome(tuple(n for n in nodes if n.executor == name), tuple(n for n in nodes if n.executor != name))


def _observe(function: Callable[..., Any], inputs: Sequence[Any]) -> dict[str, Sequence[Any]]:
    result = function(*inputs)
    outputs = list(result) if isinstance(result, tuple | list) else [result]
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    tracked, leaves = ([x for x in group if x.requires_grad] for group in (outputs, tensors))
    draw = Draw(TURNS, outputs[0].device)
    seeds = [draw.normal(*x.shape, dtype=x.dtype) for x in tracked]
    gradients = torch.autograd.grad(tracked, leaves, seeds) if tracked else ()
    return {"output": outputs, "input": tensors, "gradient": [gradient.contiguous() for gradient in gradients]}


def _pairs(got: dict[str, Sequence[Any]], want: dict[str, Sequence[Any]]) -> Iterator[tuple[str, tuple[Any, Any]]]:
    for kind in want:
        assert len(got[kind]) == len(want[kind]), f"{len(got[kind])} of {kind}, where eager has {len(want[kind])}"
        yield from ((f"{kind} {at}", pair) for at, pair in enumerate(zip(got[kind], want[kind], strict=True)))


def _compare(got: torch.Tensor, want: torch.Tensor, exact: bool, what: str) -> None:
    tolerance = 0.0 if exact else TOLERANCES.get(want.dtype, 0.0)
    finite = want.detach().double().nan_to_num(0, 0, 0).abs()
    scale = finite[finite > 0].median().nan_to_num(0).item()
    torch.testing.assert_close(
        got, want, rtol=tolerance, atol=tolerance * scale, equal_nan=True, msg=lambda text: f"{what}: {text}"
    )
    layouts = [[stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1] for x in (got, want)]
    assert layouts[0] == layouts[1], f"{what} has the strides {got.stride()}, and eager's {want.stride()}"
    if exact and want.is_floating_point():
        assert torch.equal(got[want == 0].signbit(), want[want == 0].signbit()), f"{what}: a zero has the wrong sign"


def _expect_error(compiled: Callable[..., Any], inputs: Sequence[Any], error: type[Exception]) -> None:
    try:
        compiled(*inputs)
    except error:
        return
    raise AssertionError(f"eager raises {error.__name__}, but the compiled call returned")


def _computes_a_tensor(node: Node) -> bool:
    is_view = bool(node.aliases) and not node.writes
    return node.op.name != "prims.constant" and bool(node.outputs) and node.outputs[0].is_tensor and not is_view
