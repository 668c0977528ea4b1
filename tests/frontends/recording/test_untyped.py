"""Ops that no rule types serve any size, and numbers pass through the bindings, with no new trace."""

import pytest
import torch
import torch.nn.functional as F

import sferic
from sferic.ir.sizes import is_unwieldy
from tests.support.eager import follow_eager, serves

LIBRARY = torch.library.Library("untyped", "FRAGMENT")


def custom(name, schema, kernel):
    LIBRARY.define(name + schema)
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    return getattr(torch.ops.untyped, name)


def rows(sizes=(3, 4, 5, 8), width=6):
    return [torch.randn(size, width, requires_grad=True) for size in sizes]


@torch.library.custom_op("untyped::scaled_square", mutates_args=())
def scaled_square(x: torch.Tensor, gain: float) -> torch.Tensor:
    return x * x * gain


def _keep(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.gain = inputs[1]


scaled_square.register_autograd(
    lambda ctx, grad: (2 * ctx.gain * grad * ctx.saved_tensors[0], None), setup_context=_keep
)

BY_SIZE = {
    "dense": lambda x: torch.kron(x, x).sin(),
    "transposed": lambda x: torch.linalg.qr(x.T)[0] * 2,
    "several results": lambda x: torch.cummax(x, 0),
    "views": lambda x: [part * 2 for part in torch.tensor_split(x, 2, 1)][1],
    "a returned view": lambda x: torch.tensor_split(x * 2, 2, 1)[1],
    "its own argument": lambda x: torch.atleast_2d(x) + 1,
    "in place": lambda x: (x * 2).renorm_(2, 0, 1.0),
    "a rule that declines": lambda x: F.interpolate(x.T[None], scale_factor=0.7) + 1,
    "a size as an int": lambda x: F.max_pool1d(x.T, x.shape[0]).squeeze(1) * 2,
    "a shape as ints": lambda x: F.avg_pool2d(x[None], x.shape) * 2,
    "out=": lambda x: torch.add(x.detach(), 1, out=x.detach() * 2) * x,
    "an empty out=": lambda x: torch.max(x.detach(), 1, out=(torch.empty(0), torch.empty(0, dtype=torch.int64))),
    "a list": lambda x: torch._foreach_sin([x, x + 1])[1] * x,
    "custom": lambda x: scaled_square(x, 0.5) + x,
}


@pytest.mark.parametrize("name", BY_SIZE)
def test_any_size_is_served(name):
    serves(BY_SIZE[name], rows(), traces=2)


BY_NUMBER = {
    "dropout": lambda x, n: F.dropout(x, n),
    "idle dropout": lambda x, n: F.dropout(x, n, training=False) * 2,
    "eps": lambda x, n: F.layer_norm(x, (6,), eps=n),
    "a keyword": lambda x, n: F.scaled_dot_product_attention(*[x[None, None]] * 3, scale=n),
    "smoothing": lambda x, n: F.cross_entropy(x, torch.arange(3), label_smoothing=n),
    "two places": lambda x, n: torch.nan_to_num(x / 0 * (x > 0), n, n),
    "delta": lambda x, n: F.huber_loss(x, x.flip(0), reduction="none", delta=n),
    "a range": lambda x, n: torch.arange(0, 4 * n, 0.25) * x[0, 0],
    "a scale": lambda x, n: F.interpolate(x[None], scale_factor=1 + 2 * n),
    "an int": lambda x, n: torch.diag_embed(x, int(n * 10)),
    "an int for a float": lambda x, n: F.layer_norm(x, (6,), eps=int(n * 10)),
    "custom": scaled_square,
}


@pytest.mark.parametrize("name", BY_NUMBER)
def test_any_number_is_served(name):
    serves(BY_NUMBER[name], list(zip(rows([3] * 4), (0.2, 0.35, 0.6, 0.85), strict=True)), traces=2)


def test_a_number_that_equals_a_default_or_another_argument_keeps_its_place():
    def function(x, eps):
        return F.batch_norm(x, torch.zeros(6), torch.ones(6), training=True, momentum=0.5, eps=eps)

    serves(function, list(zip(rows([3] * 4), (0.1, 0.5, 0.7, 1e-5), strict=True)), traces=2)
    calls = list(zip(rows([3] * 3), (0.1, 1e-5, 0.7), strict=True))
    serves(lambda x, eps: F.layer_norm(x, (6,), eps=eps), calls, traces=2)


@pytest.mark.parametrize("drop", [F.dropout, lambda x, rate: F.dropout(x.detach().clone(), rate, inplace=True)])
def test_dropout_at_a_rate_of_zero_shares_memory_as_in_eager(drop):
    rates = (0.2, 0.3, 0.0, 0.0, 1.0, 0.4)
    serves(drop, list(zip(rows([3] * 6), rates, strict=True)), traces=3)


def test_fused_adamw_follows_a_schedule():
    def train(wrap):
        torch.manual_seed(0)
        weight = torch.randn(4, requires_grad=True)
        optimizer = torch.optim.AdamW([weight], fused=True)
        step = wrap(optimizer.step)
        for count in range(6):
            weight.grad, optimizer.param_groups[0]["lr"] = torch.randn(4), 0.1 / (count + 1)
            step()
        return weight, step

    got, step = train(lambda function: sferic.compile(function, executors=["torch"]))
    assert torch.equal(got, train(lambda function: function)[0])
    assert sferic.stats(step).hits >= 3


def test_sizes_that_later_ops_relate_are_checked_and_fused():
    fast = follow_eager(lambda x: (scaled_square(x, 0.5) + x).tanh(), [x.detach() for x in rows()], hits=2)
    (node,) = [node for node in sferic.graphs(fast)["captured"].nodes if "scaled_square" in node.op.name]
    assert node.output.shape == node.args[0].shape
    assert any(node.op.name == "region.fusion" for node in sferic.graphs(fast)["claim"].nodes)


CHANGES = {
    "size": lambda x: x[:1].clone(),
    "rank": lambda x: x[0].clone(),
    "dtype": lambda x: x.double(),
    "strides": lambda x: x.T.contiguous().T,
    "aliasing": lambda x: x.view(x.shape),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_result_that_changes_its_type_at_some_size_is_noticed(change):
    op = custom(change, "(Tensor x) -> Tensor", lambda x: CHANGES[change](x) if len(x) > 5 else x.clone())

    def function(x):
        y = op(x)
        return y + x, y.is_contiguous(), y

    fast = serves(function, [x.detach() for x in rows((3, 4, 5, 8, 8, 5))], traces=3)
    assert sferic.stats(fast).traces == 3


def test_a_size_that_only_python_reads_is_checked():
    def function(x):
        return x + (1 if torch.combinations(x[:, 0].detach()).shape[0] == 6 else 2)

    serves(function, rows((3, 4, 5, 4, 6)), traces=3)


def test_an_op_that_returns_its_argument_only_at_some_sizes():
    serves(
        lambda x, y: x.sum_to_size(y.shape[0] - 2, 6) * 2,
        [(rows([n])[0], rows([m])[0]) for n, m in [(3, 5), (4, 6), (5, 3), (5, 7)]],
        traces=4,
    )


def test_a_list_of_results_may_change_its_length():
    op = custom("pairs", "(Tensor x) -> Tensor[]", lambda x: [part.clone() for part in x.split(2)])
    serves(lambda x: op(x)[-1] * 2, [x.detach() for x in rows((3, 4, 6, 6))], traces=3)


@pytest.mark.parametrize("function", [lambda x: x[:, 0].unbind(), lambda x: x.split(2)])
def test_a_size_that_decides_the_number_of_results_is_guarded(function):
    serves(function, rows((3, 4, 5, 5)), traces=3)


def test_a_fact_names_the_op_that_needed_it():
    from sferic.frontends.recording import Recorder

    x, y = torch.ones(3), torch.ones(3)
    with Recorder(lambda _: None) as recorder:
        recorder.add_input(x, "x", sizes={0: None})
        recorder.add_input(y, "y")
        x + y
    assert [(str(cause.fact), cause.op) for cause in recorder.symbols.causes] == [("s0 - 3 == 0", "aten.add")]


def _sizes_in(graph):
    values = [value for node in graph.nodes for value in node.outputs if value.is_tensor]
    return [size for value in values for size in value.shape]


def test_a_long_sum_of_sizes_becomes_a_symbol():
    calls = [([torch.randn(2 + at * step, 2, requires_grad=True) for at in range(1, 25)],) for step in (1, 2, 3)]
    fast = serves(lambda parts: torch.cat(parts).flatten().sin(), calls, traces=2)
    assert not any(map(is_unwieldy, _sizes_in(sferic.graphs(fast)["captured"])))


def test_an_out_tensor_of_the_wrong_size_is_left_to_eager():
    calls = [(torch.ones(size), torch.ones(room)) for size, room in [(3, 3), (4, 4), (5, 5), (5, 0)]]
    with pytest.warns(sferic.SfericWarning, match="resized"):
        fast = sferic.compile(lambda x, out: torch.neg(x, out=out), executors=["torch"])
        for x, out in calls:
            fast(x, out)
            assert torch.equal(out, -x)
    assert sferic.stats(fast).hits == 1


def test_an_unwieldy_size_passes_through_an_op_that_returns_its_argument():
    def function(x, parts):
        return F.dropout(
            x.expand(len(parts[0]) * sum(map(len, parts[1:11])), sum(map(len, parts[11:])), 1).flatten(), training=False
        )

    calls = [(torch.ones(1), [torch.ones(2 + at * step) for at in range(1, 15)]) for step in (1, 2, 3)]
    serves(function, calls, traces=2)


def test_a_product_of_sums_is_not_expanded():
    def function(x, numbers):
        product = 1
        for number in numbers:
            product *= number + 1
        return x / product, product

    calls = [(torch.randn(3), [(step + at) % 5 + 2 for at in range(18)]) for step in range(4)]
    fast = serves(function, calls, traces=2)
    assert len(str(sferic.graphs(fast)["captured"])) < 10_000
