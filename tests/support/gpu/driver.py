"""Launch one kernel through the real library into driver.c, and check what arrives: `python -m ... LIBRARY FOLDER`.

FOLDER holds that stand-in as libcuda.so.1. This needs a process of its own, which has never loaded another.
"""

import contextlib
import ctypes
import importlib
import os
import struct
import sys
from unittest import mock

import torch

import sferic
from sferic.registry import discovery
from tests.support.gpu.planning import planner

STREAM = 0xABC0


def main(library, folder):
    executor = discovery.find(library).executor
    planning = planner(type(executor))
    compiled = sferic.compile(lambda x, scale: (x * scale).sum(0), executors=[planning], dynamic=True, strict=True)
    for _ in range(2):
        compiled(torch.ones(900, 24), 0.5)
    source = planning.launched[0]
    values = [
        1.5 if p.dtype == torch.float64 else 2**40 + at if p.is_tensor else 7 + at
        for at, p in enumerate(source.parameters)
    ]
    assert 1.5 in values

    driver = ctypes.CDLL(f"{folder}/libcuda.so.1", ctypes.RTLD_GLOBAL)
    ctypes.c_int.in_dll(driver, "count").value = len(values)
    with (
        mock.patch.multiple(
            torch.cuda, device=contextlib.nullcontext, current_device=lambda: 0, get_device_capability=lambda _: (9, 0)
        ),
        mock.patch(f"sferic.executors.{library}.raw_stream", lambda index: STREAM),
    ):
        if library == "triton":
            sys.setdlopenflags(os.RTLD_LAZY)  # the stand-in has only the functions that a launch calls
            nvidia = importlib.import_module("triton.backends.nvidia.driver")
            sys.modules["triton"].runtime.driver.set_active(nvidia.CudaDriver())
        else:
            importlib.import_module("cupy.cuda").runtime.setDevice = lambda index: None
        executor.load(source, executor.compile(source, 90), torch.device("cuda", 0))((3, 5), values)

    launched = list((ctypes.c_uint64 * 6).in_dll(driver, "launched"))
    assert launched == [len(source.name), 3, 5, 1, source.tile.warps * 32, STREAM], launched
    words = bytes((ctypes.c_uint64 * 16).in_dll(driver, "arguments"))
    kinds = [
        "q" if p.is_tensor else {torch.float64: "d", torch.int32: "i", torch.int64: "q"}[p.dtype]
        for p in source.parameters
    ]
    assert [struct.unpack_from(kind, words, 8 * at)[0] for at, kind in enumerate(kinds)] == values


if __name__ == "__main__":
    main(*sys.argv[1:])
