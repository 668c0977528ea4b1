"""Numbering the values that pass between an autograd region's graphs, and making the forward graph give them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from attrs import evolve

from sferic.ir.autograd import placeholder
from sferic.ir.autograd.markers import rebase
from sferic.ir.autograd.pieces import Piece, watched_outputs
from sferic.ir.autograd.saves import Saved, Shared
from sferic.ir.builder import Builder
from sferic.ir.errors import SfericError
from sferic.ir.graph import Graph, Node
from sferic.ir.operators import scalar
from sferic.ir.regions import AutogradRegion, Wiring
from sferic.ir.rewriting import extract
from sferic.ir.sizes import Dim, Size, symbol
from sferic.ir.values import Value
from sferic.transforms.autograd.extraction import BackwardGraphs, Extractor
from sferic.transforms.autograd.joint import Joint
from sferic.transforms.autograd.lowering import Lowered
from sferic.transforms.autograd.rules import gradient_type, private_copy
from sferic.transforms.autograd.tail import WriteBack
from sferic.transforms.autograd.views import exposure
from sferic.transforms.simplification import simplify


class Wirer:
    """The region's graphs are the reference, the replays, the forward, the backwards and the native pieces."""

    def __init__(
        self,
        lowered: Lowered,
        joint: Joint,
        extractor: Extractor,
        backwards: dict[int, BackwardGraphs],
        tensor_of: Callable[[Shared], Value],
        write_backs: dict[Value, WriteBack],
        returned: dict[Value, Value],
    ) -> None:
        self.lowered, self.joint, self.extractor, self.backwards = lowered, joint, extractor, backwards
        self.tensor_of = tensor_of
        self.write_backs = write_backs
        self.forward = extractor.forward([value for each in backwards.values() for value in each.others + each.saved])
        self.returned = returned
        self.watched = watched_outputs(lowered.graph) | returned
        self.natives: list[Graph] = []
        self.outputs: list[Value] = []
        self.made = 0
        self.plain = {value: at for at, value in enumerate(joint.inputs)}
        self.private: dict[tuple[Value, tuple[Dim, ...]], int] = {}
        # A piece replaces its results by tensors with a history, so they share no slot with what is saved.
        self.slots: dict[Value | Size, int] = {value: at for at, value in enumerate(joint.inputs)}
        self.slots.update({value: self._add(self.forward.copies[own]) for value, own in joint.exported.items()})
        self.exported = len(self.outputs)
        for value in joint.binding:
            self._plain(value)

    def wire(self, at: int, piece: Piece) -> Wiring:
        node = self.lowered.graph.nodes[piece.positions[0]]
        if piece.kind == "compiled":
            return self._compiled(at, piece)
        if piece.kind in ("view", "native"):
            return self._native(piece, node)
        saves = [saved for _, saved in self.lowered.origins[piece.positions[0]].saves]
        if any(saved.is_certain and saved.shared and saved.shared.is_written for saved in saves):
            raise SfericError(
                f"can't compile a write to an input that torch's own autograd then saves, at {node.source}"
            )
        wiring = Wiring(piece.kind, 0, self.slots_of(piece.edges), self.slots_of(piece.results))
        wiring = evolve(wiring, is_overwritten=any(saved.is_overwritten for saved in saves))
        if piece.kind == "tape":
            returned = tuple(item for item, result in enumerate(piece.results) if result in self.returned)
            return evolve(wiring, others=(self._plain(node.outputs[-1]),), settings=(returned,))
        _, _, differentiable, values, materialize = node.args
        shared = {saved.item: self._saved_by_user(node, saved) for saved in saves}
        return evolve(
            wiring,
            others=self._made(node.outputs[-1:]),
            shared=tuple(shared.get(item, (None, False, None, None)) for item in range(len(values))),
            settings=(differentiable, materialize),
        )

    def _saved_by_user(self, node: Node, saved: Saved) -> tuple[int, bool, int | None, int | None]:
        inputs, results, _, values, _ = node.args
        value, own = values[saved.item], self.joint.kept[node.outputs[-1], saved.item]
        edge = inputs.index(value) if value.requires_grad and value in inputs else None
        result = results.index(value) if value in results and value not in inputs else None
        if saved.shared is None:
            return self._private(own, gradient_type(value).strides), False, edge, result
        slot = self._slot(self.tensor_of(saved.shared)) if saved.shared.is_itself else self._plain(own)
        return slot, saved.shared.is_itself, edge, result

    def _compiled(self, at: int, piece: Piece) -> Wiring:
        graphs, number = self.backwards[at], list(self.backwards).index(at)
        edges, results = self.slots_of(piece.edges), self.slots_of(piece.results)
        others = self.slots_of([symbol(name) for name in graphs.symbols]) + tuple(map(self._plain, graphs.others))
        saved = tuple(self._private(value, self.extractor.saved_type(value).strides) for value in graphs.saved)
        shared, held = [], []
        for each in graphs.shared:
            tensor = self.tensor_of(each)
            slot = self._slot(tensor)
            if each.is_hooked:  # a result that is saved as such keeps its history
                shared.append((slot, each.is_itself or slot in results))
            else:
                is_counted, is_tracked = self.write_backs.get(tensor, WriteBack())
                is_itself = each.is_itself and not is_tracked and slot not in results
                held.append((slot, is_itself, int(is_counted) if each.is_checked else None))
        unreached = tuple(edge for edge, grad in enumerate(self.joint.backwards[at].gradients) if grad is None)
        target, replay = 2 + len(self.backwards) + number, 1 + number
        return Wiring("compiled", target, edges, results, others, saved, tuple(shared), tuple(held), unreached, replay)

    def _native(self, piece: Piece, node: Node) -> Wiring:
        if node.op == rebase:  # for the pieces after this one, autograd has seen the write already
            self.write_backs[node.args[0]] = WriteBack()
        claimed = evolve(node, executor="torch")
        graph, args = extract("native", [claimed], node.outputs, self.lowered.graph.assumptions)
        self.natives.append(graph)
        target = 1 + 2 * len(self.backwards) + len(self.natives)
        return Wiring(piece.kind, target, self.slots_of(args), self._made(node.outputs))

    def region(self, reference: Graph, pieces: tuple[Wiring, ...], outputs: tuple[int, ...]) -> AutogradRegion:
        backwards = [simplify(each.graph, keep_errors=False) for each in self.backwards.values()]
        forward = self._with_copies(simplify(self.forward.finish(self.outputs)))
        replays = tuple(each.replay for each in self.backwards.values())
        return AutogradRegion(reference, replays, forward, (*backwards, *self.natives), pieces, outputs)

    def _with_copies(self, forward: Graph) -> Graph:
        """Copy each private tensor that has come to lie where users can write. This follows the last simplification."""
        is_exposed = exposure(forward, forward.inputs, forward.outputs[: self.exported])
        outputs = list(forward.outputs)
        wanted: dict[Value, list[tuple[int, tuple[Dim, ...]]]] = {}
        for (_, strides), slot in self.private.items():
            at = slot - len(forward.inputs)
            if is_exposed(outputs[at]):
                wanted.setdefault(outputs[at], []).append((at, strides))

        def copy(values: Sequence[Value]) -> None:
            for value in values:
                builder.stem = f"{value.name}.saved"
                for at, strides in wanted.get(value, ()):
                    outputs[at] = private_copy(value, strides)

        with Builder.like(forward) as builder:
            copy(forward.inputs)
            for node in forward.nodes:
                copy(builder.append(node).outputs)
        return builder.finish(outputs)

    def slots_of(self, values: Sequence[Value | Size | None]) -> tuple[Any, ...]:
        return tuple(None if value is None else self._slot(value) for value in values)

    def _slot(self, value: Value | Size) -> int:
        if isinstance(value, Value):
            value = self.watched.get(value, value)
        if value not in self.slots:
            if isinstance(value, Size):
                stand_in = self.forward.emit(scalar.int, value)
            else:  # only its gradient passes between two pieces
                stand_in = self.forward.emit(placeholder, value.shape, value.dtype, value.device)
            self.slots[value] = self._add(stand_in)
        return self.slots[value]

    def _made(self, values: Sequence[Value]) -> tuple[int, ...]:
        """Slots for what a piece makes by itself. They count back from the end."""
        for value in values:
            self.made += 1
            self.slots[value] = -self.made
        return self.slots_of(values)

    def _plain(self, value: Value) -> int:
        """A slot for a value of the joint graph, as it is."""
        if value not in self.plain:
            self.plain[value] = self._add(self.forward.copies[value])
        return self.plain[value]

    def _private(self, value: Value, strides: tuple[Dim, ...]) -> int:
        """A slot for a value of the joint graph, in memory that users can't reach. A copy has these strides."""
        if (value, strides) not in self.private:
            self.private[value, strides] = self._add(self.forward.copies[value])
        return self.private[value, strides]

    def _add(self, value: Value) -> int:
        self.outputs.append(value)
        return len(self.forward.inputs) + len(self.outputs) - 1
