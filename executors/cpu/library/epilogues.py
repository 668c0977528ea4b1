"""Finds the normalization, residual and clamp after a convolution, which its kernel applies as it stores."""

import math
from collections.abc import Sequence

from attrs import evolve

from sferic.executors.cpu.library.convolution import CONVOLUTIONS, Epilogue, is_channels_last, is_plain_vector
from sferic.ir.analysis import users
from sferic.ir.graph import Graph, Node
from sferic.ir.values import Value

_CLAMPS = {"aten.relu.default": (0.0, math.inf), "aten.relu6.default": (0.0, 6.0)}


def epilogue_of(chain: Sequence[Node]) -> Epilogue | None:
    """What the nodes after the first do to its result, if a kernel can do it."""
    epilogue, x, stage = Epilogue(), chain[0].output, 0
    for node in chain[1:]:
        if node.executor or node.has_effect or len(node.outputs) != 1 or not _is_like(node.output, x):
            return None
        name = node.op.name
        if stage < 1 and name == "aten.batch_norm.default" and not node.argument("training"):
            vectors = tuple(map(node.argument, ("running_mean", "running_var", "weight", "bias")))
            if not all(v is None or (is_plain_vector(v) and v.dtype == x.dtype) for v in vectors):
                return None
            epilogue, stage = evolve(epilogue, normalization=vectors, epsilon=node.argument("eps")), 1
        elif stage < 2 and name == "aten.add.Tensor" and node.args[2] == 1:
            other = node.args[node.args[0] == x]
            if other == x or not (isinstance(other, Value) and _is_like(other, x)):
                return None
            epilogue, stage = evolve(epilogue, residual=other), 2
        elif stage < 3 and (name in _CLAMPS or name == "aten.hardtanh.default"):
            low, high = _CLAMPS.get(name) or node.args[1:]
            if not (isinstance(low, int | float) and isinstance(high, int | float) and low <= high):
                return None
            epilogue, stage = evolve(epilogue, low=float(low), high=float(high)), 3
        else:
            return None
        x = node.output
    return epilogue


def chains(graph: Graph, starts: Sequence[int]) -> list[list[int]]:
    """For each of these positions of CONVOLUTIONS, it and the positions of its epilogue. Later ones choose first."""
    read_at = users(graph)
    barriers = [0]  # how many writes and effects come before each position
    for node in graph.nodes:
        barriers.append(barriers[-1] + node.has_effect)
    taken: set[int] = set()
    found = []
    for start in reversed(starts):
        assert graph.nodes[start].op.name in CONVOLUTIONS
        chain = [start]
        while len(readers := read_at[graph.nodes[chain[-1]].output]) == 1:
            (at,) = readers
            if at == len(graph.nodes) or at in taken or barriers[at] != barriers[start]:
                break
            if epilogue_of([graph.nodes[position] for position in (*chain, at)]) is None:
                break
            chain.append(at)
        taken.update(chain)
        found.append(chain)
    return found


def _is_like(value: Value, x: Value) -> bool:
    return value.is_tensor and (value.shape, value.dtype) == (x.shape, x.dtype) and is_channels_last(value)
