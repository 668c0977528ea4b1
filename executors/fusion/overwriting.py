"""Which outputs of a kernel may take the memory of which inputs."""

from __future__ import annotations

from sferic.executors.fusion.form import Load, LoopKernel, Reduce, depths
from sferic.ir.graph import Node


def overwritable(node: Node, kernel: LoopKernel) -> tuple[tuple[int, int], ...]:
    """The (output, argument) pairs such that each element is read only at the point that writes it.

    The write must fall in the last sweep. A renderer then has only to do a point's loads before its stores. A kernel
    that can fail overwrites nothing, since eager raises before it writes.
    """
    if kernel.checks_indices:
        return ()
    depth = depths(kernel)
    sweeps = [depth[step.operand] for step in kernel.steps if isinstance(step, Reduce)]
    axes = {axis for axis, size in enumerate(kernel.sizes) if size != 1}
    filling = [number for number, store in enumerate(kernel.stores) if store.index.axes == axes]
    last = max([*sweeps, *(depth[kernel.stores[number].value] for number in filling)], default=0)
    loads = [step for step in kernel.steps if isinstance(step, Load)]
    pairs = []
    for number in filling:
        store, output = kernel.stores[number], node.outputs[number].tensor
        if depth[store.value] != last:
            continue
        misread = {load.parameter for load in loads if load.index != store.index}
        for parameter in sorted({load.parameter for load in loads} - misread):
            read = node.args[parameter].tensor
            if (read.dtype, read.shape) == (output.dtype, output.shape) and read.has_strides(output.strides):
                pairs.append((number, parameter))
    return tuple(pairs)
