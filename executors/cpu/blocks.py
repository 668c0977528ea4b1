"""Writing a kernel as a block function, which a library kernel calls on one block of float32 numbers at a time.

The block stands for a part of one of the kernel's tensors, which has no memory of its own. It is an input for an
epilogue, and an output for a reader. `library/blocks.h` says how the function is called.
"""

import functools
import re

from attrs import evolve

from sferic.executors.cpu.operations import bit_form
from sferic.executors.cpu.renderer import RenderedKernel, build_flags
from sferic.executors.cpu.statements import CFunctionBody, CSignature, InputSlot, OutputSlot
from sferic.executors.fusion.indices import Axis, Index, exact_quotient
from sferic.executors.fusion.loop_ir import Elementwise, Load, LoopKernel
from sferic.executors.fusion.primitives import ELEMENTWISE
from sferic.ir.sizes import Dim
from sferic.ir.types import size_hint

BlockSlot = InputSlot | OutputSlot

_SHORTEST_RUN = 8  # elements along the innermost axis; with fewer, most lanes would be idle
_LIGHT = 20  # in a kernel that costs less, testing each vector for the end of the row would show
_ENTRY = "int kernel(const word *a, float *block, i64 stride, i64 start, i64 step, i64 rows, i64 columns)"


def suits_blocks(kernel: LoopKernel, slot: BlockSlot, step: Dim = 1) -> bool:
    """Whether the kernel can go through this tensor in blocks, and then still moves whole vectors.

    The rows of every block will lie a multiple of `step` apart.
    """
    order = None if kernel.reduced or kernel.checks_indices else _memory_order(kernel, slot)
    if order is None:
        return False
    phases = _phases(kernel, slot, order)
    *_, vector = axes = order[:-1] if phases > 1 else order
    if size_hint(kernel.sizes[vector]) < _SHORTEST_RUN or exact_quotient(step, phases) is None:
        return False
    block = block_index(kernel, slot)
    others = (access.index for access in kernel.accesses if access.index != block)
    strides = ((index.stride(vector), len(index.axes) < len(axes)) for index in others)
    return all(stride in (0, 1) or (stride is not None and is_small) for stride, is_small in strides)


def block_index(kernel: LoopKernel, slot: BlockSlot) -> Index | None:
    """Which element of the tensor each point touches, unless it touches several."""
    if isinstance(slot, OutputSlot):
        return kernel.stores[slot.position].index
    indices = {step.index for step in kernel.steps if isinstance(step, Load) and step.parameter == slot.position}
    return indices.pop() if len(indices) == 1 else None


@functools.lru_cache(maxsize=1024)
def render_block(kernel: LoopKernel, slot: BlockSlot) -> RenderedKernel:
    order = _memory_order(kernel, slot)
    assert order is not None, "each element of a block belongs to one point of the kernel"
    phases = _phases(kernel, slot, order)
    phase = order.pop() if phases > 1 else None
    vector = order[-1]
    kernel = _along_one_axis(kernel, slot, vector, phases)
    signature = CSignature(kernel)
    signature.rename(slot, "lanes")
    body = CFunctionBody(kernel, vector, signature, stop="stop")
    if phase is None:
        _write_rows(body, order, 1)
    else:
        body.write(
            "float *const corner = block;", "const i64 origin = start, pitch = step, height = rows, width = columns;"
        )
        with body.block(f"for (i64 i{phase} = 0; i{phase} < {phases}; i{phase}++)", [phase]):
            body.write(f"const i64 skipped = floor_modulo(i{phase} - origin, {phases});", "block = corner + skipped;")
            body.write(f"start = (origin + skipped) / {phases}, step = pitch / {phases};")
            body.write(f"rows = height, columns = pieces(width - skipped, {phases});")
            _write_rows(body, order, phases)

    lines = body.scopes[0].lines
    declarations = signature.declarations(set(re.findall(r"\w+", " ".join(lines))))
    source = "\n  ".join([f'#include "kernels.h"\n\n{_ENTRY} {{', *declarations, *lines, "return 0;"]) + "\n}\n"
    return RenderedKernel(source, tuple(signature.slots), 0, build_flags(kernel, vector, is_quick=True))


def cost(kernel: LoopKernel) -> int:
    """The arithmetic at one point, in simple vector instructions."""
    steps = (step for step in kernel.steps if isinstance(step, Elementwise))
    return sum(1 if bit_form(kernel, step) else ELEMENTWISE[step.op] for step in steps)


def _phases(kernel: LoopKernel, slot: BlockSlot, order: list[int]) -> int:
    """The size of a reader's short innermost axis, as of a byte's nibbles, or else 1. Each phase gets its own pass."""
    size = kernel.sizes[order[-1]]
    is_reader = isinstance(slot, OutputSlot)
    return size if is_reader and isinstance(size, int) and size < _SHORTEST_RUN and len(order) > 1 else 1


def _write_rows(body: CFunctionBody, order: list[int], apart: int) -> None:
    """`start` and `step` are split into digits, one for each axis, so that no row needs a division."""
    *outer, vector = order
    sizes = {axis: body.signature.extent(axis) for axis in reversed(order[1:])}
    for axis, size in sizes.items():
        body.write(f"i64 row{axis} = start % {size}, step{axis} = step % {size};", f"start /= {size}, step /= {size};")
    body.write(f"i64 row{order[0]} = start, step{order[0]} = step;")
    with body.block("for (; rows > 0; rows--, block += stride)", ()):
        body.write(f"i64 first = row{vector}{''.join(f', i{axis} = row{axis}' for axis in outer)};")
        with body.block("for (i64 done = 0; done < columns;)", outer):
            stop = f"least({sizes[vector]}, first + columns - done)" if outer else "first + columns"
            body.write(f"const i64 stop = {stop};", f"float *lanes = block + (done - first) * {apart};")
            _write_points(body)
            body.write("done += stop - first, first = 0;")
            body.write(*(f"if (++i{axis} < {sizes[axis]}) continue; else i{axis} = 0;" for axis in outer[:0:-1]))
            body.write(*(f"i{axis}++;" for axis in outer[:1]))
        for (axis, size), above in zip(sizes.items(), reversed(outer), strict=True):
            body.write(f"if ((row{axis} += step{axis}) >= {size}) row{axis} -= {size}, row{above}++;")
        body.write(f"row{order[0]} += step{order[0]};")


def _write_points(body: CFunctionBody) -> None:
    """All loads come first, since the block may lie in an output's memory."""
    kernel, name = body.kernel, f"i{body.vector}"
    plain = body.block(f"for (i64 {name} = first; {name} < stop; {name} += LANES)", [body.vector])
    with body.peeled_loop("first", "stop") if cost(kernel) < _LIGHT else plain:
        body.compute(store.value for store in kernel.stores)
        for number in range(len(kernel.stores)):
            body.store(number)


def _memory_order(kernel: LoopKernel, slot: BlockSlot) -> list[int] | None:
    """The kernel's axes as they lie in the tensor, outermost first, if its points and that memory match one to one."""
    index = block_index(kernel, slot)
    if index is None or index.offset != 0 or not all(isinstance(atom, Axis) for atom, _ in index.terms):
        return None
    if kernel.sizes == (1,):
        return [0]
    axes = {index.stride(axis): axis for axis in range(len(kernel.sizes))}
    order: list[int] = []
    reach: Dim = 1
    while reach in axes:
        order.insert(0, axes.pop(reach))
        reach *= kernel.sizes[order[0]]
    return order if len(order) == len(kernel.sizes) else None


def _along_one_axis(kernel: LoopKernel, slot: BlockSlot, vector: int, apart: int) -> LoopKernel:
    """The kernel, with the tensor indexed by the vector axis alone. Its pointer follows the other axes."""
    index = Index(((Axis(vector, kernel.sizes[vector]), apart),))
    if isinstance(slot, OutputSlot):
        stores = (
            evolve(store, index=index) if at == slot.position else store for at, store in enumerate(kernel.stores)
        )
        return evolve(kernel, stores=tuple(stores))
    steps = (
        evolve(s, index=index) if isinstance(s, Load) and s.parameter == slot.position else s for s in kernel.steps
    )
    return evolve(kernel, steps=tuple(steps))
