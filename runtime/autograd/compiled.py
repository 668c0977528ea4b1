"""A compiled piece of backward, as one node of torch's autograd graph that behaves as the many of eager's would.

Sets of a piece's edges are ints, with one bit for each edge.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from attrs import evolve
from torch import Tensor

from sferic.ir import traits
from sferic.ir._torch import (
    any_autocast,
    has_saved_tensor_hooks,
    history_of,
    retains_graph,
    runs_every_node,
    skip_dynamo_recursively,
    version_of,
    will_run,
    without_autocast,
)
from sferic.ir.errors import ALREADY_FREED
from sferic.ir.graph import Effect, Graph
from sferic.ir.operators import aten
from sferic.ir.ops.autograd import detour, leaf_like, note_saves
from sferic.ir.ops.memory import consume, grafted
from sferic.ir.reference import evaluate
from sferic.ir.regions import CompiledPiece
from sferic.ir.values import Value
from sferic.runtime._torch import (
    is_plain,
    release_saved_tensors,
    unchecked_saved_tensors,
    version_after,
    without_transforms,
)
from sferic.runtime.misses import default_generators, restore_random_state, save_random_state
from sferic.runtime.remaking import seldom_called

_MODIFIED = -1  # a version that no tensor has
_EMPTY = Graph("backward", (), (), ())


def modified_in_place(what: str) -> RuntimeError:
    return RuntimeError(
        f"one of the variables needed for gradient computation has been modified by an inplace operation: {what}"
    )


class CompiledBackward:
    """A compiled piece, ready to run. `run` is the function of its backward graph."""

    def __init__(self, piece: CompiledPiece, run: Callable[[list[Any]], tuple[Any, ...]]) -> None:
        # None of its edges or results is None. Its graphs would only take memory.
        self.piece: Any = evolve(piece, backward=_EMPTY, replay=_EMPTY)
        self.run = run
        self.replay = _Replay(piece.replay, len(piece.edges))
        consumed = {node.args[0] for node in piece.backward.nodes if node.op == consume}
        self.consumed = [at for at, value in enumerate(piece.backward.inputs) if value in consumed]

    def attach(self, slots: list[Any]) -> Any:
        """The piece's results, with this backward as their history."""
        piece = self.piece
        edges = [slots[slot] for slot in piece.edges]
        if not edges:  # the ops read a view that was taken with grad mode off: it requires grad, and passes none on
            return [grafted(slots[slot], leaf_like(slots[slot])) for slot in piece.results]
        aliases = {each.slot: _alias_of(slots[each.slot]) for each in piece.exposed if not each.is_itself}
        return Compiled.apply((self, slots, aliases, [history_of(edge) for edge in edges]), *edges)


class Compiled(torch.autograd.Function):
    """The node of a compiled piece. The forward graph has already run, so `forward` only saves."""

    @staticmethod
    def forward(ctx: Any, given: Any, *edges: Tensor) -> tuple[Tensor, ...]:
        compiled, slots, aliases, histories = given
        piece = compiled.piece
        for slot in piece.results:
            slots[slot] = slots[slot].detach()  # so that it is no view
        results = tuple([slots[slot] for slot in piece.results])
        exposed = [slots[each.slot] if each.is_itself else aliases[each.slot] for each in piece.exposed]
        ctx.save_for_backward(*[slots[slot] for slot in piece.private], *exposed)
        ctx.set_materialize_grads(False)
        ctx.state, ctx.replay = _SavedState(compiled, slots, exposed, histories), compiled.replay
        if len(results) > 1:
            ctx.types = [_type_of(result) for result in results]
        return results

    @staticmethod
    @skip_dynamo_recursively
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        given = [grad for grad in grads if grad is not None]
        state = ctx.state
        if state is None:
            if ctx.replay.meets_saving_op(grads, _wanted_edges(ctx, ctx.replay)):
                raise RuntimeError(ALREADY_FREED)
            return (None,) * len(ctx.needs_input_grad)
        compiled, inputs = state.compiled, state.unpack(ctx)
        if not given:  # eager's ops check and free what they have saved even so
            return (None,) * len(ctx.needs_input_grad)
        replay, is_partial = compiled.replay, len(given) < len(grads)
        needs_eager_formulas = (
            torch.is_grad_enabled()
            or not all(map(is_plain, given))
            or (torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled())
            or (any_autocast() and replay.autocast_matters())
            or (is_partial and not replay.reaches_every_op(tuple([grad is not None for grad in grads])))
            or any(_type_of(inputs[at]) != kind for at, kind in state.expected_types)
        )
        if needs_eager_formulas:
            return None, *replay.vjp(inputs + state.histories, grads, _wanted_edges(ctx, replay))
        for at in compiled.consumed if ctx.state or state.has_hooks else ():  # someone may read these again
            inputs[at] = inputs[at].clone()
        del state
        release_saved_tensors(ctx)  # `inputs` alone holds them, so the graph can free each after its last use
        inputs += grads
        for at, (shape, dtype, device) in enumerate(ctx.types, start=-len(grads)) if is_partial else ():
            if inputs[at] is None:
                inputs[at] = torch.zeros(shape, dtype=dtype, device=device)
        if any_autocast():
            with without_autocast():
                found = list(compiled.run(inputs))
        else:
            found = list(compiled.run(inputs))
        for at in compiled.piece.unreached:
            found.insert(at, None)
        return None, *found


class _SavedState:
    """What one call keeps for a piece, besides torch's saved tensors. Positions are those of the backward's inputs."""

    __slots__ = (
        "compiled", "expected_types", "freed_edges", "has_hooks", "held", "histories", "kept", "non_tensors", "versions"
    )  # fmt: skip

    def __init__(
        self, compiled: CompiledBackward, slots: list[Any], exposed: list[Tensor], histories: list[Tensor]
    ) -> None:
        piece = compiled.piece
        self.compiled = compiled
        self.histories = histories  # of the edges
        self.non_tensors = [slots[slot] for slot in piece.non_tensors]
        self.held: list[Tensor] = []
        self.has_hooks = has_saved_tensor_hooks()  # then eager checks no version
        self.kept: Sequence[Tensor] | None = None  # the saved tensors, once torch has let go of them
        self.freed_edges = 0  # eager would have freed what the ops that lead to these have saved
        first = len(piece.non_tensors) + len(piece.private)
        self.versions = {at: version_of(tensor) for at, tensor in enumerate(exposed, start=first)}
        # Kernels trust sizes and dtypes, which `tensor.data = other` can change.
        self.expected_types = [
            (first + at, _type_of(exposed[at])) for at, each in enumerate(piece.exposed) if each.is_itself
        ]
        for at, each in enumerate(piece.held, start=first + len(exposed)):
            tensor = slots[each.slot]
            self.held.append(tensor if each.is_itself else tensor.detach())
            self.expected_types.append((at, _type_of(tensor)))
            if each.writes is not None and not self.has_hooks:
                others = [slots[slot] for slot in each.overlaps]
                self.versions[at] = (version_after(tensor, others) if others else version_of(tensor)) + each.writes

    def unpack(self, ctx: Any) -> list[Any]:
        """The backward's inputs. This raises and frees only for the ops that eager would run in this backward."""
        piece, replay, tensors, torch_checked = self.compiled.piece, self.compiled.replay, self.kept, False
        if tensors is None:
            try:
                tensors, torch_checked = ctx.saved_tensors if piece.private or piece.exposed else (), True
            except RuntimeError as error:
                if runs_every_node() or "modified by an inplace operation" not in str(error):
                    raise
                tensors = unchecked_saved_tensors(ctx)
        inputs = [*self.non_tensors, *tensors, *self.held]
        modified = set()
        if self.held or not torch_checked:
            first = len(inputs) - len(self.held) if torch_checked else 0
            modified = {at for at, old in self.versions.items() if at >= first and version_of(inputs[at]) != old}
        if modified or self.freed_edges or (replay.overwrites and not self.has_hooks):
            self._require_intact(_wanted_edges(ctx, replay), modified)
        if replay.saves and not retains_graph():
            self._free(ctx, tensors, inputs, modified)
        return inputs

    def _require_intact(self, wanted: int, modified: set[int]) -> None:
        for op in reversed(self.compiled.replay.saving_ops):
            if not op.edges & wanted:
                continue
            if op.edges & self.freed_edges:
                raise RuntimeError(ALREADY_FREED)
            if op.overwritten and not self.has_hooks:
                raise modified_in_place(op.overwritten)
            for at in modified.intersection(op.exposed):
                raise modified_in_place(op.exposed[at])

    def _free(self, ctx: Any, tensors: Sequence[Tensor], inputs: list[Any], modified: set[int]) -> None:
        """Drop this state, unless a later backward for other edges would still work in eager."""
        replay = self.compiled.replay
        if not runs_every_node() and replay.is_separable:
            self.freed_edges |= _wanted_edges(ctx, replay)
            if any(not op.edges & self.freed_edges for op in replay.saving_ops):
                # A result's history is this node, which must not hold itself.
                self.kept = [tensor.detach() if tensor.grad_fn is ctx else tensor for tensor in tensors]
                self.versions = {at: _MODIFIED if at in modified else version_of(inputs[at]) for at in self.versions}
                return
        ctx.state = None


def _alias_of(tensor: Tensor) -> Tensor:
    """A weight's alias is a view, so that saved-tensor hooks can tell by its base that it is a weight, as in eager."""
    return tensor.view_as(tensor) if type(tensor) is torch.nn.Parameter else tensor.detach()


def _wanted_edges(ctx: Any, replay: _Replay) -> int:
    if runs_every_node():
        return replay.all_edges
    return sum(will_run(node) << bit for bit, (node, _) in enumerate(ctx.next_functions) if node is not None)


def _type_of(tensor: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return tensor.shape, tensor.dtype, tensor.device


class _SavingOp(NamedTuple):
    """An op of the piece that saves tensors in eager."""

    edges: int  # those that its gradient reaches. Eager runs the op if any of them is asked for
    exposed: dict[int, str]  # the names of the inputs that it checks for writes, by position
    overwritten: str | None  # what to blame, if the function itself has written to one of its tensors


class _Replay:
    """A piece's replay graph, which runs eager's own formulas and tells what eager's ops would do."""

    def __init__(self, graph: Graph, edge_count: int) -> None:
        self._graph: Callable[[], Graph] = seldom_called(lambda: graph)
        self.edge_count = edge_count
        self.all_edges = (1 << edge_count) - 1
        notes = [node for node in graph.nodes if node.op == note_saves]
        self.saves = bool(notes)
        self.overwrites = any(node.args[2] for node in notes)
        self._reaches_every_op: dict[tuple[bool, ...], bool] = {}

    @property
    def graph(self) -> Graph:
        return self._graph()

    @functools.cached_property
    def saving_ops(self) -> list[_SavingOp]:
        reach = {edge: 1 << bit for bit, edge in enumerate(self.graph.inputs[-self.edge_count :])}
        position = {value: at for at, value in enumerate(self.graph.inputs)}
        ops = []
        for node in self.graph.nodes:
            edges = 0
            for value in node.inputs:
                edges |= reach.get(value, 0)
            reach.update((output, edges) for output in node.outputs if output.requires_grad)
            if node.op == note_saves:
                results, exposed, is_overwritten = node.args
                blame = f"a tensor that was saved for {results[0].name} at {node.source}" if is_overwritten else None
                ops.append(_SavingOp(edges, {position[value]: value.name for value in exposed}, blame))
        return ops

    def meets_saving_op(self, grads: Sequence[Tensor | None], wanted: int) -> bool:
        """Whether eager would run an op that has saved a tensor. To fill a result's `.grad`, it runs only the last."""
        if wanted:
            return True
        ends = {result for result, grad in zip(self.graph.outputs, grads, strict=False) if grad is not None}
        for node in reversed(self.graph.nodes):
            if node.op == note_saves and not ends.isdisjoint(node.args[0]):
                return True
            if node.op == aten.alias.default and node.output in ends:
                ends.add(node.args[0])
        return False

    @functools.cached_property
    def is_separable(self) -> bool:
        """Whether a backward for some edges can leave intact all that other edges need."""
        return all(op.edges != self.all_edges for op in self.saving_ops)

    @functools.cached_property
    def _products(self) -> set[tuple[str, torch.dtype]]:
        nodes = [node for node in self.graph.walk() if node.op in traits.multiplies_matrices]
        return {(node.output.device.type, node.output.dtype) for node in nodes if node.output.requires_grad}

    def autocast_matters(self) -> bool:
        """Whether the autocast around backward would narrow one of its matrix products."""
        return any(
            torch.is_autocast_enabled(device) and dtype not in (torch.float64, torch.get_autocast_dtype(device))
            for device, dtype in self._products
        )

    def reaches_every_op(self, given: tuple[bool, ...]) -> bool:
        """Whether the gradients of the `given` results reach every op. If so, zeros can stand for the others."""
        if given not in self._reaches_every_op:
            reached = {result for result, is_given in zip(self.graph.outputs, given, strict=False) if is_given}
            missed = False
            for node in reversed(self.graph.nodes):
                if not reached.isdisjoint(node.outputs):
                    reached.update(node.inputs[:1] if node.op == detour else node.inputs)
                else:
                    missed |= any(output.requires_grad for output in node.outputs)
            self._reaches_every_op[given] = not missed
        return self._reaches_every_op[given]

    def vjp(self, inputs: Sequence[Any], grads: Sequence[Tensor | None], wanted: int) -> list[Tensor | None]:
        """The gradients at the `wanted` edges, computed under the caller's modes as eager's would be."""
        outputs = self._rebuild(inputs)
        seeds = [
            (result, grad)
            for result, grad in zip(outputs, grads, strict=False)
            if grad is not None and result.requires_grad
        ]
        edges = {bit: edge for bit, edge in enumerate(outputs[len(grads) :]) if wanted >> bit & 1}
        found: dict[int, Tensor | None] = {}
        if edges and seeds:
            results, given = [result for result, _ in seeds], [grad for _, grad in seeds]
            options = {"create_graph": torch.is_grad_enabled(), "allow_unused": True}
            found.update(zip(edges, torch.autograd.grad(results, list(edges.values()), given, **options), strict=True))
        return [found.get(bit) for bit in range(self.edge_count)]

    def _rebuild(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """Run the graph, outside the caller's modes and without disturbing the random state."""
        with ExitStack() as modes:
            for mode in (without_transforms(), without_autocast(), torch.enable_grad()):
                modes.enter_context(mode)
            if has_saved_tensor_hooks():  # one that copied a result would do so before it is restored
                modes.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach))
            modes.callback(restore_random_state, save_random_state(self._generators))
            return evaluate(self.graph, *modes.enter_context(_requiring_grad_as(self.graph.inputs, inputs)))

    @functools.cached_property
    def _generators(self) -> list[torch.Generator]:
        random = [node for node in self.graph.nodes if node.effect is Effect.RANDOM]
        devices = [value.device for node in random for value in node.outputs if value.is_tensor]
        return default_generators(devices) if random else []


@contextmanager
def _requiring_grad_as(values: Sequence[Value], inputs: Sequence[Any]) -> Iterator[list[Any]]:
    """The inputs with forward's `requires_grad` flags, since weights may have been frozen or unfrozen meanwhile."""
    inputs, flipped = list(inputs), []
    for at, (value, tensor) in enumerate(zip(values, inputs, strict=True)):
        if value.is_tensor and tensor.requires_grad != value.requires_grad:
            if tensor.is_leaf:
                flipped.append(tensor.requires_grad_(value.requires_grad))
            else:
                inputs[at] = tensor.detach()
    try:
        yield inputs
    finally:
        for tensor in flipped:
            tensor.requires_grad_(not tensor.requires_grad)
