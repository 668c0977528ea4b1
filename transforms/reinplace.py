"""The `reinplace` pass, which turns pure nodes back into writes.

A node may write its result over an argument whose storage nothing reads afterwards. If that storage is an input's, and
the write-back would copy the result there anyway, that copy is dropped too.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator

import torch
from attrs import evolve

from sferic.ir import traits
from sferic.ir.errors import IRError
from sferic.ir.facts import assuming
from sferic.ir.graph import Effect, Graph, GraphRole, Node, dependencies, producers, users
from sferic.ir.inference import in_place, unwrapped
from sferic.ir.operators import Op
from sferic.ir.ops import memory
from sferic.ir.ops.memory import ViewPath, apply
from sferic.ir.ops.triton_kernels import launch
from sferic.ir.raising import misses
from sferic.ir.regions import BlocksRegion, FusionRegion, LibraryRegion, PatternRegion, Region
from sferic.ir.rewriting import eliminate_dead_code, replace_inputs
from sferic.ir.storage import shared_arguments, storages, written_inputs
from sferic.ir.values import Value
from sferic.transforms.pin import owned_already

__all__ = ["reinplace"]

_COPY = "aten.copy_.default"
_APPLY_OFFSET = 3  # the arguments of `apply` that come before the op's own


def reinplace(graph: Graph, outermost: bool = True) -> Graph:
    """Write in place wherever that changes no result. Only the outermost graph's inputs have guaranteed strides."""
    graph = _without_needless_copies(graph, outermost)
    last_miss = -1
    if outermost and written_inputs(graph):
        graph, last_miss = _misses_first(graph)
    with assuming(graph.assumptions):
        return _Reinplacer(graph, last_miss).run()


def _misses_first(graph: Graph) -> tuple[Graph, int]:
    """Put the nodes that may fail first, so that the rest can write to inputs. Also gives the last one's position."""
    early = set(misses(graph))
    waits = dependencies(graph) if early else []
    for position in range(max(early, default=-1), -1, -1):
        if position in early:
            early |= waits[position]
    order = sorted(range(len(graph.nodes)), key=lambda position: position not in early)
    return evolve(graph, nodes=tuple(graph.nodes[position] for position in order)), len(early) - 1


def _without_needless_copies(graph: Graph, outermost: bool) -> Graph:
    """Weaken each `own` of fresh memory to a `conform`, and drop each `conform` whose argument has its strides."""
    free = owned_already(graph)
    exact = set(graph.inputs if outermost else written_inputs(graph))
    replaced: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        node = replace_inputs(node, replaced)
        if node.op.name == memory.own.name and node.output in free:
            node = evolve(node, op=memory.conform, aliases=(0,))
        if node.op.name == memory.conform.name and node.args[0] in exact and node.args[0].strides == node.args[1]:
            replaced[node.output] = node.args[0]
            continue
        is_kernel = isinstance(node.op, FusionRegion | LibraryRegion)
        if is_kernel or node.op.name in ("prims.copy", memory.own.name, memory.conform.name):
            exact.update(node.outputs)
        nodes.append(node)
    return evolve(graph, nodes=tuple(nodes), outputs=tuple([replaced.get(value, value) for value in graph.outputs]))


class _Reinplacer:
    """Chooses the writes. It tracks storages, each named by its root value, since a write reaches every view."""

    def __init__(self, graph: Graph, last_miss: int) -> None:
        self.graph = graph
        self.last_miss = last_miss
        self.roots = storages(graph)
        self.made_by = producers(graph)
        self.readers = users(graph)
        self.choices = [list(_choices(node)) for node in graph.nodes]
        # An input is written only after the last check, and the last wait for a stream that may still be reading it.
        waits = (Effect.CHECK, Effect.SYNC)
        self.last_check = max((at for at, node in enumerate(graph.nodes) if node.effect in waits), default=-1)
        self.reads: dict[Value, list[int]] = defaultdict(list)  # for each root, the positions that read it
        self.preserved: set[Value] = set()  # roots that are returned, or may be saved for backward
        self.copied_to: dict[Value, set[Value]] = defaultdict(set)  # for each root, the inputs that it is copied into
        self.destination: dict[Value, Value] = {}  # the input that a value, or one computed over it, is copied into
        self.placed_in: dict[Value, Value] = {}  # the input in whose memory a value is computed
        self.keeps_version: set[Value] = set()  # inputs that only a raw kernel may write: torch bumps the version
        self.note_reads()

    def root(self, value: Value) -> Value:
        return self.roots.get(value, value)

    def unwrapped(self, value: Value) -> Value:
        """The value before any `detach` or `conform` that leaves its memory and strides unchanged."""
        while (node := self.made_by.get(value)) and _is_same_tensor(node):
            if node.args[0].strides != value.strides:
                break
            value = node.args[0]
        return value

    def note_reads(self) -> None:
        graph = self.graph
        replaced: set[Value] = set()  # inputs, once they are written back: later nodes read the new contents
        for position, node in enumerate(graph.nodes):
            read = node.inputs
            if node.op.name == _COPY and self.unwrapped(node.args[0]) not in self.made_by:
                target, read = self.unwrapped(node.args[0]), node.inputs[1:]
                self.copied_to[self.root(node.args[1])].add(target)
                self.destination[self.unwrapped(node.args[1])] = target
                replaced.add(target)
                if node.args[0] in self.made_by and self.made_by[node.args[0]].op == memory.unversioned:
                    self.keeps_version.add(target)
            roots = {self.root(value) for value in read} - replaced
            if _may_save(node):
                self.preserved.update(roots, map(self.root, node.outputs))
            if not (node.aliases and isinstance(node.op, Op) and not node.writes and len(node.inputs) == 1):
                for root in roots:
                    self.reads[root].append(position)
        self.preserved.update({self.root(output) for output in graph.outputs} - replaced)
        for node, choices in zip(reversed(graph.nodes), reversed(self.choices), strict=True):
            for output, argument in choices:
                if owner := self.destination.get(node.outputs[output]):
                    self.destination.setdefault(self.unwrapped(node.args[argument]), owner)

    def run(self) -> Graph:
        nodes: list[Node] = []
        overwritten: list[Value] = []  # inputs that raw kernels wrote, whose version counters must still advance
        # Nor does torch count a write that reaches an input through its `.data`.
        hidden = {self.root(node.output) for node in self.graph.nodes if node.op == memory.unversioned}
        replaced: dict[Value, Value] = {}
        for position, node in enumerate(self.graph.nodes):
            target = self.unwrapped(node.args[0]) if node.op.name == _COPY else None
            if target is not None and self.placed_in.get(self.unwrapped(node.args[1])) == target:
                replaced[node.output] = node.args[0]
                if target in hidden or _skips_version(self.made_by[self.unwrapped(node.args[1])]):
                    overwritten.append(target)
            else:
                nodes.append(replace_inputs(self.with_writes(position, node), replaced))
        if overwritten := [value for value in overwritten if value not in self.keeps_version]:
            nodes.append(Node(memory.written, (tuple(overwritten),), (), writes=(0,), executor="torch"))
        outputs = tuple([replaced.get(value, value) for value in self.graph.outputs])
        graph = evolve(self.graph, nodes=tuple(nodes), outputs=outputs)
        return eliminate_dead_code(graph, only=_is_same_tensor)

    def with_writes(self, position: int, node: Node) -> Node:
        """The node, writing each output over an argument where it can."""
        chosen: dict[int, int] = {}  # from an output's position to an argument's
        # The memory of an input comes first, as it saves a copy too.
        for output, argument in sorted(self.choices[position], key=lambda pair: not self.input_of(node.args[pair[1]])):
            is_new = output not in chosen and argument not in chosen.values()
            if is_new and self.can_overwrite(position, node.args[argument], node.outputs[output]):
                chosen[output] = argument
        if not chosen or (node.op.name == apply.name and len(chosen) < len(node.args[1])):
            return node
        for output, argument in chosen.items():
            if (owner := self.input_of(node.args[argument])) and self.destination.get(node.outputs[output]) == owner:
                self.placed_in[node.outputs[output]] = owner
        before = node.aliases or (None,) * len(node.outputs)
        aliases = tuple(chosen.get(at, alias) for at, alias in enumerate(before))
        op = node.op if isinstance(node.op, Region) else _writing_form(node.op)
        assert op is not None
        return evolve(node, op=op, writes=tuple(sorted(chosen.values())), aliases=aliases)

    def input_of(self, value: Value) -> Value | None:
        """The input in whose memory the value lies."""
        root = self.root(value)
        return self.placed_in.get(root) if root in self.made_by else root

    def can_overwrite(self, position: int, target: Value, result: Value) -> bool:
        node, root = self.graph.nodes[position], self.root(target)
        if root in self.preserved or sum(self.root(value) == root for value in node.inputs) > 1:
            return False
        if (target.dtype, target.shape) != (result.dtype, result.shape) or target.dtype.is_complex:
            return False
        if self.reads[root][-1] != position:
            return self.is_put_back(position, target, result)
        if not target.tensor.has_strides(result.strides):
            return False
        if owner := self.input_of(target):
            if owner in self.keeps_version and not _skips_version(node):
                return False
            return self.unwrapped(target) == root and self.may_write_input(position) and self.ends_up_in(result, owner)
        maker = self.made_by[root]
        # In a block of logits the gradient takes their place. Elsewhere the arena reuses a product's memory.
        is_logits = self.graph.role is GraphRole.BLOCK and isinstance(maker.op, LibraryRegion)
        return (is_logits or _has_private_results(maker)) and self.fills(target, root)

    def may_write_input(self, position: int) -> bool:
        """Only a small write may precede an op that may raise, since the program must save what it overwrites."""
        node = self.graph.nodes[position]
        is_partial = node.op in traits.scatters or node.op == apply or not any(v.ndim for v in node.outputs)
        return position > (self.last_check if is_partial else max(self.last_check, self.last_miss))

    def ends_up_in(self, result: Value, owner: Value) -> bool:
        is_private = result not in self.preserved
        return self.destination.get(result) == owner and is_private and self.copied_to[result] <= {owner}

    def fills(self, value: Value, root: Value) -> bool:
        """Whether the value holds each element of its root just once, whatever their layouts turn out to be."""
        while value.tensor.is_dense and value.tensor.numel == root.tensor.numel:
            if value == root:
                return True
            node = self.made_by[value]
            value = shared_arguments(node)[node.outputs.index(value)] or root
        return False

    def is_put_back(self, position: int, target: Value, result: Value) -> bool:
        """Whether `target` is a view, and `result` only goes to an in-place `update` of that same view."""
        at, *others = self.readers[result] or [len(self.graph.nodes)]
        if others or self.reads[self.root(target)][-2:] != [position, at]:
            return False
        node = self.graph.nodes[at]
        if node.op.name != memory.update.name or not self.choices[at] or node.args[1] != result:
            return False
        if self.input_of(target) and position <= self.last_check:
            return False
        is_torch = not isinstance(self.graph.nodes[position].op, Region)
        same_view = is_torch and self.path_between(self.unwrapped(node.args[0]), target) == node.args[2]
        return same_view and self.can_overwrite(at, node.args[0], node.output)

    def path_between(self, root: Value, value: Value) -> ViewPath | None:
        """The views that lead from `root` to `value`, or None if they can't be written as a path."""
        path: ViewPath = ()
        while (value := self.unwrapped(value)) != root:
            node = self.made_by.get(value)
            if node is None or isinstance(node.op, Region) or not node.aliases or node.op.namespace == "memory":
                return None
            try:
                path = memory.paths_of(node)[node.outputs.index(value)] + path
            except IRError:
                return None
            value = node.args[0]
        return path


def _choices(node: Node) -> Iterator[tuple[int, int]]:
    """The (output, argument) pairs that could share memory, if the argument were dead."""
    op = node.op
    if isinstance(op, Region):
        yield from ((pair.output, pair.argument) for pair in op.may_overwrite) if isinstance(op, FusionRegion) else ()
    elif node.executor != "torch" or node.writes or node.aliases:
        return
    elif op.name == apply.name:
        _, writes, kept, *args = node.args
        if all(type(args[at]) is Value for at in writes):
            yield from ((len(kept) + number, _APPLY_OFFSET + at) for number, at in enumerate(writes))
    elif op.name == memory.update.name:
        if memory.is_plain(node.args[2]):
            yield 0, 0
    elif not node.effect and _writing_form(op) and type(node.args[0]) is Value and node.args[0].is_tensor:
        yield 0, 0


def _skips_version(node: Node) -> bool:
    """Whether the node is a raw kernel, ours or the user's, whose writes torch doesn't count."""
    return isinstance(node.op, Region) or unwrapped(node)[0] == launch


def _is_same_tensor(node: Node) -> bool:
    return node.op in traits.detaches or node.op == memory.conform


@functools.cache
def _writing_form(op: Op) -> Op | None:
    """The op that writes the same result into its first argument, and so saves a copy of that."""
    if op.namespace != "aten":
        return {memory.update: memory.update_, apply: memory.apply_}.get(op)
    return in_place(op) if op in traits.scatters or torch.Tag.pointwise in op.overload.tags else None


def _may_save(node: Node) -> bool:
    """Whether the node's tensors may be kept for later: by autograd, inside a region, or by asynchronous work."""
    if isinstance(node.op, Region):
        return not isinstance(node.op, BlocksRegion | FusionRegion | LibraryRegion | PatternRegion)
    if node.op.name.startswith("autograd.") or (node.effect >= Effect.SYNC and node.op.name != apply.name):
        return True
    return any(output.requires_grad for output in node.outputs)


def _has_private_results(node: Node) -> bool:
    """Whether nothing else holds the node's results. A custom kernel may return a buffer that it keeps."""
    if isinstance(node.op, Region):
        return isinstance(node.op, FusionRegion)
    name = node.op.name
    return node.executor == "torch" and name.startswith(("aten.", "prims.", "memory.")) and name != "prims.constant"
