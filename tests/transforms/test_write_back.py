"""The write-back region: what users' passes can do around it, and its printed forms."""

import pytest
import torch
from torch.testing import assert_close

import sferic
from sferic.ir import aten, parse, rewrite
from sferic.ir.builder import Builder
from sferic.ir.regions import WriteBackRegion
from tests.support.eager import follow_eager

FORMAT_1 = """
graph bump(%x: f32[4, 3], %y: f32[3]) {
  %select: f32[3] = aten.select.int(%x, 0, 1) aliases[0]
  %add_1: f32[3] = aten.add.Tensor(%select, %y)
  %update: f32[4, 3] = memory.update(%x, %add_1, [[prims.slice, [0, 1, 1, 1]], [prims.reshape, [[3]]]])
  %sum: f32[] = aten.sum(%update)
  %sum_1: f32[] = memory.own(%sum, [])
  %own: f32[4, 3] = memory.own(%update, [3, 1])
  %copy_1: f32[4, 3] = aten.copy_(%x, %own) writes[0] aliases[0] by torch
  %select_3: f32[3] = aten.select.int(%x, 0, 0) aliases[0] by torch
  return %sum_1, %select_3
}"""


def bump(x, y):
    x[1] += y
    return x.sum(), x[0]


def assert_bumps(fast, tracked=False):
    for _ in range(3):
        x, y = torch.randn(4, 3), torch.randn(3, requires_grad=tracked)
        expected = x.clone()
        got, want = fast(x, y), bump(expected, y)
        assert_close((got, x), (want, expected))
        assert got[1].data_ptr() == x.data_ptr()
        if tracked:
            assert_close(torch.autograd.grad(got[0], y), torch.autograd.grad(want[0], y))
    assert sferic.stats(fast).hits >= 2


@pytest.mark.parametrize("tracked", [False, True])
def test_a_rewrite_of_views_does_not_reach_the_write_back(tracked):
    def copy_rows(graph):
        return rewrite(graph, lambda n: aten.clone(aten.select(*n.args)) if n.op.packet == "aten.select" else None)

    fast = sferic.compile(bump, transforms=[copy_rows], executors=["torch"])
    assert_bumps(fast, tracked)
    stages = sferic.graphs(fast)
    assert isinstance(stages["copy_rows"].nodes[-1].op, WriteBackRegion)
    assert not any(isinstance(node.op, WriteBackRegion) for node in stages["autograd"].walk())


def test_a_pass_may_add_nodes_after_the_write_back():
    def negate_twice(graph):
        with Builder.like(graph) as builder:
            builder.nodes += graph.nodes
            return builder.finish([aten.neg(aten.neg(graph.outputs[0])), graph.outputs[1]])

    assert_bumps(sferic.compile(bump, transforms=[negate_twice], executors=["torch"]))


def test_a_printed_write_back_runs():
    fast = sferic.compile(bump, executors=["torch"])
    assert_bumps(fast)
    assert_bumps(sferic.compile(parse(str(sferic.graphs(fast)["simplify"])), executors=["torch"]))


def test_a_write_back_of_format_1_runs():
    assert_bumps(sferic.compile(parse(FORMAT_1), executors=["torch"]))


def test_a_view_that_a_write_gave_a_history_can_retain_its_gradient():
    def fill(buffer, row):
        head = buffer[:-1]
        head.copy_(row)
        return head

    def use(run, buffer, row):
        head = run(buffer, row)
        head.retain_grad()
        head.square().sum().backward()
        return head.grad

    calls = [(torch.zeros(3, 2), torch.randn(2, requires_grad=True)) for _ in range(3)]
    follow_eager(fill, calls, hits=2, use=use, executors=["torch"])


def test_a_detached_copy_of_a_returned_view_has_its_own_memory():
    fast = sferic.compile(lambda x: (row := x[1:], row.detach().clone()), executors=["torch"])
    for _ in range(2):
        row, copied = fast(torch.ones(3, requires_grad=True))
        assert copied.data_ptr() != row.data_ptr()
    assert sferic.stats(fast).hits == 1
