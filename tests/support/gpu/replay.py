"""A stand-in for the part of CUDA-graph capture that needs a GPU, with a real capture's hazards."""

import contextlib
import ctypes
from unittest import mock

import torch

from sferic.runtime.cuda_graphs import device
from sferic.transforms import cuda_graphs


@contextlib.contextmanager
def captures_on_cpu():
    with (
        mock.patch.object(cuda_graphs, "DEVICE_TYPE", "cpu"),
        mock.patch.object(device, "context", lambda _: "the only stream"),
        mock.patch.object(device, "warm_up", lambda run, args, _: run(*args)),
        mock.patch.object(device, "record", record),
    ):
        yield


def record(run, args, _):
    """Leave no trace but the outputs' memory. A replay knows addresses and numbers, and nothing of later arguments."""
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    before = [tensor.untyped_storage().clone() for tensor in tensors]
    with torch.random.fork_rng(devices=[]):
        outputs = run(*args)
    assert all(isinstance(output, torch.Tensor) for output in outputs), "a capture can't read a number off the device"
    for tensor, storage in zip(tensors, before, strict=True):
        tensor.untyped_storage().copy_(storage)
    given = {tensor.untyped_storage().data_ptr() for tensor in tensors}
    made = [k for k, x in enumerate(outputs) if x.untyped_storage().data_ptr() not in given]
    frozen = [_at_its_address(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
    targets = {k: _at_its_address(outputs[k]) for k in made}
    for target in targets.values():
        target.untyped_storage().fill_(0xFF)  # nothing has run yet

    def replay():
        results = run(*frozen)
        for k, target in targets.items():
            target.untyped_storage().copy_(results[k].untyped_storage())

    return replay, outputs


def _at_its_address(tensor):
    """A tensor over the same bytes, which neither keeps them alive nor follows them if they move."""
    storage = tensor.untyped_storage()
    if not storage.nbytes():
        return torch.empty_like(tensor)
    memory = torch.frombuffer((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()), dtype=tensor.dtype)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
