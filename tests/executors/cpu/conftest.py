"""Fixtures for the tests of the cpu executor."""

import types

import pytest
import torch

from sferic.executors.cpu.native.memory import MemoryPool


@pytest.fixture
def poisoned_arenas(monkeypatch):
    """Arenas of just the size asked for, full of NaN, so that reading before writing and writing too far both show."""

    def borrow(_, size):
        floats = torch.full((size // 4 + 65536,), float("nan"))
        return types.SimpleNamespace(address=floats.data_ptr(), beyond=floats[size // 4 :])

    def give_back(_, arena):
        assert arena.beyond.isnan().all(), "a kernel wrote past its scratch memory"

    monkeypatch.setattr(MemoryPool, "borrow", borrow)
    monkeypatch.setattr(MemoryPool, "give_back", give_back)


@pytest.fixture
def no_matrix_instructions(monkeypatch):
    """Has the library take narrow products even where the processor would run oneDNN's faster."""
    monkeypatch.setattr("sferic.executors.cpu.library.sources._processor_flags", frozenset)


@pytest.fixture
def dot_products(monkeypatch):
    """Has the library multiply bfloat16 in pairs. A processor without that instruction runs its portable form."""
    monkeypatch.setattr("sferic.executors.cpu.library.sources._processor_flags", lambda: {"avx512_bf16"})
