"""The node that says what an op did when it ran."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from attrs import evolve

from sferic.frontends.recording import calls
from sferic.frontends.recording.building import TOO_LATE, Unrecordable
from sferic.frontends.recording.calls import Arguments, ObservedCall, OverloadInfo
from sferic.frontends.recording.numbers import SymbolicFloat, SymbolicInt, concrete, map_numbers
from sferic.frontends.recording.overlaps import guard_overlaps
from sferic.frontends.recording.tracker import ValueTracker
from sferic.frontends.recording.types import require_plain, result_types, specialize_symbols, specialized_types
from sferic.ir.builder import bind
from sferic.ir.definitions import decomposition, effect_rule, gradient, type_rule
from sferic.ir.errors import reraise_interruption
from sferic.ir.graph import Effect, Node, Source
from sferic.ir.inference import call_overload, effect_of, flatten_results, is_untyped, meta_arguments, out_of_place
from sferic.ir.operators import Op, aten, prims
from sferic.ir.raising import may_raise, on_numbers
from sferic.ir.rewriting import substitute_arguments
from sferic.ir.saves import SavedTensor
from sferic.ir.sizes import Size
from sferic.ir.types import NoneType, ScalarType, TensorType, Type
from sferic.ir.values import Literal, Value, argument_key, map_values


class OpTracker(ValueTracker):
    """Turns an observed call into a node: `_observe` comes before the op runs, and `_record` after it.

    `catching` tells whether the user's code would catch an error that was raised now.
    """

    def __init__(
        self, discover: Callable[[Any], None], locate: Callable[[], Source | None], catching: Callable[[], bool]
    ) -> None:
        super().__init__(discover, locate)
        self.catching = catching
        self.writes_inference_input = False
        self._saves_cache: dict[Hashable, tuple[SavedTensor, ...]] = {}

    def _observe(self, info: OverloadInfo, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ObservedCall | None:
        """Note the arguments before the op runs. None if the op needs no node of its own."""
        if info.op.packet == "aten.lift_fresh":
            self._add_literal(args[0])
            return None
        if info.op.packet == "aten.detach_" and not args[0].requires_grad:
            return None
        real = bind(info.op, args, kwargs)
        if self.symbols.has_numbers:
            real = self._specialize_numbers(info, real)
        tracking = torch.is_grad_enabled()
        return ObservedCall(info, real, self.argument(real, detach=not tracking), tracking)

    def _specialize_numbers(self, info: OverloadInfo, real: Arguments, always: bool = False) -> Arguments:
        """The arguments, with plain numbers in the `float` and `int` parameters whose values the op's rules need."""
        op = info.op
        # A user's rules are promised plain floats.
        always |= not info.is_aten and any(table.find(op) for table in (type_rule, decomposition, gradient))

        may_be_idle = effect_rule.find(out_of_place(op) or op) is not None

        def visit(at: int, number: Any) -> Any:
            if type(number) is SymbolicInt:
                is_needed = always and at in info.int_positions
            elif always:
                is_needed = at in info.float_positions or info.sized_by_floats or not info.is_aten
            else:  # at a rate of zero, an op such as dropout draws nothing, and may return its argument
                is_needed = at in info.float_positions and may_be_idle and not number
            return number.specialize() if is_needed else number

        return tuple(map_numbers(argument, functools.partial(visit, at)) for at, argument in enumerate(real))

    def _add_literal(self, tensor: torch.Tensor) -> None:
        """Make a constant of a tensor that torch has just filled from Python data."""
        if self.knows(tensor):
            return
        if not tensor.untyped_storage().resizable():
            raise Unrecordable("a tensor shares the memory of a NumPy array or a buffer")
        literal = Literal.of(tensor)
        (constant,) = self.builder.add(prims.constant, (literal,), [literal.type])
        # Each call gets a copy, which it may write to or return.
        self.bind(tensor, self.builder.add(aten.clone.default, (constant, None), [literal.type])[0])

    def _record(self, info: OverloadInfo, call: ObservedCall, result: Any) -> bool:
        """Record an op that has run. False if no single node describes it, so that its parts must be recorded."""
        if info.reads_only_types:
            specialize_symbols(self.symbols, call.args)
            return True
        if info.changes_metadata:
            self._change_metadata(info, call)
            return True
        results = [] if info.returns_nothing else flatten_results(result)
        real = [self._type_of(item, call.tracking) for item in results]
        if call.resized() and not info.is_aten:
            raise Unrecordable(f"{info.op} resizes an argument")
        if any(self.is_input(tensor) or tensor.requires_grad for tensor in call.resized()):
            raise Unrecordable("an input is resized by `out=`")
        writes, aliases = call.writes(), call.aliases(results)
        if not writes and any(at is not None and type(call.args[at]) is not Value for at in aliases):
            if not info.is_composite:
                raise Unrecordable(f"{info.op} returns a view of a tensor in a list")
            return False
        effect = self._effect(info, call.args)
        # Such an op is differentiated whole, which would give zeros for an argument where eager gives None.
        is_opaque = info.is_composite and not (gradient.find(info.op) or decomposition.find(info.op))
        if is_opaque and call.tracking and not (writes or effect) and call.ignores_a_gradient(results):
            return False
        types = self._result_types(call, info, real, [call.value_of(item) for item in results])
        if info.is_aten and not writes and aliases and all(map(call.is_argument, results)):
            self._guard_same_shapes(results, types)
            args = self.symbols.current_arguments(call.args)
            if is_untyped(Node(info.op, args, ())) or on_numbers(*(args[at] for at in info.float_positions)):
                # No rule says that it always does so, or that it takes any number. The node is only there to check.
                self.builder.add(info.op, call.args, types, effect or Effect.CHECK, aliases=aliases)
            if effect and not results[0].numel():
                self.specialize(results)  # dropout returns its argument only while that is empty
            return True
        if writes and info.is_aten and self.symbols.hints:
            guard_overlaps(self.symbols, call.args, writes)
        self._bind_results(call, results, self._add_node(call, types, effect, writes, aliases))
        return True

    def _result_types(
        self, call: ObservedCall, info: OverloadInfo, real: Sequence[Type], returned: Sequence[Value | None]
    ) -> Sequence[Type]:
        """Where the types can't follow the op's sizes and numbers, those are specialized: slower, but right."""
        types = result_types(self.symbols, info, call.args, real, returned)
        if types is not None:
            return types
        call.real = self._specialize_numbers(call.info, tuple(call.real), always=True)
        call.args = self.argument(call.real, detach=not call.tracking)
        return specialized_types(self.symbols, info, call.args, real)

    def _add_node(
        self,
        call: ObservedCall,
        types: Sequence[Type],
        effect: Effect,
        writes: tuple[int, ...],
        aliases: tuple[int | None, ...],
    ) -> tuple[Value, ...]:
        info, earlier_writes, is_late = call.info, self.input_writes, self.builder.is_irreversible
        outputs = self.builder.add(info.op, call.args, types, effect, writes, aliases)
        tracked = outputs or self.builder.nodes[-1].inputs  # an in-place `_foreach_` op may return nothing
        if info.is_aten and (writes or (outputs and not aliases)) and any(value.requires_grad for value in tracked):
            self.builder.nodes[-1] = evolve(self.builder.nodes[-1], saves=self._saves(call, writes))
        if self.input_writes > earlier_writes:
            self.writes_inference_input |= any(t.is_inference() for at, t in call.tensors if at in writes)
        if is_late:
            self._require_no_miss(self.builder.nodes[-1])
        return outputs

    def _bind_results(self, call: ObservedCall, results: Sequence[Any], outputs: Sequence[Value]) -> None:
        for item, output in zip(results, outputs, strict=True):
            if isinstance(item, torch.Tensor):
                # A tensor that was detached for the op keeps the value that requires grad.
                if call.tracking or not (item.requires_grad and call.is_argument(item)):
                    self.bind(item, output)
            elif item is not None:
                self._expect(output, item)

    def _require_no_miss(self, node: Node) -> None:
        """After an external effect, a call can't be undone and run eagerly, so no later node may miss."""
        assert isinstance(node.op, Op)
        if self.catching() and may_raise(node, self.symbols.facts):
            raise Unrecordable(f"an error of {node.op} would be caught, after an op whose effect can't be undone")
        if node.op.namespace != "aten" and node.outputs and node.effect is not Effect.EXTERNAL:
            try:
                call_overload(node.op, meta_arguments(node.op, substitute_arguments(node.args, self.symbols.hints)))
            except Exception as error:
                reraise_interruption(error)
                raise Unrecordable(f"{TOO_LATE}: no fake kernel gives the sizes of the results of {node.op}") from None

    def _saves(self, call: ObservedCall, writes: tuple[int, ...]) -> tuple[SavedTensor, ...]:
        """What eager's autograd saves for this call. Layers repeat, so each kind of call is observed once."""
        key = call.info.op, argument_key(map_values(call.args, lambda value: value.type))
        if key not in self._saves_cache:
            self._saves_cache[key] = calls.observe_saves(call.info.op, concrete(call.real), call.args, writes)
        return self._saves_cache[key]

    def _guard_same_shapes(self, results: Sequence[torch.Tensor], types: Sequence[Any]) -> None:
        """An op that returned its argument adds no node, so it must do the same at every size that the graph serves."""
        if self.symbols.hints:
            for tensor, kind in zip(results, types, strict=True):
                for old, new in zip(self.argument(tensor).shape, kind.shape, strict=True):
                    self.symbols.specialize(old - new)

    def _effect(self, info: OverloadInfo, args: Arguments) -> Effect:
        if info.is_aten:
            return effect_of(info.op, args)
        # A custom op may draw random numbers or keep state, so no two calls are merged.
        return max(effect_of(info.op, args), Effect.RANDOM)

    def _change_metadata(self, info: OverloadInfo, call: ObservedCall) -> None:
        """`x.unsqueeze_(0)` becomes the view `x.unsqueeze(0)`, and `x` then stands for that view."""
        _, tensor = call.tensors[0]
        if self.is_input(tensor):
            raise Unrecordable(f"{info.op} changes an input's shape, memory or history")
        view = out_of_place(info.op)
        if view is None or not any(at is not None for at in view.schema.aliases):
            raise Unrecordable(f"{info.op} changes a tensor's memory")
        if tensor.requires_grad and not call.tracking:
            raise Unrecordable(f"{info.op} changes a tensor that requires grad, with grad mode off")
        real = self._type_of(tensor, call.tracking)
        types = self._result_types(call, calls.overload_info(view.overload), [real], [None])
        self.bind(tensor, self.builder.add(view, call.args, types, aliases=(0,))[0])

    def _type_of(self, result: Any, tracking: bool) -> Type:
        if isinstance(result, torch.Tensor):
            if not self.knows(result):
                require_plain(result)
            if result.is_neg():
                raise Unrecordable("an op returns a lazily negated view")
            shape, tracked = tuple(result.shape), tracking and result.requires_grad
            return TensorType(result.dtype, shape, result.stride(), result.device, tracked)
        return NoneType() if result is None else self._scalar_type(result)

    def _scalar_type(self, number: Any) -> ScalarType:
        if type(number) is int:
            return ScalarType(int, self.symbols.for_result(self.builder.fresh_symbol("n"), number))
        if type(number) not in (bool, float, complex):
            raise Unrecordable(f"an op returns a {type(number).__name__}")
        return ScalarType(type(number))

    def _expect(self, value: Value, number: Any) -> None:
        """The caller gets a plain number, so later calls must compute the same one."""
        assert isinstance(value.type, ScalarType)
        if type(number) is bool:
            self.builder.check(value, number, f"a condition on tensor data is {number}")
        elif value.type.size is not None:
            self.symbols.specialize(value.type.size)
        else:
            SymbolicFloat(self.symbols, value, number).specialize()

    def _number_in(self, tensor: torch.Tensor, number: Any) -> Any:
        value = self.value(tensor)
        if value is None:
            return number
        kind = self._scalar_type(number)
        (result,) = self.builder.add(aten.item.default, (value,), [kind])
        if isinstance(kind.size, Size):
            return SymbolicInt(self.symbols, kind.size, number)
        if type(number) is float:
            return SymbolicFloat(self.symbols, result, number)
        self._expect(result, number)
        return number
