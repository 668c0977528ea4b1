"""What a backward from some values of a recording would pass through, judged before it runs."""

from collections.abc import Hashable, Iterable, Mapping, Sequence

import torch

from sferic.ir import traits
from sferic.ir.graph import Node
from sferic.ir.ops.autograd import begin_checkpoint, end_checkpoint, leaf, with_data
from sferic.ir.ops.backward import send
from sferic.ir.ops.memory import unversioned
from sferic.ir.types import ObjectType
from sferic.ir.values import Value, values_in


class Reach:
    """The nodes and values in the history of `roots`."""

    def __init__(self, nodes: Sequence[Node], roots: Iterable[Value]) -> None:
        self.nodes = nodes
        bases: dict[Value, Value] = {}  # views share a history, which a write to any of them extends
        for node in nodes:
            if node.op not in traits.detaches and node.op != leaf:
                bases.update((view, bases.get(source, source)) for view, source in _views_made_by(node))
        self.values = {bases.get(root, root) for root in roots}
        self.positions: set[int] = set()
        for position in reversed(range(len(nodes))):
            node = nodes[position]
            if any(bases.get(value, value) in self.values for value in (*node.outputs, *_written_by(node))):
                self.positions.add(position)
                sources = (value for value in node.inputs if value.requires_grad or type(value.type) is ObjectType)
                self.values.update(bases.get(value, value) for value in sources)

    def within_backwards(self) -> "Reach":
        """Leave out the nodes that no backward of the recording has passed through."""
        self.positions &= Reach(self.nodes, [node.output for node in self.nodes if node.op == send]).positions
        return self

    def _reached(self) -> Iterable[Node]:
        return map(self.nodes.__getitem__, self.positions)

    def has_sparse_gradient(self) -> bool:
        return any(traits.has_sparse_gradient.holds(node.op, node.args) for node in self._reached())

    def may_give_a_constant(self) -> bool:
        """Whether the data decide if a gradient has a history: for a single term, one of an op's formulas has none."""
        found = (node for node in self._reached() if node.op in traits.formula_follows_data)
        return any(node.args[0].tensor.numel == node.output.tensor.numel for node in found)

    def is_narrowed_by_autocast(self) -> bool:
        """Whether the autocast that is on now would narrow a product in backward, which forward has kept wide."""
        products = (node.outputs[0] for node in self._reached() if node.op in traits.multiplies_matrices)
        kinds = {(product.dtype, product.device.type) for product in products if product.dtype is not torch.float64}
        return any(torch.is_autocast_enabled(at) and torch.get_autocast_dtype(at) is not dtype for dtype, at in kinds)

    def has_reentrant_checkpoint(self) -> bool:
        return any(self.nodes[each.stop].args for each in self._checkpoints())

    def _checkpoints(self) -> list[range]:
        found, open_at = [], []
        for position, node in enumerate(self.nodes):
            if node.op == begin_checkpoint:
                open_at.append(position)
            elif node.op == end_checkpoint:
                found.append(range(open_at.pop(), position))
        return [each for each in found if not self.positions.isdisjoint(each)]

    def sees_later_write(self, storages: Mapping[Value, Hashable]) -> bool:
        """Whether eager's backward would read what was written after forward, where it doesn't raise for that.

        A checkpoint reads all its tensors again, and a write through `.data` advances no version. `storages` has the
        memory of each input.
        """
        checkpoints = {position: each.start for each in self._checkpoints() for position in each}
        roots: dict[Value, Value] = {}
        made_at: dict[Value, int] = {}
        unversioned_views: set[Value] = set()
        saved: dict[Hashable, set[Value]] = {}  # in each storage, the roots
        read_again: set[Hashable] = set()
        for position, node in enumerate(self.nodes):
            for view, source in _views_made_by(node):
                roots[view] = roots.get(source, source)
                if node.op == unversioned or source in unversioned_views:
                    unversioned_views.add(view)
            made_at.update(dict.fromkeys(node.outputs, position))
            for root in (roots.get(value, value) for value in node.inputs) if position in checkpoints else ():
                if made_at.get(root, -1) < checkpoints[position]:
                    read_again.add(storages.get(root, root))
            if node.op == with_data:
                replaced: Value = node.args[1]
                root = roots.get(replaced, replaced)
                if storages.get(root, root) in saved.keys() | read_again:
                    return True
            # Gradients in training don't depend on a norm's running statistics, or on its counter.
            is_statistic = position in checkpoints and (node.op in traits.updates_statistics or _is_count(node))
            for target in [] if is_statistic else _written_by(node):
                root = roots.get(target, target)
                storage = storages.get(root, root)
                is_hidden = target in unversioned_views or node.op in traits.skips_version
                if storage in read_again or any(is_hidden or other != root for other in saved.get(storage, ())):
                    return True
            for root in (roots.get(value, value) for value in _saved_by(node)) if position in self.positions else ():
                saved.setdefault(storages.get(root, root), set()).add(root)
        return False


def _views_made_by(node: Node) -> list[tuple[Value, Value]]:
    pairs = ((output, node.args[at]) for output, at in zip(node.outputs, node.aliases, strict=False) if at is not None)
    return [(output, source) for output, source in pairs if type(source) is Value]


def _is_count(node: Node) -> bool:
    return node.op.packet == "aten.add_" and node.args[0].dtype is torch.int64 and not node.args[0].ndim


def _written_by(node: Node) -> list[Value]:
    return values_in(node.args[at] for at in node.writes)


def _saved_by(node: Node) -> Iterable[Value]:
    if node.saves is not None:
        return filter(None, (saved.value_in(node) for saved in node.saves))
    if node.op == send:  # the history of a gradient saves its seed
        return [value for value in node.inputs if value.is_tensor]
    may_save = not node.aliases and any(output.requires_grad for output in node.outputs)
    return node.inputs + node.outputs if may_save else ()
