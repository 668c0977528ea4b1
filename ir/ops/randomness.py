"""Ops that draw random numbers. Torch always does the drawing, so that the stream is eager's."""

from typing import Any

import torch

from sferic.ir import definitions, traits
from sferic.ir.definitions import type_rule
from sferic.ir.graph import Effect
from sferic.ir.operators import Op, aten, prims
from sferic.ir.ops import layouts
from sferic.ir.ops.defining import in_primitives, named
from sferic.ir.ops.factories import made, made_like
from sferic.ir.ops.layouts import broadcast_shapes
from sferic.ir.ops.terms import Term, broadcast, term
from sferic.ir.raising import never, on_numbers
from sferic.ir.types import ObjectType
from sferic.ir.values import Argument, Value


def _shape_among(args: tuple[Argument, ...]) -> Any:
    return next(argument for argument in args if type(argument) is tuple)


type_rule(aten.rand, aten.randn, aten.normal.float_float)(lambda *args: made(_shape_among(args), *args[-4:]))
type_rule(aten.randint)(lambda *args: made(_shape_among(args), args[-4] or torch.int64, *args[-3:]))
type_rule(aten.randperm)(lambda length, *args: made((length,), args[-4] or torch.int64, *args[-3:]))
type_rule(aten.rand_like, aten.randn_like, aten.randint_like)(lambda x, *args: made_like(x, *args[-5:]))
type_rule(aten.bernoulli, aten.poisson, aten.normal.Tensor_float)(lambda x, *_: layouts.fresh(x, x.shape))
type_rule(aten.normal.Tensor_Tensor)(lambda mean, std, _: layouts.fresh(mean, broadcast_shapes(mean.shape, std.shape)))
type_rule(aten.multinomial)(lambda x, samples, *_: layouts.fresh(x, (*x.shape[:-1], samples), torch.int64))
definitions.error_rule(aten.rand, aten.randn, aten.rand_like, aten.randn_like)(never)
definitions.error_rule(aten.randint, aten.randint_like.default, aten.randperm, aten.bernoulli.p)(on_numbers)
traits.waits_for_device("aten.normal.Tensor_Tensor*", "aten.normal.float_Tensor*")  # they check the deviations

# Making and seeding generators.

GENERATOR_OPS: dict[Any, Op] = {
    torch.manual_seed: Op("random.seed_all"),
    torch.Generator: Op("random.generator"),
    torch.Generator.manual_seed: Op("random.seed"),
}
for _function, _op in GENERATOR_OPS.items():
    definitions.implementation(_op)(_function)
    type_rule(_op)(lambda *_: ObjectType())
    definitions.effect_rule(_op)(lambda *_: Effect.RANDOM)

# Dropout.

_DROPOUTS = named("dropout feature_dropout alpha_dropout feature_alpha_dropout")
traits.ignores_autocast("aten.*dropout*.*")
traits.blind_to_sizes(aten.dropout)


def _drops(x: Value, rate: Argument, training: bool | None) -> bool:
    return training is not False and rate != 0


definitions.effect_rule(*_DROPOUTS, aten.native_dropout)(
    lambda *args: Effect.RANDOM if _drops(*args) or args[2] else Effect.NONE
)
definitions.error_rule(*_DROPOUTS, aten.native_dropout)(on_numbers)
definitions.alias_rule(*_DROPOUTS)(lambda *args: None if _drops(*args) else 0)
type_rule(*_DROPOUTS)(lambda x, *args: layouts.like(x) if _drops(x, *args) else x.tensor)
type_rule(aten.native_dropout)(lambda x, *_: (layouts.like(x), layouts.like(x, torch.bool)))


def _kept(x: Value, mask: Value, rate: float) -> Value:
    """A product, not a selection: a dropped NaN stays NaN, as in eager."""
    wide = term(x)
    scale = Term(
        prims.full((), 1 / (1 - rate), x.dtype if x.device.type == "cpu" else wide.dtype, x.device), wide.dtype
    )
    return (wide * (Term(mask, wide.dtype) * scale)).into(x.dtype)


def _is_proper(rate: Argument) -> bool:
    return type(rate) is float and 0 < rate < 1


@definitions.training_form(aten.dropout)
def _(x: Value, rate: Argument, training: bool) -> Any:
    if not (training and _is_proper(rate)) or 0 in x.shape:
        return NotImplemented
    if x.device.type == "cuda":
        return aten.native_dropout.default(x, rate, True)[0]
    return dropout(x, rate, training)


@in_primitives(aten.dropout)
def dropout(x: Value, rate: Argument, training: bool) -> Any:
    if not _drops(x, rate, training):
        return x
    if x.device.type != "cpu" or not _is_proper(rate) or not x.dtype.is_floating_point:
        return NotImplemented
    if not x.tensor.is_contiguous:  # the order of the draws may follow the layout
        return aten.native_dropout.default(x, rate, True)[0]
    shaped = broadcast(prims.full((), False, torch.bool, x.device), x.shape)
    return _kept(x, aten.bernoulli.p(shaped, 1 - rate), rate)


@definitions.gradient(aten.native_dropout)
def _(grads: tuple[Value, None], outs: tuple[Value, Value], x: Value, rate: Argument, training: bool | None) -> Any:
    return _kept(grads[0], outs[1], rate) if training is not False and _is_proper(rate) else NotImplemented


def draws_only_if_positive(op: Op, *names: str) -> None:
    """Say that an op draws nothing when one of the named arguments is zero or false."""

    @definitions.effect_rule(op)
    def _(*args: Argument) -> Effect:
        settings = [x for parameter, x in zip(op.schema.parameters, args, strict=True) if parameter.name in names]
        return Effect.NONE if 0 in settings else Effect.RANDOM
