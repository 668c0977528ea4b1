"""Compiling with CUDA graphs, and seeing what the regions did."""

import torch

import sferic
from sferic.executors.triton import TritonExecutor
from sferic.runtime.cuda_graphs import CapturedRegion


class Unbuilt(TritonExecutor, built_in=True):
    """Each of its launches is one of torch's, which spares building the kernels."""

    def compile(self, source, capability):
        return None

    def load(self, source, binary, device):
        blank = torch.empty(1, device=device)
        return lambda grid, values: blank.neg_()


def note_regions(monkeypatch):
    """A list that collects the regions as they are built, forward before backward."""
    made, construct = [], CapturedRegion.__init__
    monkeypatch.setattr(CapturedRegion, "__init__", lambda self, *args: made.append(self) or construct(self, *args))
    return made


def counts(regions):
    """The captures that each region holds, and its replays."""
    return [(len(region.table), region.table.replays) for region in regions]


def graphed(target, executors=("torch",), **options):
    return sferic.compile(target, executors=executors, cuda_graphs=True, **({"strict": True} | options))


def randn(*shape, **options):
    return torch.randn(shape, device="cuda", **options)
