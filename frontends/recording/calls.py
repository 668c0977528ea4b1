"""What the recorder finds out about a call of an op: from its overload beforehand, and by observing the real call."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from attrs import frozen
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from sferic.frontends._torch.dispatcher import COMPOSITE, Interceptor, backend_key, has_kernel, positions_of, run_kernel
from sferic.frontends._torch.tensors import saves_number
from sferic.frontends.recording.building import Unrecordable
from sferic.ir import traits
from sferic.ir._torch import base_of, storage_of, version_of
from sferic.ir.inference import call_overload, flatten_results, has_typing_rule, writes_of
from sferic.ir.operators import Op
from sferic.ir.saves import RESULT, SavedTensor
from sferic.ir.types import CPU
from sferic.ir.values import Argument, Value

Arguments = tuple[Argument, ...]

# The parameters by which an op is told to update running statistics, which its schema doesn't call a write.
_STATISTICS = ("running_mean", "running_var")
_UPDATES_WHEN = ("training", "use_input_stats", "train")
_FEW_VALUES = re.compile("dim|axis|path|reduction|mode|layers")  # in the name of an `int` parameter


@frozen
class OverloadInfo:
    """The answers that recording needs from an op's schema and traits, worked out once."""

    overload: Any
    op: Op
    is_aten: bool
    returns_nothing: bool
    writes: tuple[int, ...]
    statistics: tuple[int, ...]  # the positions of running statistics
    updates_when: int | None  # the position of the flag that has them updated
    changes_metadata: bool
    reads_only_types: bool
    sized_by_data: bool  # with some arguments
    sized_by_floats: bool
    float_positions: tuple[int, ...]  # the `float` parameters
    int_positions: tuple[int, ...]  # the `int` parameters that may stay symbolic, which makes the node untyped
    is_composite: bool
    ignores_autocast: bool

    def is_sized_by_data(self, args: Arguments) -> bool:
        return self.sized_by_data and traits.sized_by_data.holds(self.op, args)

    def written(self, args: Arguments) -> tuple[int, ...]:
        """The positions that a call with these arguments writes to."""
        if self.statistics and (self.updates_when is None or args[self.updates_when]):
            return tuple(sorted({*self.writes, *(at for at in self.statistics if args[at] is not None)}))
        return self.writes


@functools.cache
def overload_info(overload: Any) -> OverloadInfo:
    op = Op.of(overload)
    is_aten = op.namespace == "aten"
    names = [parameter.name for parameter in op.schema.parameters]
    updates = op in traits.updates_statistics
    is_view = any(position is not None for position in op.schema.aliases)
    return OverloadInfo(
        overload,
        op,
        is_aten,
        returns_nothing=not op.schema.returns,
        writes=writes_of(op),
        statistics=tuple(at for at, parameter in enumerate(names) if updates and parameter in _STATISTICS),
        updates_when=next((at for at, parameter in enumerate(names) if parameter in _UPDATES_WHEN), None),
        changes_metadata=op in traits.changes_metadata,
        reads_only_types=op in traits.reads_only_types,
        sized_by_data=op in traits.sized_by_data,
        sized_by_floats=op in traits.sized_by_floats,
        float_positions=positions_of(overload, "float"),
        int_positions=() if is_view else _free_ints(op),
        is_composite=has_kernel(overload, COMPOSITE),
        ignores_autocast=is_aten
        and bool(is_view or writes_of(op) or torch.Tag.pointwise in overload.tags or op in traits.ignores_autocast),
    )


def _free_ints(op: Op) -> tuple[int, ...]:
    """Where an op has rules, a variant for each of the few axes or modes is better than doing without them."""
    positions = positions_of(op.overload, "int")
    if not (has_typing_rule(op) or op.schema.is_out):
        return positions
    if writes_of(op) or op in traits.sized_by_data or op in traits.updates_statistics:
        return ()
    return tuple(at for at in positions if not _FEW_VALUES.search(op.schema.parameters[at].name))


def autocast_device(args: Sequence[Any]) -> torch.device | None:
    """The device of the first argument on which autocast is on."""
    for argument in flatten_results(args):
        if isinstance(argument, torch.Tensor):
            kind = argument.device.type
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                return argument.device
    return None


@functools.cache
def was_cast(overload: Any, device: torch.device) -> bool:
    """Whether autocast has dealt with the op before the recorder sees it. It is then off inside the op."""
    return has_kernel(overload, "Autocast" + backend_key(device))


def kernel_that_casts(
    overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any], device: torch.device
) -> str | None:
    """The dispatch key of the kernel to record in the op's place, if autocast acts inside it."""
    info = overload_info(overload)
    if info.ignores_autocast or info.op in traits.communicates:
        return None
    if info.op in traits.autocasts_inside:
        return backend_key(device)
    if not info.is_aten and not info.is_composite:
        raise Unrecordable(f"the custom op {info.op} runs under autocast, and has no autocast rule")
    if not info.is_composite:
        return None
    can_run_twice = info.is_aten and not info.op.schema.random
    return COMPOSITE if not can_run_twice or _reaches_autocast(overload, args, kwargs, device) else None


def _reaches_autocast(overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any], device: torch.device) -> bool:
    """Whether a trial run of a composite op reaches an op that autocast casts."""
    reached = []

    def descend(inner: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if was_cast(inner, device):
            reached.append(inner)
        elif overload_info(inner).is_composite and not overload_info(inner).ignores_autocast:
            with Interceptor(descend):
                return run_kernel(inner, COMPOSITE, args, kwargs)
        return inner(*args, **kwargs)

    with torch.no_grad():  # a trial run must not reach the hooks on saved tensors
        descend(overload, args, kwargs)
    return bool(reached)


# One real call: what it writes, what its results alias, and what autograd saves of it.


class ObservedCall:
    """Create it before the op runs, and query it afterwards. Positions are those of the schema."""

    def __init__(self, info: OverloadInfo, real: Sequence[Any], args: Arguments, tracking: bool) -> None:
        self.info = info
        self.real = real  # the arguments themselves
        self.args = args  # what stands for them in the graph
        self.tracking = tracking  # whether grad mode is on
        self.tensors: list[tuple[int, torch.Tensor]] = []
        for position, argument in enumerate(real):
            if isinstance(argument, torch.Tensor):
                self.tensors.append((position, argument))
            elif type(argument) is list:
                self.tensors += [(position, item) for item in argument if isinstance(item, torch.Tensor)]
        self._positions = {id(tensor): at for at, tensor in reversed(self.tensors)}
        may_resize = info.op.schema.is_out or not info.is_aten
        self._shapes = [tensor.shape for _, tensor in self.tensors] if may_resize else []
        # A custom op may write without saying so.
        is_trusted = info.is_aten or info.writes
        self._versions = [] if is_trusted else [version_of(tensor) for _, tensor in self.tensors]

    def is_argument(self, result: object) -> bool:
        return id(result) in self._positions

    def value_of(self, result: object) -> Value | None:
        """What stands in the graph for a result that is one of the arguments."""
        at = self._positions.get(id(result))
        if at is None:
            return None
        pairs = zip(flatten_results(self.real[at]), flatten_results(self.args[at]), strict=True)
        return next(value for tensor, value in pairs if tensor is result)  # type: ignore[no-any-return]

    def writes(self) -> tuple[int, ...]:
        """The positions of the arguments that the op wrote to."""
        if not self._versions:
            return tuple(at for at in self.info.written(self.args) if self.args[at] is not None)
        pairs = zip(self.tensors, self._versions, strict=True)
        return tuple(sorted({at for (at, tensor), version in pairs if version_of(tensor) != version}))

    def resized(self) -> list[torch.Tensor]:
        return [tensor for (_, tensor), shape in zip(self.tensors, self._shapes, strict=False) if tensor.shape != shape]

    def ignores_a_gradient(self, results: Sequence[Any]) -> bool:
        """Whether autograd has linked the results to some of the arguments that require grad, but not to all."""
        tracked = [tensor for _, tensor in self.tensors if tensor.requires_grad]
        if len(tracked) < 2:
            return False
        wanted = {get_gradient_edge(tensor).node for tensor in tracked}
        pending = [item.grad_fn for item in results if isinstance(item, torch.Tensor) and item.grad_fn is not None]
        seen: set[Any] = set(pending)
        while pending:
            node = pending.pop()
            found = set() if node in wanted else {inner for inner, _ in node.next_functions if inner is not None} - seen
            seen |= found
            pending += found
        return bool(seen) and not wanted <= seen

    def aliases(self, results: Sequence[Any]) -> tuple[int | None, ...]:
        """For each result, the argument whose memory it shares. Empty if none does."""
        owners = {storage_of(tensor): at for at, tensor in reversed(self.tensors)}
        found = tuple(
            self._positions.get(id(item), owners.get(storage_of(item))) if isinstance(item, torch.Tensor) else None
            for item in results
        )
        return found if any(at is not None for at in found) else ()


class _Operand(NamedTuple):
    argument: int  # or RESULT
    item: int
    tensor: Tensor


def observe_saves(op: Op, args: Sequence[Any], values: Arguments, writes: Collection[int]) -> tuple[SavedTensor, ...]:
    """Run an op once more under a saved-tensor hook. It gets the real tensors, since their layouts matter.

    Their `values` in the graph tell which required grad before the op wrote to them.
    """
    arguments: list[_Operand] = []

    def without_history(argument: Any, at: int, item: int = 0) -> Any:
        if type(argument) in (list, tuple):
            return [without_history(each, at, item) for item, each in enumerate(argument)]
        if not isinstance(argument, Tensor):
            return None if isinstance(argument, torch.Generator) else argument
        tracked = argument.requires_grad and (at not in writes or flatten_results(values[at])[item].requires_grad)
        leaf = argument.detach().requires_grad_() if tracked else argument.detach()
        arguments.append(_Operand(at, item, leaf.clone() if at in writes else leaf))
        return arguments[-1].tensor

    args = [without_history(argument, at) for at, argument in enumerate(args)]
    device = next((tensor.device for *_, tensor in arguments if tensor.device.type not in ("cpu", "meta")), None)
    draws = torch.random.fork_rng([device] if device else [], op.schema.random, device_type=(device or CPU).type)
    packed: list[Tensor] = []
    with draws, torch.autograd.graph.saved_tensors_hooks(packed.append, _never_unpacked):
        results = flatten_results(call_overload(op, args))
    outputs = [_Operand(RESULT, item, result) for item, result in enumerate(results) if isinstance(result, Tensor)]
    saves = [_identify(tensor, outputs + arguments) for tensor in packed]
    packed.clear()  # a result's history holds the hook, and so this list
    if not saves and any(saves_number(output.tensor) for output in outputs):
        return (SavedTensor(None),)
    return tuple(dict.fromkeys(saves))


def _never_unpacked(packed: None) -> Tensor:
    raise AssertionError("nothing goes backward through an op that was only run to be observed")


def _identify(saved: Tensor, operands: list[_Operand]) -> SavedTensor:
    for at, item, tensor in operands:
        if tensor is saved or tensor is base_of(saved):
            return SavedTensor(at, item, is_itself=tensor is saved and at != RESULT)
    aliases = (SavedTensor(at, item) for at, item, tensor in operands if storage_of(tensor) == storage_of(saved))
    return next(aliases, SavedTensor(None))
