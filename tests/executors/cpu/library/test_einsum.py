"""Einstein sums of two operands, which the library runs as matrix products."""

from functools import partial

import pytest
import torch

from tests.support.cpu_kernels import checked, library_marks, library_ops, trained

pytestmark = library_marks

PRODUCTS = {
    "bhid,bhjd->bhij": ((2, 3, 9, 10), (2, 3, 11, 10)),
    "bihd,bjhd->bjhi": ((2, 9, 3, 10), (2, 11, 3, 10)),
    "abcik,abckj->cbaij": ((2, 3, 2, 9, 10), (2, 3, 2, 10, 11)),
    "bhwc,hkc->bhwk": ((2, 3, 9, 10), (3, 11, 10)),
    "...ij,kij": ((2, 1, 5, 6), (7, 5, 6)),
    "bij,bjk->bik": ((1, 9, 10), (4, 10, 11)),
}
OTHERS = {"ii,ij->j": ((5, 5), (5, 6)), "ij,jk->k": ((5, 6), (6, 7)), "ij,kj->ik": ((5, 1), (7, 6))}


@pytest.mark.parametrize("equation", PRODUCTS | OTHERS)
def test_einsum(equation):
    operands = map(torch.randn, (PRODUCTS | OTHERS)[equation])
    assert len(library_ops(checked(partial(torch.einsum, equation), *operands))) == (equation in PRODUCTS)


def test_gradients():
    operands = (torch.randn(shape, requires_grad=True) for shape in PRODUCTS["bihd,bjhd->bjhi"])
    assert len(library_ops(trained(partial(torch.einsum, "bihd,bjhd->bjhi"), *operands))) == 3
