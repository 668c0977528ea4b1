"""The numbers of the executors' kernels, and of users' Triton kernels. They are built for sm_90, loaded and launched as
on a GPU; the driver then hands the grid and the arguments that reached it to Triton's interpreter, or to the CUDA C
built for the host."""

import ctypes
import functools
import struct
import threading

import torch
import triton

from sferic.executors.cupy import CupyExecutor
from sferic.executors.gpu.tiling import WARP
from sferic.executors.triton import TritonExecutor
from tests.support.gpu import H100

FORMATS = {torch.float64: "d", torch.int64: "q", torch.int32: "i"}
TRITON_FORMATS = {"i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f", "fp64": "d", "u1": "?", "i1": "?"}

_kernels = []
_numbers = {}  # of the kernels, by their cubins
_callbacks = []
_one_at_a_time = threading.RLock()  # the interpreter patches Triton while it runs


class Module(ctypes.Structure):
    _fields_ = (("kernel", ctypes.c_int), ("sizes", ctypes.c_char_p))


class Kernel:
    def __init__(self, library, source):
        self.library, self.source = library, source
        self.formats = ["Q" if parameter.is_tensor else FORMATS[parameter.dtype] for parameter in source.parameters]
        self.sizes = bytes(map(struct.calcsize, self.formats))

    @functools.cached_property
    def launch(self):
        from tests.support.gpu.targets import on_host

        executor = type(on_host(self.library))()
        return executor.load(self.source, executor.compile(self.source, H100.capability), torch.device("cpu"))

    def __call__(self, x, y, z, threads, arguments):
        if (z, threads) != (1, self.source.tile.warps * WARP):
            raise ValueError(f"it was launched {z} blocks deep, with {threads} threads")
        with _one_at_a_time:
            self.launch((x, y), _unpack(self.formats, arguments))


class UserKernel:
    """A `triton.jit` function, as built for one launch. Its constexprs are built in, and don't reach the driver."""

    def __init__(self, source):
        self.source = source
        self.kinds = {name: kind for name, kind in source.signature.items() if kind != "constexpr"}
        self.formats = ["Q" if kind[0] == "*" else TRITON_FORMATS[kind] for kind in self.kinds.values()]
        self.sizes = bytes(map(struct.calcsize, self.formats))

    def __call__(self, x, y, z, threads, arguments):
        from tests.support.gpu.interpreter import interpret

        function = self.source.fn
        constants = {function.arg_names[path[0]]: value for path, value in self.source.constants.items()}
        values = dict(zip(self.kinds, _unpack(self.formats, arguments), strict=True))
        with _one_at_a_time:
            interpret(function, (x, y, z), self.kinds, values, constants)


def _unpack(formats, arguments):
    words = ctypes.string_at(arguments, 8 * len(formats))
    return [struct.unpack_from(kind, words, 8 * at)[0] for at, kind in enumerate(formats)]


def serve(driver):
    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(Module))
    def identify(address, module):
        if (number := _numbers.get(_cubin_at(address))) is not None:
            module[0] = Module(number, _kernels[number].sizes)

    @ctypes.CFUNCTYPE(None, ctypes.c_int, *[ctypes.c_uint] * 4, ctypes.c_void_p)
    def compute(number, *launch):
        try:
            _kernels[number](*launch)
        except Exception as error:
            driver.standin_fault(f"{_kernels[number].source.name}: {error!r}".encode())

    _callbacks.extend([identify, compute])
    driver.standin_delegate(identify, compute)
    _note_builds(TritonExecutor, lambda binary: binary.asm["cubin"])
    _note_builds(CupyExecutor, lambda binary: binary)
    _note_user_builds()
    _spare_cupy_its_runtime()


def _note_builds(kind, cubin_of):
    build = kind.compile

    def compile(executor, source, capability):
        binary = build(executor, source, capability)
        _note(cubin_of(binary), Kernel(kind.name, source))
        return binary

    kind.compile = compile


def _note_user_builds():
    """`kernel[grid]` builds through this name, and the `triton` executor through `triton.compile`."""
    build = triton.compiler.compile

    def compile(source, *args, **kwargs):
        binary = build(source, *args, **kwargs)
        if all(type(kind) is str for kind in source.signature.values()):  # one that takes a tuple gets no numbers
            _note(binary.asm["cubin"], UserKernel(source))
        return binary

    triton.compiler.compile = compile


def _note(cubin, kernel):
    with _one_at_a_time:
        _numbers[_cubin_at(cubin)] = len(_kernels)
        _kernels.append(kernel)


def _cubin_at(address):
    """The driver is told no length. An ELF file ends with its table of segments or of sections."""
    header = struct.unpack_from("<QQ6xHHHH", ctypes.string_at(address, 64), 32)
    segments, sections, segment_size, segment_count, section_size, section_count = header
    length = max(segments + segment_size * segment_count, sections + section_size * section_count)
    return ctypes.string_at(address, length)


def _spare_cupy_its_runtime():
    """CuPy has a CUDA runtime linked in, which works only with NVIDIA's own driver."""
    load = CupyExecutor.load

    def load_without_runtime(*args):
        from cupy.cuda import runtime

        runtime.setDevice = lambda index: None
        return load(*args)

    CupyExecutor.load = load_without_runtime
