"""Wrapping a graph's pure part, its *core*, in an `AutogradRegion`: its forward and the pieces of its backward."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from attrs import evolve

from sferic.ir.builder import Builder, strongest_effect
from sferic.ir.errors import SfericError
from sferic.ir.facts import assuming, known_at_least
from sferic.ir.graph import Graph, Node, tracks_gradients, users
from sferic.ir.operators import prims, scalar
from sferic.ir.ops.autograd import begin_checkpoint, end_checkpoint, placeholder, rebase, reread
from sferic.ir.ops.losses import MANY_LOGITS
from sferic.ir.ops.memory import consume, own
from sferic.ir.ops.tapes import tape
from sferic.ir.regions import (
    AutogradRegion,
    CompiledPiece,
    CustomPiece,
    CustomSave,
    EagerPiece,
    ExposedSlot,
    HeldSlot,
    TapePiece,
    WriteBackRegion,
)
from sferic.ir.rewriting import eliminate_dead_code, extract, replace_inputs, rewrite
from sferic.ir.saves import ExposedTensor, SavedTensor
from sferic.ir.sizes import Dim, Size, symbol, symbols_of
from sferic.ir.storage import storages
from sferic.ir.values import Value, symbols_in
from sferic.transforms import Claims
from sferic.transforms.autograd.exposure import data_of, exposure_test
from sferic.transforms.autograd.extraction import Extractor
from sferic.transforms.autograd.joint import JointGraph, build_joint
from sferic.transforms.autograd.large_losses import block_joint_logits
from sferic.transforms.autograd.lowering import gradient_type, lower
from sferic.transforms.autograd.partition import partition
from sferic.transforms.autograd.pieces import PieceKind, PiecePlan, divide, gradient_routes, kind_of
from sferic.transforms.autograd.replay import GraphCopier
from sferic.transforms.autograd.routing import InputWrite, input_writes, resolve_routes
from sferic.transforms.simplification import simplify
from sferic.transforms.write_back import split_write_back


def differentiate(graph: Graph, claims: Claims) -> Graph:
    """The graph as one autograd region followed by its write-back, if any of its results requires grad."""
    core, write_back = split_write_back(graph)
    if not any(output.requires_grad for output in core.outputs):
        return _without_checkpoints(_with_untracked_core(graph))
    core, rest = resolve_routes(_returning_sizes(core, write_back), write_back)
    region = _RegionBuilder(core, write_back, rest.outputs, claims).build()
    node = Node(region, graph.inputs, core.outputs, effect=strongest_effect(core.nodes))
    known = symbols_in(graph.inputs + core.outputs)
    assumptions = tuple(fact for fact in graph.assumptions if symbols_of(fact.size) <= known)
    return evolve(graph, nodes=(node, *rest.nodes), outputs=rest.outputs, assumptions=assumptions)


def generic_ops(graph: Graph) -> list[str]:
    """The ops of a differentiated graph that have no rule and no decomposition, so that torch's formula runs."""
    return sorted({node.args[0].name for node in graph.walk() if node.op == tape})


def _with_untracked_core(graph: Graph) -> Graph:
    """A write-back that gives views a history needs grad mode on. The core must record none, so it reads `.data`."""
    if not tracks_gradients(graph) or not graph.nodes or not isinstance(graph.nodes[-1].op, WriteBackRegion):
        return graph
    *core, write_back = graph.nodes
    read = {value for node in core for value in node.inputs}
    with Builder.like(graph) as builder:
        plain = {value: data_of(value) for value in graph.inputs if value.requires_grad and value in read}
        builder.nodes += [*(replace_inputs(node, plain) for node in core), write_back]
    return builder.finish(graph.outputs)


def _without_checkpoints(graph: Graph) -> Graph:
    markers = (begin_checkpoint, end_checkpoint, reread)
    if not any(node.op in markers for node in graph.nodes):
        return graph
    return rewrite(graph, lambda node: node.args[: len(node.outputs)] if node.op in markers else None)


def _returning_sizes(core: Graph, write_back: Graph) -> Graph:
    """Add outputs that bind, outside the region, the sizes which depend on data and are needed there."""
    needed = symbols_in(core.outputs).union(*(node.symbols for node in write_back.nodes)) - symbols_in(core.inputs)
    if not needed:
        return core
    with Builder.like(evolve(core, nodes=core.nodes + write_back.nodes)) as builder:
        builder.nodes += core.nodes
        return builder.finish([*(scalar.int(symbol(name)) for name in sorted(needed)), *core.outputs])


def _consuming_copies(region: AutogradRegion) -> AutogradRegion:
    """Let backward write over a large private copy, such as that of returned logits, in place of making a third tensor.

    Not on a GPU, where the copy may lie in a CUDA graph's memory. Nor beside a tape, which may hold the same memory.
    """
    forward = region.forward
    owned = {node.output for node in forward.nodes if node.op == own and node.output.device.type == "cpu"}
    uses = Counter(slot for piece in region.pieces for slot in piece.slots)
    with assuming(forward.assumptions):
        slots = {
            slot
            for slot, value in enumerate(forward.outputs, len(forward.inputs))
            if value in owned and uses[slot] == 1 and known_at_least(value.tensor.numel, MANY_LOGITS)
            if forward.outputs.count(value) == 1
        }
    if not slots or any(isinstance(piece, TapePiece) for piece in region.pieces):
        return region

    def consuming(piece: CompiledPiece) -> CompiledPiece:
        graph = piece.backward
        inputs = zip(piece.private, graph.inputs[len(piece.non_tensors) :], strict=False)
        return evolve(piece, backward=_consuming(graph, {value for slot, value in inputs if slot in slots}))

    return evolve(region, pieces=tuple(consuming(p) if isinstance(p, CompiledPiece) else p for p in region.pieces))


def _consuming(graph: Graph, inputs: set[Value]) -> Graph:
    """A kernel overwrites only a tensor of its result's shape, so a reshape that all readers share comes first."""
    readers = users(graph)
    with Builder.like(graph) as builder:
        replaced = {}
        for value in filter(inputs.__contains__, graph.inputs):
            nodes = [graph.nodes[at] for at in readers[value] if at < len(graph.nodes)]
            read = nodes[0].output if [node.op for node in nodes] == [prims.reshape] else value
            replaced[read] = consume(value, read.shape)
    builder.nodes += [replace_inputs(node, replaced) for node in graph.nodes]
    return eliminate_dead_code(builder.finish(graph.outputs))


class _RegionBuilder:
    """Differentiates the core, and describes each piece of the result in terms of slots."""

    def __init__(self, core: Graph, write_back: Graph, results: Sequence[Value], claims: Claims) -> None:
        self.core = core
        self.lowered = lower(core, claims)
        graph = self.lowered.graph
        roots, lowered_output = storages(write_back), dict(zip(core.outputs, graph.outputs, strict=True))
        self.output_roots = [lowered_output.get(roots.get(output, output)) for output in write_back.outputs]
        self.results = [lowered_output.get(result) for result in results]  # the caller's, if the core makes them
        self.views = {output for node in graph.nodes if kind_of(node) is PieceKind.VIEW for output in node.outputs}
        self.input_writes = input_writes(write_back)

        plans = divide(graph, self._held_views)
        self.returned = self._saved_and_returned(plans)
        self.plans = [plan for plan in plans if set(self.returned.values()).isdisjoint(plan.results)]
        joint = build_joint(self.lowered, self.plans, claims, self._value_of)
        self.joint = block_joint_logits(joint, claims, self._value_of)
        self.extractor = Extractor(self.joint, partition(self.joint))
        self.extracted = {
            at: self.extractor.piece(piece, f"_{count}" if count else "")
            for count, (at, piece) in enumerate(self.joint.pieces.items())
        }
        saved = [value for each in self.extracted.values() for value in each.non_tensors + each.private]
        self.slots = _Slots(self.joint, self.extractor.forward(saved), gradient_routes(graph) | self.returned)

    def build(self) -> AutogradRegion:
        pieces = tuple(
            evolve(self._piece(at, plan), is_first_order=plan.is_first_order) for at, plan in enumerate(self.plans)
        )
        outputs = self.slots.of(self.lowered.graph.outputs)
        return _consuming_copies(AutogradRegion(self.core, self.slots.finish_forward(), pieces, outputs))

    def _value_of(self, exposed: ExposedTensor) -> Value:
        """An exposed tensor's value in the lowered graph."""
        outputs = self.results if exposed.is_view else self.output_roots
        value = (outputs if exposed.is_output else self.lowered.graph.inputs)[exposed.position]
        assert value is not None, "an exposed output lies in an output of the core"
        return value

    def _held_views(self, position: int) -> list[Value]:
        """The returned views that eager saves for the node at this position."""
        op = self.lowered.checkpoints.get(position) or self.lowered.eager_ops[position]
        return [view for _, each in op.saves if each.exposed and (view := self._value_of(each.exposed)) in self.views]

    def _saves_of(self, plan: PiecePlan) -> list[SavedTensor]:
        return [saved for _, saved in self.lowered.eager_ops[plan.positions[0]].saves]

    def _saved_and_returned(self, plans: Sequence[PiecePlan]) -> dict[Value, Value]:
        """For each result that a tape or a custom piece saves and the function returns, the output that it becomes.

        That piece then makes the output itself, since a second derivative must meet the output's hooks on its way
        through the saved result.
        """
        nodes, found = self.lowered.graph.nodes, {}
        sources = {node.output: node.args[0] for node in nodes if node.op == own and node.output.requires_grad}
        for plan in plans:
            for saved in self._saves_of(plan) if plan.kind in (PieceKind.TAPE, PieceKind.CUSTOM) else ():
                if saved.is_certain and saved.exposed and saved.exposed.is_output and not saved.path:
                    output = self._value_of(saved.exposed)
                    if output in sources and sources[output] in plan.results:
                        found[sources[output]] = output
        return found

    def _piece(self, at: int, plan: PiecePlan) -> CompiledPiece | TapePiece | CustomPiece | EagerPiece:
        node, slots = self.lowered.graph.nodes[plan.positions[0]], self.slots
        if plan.kind is PieceKind.COMPILED:
            return self._compiled_piece(at, plan)
        if plan.kind in (PieceKind.VIEW, PieceKind.LEAF):
            return self._eager_piece(node)
        saves = self._saves_of(plan)
        if any(saved.is_certain and saved.exposed and saved.exposed.is_written for saved in saves):
            raise SfericError(
                f"can't compile a write to an input that torch's own autograd then saves, at {node.source}"
            )
        edges, results = slots.of(plan.edges), slots.of(plan.results)
        is_overwritten = any(saved.is_overwritten for saved in saves)
        if plan.kind is PieceKind.TAPE:
            returned = tuple(item for item, result in enumerate(plan.results) if result in self.returned)
            outputs = {
                value: self._value_of(saved.exposed)
                for value, saved in self.lowered.eager_ops[plan.positions[0]].saves
                if saved.exposed and saved.exposed.is_output and saved.exposed.is_itself
            }
            held = slots.of([outputs.get(value) for value in node.inputs if value.is_tensor]) if outputs else ()
            return TapePiece(edges, results, slots.plain(node.outputs[-1]), returned, is_overwritten, held)
        _, _, differentiable, values, materialize = node.args
        by_item = {saved.item: self._custom_save(node, saved) for saved in saves}
        (context,) = slots.made_by_piece(node.outputs[-1:])
        saved = tuple(map(by_item.get, range(len(values))))
        return CustomPiece(edges, results, context, saved, differentiable, bool(materialize), is_overwritten)

    def _compiled_piece(self, at: int, plan: PiecePlan) -> CompiledPiece:
        extracted, slots = self.extracted[at], self.slots
        edges, results = slots.of(plan.edges), slots.of(plan.results)
        sizes = slots.of([symbol(name) for name in extracted.symbols])
        non_tensors = sizes + tuple(map(slots.plain, extracted.non_tensors))
        private = tuple(slots.private(value, self.extractor.saved_type(value).strides) for value in extracted.private)
        exposed, held = [], []
        for each in extracted.exposed:
            tensor = self._value_of(each)
            slot = slots.slot(tensor)
            if each.is_saveable:  # a result must be saved itself, to keep its history
                exposed.append(ExposedSlot(slot, each.is_itself or slot in results))
            else:
                write = self.input_writes.get(tensor, InputWrite())
                is_itself = each.is_itself and not write.is_tracked and slot not in results
                writes = write.advances_version + each.is_written_anew if each.checks_version else None
                others = [self.core.inputs[at] for at in each.overlaps]
                written = [other for other in others if self.input_writes.get(other, InputWrite()).advances_version]
                held.append(HeldSlot(slot, is_itself, writes, slots.of(written)))
        unreached = tuple(edge for edge, grad in enumerate(self.joint.pieces[at].gradients) if grad is None)
        saved = non_tensors, private, tuple(exposed), tuple(held)
        backward = simplify(extracted.backward, keep_errors=False)
        return CompiledPiece(edges, results, *saved, unreached, backward=backward, replay=extracted.replay)

    def _eager_piece(self, node: Node) -> EagerPiece:
        if node.op == rebase:  # for the pieces after this one, autograd has seen the write already
            self.input_writes[node.args[0]] = InputWrite()
        graph, args = extract("eager", [evolve(node, executor="torch")], node.outputs, self.lowered.graph.assumptions)
        return EagerPiece(self.slots.of(args), self.slots.made_by_piece(node.outputs), graph)

    def _custom_save(self, node: Node, saved: SavedTensor) -> CustomSave:
        inputs, results, _, values, _ = node.args
        value, in_joint = values[saved.item], self.joint.custom_saves[node.outputs[-1], saved.item]
        edge = inputs.index(value) if value.requires_grad and value in inputs else None
        result = results.index(value) if value in results and value not in inputs else None
        if saved.exposed is None:
            return CustomSave(self.slots.private(in_joint, gradient_type(value).strides), False, edge, result)
        is_itself = saved.exposed.is_itself
        slot = self.slots.slot(self._value_of(saved.exposed)) if is_itself else self.slots.plain(in_joint)
        return CustomSave(slot, is_itself, edge, result)


class _Slots:
    """Numbers the values that pass between a region's graphs, and makes the forward graph return them."""

    def __init__(self, joint: JointGraph, forward: GraphCopier, routes: dict[Value, Value]) -> None:
        self.forward = forward
        self.routes = routes  # values that share the slot of an output
        self.outputs: list[Value] = []
        self._negatives = 0
        self._plain = {value: at for at, value in enumerate(joint.forward_inputs)}
        self._private: dict[tuple[Value, tuple[Dim, ...]], int] = {}
        # A piece replaces its results by tensors with a history, so they share no slot with what is saved.
        self._lowered: dict[Value | Size, int] = {value: at for at, value in enumerate(joint.forward_inputs)}
        self._lowered.update({key: self._add(forward.copies[value]) for key, value in joint.returned.items()})
        self._returned = len(self.outputs)
        for value in joint.size_binders:
            self.plain(value)

    def slot(self, value: Value | Size) -> int:
        """The slot of a size, or of a value of the lowered graph."""
        if isinstance(value, Value):
            value = self.routes.get(value, value)
        if value not in self._lowered:
            if isinstance(value, Size):
                stand_in = self.forward.emit(scalar.int, value)
            else:  # only its gradient passes between two pieces
                stand_in = self.forward.emit(placeholder, value.shape, value.dtype, value.device)
            self._lowered[value] = self._add(stand_in)
        return self._lowered[value]

    def of(self, values: Sequence[Value | Size | None]) -> tuple[Any, ...]:
        return tuple(None if value is None else self.slot(value) for value in values)

    def made_by_piece(self, values: Sequence[Value]) -> tuple[int, ...]:
        """New, negative slots for values that forward doesn't make."""
        for value in values:
            self._negatives += 1
            self._lowered[value] = -self._negatives
        return self.of(values)

    def plain(self, value: Value) -> int:
        """The slot of a value of the joint graph, wherever its memory lies."""
        if value not in self._plain:
            self._plain[value] = self._add(self.forward.copies[value])
        return self._plain[value]

    def private(self, value: Value, strides: tuple[Dim, ...]) -> int:
        """The slot of a value of the joint graph, in private memory. A copy, if it needs one, has these strides."""
        if (value, strides) not in self._private:
            self._private[value, strides] = self._add(self.forward.copies[value])
        return self._private[value, strides]

    def finish_forward(self) -> Graph:
        """Copy each private value that turns out to be exposed. Simplification could undo that, so it comes first."""
        forward = simplify(self.forward.finish(self.outputs))
        is_exposed = exposure_test(forward, forward.inputs, forward.outputs[: self._returned])
        outputs = list(forward.outputs)
        wanted: dict[Value, list[tuple[int, tuple[Dim, ...]]]] = {}
        for (_, strides), slot in self._private.items():
            at = slot - len(forward.inputs)
            if is_exposed(outputs[at]):
                wanted.setdefault(outputs[at], []).append((at, strides))

        def copy(values: Sequence[Value]) -> None:
            for value in values:
                builder.stem = f"{value.name}.saved"
                for at, strides in wanted.get(value, ()):
                    outputs[at] = own(value, strides)

        with Builder.like(forward) as builder:
            copy(forward.inputs)
            for node in forward.nodes:
                copy(builder.append(node).outputs)
        return builder.finish(outputs)

    def _add(self, value: Value) -> int:
        self.outputs.append(value)
        return len(self.forward.inputs) + len(self.outputs) - 1
