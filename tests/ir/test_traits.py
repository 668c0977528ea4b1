"""Declaring traits and asking for them, and the lookups of an op's in-place and out-of-place forms."""

import pytest
import torch

from sferic.ir import Op, TensorType, Value, aten, prims, traits
from sferic.ir.inference import in_place, out_of_place, without_out
from sferic.ir.traits import Trait


def test_a_packet_stands_for_each_overload_and_an_op_for_one():
    trait = Trait()
    assert aten.add.Tensor not in trait
    trait(aten.add, torch.ops.aten.mul.Tensor, prims.neg)
    assert all(op in trait for op in (aten.add.Tensor, aten.add.out, aten.mul.Tensor, prims.neg))
    assert not any(op in trait for op in (aten.add_.Tensor, aten.mul.Scalar, prims.abs, "aten.add"))


def test_a_name_counts_before_a_pattern_and_both_before_torchs_tags():
    trait = Trait(torch.Tag.pointwise)
    trait(aten.linalg_cross, aten.tanh, when=False)
    trait("aten.linalg_*")
    trait("aten.linalg_*norm.*", when=False)
    assert aten.linalg_inv.default in trait and aten.sin.default in trait
    assert not any(op in trait for op in (aten.linalg_cross.default, aten.linalg_norm.default, aten.tanh.default))


def test_a_trait_can_depend_on_the_arguments():
    x, mask, index = (Value("x", TensorType.dense(dtype, (3,))) for dtype in (torch.float32, torch.bool, torch.int64))
    assert traits.sized_by_data.holds(aten.index.Tensor, (x, (mask,)))
    assert not traits.sized_by_data.holds(aten.index.Tensor, (x, (index,)))


@pytest.mark.parametrize(
    ("writing", "pure"),
    [("add_.Tensor", "add.Tensor"), ("pow_.Scalar", "pow.Tensor_Scalar"), ("transpose_.default", "transpose.int")],
)
def test_in_place_and_out_of_place_are_inverses(writing, pure):
    writing, pure = Op(f"aten.{writing}"), Op(f"aten.{pure}")
    assert (out_of_place(writing), in_place(pure)) == (pure, writing)
    assert (out_of_place(pure), in_place(writing)) == (None, None)


def test_pythons_operators_and_out_overloads_have_pure_forms():
    assert out_of_place(Op("aten.__iand__.Tensor")) == Op("aten.__and__.Tensor")
    assert out_of_place(Op("aten.__and__.Tensor")) is None
    assert without_out(aten.add.out) == aten.add.Tensor
