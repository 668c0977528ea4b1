"""What each pass makes of small graphs, as text. `EXPECTTEST_ACCEPT=1` rewrites the expectations."""

from expecttest import assert_expected_inline

from sferic.ir import parse, verify
from sferic.transforms.functionalization import functionalize
from sferic.transforms.pin import pin
from sferic.transforms.reinplace import reinplace
from sferic.transforms.simplification import simplify, without_gradients


def run(transform, text):
    graph = verify(transform(parse(text)))
    assert parse(str(graph)) == graph
    return str(graph)


def test_a_write_to_a_view_becomes_an_update_of_its_root():
    text = """
    graph f(%x: f32[4, 3], %y: f32[3]) {
      %before: f32[2, 3] = aten.slice.Tensor(%x, 0, 0, 2) aliases[0]
      %row: f32[3] = aten.select.int(%x, 0, 1) aliases[0]
      %same: f32[3] = aten.add_.Tensor(%row, %y) writes[0] aliases[0]
      %total: f32[] = aten.sum(%before)
      return %total, %same
    }"""
    assert_expected_inline(
        run(functionalize, text),
        """\
format 2
graph f(%x: f32[4, 3], %y: f32[3]) {
  %before: f32[2, 3] = aten.slice.Tensor(%x, start=0, end=2) aliases[0]
  %row: f32[3] = aten.select.int(%x, 0, 1) aliases[0]
  %add: f32[3] = aten.add.Tensor(%row, %y)
  %update: f32[4, 3] = memory.update(%x, %add, [[prims.slice, [0, 1, 1, 1]], [prims.reshape, [[3]]]])
  %slice: f32[2, 3] = prims.slice(%update, 0, 0, 2, 1) aliases[0]
  %total: f32[] = aten.sum(%slice)
  %total_1: f32[] = memory.own(%total, [])
  %own: f32[4, 3] = memory.own(%update, [3, 1])
  %row_1: f32[3] = region.write_back(%x, %own) writes[0] aliases[0] by torch {
    graph write_back(%x: f32[4, 3], %own: f32[4, 3]) {
      %copy: f32[4, 3] = aten.copy_(%x, %own) writes[0] aliases[0]
      %row_1: f32[3] = aten.select.int(%x, 0, 1) aliases[0]
      return %row_1
    }
  }
  return %total_1, %row_1
}""",
    )


def test_an_untracked_write_keeps_the_history_of_a_parameter():
    text = """
    graph f(%w: f32[3] grad) {
      %data: f32[3] = aten.detach(%w) aliases[0]
      %half: f32[3] = aten.mul_.Tensor(%data, 0.5) writes[0] aliases[0]
      %y: f32[3] grad = aten.sin(%w)
      return %y
    }"""
    assert_expected_inline(
        run(functionalize, text),
        """\
format 2
graph f(%w: f32[3] grad) {
  %own: f32[3] grad = memory.own(%w, [1])
  %detach: f32[3] = aten.detach(%own) aliases[0]
  %mul: f32[3] = aten.mul.Tensor(%detach, 0.5)
  %graft: f32[3] grad = memory.graft(%mul, %own) aliases[0]
  %y: f32[3] grad = aten.sin(%graft)
  %y_1: f32[3] grad = memory.own(%y, [1])
  %own_1: f32[3] = memory.own(%mul, [1])
  region.write_back(%w, %own_1) writes[0] by torch {
    graph write_back(%w: f32[3] grad, %own_1: f32[3]) {
      %detach_1: f32[3] = aten.detach(%w) aliases[0]
      %copy: f32[3] = aten.copy_(%detach_1, %own_1) writes[0] aliases[0]
      return
    }
  }
  return %y_1
}""",
    )


def test_overlapping_inputs_see_each_others_writes():
    text = """
    graph f(%a: f32[s0], %b: f32[s0]) {
      %same: f32[s0] = aten.neg_(%a) writes[0] aliases[0]
      %y: f32[s0] = aten.mul.Tensor(%a, %b)
      return %y
    }"""
    assert_expected_inline(
        run(lambda graph: functionalize(graph, [(0, 1)]), text),
        """\
format 2
graph f(%a: f32[s0], %b: f32[s0]) {
  %neg: f32[s0] = aten.neg(%a)
  %b_1: f32[s0] = memory.overlay(%b, %neg, %b, %a) !check
  %y: f32[s0] = aten.mul.Tensor(%neg, %b_1)
  %y_1: f32[s0] = memory.own(%y, [1])
  %own: f32[s0] = memory.own(%neg, [1])
  region.write_back(%a, %own, s0) writes[0] by torch {
    graph write_back(%a: f32[s0], %own: f32[s0], %s0: int(s0)) {
      %copy: f32[s0] = aten.copy_(%a, %own) writes[0] aliases[0]
      return
    }
  }
  return %y_1
}""",
    )


def test_simplify_merges_folds_and_drops():
    text = """
    graph f(%x: f32[3], %w: f32[3] grad) {
      %plain: f32[3] = aten.detach(%w) aliases[0]
      %a: f32[3] = aten.mul.Tensor(%x, %plain)
      %one: f32[3] = aten.mul.Tensor(%x, 1)
      %b: f32[3] = aten.mul.Tensor(%one, %plain)
      %unused: f32[3] = aten.exp(%b)
      %ramp: i64[3] = aten.arange(3)
      %table: f32[3] = aten.mul.Tensor(%ramp, 0.5)
      %sum: f32[3] = aten.add.Tensor(%a, %b)
      %signed: f32[3] = aten.add.Tensor(%sum, 0)
      %y: f32[3] = aten.sub.Tensor(%signed, %table)
      return %y
    }"""
    assert_expected_inline(
        run(lambda graph: simplify(without_gradients(graph)), text),
        """\
graph f(%x: f32[3], %w: f32[3]) {
  %a: f32[3] = aten.mul.Tensor(%x, %w)
  %table: f32[3] = prims.constant(literal(f32[3], [0.0, 0.5, 1.0]))
  %sum: f32[3] = aten.add.Tensor(%a, %a)
  %signed: f32[3] = aten.add.Tensor(%sum, 0)
  %y: f32[3] = aten.sub.Tensor(%signed, %table)
  return %y
}""",
    )


def test_simplify_keeps_draws_apart_and_a_returned_constant_private():
    text = """
    graph f() {
      %a: f32[2] = aten.rand([2]) !random
      %b: f32[2] = aten.rand([2]) !random
      %ramp: i64[2] = aten.arange(2)
      return %b, %ramp
    }"""
    assert_expected_inline(
        run(simplify, text),
        """\
graph f() {
  %a: f32[2] = aten.rand([2]) !random
  %b: f32[2] = aten.rand([2]) !random
  %ramp_1: i64[2] = prims.constant(literal(i64[2], [0, 1]))
  %ramp: i64[2] = prims.copy(%ramp_1, [1])
  return %b, %ramp
}""",
    )


def test_pin_copies_only_what_has_another_owner():
    text = """
    graph f(%x: f32[2, 3] strides[1, 2]) {
      %noise: f32[2, 3] strides[1, 2] = aten.rand_like(%x) !random
      %first: f32[2, 3] strides[1, 2] = memory.own(%noise, [1, 2])
      %second: f32[2, 3] strides[1, 2] = memory.own(%noise, [1, 2])
      %third: f32[2, 3] = memory.own(%x, [3, 1])
      return %first, %second, %third
    }"""
    assert_expected_inline(
        run(pin, text),
        """\
graph f(%x: f32[2, 3] strides[1, 2]) {
  %x_1: f32[2, 3] strides[1, 2] = memory.conform(%x, [1, 2]) aliases[0]
  %noise: f32[2, 3] strides[1, 2] = aten.rand_like(%x_1) !random
  %first: f32[2, 3] strides[1, 2] = memory.own(%noise, [1, 2])
  %second: f32[2, 3] strides[1, 2] = prims.copy(%noise, [1, 2])
  %third: f32[2, 3] = prims.copy(%x, [3, 1])
  return %first, %second, %third
}""",
    )


def test_reinplace_writes_a_cache_in_place():
    text = """
    graph f(%cache: f32[8, 4], %at: i64[1], %row: f32[1, 4]) {
      %new: f32[8, 4] = aten.index_copy(%cache, 0, %at, %row) by torch
      %total: f32[] = aten.sum(%new) by torch
      %owned: f32[8, 4] = memory.own(%new, [4, 1]) by torch
      %back: f32[8, 4] = aten.copy_(%cache, %owned) writes[0] aliases[0] by torch
      return %total
    }"""
    assert_expected_inline(
        run(reinplace, text),
        """\
graph f(%cache: f32[8, 4], %at: i64[1], %row: f32[1, 4]) {
  %new: f32[8, 4] = aten.index_copy_(%cache, 0, %at, %row) writes[0] aliases[0] by torch
  %total: f32[] = aten.sum(%new) by torch
  return %total
}""",
    )


def test_reinplace_waits_for_the_last_check():
    text = """
    graph f(%x: f32[4], %ok: bool) {
      %early: f32[4] = aten.neg(%x) by torch
      prims.check(%ok, "a branch") !check by torch
      %owned: f32[4] = memory.own(%early, [1]) by torch
      %back: f32[4] = aten.copy_(%x, %owned) writes[0] aliases[0] by torch
      return
    }"""
    assert_expected_inline(
        run(reinplace, text),
        """\
graph f(%x: f32[4], %ok: bool) {
  prims.check(%ok, "a branch") !check by torch
  %early: f32[4] = aten.neg_(%x) writes[0] aliases[0] by torch
  return
}""",
    )
