"""What the tests of training share: compiled backwards, and what they save."""

import torch

import sferic
from tests.support.eager import assert_call_matches, backward_of_sum

# The bridge and the pass mean the same whoever runs the ops, and building kernels for each small test is slow.
PLAIN = {"executors": ["torch"], "strict": True}


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def agree(function, make_inputs, use=backward_of_sum, calls=3, tolerance=1e-4, **options):
    """`use(run, *inputs)` must match eager without an error, on new values each time, through a compiled backward."""
    compiled = sferic.compile(function, **(PLAIN | options))
    for _ in range(calls):
        error = assert_call_matches(function, compiled, *make_inputs(), use=use, tolerance=tolerance)
        assert not error, error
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
