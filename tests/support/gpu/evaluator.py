"""The `nvfuser` executor on CPU tensors: its real definitions, computed by nvFuser's own expression evaluator."""

import ctypes
import functools
import importlib.util
import os
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from sferic.executors.nvfuser import NvFuserExecutor
from sferic.executors.nvfuser.translation import Translation
from sferic.ir.sizes import evaluate
from tests.support.gpu import OnHost

aten = torch.ops.aten
# Functions that the evaluator lacks travel through it as powers, with exponents that no test uses.
CARRIED = {1001.5 + at: name for at, name in enumerate(["expm1", "log", "log1p", "sqrt", "floor", "trunc", "round"])}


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
        with mock.patch.multiple(self.library.ops, **_stand_ins(self.library)):
            definition = Translation(fusion.graph).definition
        with OnCpu() as mode:
            self.library.validate_with_auto_inferred_outputs(definition.fusion, blanks, inputs)
        return mode.compared


def compile_for_h100(fusion, inputs):
    """Let nvFuser segment, schedule and compile a definition. It then fails to load it, for want of a driver.

    Gives False if nvFuser needs no kernel, as for a plain copy, of which it makes a view.
    """
    guards = (ctypes.c_void_p * 2).in_dll(ctypes.CDLL("libc10.so"), "_ZN3c104impl26device_guard_impl_registryE")
    cpu, cuda = guards
    guards[1] = cpu  # so that switching to the device does nothing
    try:
        blanks = tree_map_only(torch.Tensor, lambda x: x.new_empty_strided(x.shape, x.stride(), device="meta"), inputs)
        NvFuserExecutor().execute(SimpleNamespace(definition=fusion.definition, device=None), blanks)
    except RuntimeError as error:
        if "driver_api.cpp" not in str(error):
            raise
        return True
    finally:
        guards[1] = cuda
    return False


def _stand_ins(library):
    """The ops that nvFuser compiles but can't evaluate, in terms of ops that it can."""
    ops = SimpleNamespace(**vars(library.ops))

    def extreme(wins):
        return lambda a, b: ops.where(ops.ne(a, a), a, ops.where(wins(a, b), a, b))

    def logic(bitwise, on_bools):
        return lambda *xs: on_bools(*xs) if _is_bool(library, xs) else bitwise(*xs)

    return {
        **{name: lambda x, code=code: ops.pow(x, code) for code, name in CARRIED.items()},
        "maximum": extreme(ops.gt),
        "minimum": extreme(ops.lt),
        "bitwise_and": logic(ops.bitwise_and, lambda a, b: ops.where(a, b, a)),
        "bitwise_or": logic(ops.bitwise_or, lambda a, b: ops.where(a, a, b)),
        "bitwise_not": logic(ops.bitwise_not, lambda a: ops.ne(a, ops.eq(a, a))),
    }


def _is_bool(library, operands):
    return any(x.is_tensor() and x.dtype() == library.DataType.Bool for x in operands)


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
        if op is aten.pow.Tensor_Scalar and args[1] in CARRIED:
            return Disguised(getattr(torch, CARRIED[args[1]])(args[0]))
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        return tree_map_only(torch.Tensor, Disguised, op(*args, **kwargs))


@functools.cache
def _library():
    """nvFuser, loaded after a library that answers its questions about the device."""
    os.environ.setdefault("NVFUSER_DUMP", "ptxas_verbose")  # the only sign that a compilation reached its end
    headers = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include"
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("h100.cpp")
        subprocess.run(["g++", "-shared", "-fPIC", f"-I{headers}", source, "-o", f"{folder}/h100.so"], check=True)
        ctypes.CDLL(f"{folder}/h100.so", ctypes.RTLD_GLOBAL)
    return importlib.import_module("nvfuser_direct")
