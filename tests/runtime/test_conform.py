"""No kernel reads a result by a type that nothing checked, and a failed check repeats no write."""

import pytest
import torch

import sferic
from sferic.ir import IRError, Node, ParseError, TensorType, Value, aten, evaluate, parse
from sferic.ir.graph import Graph
from tests.support.eager import follow_eager

LIBRARY = torch.library.Library("result_checks", "FRAGMENT")


def custom(name, schema, function):
    LIBRARY.define(name + schema)
    LIBRARY.impl(name, function, "CPU")
    return getattr(torch.ops.result_checks, name)


def with_positives(*counts, tracked=False):
    places = torch.arange(12).view(3, 4)
    return [(((torch.rand(3, 4) + 1) * torch.where(places < n, 1, -1)).requires_grad_(tracked),) for n in counts]


CHANGES = {
    "size": lambda x: x[:2].clone(),
    "rank": lambda x: x[None].clone(),
    "dtype": lambda x: x.double(),
    "strides": lambda x: x.t().contiguous().t(),
    "alias": lambda x: x,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_custom_op_may_change_its_result(name):
    op = custom(name, "(Tensor x) -> Tensor", lambda x: x.clone() if x.min() > 0 else CHANGES[name](x))

    def function(x):
        x *= 2
        y = op(x)
        y.reshape(-1).add_(1)
        return y * 2

    follow_eager(function, with_positives(12, 12, 5, 12))


def test_a_size_that_follows_the_data_becomes_a_symbol():
    op = custom("positives", "(Tensor x) -> Tensor", lambda x: x[x > 0])
    fast = follow_eager(lambda x: op(x.mul_(2)).exp() + 1, with_positives(3, 4, 5, 12, 1, 0), hits=4)
    assert sferic.stats(fast).traces == 2


def test_a_custom_op_that_writes_is_checked_and_writes_once():
    op = custom("drain", "(Tensor(a!) x) -> Tensor", lambda x: (x[x > 0], x.sub_(1))[0])
    follow_eager(lambda x: op(x).exp().sum(), with_positives(8, 8, 2, 12, 0), hits=3)


def test_a_custom_op_with_a_gradient_is_checked():
    @torch.library.custom_op("result_checks::tracked", mutates_args=())
    def tracked(x: torch.Tensor) -> torch.Tensor:
        return x[x > 0]

    tracked.register_autograd(
        lambda ctx, grad: grad.new_zeros(ctx.mask.shape).masked_scatter(ctx.mask, grad),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "mask", inputs[0] > 0),
    )
    follow_eager(lambda x: tracked(x * 2).sin(), with_positives(8, 8, 2, 12, 0, tracked=True), hits=3)


def test_a_custom_op_in_backward_is_checked():
    @torch.library.custom_op("result_checks::short", mutates_args=())
    def short(x: torch.Tensor) -> torch.Tensor:
        return x[:1].clone()

    @torch.library.custom_op("result_checks::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_autograd(lambda ctx, grad: grad * 2)
    sferic.ir.type_rule(short)(lambda x: x.type)
    sferic.ir.gradient(twice)(lambda grad, out, x: sferic.ir.Op("result_checks.short.default")(grad) * 2)
    fast = sferic.compile(lambda x: twice(x))
    x = torch.randn(64, requires_grad=True)
    fast(x)
    with pytest.raises(sferic.SfericError, match=r"short.* returned f32\[1\], not f32\[64\]"):
        fast(x).sum().backward()


def test_an_outside_effect_is_not_repeated_for_a_size():
    seen = []
    note = custom("note", "(Tensor x) -> ()", lambda x: seen.append(1))
    op = custom("after_note", "(Tensor x) -> Tensor", lambda x: x[x > 0])
    follow_eager(lambda x: (note(x), op(x) + 1)[1], with_positives(3, 3, 3, 3, 4))
    assert len(seen) == 10


def test_a_size_is_checked_before_a_kernel_assumes_it():
    def function(x):
        kept = x[x > 0]
        first = kept[torch.zeros(2, dtype=torch.long)] * 2
        return first + (1 if (first > 0).all() else 2) if first.sum() > 0 and len(kept) > 0 else first

    follow_eager(function, with_positives(3, 4, 0))


WRONG = {
    "size": "%y: f32[64] = aten.cumsum(%x, 0)",
    "dtype": "%y: f64[4] = aten.neg(%x)",
    "rank": "%y: f32[4, 1] = prims.exp(%x)",
    "reshape": "%y: f32[64] = prims.reshape(%x, [64]) aliases[0]",
    "slice": "%y: f32[4] = prims.slice(%x, 0, 2, 4, 1) aliases[0]",
    "broadcast": "%y: f32[1] = prims.broadcast(%x, [1]) aliases[0]",
    "write": "%y: f32[4] = aten.add_.Tensor(%x, 1)",
}


@pytest.mark.parametrize("name", WRONG)
def test_text_with_a_wrong_type_is_refused(name):
    with pytest.raises(ParseError) as caught:
        parse(f"graph g(%x: f32[4]) {{\n{WRONG[name]}\nreturn %y\n}}")
    assert caught.value.line == 2


def test_a_graph_or_a_pass_with_a_wrong_type_is_refused():
    def wrong(graph):
        (x,), y = graph.inputs, Value("y", TensorType.dense(torch.float32, (64,)))
        nodes = Node(aten.cumsum.default, (x, 0, None), (y,)), *graph.nodes
        return Graph("g", (x,), nodes, graph.outputs)

    with pytest.raises(IRError, match=r"f32\[64\], but the op gives f32\[4\]"):
        sferic.compile(wrong(parse("graph g(%x: f32[4]) { return %x }")))
    with pytest.raises(sferic.SfericError, match=r"pass 'wrong'.*f32\[64\]"):
        sferic.compile(lambda x: x + 1, transforms=[wrong], strict=True)(torch.ones(4))


DOUBTFUL = {
    "no rule": "%y: f32[64] = aten.trapezoid.dx(%x)",
    "one size only": "%y: f32[4] = aten.cumsum(%x, 0)",
    "data": "%m: b8[s0] = aten.gt.Scalar(%x, 9)\n%y: f32[64] = aten.masked_select(%x, %m)",
    "assumed": "assume u0 - 1 >= 0\n%m: b8[s0] = aten.gt.Scalar(%x, 9)\n%y: f32[u0] = aten.masked_select(%x, %m)",
    "strides": "%y: f32[s0] strides[0] = prims.exp(%x)",
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_type_that_only_a_call_shows_wrong_runs_op_by_op(name):
    shape = DOUBTFUL[name].partition("%y: f32")[2].partition("]")[0] + "]"
    lines = f"{DOUBTFUL[name]}\n%z: f32{shape} = aten.neg(%y)\nreturn %z"
    graph = parse(f"graph g(%x: f32[s0]) {{\n{lines}\n}}")
    x = torch.randn(5)
    with pytest.warns(sferic.SfericWarning, match="op by op"):
        torch.testing.assert_close(sferic.compile(graph)(x), evaluate(graph, x)[0])


def test_an_error_of_a_custom_op_without_results_reaches_its_handler():
    validate = custom("validate", "(Tensor x) -> ()", lambda x: torch._check(bool(x.min() > 0)))

    def function(x, log):
        x *= 2
        try:
            validate(x)
        except RuntimeError:
            x.abs_()
        log.append("scaled")
        return x + 1

    with pytest.warns(sferic.SfericWarning, match="an op raised"):
        follow_eager(function, [(x, []) for (x,) in with_positives(12, 12, 5, 12)], hits=2)


def test_an_input_is_not_squeezed_into_strides_that_overlap():
    fast = sferic.compile(parse("graph g(%x: f32[4] strides[0]) {\n%y: f32[4] = aten.neg(%x)\nreturn %y\n}"))
    with pytest.warns(sferic.SfericWarning, match="share memory"):
        assert fast(torch.arange(4.0)).tolist() == [0, -1, -2, -3]
