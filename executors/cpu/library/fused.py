"""A library op together with the primitives that are fused in front of it and behind it, as block functions."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from attrs import frozen

from sferic.executors.cpu.blocks import BlockSlot, block_index, render_block, suits_blocks
from sferic.executors.cpu.library.sources import BlockFunction
from sferic.executors.cpu.native import Scratch, TranslationUnit
from sferic.executors.cpu.statements import InputSlot, OutputSlot
from sferic.executors.fusion import lower
from sferic.executors.fusion.indices import Axis, Index
from sferic.executors.fusion.loop_ir import KernelParameter, Load, LoopBuilder, LoopKernel, Store
from sferic.executors.fusion.primitives import VIEWS, name_of
from sferic.ir.builder import Builder
from sferic.ir.facts import Condition
from sferic.ir.graph import Node
from sferic.ir.operators import prims
from sferic.ir.ops.promotion import widened
from sferic.ir.ops.terms import cast
from sferic.ir.regions import FusionRegion
from sferic.ir.rewriting import wrap
from sferic.ir.types import TensorType
from sferic.ir.values import Argument, Value

_BYTES = (torch.int8, torch.uint8)
_HOLDS_EXACTLY = {
    torch.float32: (torch.float32, torch.bfloat16, torch.float16, *_BYTES),
    torch.bfloat16: (torch.bfloat16, *_BYTES),
    torch.float16: (torch.float16, *_BYTES),
}


@frozen
class Fused:
    """What a library region holds around `node`.

    `front` computes one operand, and `tail` computes `outputs` from the node's result. Neither that operand nor, if
    there is a tail, the result has memory: a kernel reaches them through `reader` and `epilogue`.
    """

    node: Node
    outputs: tuple[Value, ...]
    front: tuple[Node, ...] = ()
    tail: tuple[Node, ...] = ()
    assumptions: tuple[Condition, ...] = ()
    packed: Value | None = None  # memory in which the kernel may keep its frozen weights, packed, between calls

    @staticmethod
    def alone(node: Node) -> "Fused":
        return Fused(node, node.outputs)

    @property
    def has_tail(self) -> bool:
        return bool(self.tail)

    def suits_epilogue(self) -> bool:
        fusion, slot = self._behind(None)
        return suits_blocks(lower(fusion), slot)

    def epilogue(self, complete: Callable[[Value], Value] | None = None) -> BlockFunction:
        """The function that takes float32 sums, laid out as the node's result, and stores all the outputs.

        `complete` emits the primitives that are still part of the op, such as a bias. Its result is then rounded.
        """
        if not self.tail and complete is None:
            return writer(self.node.output)
        fusion, slot = self._behind(complete)
        return _block_function(lower(fusion), slot, fusion.args, self.outputs)

    @property
    def room(self) -> Value | Scratch:
        """Memory for all the sums: an output that the epilogue can overwrite as it reads them, or else scratch."""
        found = [value for value in self.outputs if value.dtype.itemsize == 4]
        if found and self.tail:
            fusion, slot = self._behind(None)
            kernel = lower(fusion)
            index = block_index(kernel, slot)
            found = [value for value in found if kernel.stores[self.outputs.index(value)].index == index]
        return found[0] if found else Scratch(4 * self.node.output.tensor.numel)

    def reader(self, operand: Value) -> BlockFunction | None:
        """The function that gives an operand's values as float32. None if they are in memory as that."""
        if (stored := self.stored(operand)) is not None:
            return reader(stored)
        nodes = self._computing()
        with Builder() as builder:
            builder.reserve(value for node in self.front for value in (*node.inputs, *node.outputs))
            root = nodes[-1].output
            wide = prims.copy(cast(root, torch.float32), root.strides)
        fusion = wrap(FusionRegion, [*nodes, *builder.nodes], [wide], self.assumptions)
        return _block_function(lower(fusion), OutputSlot(0), fusion.args, ())

    def stored(self, operand: Value) -> Value | None:
        """The tensor whose memory holds an operand's values at the operand's offsets, perhaps in a narrower dtype."""
        if not self.front or operand != self.front[-1].output:
            return operand
        nodes = self._computing()
        if not all(name_of(node) in (*VIEWS, "cast", "copy") for node in nodes):
            return None
        fusion = wrap(FusionRegion, nodes, nodes[-1].outputs, self.assumptions)
        kernel, source = lower(fusion), fusion.args[0]
        is_exact = all(source.dtype in _HOLDS_EXACTLY.get(n.output.dtype, (n.output.dtype,)) for n in nodes)
        is_readable = source.dtype in _HOLDS_EXACTLY[torch.float32]
        is_in_place = block_index(kernel, InputSlot(0)) == kernel.stores[0].index
        return source if is_exact and is_readable and is_in_place else None

    def _computing(self) -> list[Node]:
        """The front without the views at its end, which leave the elements where they are."""
        nodes = list(self.front)
        while nodes[-1].executor == "torch":
            nodes.pop()
        return nodes

    def _behind(self, complete: Callable[[Value], Value] | None) -> tuple[Node, InputSlot]:
        """A fusion that goes from the sums to the outputs, and the position of the sums among its arguments."""
        result = self.node.output
        with Builder() as builder:
            builder.reserve(value for node in (self.node, *self.tail) for value in (*node.inputs, *node.outputs))
            sums = builder.value(TensorType(widened(result.dtype), result.shape, result.strides), "sums")
            rounded = cast(complete(sums) if complete else sums, result.dtype)
            nodes = [*builder.nodes, Node(prims.copy, (rounded, result.strides), (result,)), *self.tail]
        fusion = wrap(FusionRegion, nodes, self.outputs, self.assumptions)
        return fusion, InputSlot(fusion.args.index(sums))


def reader(x: Value) -> BlockFunction | None:
    """The function that widens blocks of a tensor in memory. A float32 one needs none."""
    if x.dtype == torch.float32:
        return None
    return _block_function(_conversion(x.dtype, torch.float32), OutputSlot(0), (x,), ())


def mask_reader(x: Value) -> BlockFunction | None:
    """As `reader`, but for what a mask adds to scores. One of bools gives 0 where it is true, and else -inf."""
    if x.dtype != torch.bool:
        return reader(x)
    return _block_function(_conversion(x.dtype, torch.float32, (0.0, -math.inf)), OutputSlot(0), (x,), ())


def writer(x: Value) -> BlockFunction:
    """The function that rounds blocks to a tensor's dtype, and stores them in it."""
    return _block_function(_conversion(torch.float32, x.dtype), InputSlot(0), (), (x,))


@functools.cache
def _conversion(source: torch.dtype, target: torch.dtype, choices: tuple[float, ...] = ()) -> LoopKernel:
    """A block function never reads the size of its outermost axis, so any will do."""
    steps, index = LoopBuilder({}), Index.of(Axis(0, 2))
    value = steps.add(Load(source, 0, index))
    if choices:
        value = steps.apply("where", [value, *(steps.number(choice, target) for choice in choices)], target)
    store = Store(target, index, steps.cast(value, target))
    return LoopKernel((2,), frozenset(), (KernelParameter(source, is_tensor=True),), tuple(steps), (store,))


def _block_function(
    kernel: LoopKernel, block: BlockSlot, inputs: Sequence[Argument], outputs: Sequence[Value]
) -> BlockFunction:
    rendering = render_block(kernel, block)
    return BlockFunction(TranslationUnit(rendering.source, rendering.flags), rendering.arguments(inputs, outputs))
