"""Indexing is lowered by us, and must mean what torch's own does, at every size."""

import warnings

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sferic
from tests.support.eager import assert_call_matches, serves, splits, without_kernels

ENDS = st.none() | st.integers(-5, 5)
ITEMS = st.one_of(
    st.integers(-3, 3),
    st.builds(slice, ENDS, ENDS, st.none() | st.integers(0, 3)),
    st.sampled_from([None, ..., True, slice(None), [1, 0], [[0], [1]], [True, False], []]),
    st.sampled_from([1, [1, 0], [[0], [-1]], [True, False], [[True, False], [True, True]]]).map(torch.tensor),
)
INDICES = ITEMS.filter(lambda item: item != [[0], [1]]) | st.lists(ITEMS, max_size=4).map(tuple)
SHAPES = [(2, 2, 3), (2, 2, 6), (4, 2, 2), (2, 2, 3)]


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(INDICES, st.sampled_from([None, 2.5, (), (1, 1), (3,), (1, 1, 1, 2)]))
def test_any_index_at_any_size(index, value):
    def read(x):
        return x[index]

    def write(x, value):
        x[index] = value

    function = read if value is None else write
    compiled = without_kernels(function, dynamic=True)
    for shape in SHAPES:
        values = () if value is None else (torch.randn(value) if isinstance(value, tuple) else value,)
        with warnings.catch_warnings(action="error", category=sferic.SfericWarning):
            assert_call_matches(function, compiled, torch.randn(shape), *values)


def test_a_slice_that_covers_its_axis_is_still_a_slice():
    serves(lambda x: x[None][:, :10] * 2, [torch.randn(n) for n in (7, 8, 12, 13)], traces=2, dynamic=True)


def test_a_position_may_be_any_int():
    def step(store, position):
        store[position] = position
        return store[: position + 1].sum(), store[position:, None], store[-position - 1]

    serves(step, [(torch.randn(9), position) for position in range(1, 8)], traces=2)


def test_a_tensor_may_stand_for_an_int():
    def pick(x):
        top = x[:, 0].argmax()
        return x[top], x[: top + 1].sum(), x[:, [top % 2, 0]]

    serves(pick, [torch.eye(5)[top, :, None] * torch.rand(5, 2) for top in (2, 1, 3, 0, 4)], traces=1)


def test_a_mask_may_pick_any_number_of_rows():
    def halve(x):
        x[x < -1] = -1.0
        x[x > 0] = x[x > 0] / 2
        return x[x[:, 0] > 0].sum(0)

    serves(halve, [torch.randn(3, 2) + shift for shift in (0, 9, -9, 0, 1)], traces=1)


def test_an_array_of_indices_is_never_frozen():
    splits(lambda x, rows: x[rows[0]], "ndarray", torch.randn(3), [np.array([2], dtype=np.int32)])
