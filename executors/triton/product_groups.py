"""Wrapping each product of a few rows in a region, together with the primitives before and after it.

Products of one operand, such as a layer's query, key and value, are a *group*. All its regions stand where its first
product stood, so that one launch can run them. A region has:

- a *prologue*, such as a norm, which every block computes again for itself;
- the arithmetic that makes its weights from narrower ones, so that they are widened only in registers;
- an *epilogue*, such as a gate, a rotary embedding or a residual.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator

from attrs import evolve

from sferic.executors.fusion.primitives import VIEWS, name_of, numel_hint, reduced_dims, tensors_of
from sferic.executors.triton.neighbours import MOST_NODES, Neighbours, Nodes, cost, leaves
from sferic.executors.triton.products import FewRowProduct, lower_product, product_of
from sferic.ir.graph import Graph, Node
from sferic.ir.regions import Region
from sferic.ir.storage import estimated_bytes
from sferic.ir.types import size_hint
from sferic.ir.values import Value

# In the planner's units. An H100 has time for about 17 instructions for each bfloat16 that it reads from memory, and a
# block computes the prologue of every row for about four rows of weights.
MOST_PROLOGUE, MOST_WIDENING, MOST_EPILOGUE = 36, 100, 200
MOST_PROLOGUE_INPUTS = 8


def wrap_products(graph: Graph, executor: str, beats_library: Callable[[Node], bool]) -> Graph:
    """`beats_library` is asked about a region with only a product of plain weights. If not, torch gets that."""
    claimed = [at for at, node in enumerate(graph.nodes) if node.executor == executor and product_of(node)]
    if not claimed:
        return graph
    around = Neighbours(graph, executor)
    placed = {at: [node] for at, node in enumerate(graph.nodes)}
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for at in claimed:
        product = _product(graph.nodes[at])
        groups[product.x, around.sections[at]].append(at)
    waiting = sorted(groups.values())
    while waiting:
        first, *others = heapq.heappop(waiting)
        group = _ProductGroup(around, first)
        later = []
        for at in (first, *others):
            if not group.weights(at, widens=True) and not beats_library(group.bare(at)):
                placed[at] = [evolve(graph.nodes[at], executor="torch")]
            elif not group.add(at):
                later.append(at)
        if later:
            heapq.heappush(waiting, later)
        regions, taken = group.wrap()
        placed |= {at: [] for at in taken}
        placed[first] = placed[first] + regions
        if not regions:
            placed |= {at: [evolve(graph.nodes[at], executor="torch")] for at in group.products}
    return evolve(graph, nodes=tuple(node for at in sorted(placed) for node in placed[at]))


def _product(node: Node) -> FewRowProduct:
    product = product_of(node)
    assert product is not None
    return product


class _ProductGroup:
    def __init__(self, around: Neighbours, position: int) -> None:
        self.around, self.position, self.nodes = around, position, around.graph.nodes
        self.products: Nodes = {}

    def bare(self, at: int) -> Node:
        return self.around.region({at: self.nodes[at]}, self.nodes[at].outputs)

    def add(self, at: int) -> bool:
        """Take a product in, if all that it reads is there when the group runs."""
        product = _product(self.nodes[at])
        operands = leaves(self._operands(at, widens=True), product.weight, *product.sides)
        is_ready = self.around.are_ready(operands, self.position)
        if is_ready:
            self.products[at] = self.nodes[at]
        return is_ready

    def weights(self, at: int, widens: bool) -> Nodes:
        """The arithmetic that makes a product's weight from less memory than it would fill, or from one tensor."""
        weight = _product(self.nodes[at]).weight
        tree = widens and self.around.tree(weight, self.position, lambda node: not reduced_dims(node))
        if not tree or not 0 < cost(tree.values()) <= MOST_WIDENING:
            return {}
        read = [value for value in leaves(tree) if value.is_tensor]
        return tree if len(read) == 1 or sum(map(estimated_bytes, read)) < estimated_bytes(weight) else {}

    def _operands(self, at: int, widens: bool) -> Nodes:
        product = _product(self.nodes[at])
        found = self.weights(at, widens) or self.around.views(product.weight, self.position)
        for side in product.sides:
            found |= self.around.cheap_tree(side, self.position)
        return found

    def _inlined(self, widens: bool) -> Nodes:
        return {k: node for at in self.products for k, node in self._operands(at, widens).items()}

    def wrap(self) -> tuple[list[Node], list[int]]:
        """The regions, with as much as fits in them, and the positions of the nodes that they replace."""
        if not self.products:
            return [], []
        x = _product(next(iter(self.products.values()))).x
        prologues = [*self._prologue(x), self.around.views(x, self.position), {}]
        epilogues = [self._epilogue(), ({}, {})]
        weights = [self._inlined(widens) for widens in (True, False)]
        for weight, prologue, (epilogue, sides) in itertools.product([*weights, {}], prologues, epilogues):
            own = self.products | epilogue
            inlined = prologue | weight | sides | own
            if not self.around.are_ready(leaves(inlined), self.position):
                continue
            together = self._outputs(own)
            # Apart, they give more blocks.
            for outputs in ([[value] for each in together for value in each], together):
                regions = [self.around.region(inlined, each) for each in outputs]
                if self._computes_each_once(regions):
                    self._note_stored(prologue, own)
                    return regions, list(own)
        return [], []

    def _note_stored(self, prologue: Nodes, own: Nodes) -> None:
        """A later prologue reads what this one has computed, or else each would repeat all those before it."""
        self.around.stored.update(node.output for node in prologue.values() if name_of(node) not in VIEWS)
        self.around.stored.update(node.output for node in own.values())
        self.around.defined_at.update((node.output, self.position) for node in own.values())

    def _computes_each_once(self, regions: list[Node]) -> bool:
        stages = [lower_product(region.op.graph) for region in regions if isinstance(region.op, Region)]
        results = sum(numel_hint(node.output) for node in self.products.values())
        return all(stages) and sum(stage.results for stage in stages if stage) <= results

    def _prologue(self, x: Value) -> Iterator[Nodes]:
        tree = self.around.tree(x, self.position)
        if tree and len(leaves(tree)) <= MOST_PROLOGUE_INPUTS:
            depth = size_hint(x.shape[-1])
            rows = size_hint(_product(next(iter(self.products.values()))).rows)
            if rows * cost(node for node in tree.values() if numel_hint(node.output) >= depth) <= MOST_PROLOGUE:
                yield tree

    def _epilogue(self) -> tuple[Nodes, Nodes]:
        """The primitives that follow from the products element by element, and those that they need besides."""
        around, found, sides = self.around, dict[int, Node](), dict[int, Node]()
        made = {node.output for node in self.products.values()}
        pending = sorted({at for value in made for at in around.readers[value]})
        while pending and len(found) < MOST_NODES:
            at = heapq.heappop(pending)
            if at in found or not around.is_fusible(at, self.position) or reduced_dims(node := self.nodes[at]):
                continue
            read = sum(numel_hint(value) for value in dict.fromkeys(tensors_of(node)) if value in made)
            others = [value for value in node.inputs if value not in made]
            needed = {k: each for value in others for k, each in around.cheap_tree(value, self.position).items()}
            is_small = numel_hint(node.output) <= read and cost([*found.values(), node]) <= MOST_EPILOGUE
            if is_small and around.are_ready(leaves(needed, *others), self.position):
                found[at] = node
                sides |= needed
                made.add(node.output)
                for reader in around.readers[node.output]:
                    heapq.heappush(pending, reader)
        for at in sorted(found, reverse=True):
            if not self._saves_a_store(at, found, made):
                del found[at]
        return found, sides

    def _saves_a_store(self, at: int, epilogue: Nodes, made: set[Value]) -> bool:
        """Whether a node belongs in the epilogue. The first steps of the next norm, say, would only be stored too."""
        node, readers = epilogue[at], self.around.readers
        if any(reader in epilogue for reader in readers[node.output]):
            return True
        operands = [value for value in node.inputs if value in made]
        if all(any(reader not in epilogue for reader in readers[value]) for value in operands):
            return False
        is_free = name_of(node) in (*VIEWS, "cast") and estimated_bytes(node.output) >= estimated_bytes(operands[0])
        return not is_free

    def _outputs(self, own: Nodes) -> list[list[Value]]:
        """The values that are read from outside. Those of one size that need the same product are listed together."""
        sources: dict[Value, frozenset[int]] = {}
        regions: list[tuple[frozenset[int], list[Value]]] = []
        for at in sorted(own):
            value = own[at].output
            needs = sources[value] = frozenset({at} & self.products.keys()).union(
                *(sources.get(x, ()) for x in own[at].inputs)
            )
            if any(reader not in own for reader in self.around.readers[value]):
                alike = [each for each in regions if each[0] & needs and each[1][0].tensor.numel == value.tensor.numel]
                regions = [each for each in regions if each not in alike]
                regions.append(
                    (needs.union(*(each[0] for each in alike)), [*(x for each in alike for x in each[1]), value])
                )
        return [outputs for _, outputs in regions]
