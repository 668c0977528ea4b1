"""The recorder, extended with what torch's dispatcher never sees: the attributes of tensors, and global state."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from attrs import evolve

from sferic.frontends._torch.functorch import is_wrapper
from sferic.frontends.bytecode.global_state import GlobalState
from sferic.frontends.bytecode.rehearsal import Rehearsal, has_history
from sferic.frontends.bytecode.save_policy import SavePolicy
from sferic.frontends.recording import Recorder, concrete
from sferic.frontends.recording.calls import ObservedCall, OverloadInfo
from sferic.frontends.recording.wrappers import is_wrapper_subclass
from sferic.ir.graph import Graph, Node
from sferic.ir.operators import Op
from sferic.ir.ops.memory import unversioned
from sferic.ir.saves import SavedTensor

OUTSIDE: Any = object()  # the attribute belongs to the outside object, not to the tensor's place in the graph

_OF_THE_TYPE = ("dtype", "device", "layout", "ndim", "itemsize", "requires_grad", "names")
_OPS = ("T", "mT", "H", "mH", "real", "imag")
_OF_AUTOGRAD = ("grad", "_grad", "grad_fn", "is_leaf", "retains_grad", "grad_dtype", "_backward_hooks")


class TorchRecorder(Recorder):
    """The recorder of one interpreted call."""

    state: GlobalState
    has_met_native_code = False  # that is why it has failed
    open_blocks = 0  # such as autocast's, which were entered unrecorded, less those that were left
    goes_backward = False  # a backward has begun inside the call
    rehearsal: Rehearsal | None = None
    save_policy: SavePolicy | None = None  # of the selective checkpoint that is running

    def __enter__(self) -> Self:
        self.state = GlobalState()
        return super().__enter__()

    def finish(self, name: str = "graph") -> Graph:
        if torch.is_inference_mode_enabled() != self.state.inference:
            self.fail("the function leaves inference mode changed")
        elif self.writes_inference_input and not self.state.inference:
            self.fail("the function enters inference mode to write to an input")
        elif self.state.has_left_device and any(map(_is_custom, self.builder.nodes)):
            self.fail("the function changes the current GPU, on which a custom op may depend")
        return self.state.guard_for(super().finish(name))

    def _execute(
        self, info: OverloadInfo, call: ObservedCall | None, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        with self._rehearsing(info, call), self.save_policy or nullcontext():
            return super()._execute(info, call, args, kwargs)

    def _saves(self, call: ObservedCall, writes: tuple[int, ...]) -> tuple[SavedTensor, ...]:
        saves = super()._saves(call, writes)
        is_kept = self.save_policy is not None and self.save_policy.keeps
        return tuple(evolve(saved, is_kept=True) for saved in saves) if is_kept else saves

    def _rehearsing(self, info: OverloadInfo, call: ObservedCall | None) -> AbstractContextManager[Any]:
        """Get ready to take an op back, and give the context to run it in."""
        if call is None or self.rehearsal is None:
            return nullcontext()
        if info.op.schema.random or not info.is_aten:
            self.rehearsal.before_draw([*call.real, *(tensor for _, tensor in call.tensors)])
        declared = info.written(call.args)
        # A custom op may write without saying so.
        written = [tensor for at, tensor in call.tensors if at in declared or not (info.is_aten or declared)]
        inputs = [tensor for tensor in written if (v := self.value(tensor)) and v.name in self.builder.origins]
        for tensor in inputs:
            self.rehearsal.before_write(tensor)
        # Nothing could take the write off a history again, and nobody goes backward through a rehearsal.
        extends_history = info.is_aten and inputs and len(inputs) == len(written) and all(map(has_history, inputs))
        return torch.no_grad() if extends_history else nullcontext()

    def has_tensor_ops(self, since: int = 0) -> bool:
        return any(value.is_tensor for node in self.builder.nodes[since:] for value in (*node.outputs, *node.inputs))

    def give_up(self, reason: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """End the recording, and run the function as eager would."""
        self.has_met_native_code |= self.failure is None
        self.fail(reason)
        self.stop()
        return function(*concrete(args), **concrete(kwargs))

    def attribute(self, tensor: torch.Tensor, name: str) -> Any:
        """Read an attribute that torch defines in C++. OUTSIDE: it is for the interpreter to read and guard."""
        if self.value(tensor) is None:
            return getattr(tensor, name)
        if name == "shape":
            return torch.Size(self.shape(tensor))
        if name == "data" and (is_wrapper(tensor) or is_wrapper_subclass(tensor)):
            return tensor.data
        if name == "data":
            with self.paused():
                data = tensor.data  # torch dispatches a `detach`, though writes to this one advance no version
            value = self.value(tensor)
            self.append(unversioned, (value,), [data], aliases=(0,), like=[value])
            return data
        if name == "nbytes":
            return math.prod(self.shape(tensor)) * tensor.itemsize
        if name in _OF_AUTOGRAD and self.is_input(tensor):
            return OUTSIDE
        value = getattr(tensor, name)
        is_known = name in _OF_THE_TYPE or name in _OPS or name.startswith("is_")
        is_known |= name == "grad" and self.knows(value)
        if not is_known and not (name in _OF_AUTOGRAD and (value is None or value is False)):
            self.fail(f"a tensor's `{name}` is read")
        return value

    def set_attribute(self, tensor: torch.Tensor, name: str, value: Any) -> Any:
        if self.value(tensor) is not None:
            if name == "grad" and self.is_input(tensor):
                return OUTSIDE
            if name == "grad" and (value is None or self.goes_backward):  # if it outlives the call, see `Histories`
                return setattr(tensor, name, value)
        return self.give_up(f"a tensor's `{name}` is set", setattr, tensor, name, value)


def _is_custom(node: Node) -> bool:
    return isinstance(node.op, Op) and node.op.is_custom
