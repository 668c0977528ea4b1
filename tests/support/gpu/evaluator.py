"""The `nvfuser` executor on CPU tensors: its real definitions, computed by nvFuser's own expression evaluator."""

import ctypes
import functools
import importlib.util
import subprocess
import tempfile
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from sferic.executors.nvfuser import NvFuserExecutor
from sferic.ir.sizes import evaluate
from tests.support.gpu import OnHost

aten = torch.ops.aten


class Evaluated(OnHost, NvFuserExecutor):
    def __init__(self):
        super().__init__()
        self.library = _library()

    def execute(self, fusion, inputs):
        """The evaluator is reachable only as a validator, so give it blanks and keep what it compares them with."""
        self.launched.append((fusion, inputs))
        sizes = {str(v.type.size): x for v, x in zip(fusion.graph.inputs, inputs, strict=False) if not v.is_tensor}
        shapes = [[evaluate(size, sizes) for size in output.shape] for output in fusion.graph.outputs]
        blanks = [torch.empty(s, dtype=output.dtype) for s, output in zip(shapes, fusion.graph.outputs, strict=True)]
        blanks, inputs = tree_map_only(torch.Tensor, Disguised, (blanks, inputs))
        with OnCpu() as mode:
            self.library.validate_with_auto_inferred_outputs(fusion.definition.fusion, blanks, inputs)
        return mode.compared


class Disguised(torch.Tensor):
    """CPU data that says it is on the meta device, which nvFuser accepts in place of a GPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, real):
        self = torch.Tensor._make_wrapper_subclass(cls, real.shape, real.stride(), dtype=real.dtype, device="meta")
        self.real_tensor = real.detach()
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise AssertionError("only OnCpu computes")


class OnCpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.compared = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(Disguised, lambda x: x.real_tensor, (args, kwargs or {}))
        if op in (aten.allclose.default, aten.equal.default):
            self.compared.append(args[0])
            return True
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        return tree_map_only(torch.Tensor, Disguised, op(*args, **kwargs))


@functools.cache
def _library():
    """nvFuser, loaded after a library that answers its questions about the device."""
    headers = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include"
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("h100.cpp")
        subprocess.run(["g++", "-shared", "-fPIC", f"-I{headers}", source, "-o", f"{folder}/h100.so"], check=True)
        ctypes.CDLL(f"{folder}/h100.so", ctypes.RTLD_GLOBAL)
    return importlib.import_module("nvfuser_direct")
