"""Fixtures for the tests of CUDA graphs."""

import gc

import pytest

from tests.support.gpu.graphs import note_regions


@pytest.fixture
def regions(monkeypatch):
    gc.collect()  # the pools of earlier tests
    return note_regions(monkeypatch)
