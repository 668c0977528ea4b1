"""The recorder as the interpreter sees it: one that can perform any call into torch."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from sferic.frontends._torch import (
    CONSTANT,
    LEGACY_TENSOR_TYPE,
    OPERATOR_MODULES,
    OPERATOR_TYPES,
    UNOBSERVABLE,
    UNRECORDABLE,
    TensorBase,
    dynamo_bookkeeping,
)
from sferic.frontends.bytecode.intercepts import intercept
from sferic.frontends.bytecode.tensors import attributes, collectives, indexing, literals, metadata, randomness, scalars
from sferic.frontends.bytecode.tensors.rules import (
    Rule,
    give_up,
    natively,
    performs,
    performs_on_numbers,
    performs_on_tensors,
    refused,
    unrecorded,
)
from sferic.frontends.bytecode.tensors.state import GlobalState, looks_like_getter, read_state
from sferic.frontends.recording import Recorder, is_symbolic
from sferic.ir._torch import existing
from sferic.ir.graph import Graph, Node
from sferic.ir.operators import Op

_RULE_MODULES = (collectives, indexing, literals, metadata, randomness, scalars)  # imported for their rules
_BOUND = (types.BuiltinFunctionType, types.MethodWrapperType)
_UNBOUND = (types.MethodDescriptorType, types.WrapperDescriptorType)
_VALUE_TYPES = (torch.device, torch.dtype, torch.finfo, torch.iinfo)

# Most of torch's bindings only choose an overload and call the dispatcher.
_BINDINGS = frozenset(
    id(member)
    for module in OPERATOR_MODULES
    for name in dir(module)
    if type(member := getattr(module, name)) is types.BuiltinFunctionType and not name.startswith("__")
)

performs(torch.Size, *_VALUE_TYPES, *CONSTANT)(natively)
performs(*UNOBSERVABLE)(unrecorded)
performs(
    *existing(torch.autograd.profiler.record_function, "__enter__ __exit__"),
    *existing(torch.cuda, "is_available device_count"),
    *existing(torch.cuda.nvtx, "range_push range_pop range_start range_end mark"),
    *existing(torch.accelerator, "is_available current_accelerator device_count"),
    *existing(torch.backends.mps, "is_available is_built"),
    *existing(torch.xpu, "is_available"),
    *existing(torch, "autocast_increment_nesting autocast_decrement_nesting clear_autocast_cache"),
)(unrecorded)
performs(
    *UNRECORDABLE,
    *existing(TensorBase, "numpy data_ptr const_data_ptr untyped_storage storage_offset is_set_to is_pinned"),
    *existing(TensorBase, "apply_ map_ map2_ as_subclass is_inference record_stream retain_grad"),
    *existing(torch.Tensor, "backward register_hook register_post_accumulate_grad_hook __array__ __repr__"),
    *existing(torch.Tensor, "__deepcopy__ __reduce_ex__ __dlpack__ share_memory_"),
    *existing(torch, "from_numpy frombuffer from_file is_inference"),
    torch.autograd.backward,
    torch.autograd.grad,
)(refused)


class TorchRecorder(Recorder):
    """Adds what the dispatcher doesn't see: metadata, indexing, literals and torch's global state."""

    state: GlobalState

    def __enter__(self) -> Self:
        intercept(*dynamo_bookkeeping())(lambda *_: None)  # here, since Dynamo may be imported at any time
        self.state = GlobalState()
        return super().__enter__()

    @property
    def state_guards(self) -> list[tuple[Callable[..., Any], tuple[Any, ...], Any]]:
        """`function(*args) == expected` must hold when a later call begins."""
        return [(function, args, expected) for (function, args), expected in self.state.at_entry.items()]

    @property
    def state_effects(self) -> list[tuple[Callable[..., Any], tuple[Any, ...]]]:
        """The calls that leave torch's state as this call has."""
        return self.state.changes()

    @property
    def autocast(self) -> tuple[str, ...]:
        """The device types for which the caller has autocast on."""
        return self.state.autocast

    def finish(self, name: str = "graph") -> Graph:
        if torch.is_inference_mode_enabled() != self.state.inference:
            self.fail("the function leaves inference mode changed")
        elif self.writes_inference_input and not self.state.inference:
            self.fail("the function enters inference mode to write to an input")
        elif self.state.has_left_device and any(map(_is_custom, self.builder.nodes)):
            self.fail("the function changes the current GPU, on which a custom op may depend")
        return self.state.bind(super().finish(name))

    def attribute(self, tensor: torch.Tensor, name: str) -> Any:
        """Read an attribute that torch defines in C++. OUTSIDE: it is for the interpreter to read and guard."""
        return attributes.read(self, tensor, name)

    def set_attribute(self, tensor: torch.Tensor, name: str, value: Any) -> Any:
        return attributes.write(self, tensor, name, value)

    def handler(self, function: Any, args: Sequence[Any] = ()) -> Callable[..., Any] | None:
        """What to call in the function's place, with the same arguments. None if it is no business of torch's."""
        kind = type(function)
        bound: tuple[Any, ...] = ()
        if kind is types.MethodType:
            function, bound = function.__func__, (function.__self__,)
        elif kind in _BOUND and isinstance(owner := function.__self__, _OWNERS):
            home = TensorBase if isinstance(owner, torch.Tensor) else type(owner)
            function, bound = getattr(home, function.__name__, function), (owner,)
            if type(function) not in _UNBOUND:
                return None
        entry = performs.get(id(function))
        if entry is None and args and isinstance(args[0], torch.Tensor):
            entry = performs_on_tensors.get(id(function))
        if entry is None and id(function) in performs_on_numbers and any(map(_is_ours, args)):
            entry = performs_on_numbers[id(function)]
        rule = _classify(function, (*bound, *args)) if entry is None else entry[0]
        return None if rule is None else functools.partial(self._perform, rule, function, *bound)

    def _perform(self, rule: Rule, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A binding may read a tensor's type and dispatch nothing, so the tensor must be a guarded input by then.
        # A generator reaches the dispatcher in a new wrapper, which has no path.
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, torch.Tensor) or type(argument) is torch.Generator:
                self.value(argument)
        if self.failure is not None:
            return give_up(self, "", function, *args, **kwargs)
        return rule(self, function, *args, **kwargs)


_OWNERS = (torch.Tensor, torch.Size, torch.Generator, *_VALUE_TYPES)


def _is_custom(node: Node) -> bool:
    return isinstance(node.op, Op) and not node.op.is_own and node.op.namespace != "aten"


def _is_ours(value: object) -> bool:
    return is_symbolic(value) or isinstance(value, torch.Tensor)


def _classify(function: Any, args: Sequence[Any]) -> Rule | None:
    """The rule for a callable that no table names."""
    kind = type(function)
    if kind is types.FunctionType:
        return None
    if id(function) in _BINDINGS or issubclass(kind, OPERATOR_TYPES):
        return natively
    if kind is LEGACY_TENSOR_TYPE:
        return literals.legacy_constructor
    if kind in _UNBOUND:
        home = function.__objclass__
        if home is TensorBase or home is torch.Size or (home in _VALUE_TYPES and function.__name__ != "__enter__"):
            return natively
        return refused if home is torch.Generator or home is torch.device else None
    if kind is types.BuiltinFunctionType and str(function.__module__).partition(".")[0] == "torch":
        if args and hasattr(type(args[0]), "__members__"):
            return natively  # a method of one of torch's enumerations
        return read_state if looks_like_getter(function) else refused
    return None
