"""Index arithmetic, against counting."""

import itertools
import math
import random

import pytest
import torch

from sferic.executors.fusion.indices import Axis, DivMod, Index, IterationDomain, combine, flatten, reshaped
from sferic.executors.fusion.primitives import identity_point
from sferic.ir.sizes import symbol


def value(index, at):
    def of(atom):
        return at[atom.number] if isinstance(atom, Axis) else value(atom.index, at) // atom.divisor % atom.size

    return index.offset + sum(of(atom) * stride for atom, stride in index.terms)


def has_digits(point):
    return any(isinstance(atom, DivMod) for index in point for atom in index.atoms())


@pytest.mark.parametrize("seed", range(30))
def test_chains_of_reshapes_and_permutes_find_the_right_element(seed):
    rng = random.Random(seed)

    def shape():
        factors = rng.sample([2, 2, 3, 3, 1, 2], 6)
        cuts = sorted(rng.sample(range(1, 6), rng.randint(0, 3)))
        return tuple(math.prod(factors[a:b]) for a, b in itertools.pairwise([0, *cuts, 6]))

    base, middle, last = shape(), shape(), shape()
    dims = rng.sample(range(len(middle)), len(middle))
    permuted = torch.arange(72).reshape(middle).permute(dims)
    point = reshaped(identity_point(last), last, tuple(permuted.shape))
    offset = flatten(reshaped(tuple(point[dims.index(dim)] for dim in range(len(dims))), middle, base), base)
    found = [value(offset, at) for at in itertools.product(*map(range, last))]
    assert found == permuted.flatten().tolist()


def test_a_reshape_of_contiguous_memory_is_linear():
    point = reshaped(identity_point((10, 6)), (10, 6), (4, 15))
    assert has_digits(point)
    assert combine(point, (15, 1)) == Index(((Axis(0, 10), 6), (Axis(1, 6), 1)))


def test_splitting_axes_makes_a_symbolic_reshape_linear():
    shape = (symbol("s0"), 4, symbol("s1"))
    domain = IterationDomain.of([4 * symbol("s0") * symbol("s1")])
    while finer := domain.split_for(domain.point(shape)):
        domain = finer
    assert domain.sizes == shape
    assert not has_digits(domain.point(shape))
