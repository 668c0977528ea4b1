"""Comparing training with a compiled function against training with the plain one."""

import copy

import torch
from torch.testing import assert_close

import sferic

# The bridge and the pass mean the same whoever runs the ops, and building kernels for each small test is slow.
PLAIN = {"executors": ["torch"], "strict": True}


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def gradients(inputs):
    tensors = [p for x in inputs for p in (x.parameters() if isinstance(x, torch.nn.Module) else [x])]
    return [tensor.grad for tensor in tensors if isinstance(tensor, torch.Tensor) and tensor.is_leaf]


def backward_of_sum(run, *inputs):
    result = run(*inputs)
    outputs = result if isinstance(result, tuple) else (result,)
    sum(
        (out * torch.linspace(1, 2, out.numel()).view(out.shape)).sum() for out in outputs if out.requires_grad
    ).backward()
    return result, [out.requires_grad for out in outputs]


def agree(function, make_inputs, use=backward_of_sum, calls=3, tolerance=1e-4, **options):
    """`use(run, *inputs)` must give the same result and gradients, on new values each time, from one random state."""
    compiled = sferic.compile(function, **(PLAIN | options))
    for call in range(calls):
        inputs = make_inputs()
        seen = []
        for run, own in ((function, copy.deepcopy(inputs)), (compiled, inputs)):
            with torch.random.fork_rng():
                torch.manual_seed(call)
                seen.append((use(run, *own), gradients(own), torch.rand(())))
        assert_close(seen[1], seen[0], rtol=tolerance, atol=tolerance)
    stats = sferic.stats(compiled)
    assert stats.hits and not stats.fallbacks, stats
    assert backward_graphs(compiled), "compiled, but with no backward graph"
    return compiled


def backward_graphs(compiled):
    return [graph for name, graph in sferic.graphs(compiled).items() if name.startswith("autograd.backward")]


def saved_tensors(run, *inputs):
    """What a call saves for backward, one tensor for each storage, but for its inputs and for parameters."""
    given = {x.untyped_storage().data_ptr() for x in inputs if isinstance(x, torch.Tensor)}
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor
        if isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
            given.add(tensor.untyped_storage().data_ptr())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        run(*inputs)
    return [tensor for address, tensor in saved.items() if address not in given]


def saved_bytes(run, *inputs):
    return sum(tensor.untyped_storage().nbytes() for tensor in saved_tensors(run, *inputs))


def warmed(function, *inputs, **options):
    compiled = sferic.compile(function, **(PLAIN | options))
    for _ in range(2):
        compiled(*inputs)
    assert sferic.stats(compiled).hits
    return compiled
