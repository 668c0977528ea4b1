"""What the planner fuses, and what it keeps apart. Nothing is built here."""

import functools

import pytest
import torch
from attrs import evolve

from sferic.executors.fusion import FusingExecutor, Limits, lower, materialization
from sferic.executors.fusion.loop_ir import CheckedIndex, Load, Reduce
from sferic.ir import storage
from sferic.ir.builder import Builder
from sferic.ir.operators import aten, prims
from sferic.ir.reference import evaluate
from sferic.ir.regions import Region
from sferic.ir.sizes import symbol
from sferic.ir.types import ScalarType, TensorType
from sferic.ir.verifier import verify
from tests.support.primitive_programs import Program


def fused(graph, **limits):
    executor = FusingExecutor("planned")
    executor.limits = Limits(**limits)
    nodes = (evolve(node, executor="torch" if executor.declines(node) else "planned") for node in graph.nodes)
    return verify(executor.fuse(evolve(graph, nodes=tuple(nodes))))


def planned(function, *inputs, **limits):
    """An input is a type, or the shape of a float tensor."""
    with Builder() as builder:
        types = [TensorType.dense(torch.float32, kind) if isinstance(kind, tuple) else kind for kind in inputs]
        result = function(*map(builder.input, types))
    return fused(builder.finish(result if isinstance(result, tuple) else [result]), **limits)


def ops(graph):
    return [node.op.name.split(".")[1] for node in graph.nodes]


def inside(node):
    return ops(node.op.graph)


def test_a_view_that_a_library_op_reads_stays_a_view():
    graph = planned(lambda x, w: aten.mm(prims.permute(prims.exp(x), (1, 0)), w), (4, 6), (4, 3))
    assert ops(graph) == ["fusion", "permute", "mm"]
    assert graph.nodes[1].executor == "torch"


def test_a_reshape_that_must_copy_is_part_of_the_kernel():
    graph = planned(lambda x: prims.reshape(prims.permute(prims.exp(x), (1, 0)), (24,)), (4, 6))
    assert ops(graph) == ["fusion"]
    assert graph.nodes[0].aliases == ()


def test_work_on_both_sides_of_a_library_op_makes_no_cycle():
    def function(x):
        y = prims.exp(x)
        return prims.add(y, aten.mm(y, y))

    assert ops(planned(function, (4, 4))) == ["fusion", "mm", "fusion"]


def test_a_column_sum_joins_its_producer_across_a_product_that_reads_it():
    def function(x, w):
        y = prims.tanh(x)
        return aten.mm(y, w), prims.sum(y, (0,))

    graph = planned(function, (64, 8), (8, 8))
    assert ops(graph) == ["fusion", "mm"]
    assert inside(graph.nodes[0]) == ["tanh", "sum"]


@pytest.mark.parametrize(("longest", "kernels"), [(0, 2), (16, 2), (32, 1), (None, 1)])
def test_rows_and_columns_share_a_kernel_only_where_the_executor_can(longest, kernels):
    graph = planned(lambda x: (prims.sum(x, (0,)), prims.sum(x, (1,))), (64, 32), crosswise_row=longest)
    assert len(graph.nodes) == kernels


@pytest.mark.parametrize(("producer", "times"), [(prims.neg, 2), (prims.exp, 1)])
def test_only_a_cheap_producer_is_computed_again(producer, times):
    def function(x, w):
        y = producer(x)
        return prims.mul(y, aten.mm(prims.add(y, 1), w))

    graph = planned(function, (8, 8), (8, 8))
    assert sum(node.op == producer for node in graph.walk()) == times


def test_nothing_moves_across_a_write():
    def function(x, y):
        before = prims.neg(x)
        aten.copy_(x, y)
        return prims.add(before, x)

    graph = planned(function, (8,), (8,))
    assert ops(graph) == ["fusion", "copy_", "fusion"]
    assert inside(graph.nodes[0]) == ["neg"]


def test_nothing_moves_above_a_check():
    def function(x, flag):
        y = prims.exp(x)
        product = aten.mm(y, y)
        prims.check(flag, "a branch")
        return product, prims.sum(y, (1,))

    assert ops(planned(function, (4, 4), ScalarType(bool))) == ["fusion", "mm", "check", "fusion"]


def test_a_picked_element_is_computed_again_and_checked():
    def function(x, labels):
        z = prims.tanh(x)
        return prims.sub(prims.take(z, 1, labels), prims.sum(z, (1,)))

    graph = planned(function, (8, 50), TensorType.dense(torch.int64, (8, 1)))
    (node,) = graph.nodes
    assert inside(node).count("tanh") == 2
    assert [value.shape for value in node.outputs] == [(8, 1)]
    assert [step.size for step in lower(node).steps if isinstance(step, CheckedIndex)] == [50]


def test_a_kernel_that_can_fail_overwrites_nothing():
    index = TensorType.dense(torch.int64, (6, 1))
    (node,) = planned(lambda x, table, rows: prims.add(x, prims.take(table, 0, rows)), (6, 4), (9, 4), index).nodes
    assert node.op.may_overwrite == ()


def test_a_long_chain_is_cut_into_bounded_kernels():
    def function(x):
        for _ in range(3000):
            x = prims.sin(x)
        return x

    sizes = [len(inside(node)) for node in planned(function, (8,), nodes=100).nodes]
    assert sum(sizes) == 3000
    assert max(sizes) <= 100
    assert len(sizes) <= 60


def test_a_value_that_is_cut_late_is_read_from_memory_by_its_earlier_readers():
    def function(x, w):
        y = prims.neg(prims.neg(prims.neg(x)))
        early = aten.mm(prims.abs(y), w)
        return prims.add(prims.abs(prims.permute(y, (1, 0))), early)

    graph = planned(function, (4, 4), (4, 4), nodes=8)
    assert sum(node.op == prims.neg for node in graph.walk()) == 3


def test_a_chain_of_stencils_does_not_blow_up():
    def function(x):
        for length in range(63, 23, -1):
            x = prims.add(prims.slice(x, 0, 0, length, 1), prims.slice(x, 0, 1, length, 1))
        return x

    assert sum(len(lower(node).steps) for node in planned(function, (64,)).nodes) < 400


def test_equal_layers_give_one_kernel_with_merged_axes():
    def function(x, w):
        for _ in range(2):
            x = aten.matmul(prims.div(x, prims.sum(x, (2,))), w)
        return x

    first, second = (lower(node) for node in planned(function, (2, 3, 8), (8, 8)).nodes if isinstance(node.op, Region))
    assert first == second
    assert (first.sizes, first.reduced) == ((6, 8), {1})
    assert [type(step) for step in first.steps][:2] == [Load, Reduce]


@pytest.mark.parametrize(
    ("function", "pairs"),
    [
        (lambda x, y: prims.add(x, y), ((0, 0), (0, 1))),
        (lambda x, y: prims.add(x, prims.permute(y, (1, 0))), ((0, 1),)),
        (lambda x, y: prims.add(x, prims.slice(x, 0, 0, 1, 1)), ()),
        (lambda x, y: prims.cast(x, torch.int32), ()),
        (lambda x, y: (prims.neg(x), prims.sub(x, prims.sum(x, (1,)))), ((1, 0),)),
    ],
)
def test_an_input_is_overwritten_only_after_its_last_read(function, pairs):
    (node,) = planned(function, (6, 6), (6, 6)).nodes
    assert tuple((pair.output, pair.argument) for pair in node.op.may_overwrite) == pairs


def branches(x, w):
    return functools.reduce(prims.add, (prims.tanh(aten.mm(x, w)) for _ in range(40)))


def residuals(x, w):
    total = x
    for _ in range(40):
        x = aten.mm(x, w)
        total = prims.add(total, x)
    return total


def first_columns(x, w):
    return functools.reduce(prims.add, [prims.neg(prims.slice(aten.mm(x, w), 1, 0, 1, 1)) for _ in range(40)])


def joined_columns(x, w):
    return prims.cat([prims.neg(prims.slice(aten.mm(x, w), 1, 0, 1, 1)) for _ in range(8)], 1)


def readers_that_could_wait(x, w):
    return tuple(prims.sum(prims.mul(aten.mm(x, w), x), (0, 1)) for _ in range(40))


def readers_that_could_go_first(x, w):
    return tuple(aten.median(prims.add(x, step)) for step in range(40))


def most_alive(graph):
    """How many matrices that the graph has made are alive at once."""
    alive, most = set(graph.outputs), 0
    for node in reversed(graph.nodes):
        alive.update(node.inputs, node.outputs)
        most = max(most, sum(value.shape[1:] == (64,) for value in alive.difference(graph.inputs)))
        alive.difference_update(node.outputs)
    return most


@pytest.mark.parametrize("rows", [1 << 16, symbol("s0")], ids=["static", "symbolic"])
@pytest.mark.parametrize(
    "function",
    [branches, residuals, first_columns, joined_columns, readers_that_could_wait, readers_that_could_go_first],
)
def test_fusion_does_not_gather_large_tensors(function, rows):
    assert 1 <= most_alive(planned(function, (rows, 64), (64, 64))) <= 4


def test_small_tensors_may_wait_for_one_kernel():
    assert ops(planned(branches, (64, 64), (64, 64))).count("fusion") <= 3


def test_a_plan_that_saves_memory_still_fuses_what_is_next_to_each_other():
    graph = planned(branches, (1 << 16, 64), (64, 64))
    assert ops(graph).count("fusion") == 39 and inside(graph.nodes[-1]) == ["tanh", "add"]


@pytest.mark.parametrize("is_frugal", [False, True])
@pytest.mark.parametrize("seed", range(100, 160))
def test_random_programs_keep_their_meaning(seed, is_frugal, monkeypatch):
    if is_frugal:
        monkeypatch.setattr(storage.Lifetimes, "far_exceeds", lambda *_: True)
        for module in (storage, materialization):
            monkeypatch.setattr(module, "FEW_BYTES", 16)
    program = Program(seed, length=30)
    inputs = program.draw()
    graph = fused(program.graph, crosswise_row=None, nodes=(8, 20, 256)[seed % 4 % 3])
    torch.testing.assert_close(evaluate(graph, *inputs), evaluate(program.graph, *inputs), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "axis", "kernels"),
    [((2048, 256), 0, 2), ((512, 1024), 0, 1), ((2, 2048, 256), 1, 1), ((256, 2048), 1, 1)],
)
def test_long_columns_are_summed_in_a_pass_of_their_own(shape, axis, kernels):
    graph = planned(lambda x: prims.sub(x, prims.sum(x, (axis,))), shape, longest_column=1024, fewest_rows=4)
    assert ops(graph) == ["fusion"] * kernels


@pytest.mark.parametrize(("batch", "limit", "kernels"), [(8, 3, 2), (2, 3, 1), (8, None, 1)])
def test_a_gather_that_is_read_often_is_computed_once(batch, limit, kernels):
    def function(x, table, index):
        return prims.add(x, prims.take(table, 0, index))

    graph = planned(function, (batch, 4, 50), (9, 50), TensorType.dense(torch.int64, (4, 1)), gather_reads=limit)
    assert ops(graph) == ["fusion"] * kernels
