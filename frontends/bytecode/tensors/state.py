"""Torch's global state: what a call reads of it is guarded, and what it leaves changed is replayed."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from attrs import evolve

from sferic.frontends._torch import (
    AMBIENT,
    ATTENTION_ORDER_SETTER,
    COUNT_DISPATCH_MODES,
    DEVICE_GETTERS,
    DEVICE_PROPERTIES,
    DEVICE_SETTERS,
    GRAD_SWITCH,
    HAS_TORCH_FUNCTION,
    SET_EVAL_FRAME,
    TensorBase,
    active_transform,
    default_devices,
)
from sferic.frontends.bytecode.tensors.rules import give_up, performs, refused, unrecorded
from sferic.frontends.recording import Recorder
from sferic.ir._torch import (
    ATTENTION,
    ATTENTION_ORDER_GETTER,
    ATTENTION_SWITCHES,
    any_autocast,
    attention_order,
    existing,
    is_deterministic,
)
from sferic.ir.graph import Graph, Node

if TYPE_CHECKING:
    from sferic.frontends.bytecode.tensors.session import TorchRecorder

Getter: TypeAlias = tuple[Callable[..., Any], tuple[Any, ...]]

_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps", "hpu", "xla", "mtia")
_ATTENTION = "aten.scaled_dot_product_attention"
_ATTENDING = ("attention", "_transformer_encoder_layer")  # in the names of the ops that choose a kernel for it
_ANY_GPU = torch.device("cuda")
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)
_SWITCHES = dict(
    [
        GRAD_SWITCH,
        *ATTENTION_SWITCHES,
        (ATTENTION_ORDER_SETTER, attention_order),
        (torch.set_autocast_enabled, torch.is_autocast_enabled),
        (torch.set_autocast_dtype, torch.get_autocast_dtype),
    ]
)


def unsupported_state() -> str | None:
    """Why no call can be recorded at present, if so."""
    if COUNT_DISPATCH_MODES() > Recorder.is_listening():
        return "a dispatch mode is active"
    if None in default_devices():
        return "a torch function mode is active"
    transform = active_transform()
    return transform and f"{transform} is active"


class GlobalState:
    """The state as one call found it, and the switches that the call has set."""

    def __init__(self) -> None:
        self.at_entry: dict[Getter, Any] = {}
        self.switched: dict[Getter, Callable[..., Any]] = {}
        for getter, args in AMBIENT:
            self.read(getter, args)
        self.read(is_deterministic, ())  # it makes some ops raise
        self.has_left_device = False  # the call has made another GPU the current one
        # A recording that is open around this one takes its mode off meanwhile, and isn't there on later calls.
        self.at_entry[COUNT_DISPATCH_MODES, ()] = 0
        self.inference = torch.is_inference_mode_enabled()
        self.has_default_device = bool(default_devices()) and self.read(default_devices, ())
        self.autocast: tuple[str, ...] = ()
        if any_autocast():
            self.autocast = tuple(kind for kind in _AUTOCAST_DEVICES if self.read(torch.is_autocast_enabled, (kind,)))
        for kind in self.autocast:
            self.read(torch.get_autocast_dtype, (kind,))
            self.read(torch.is_autocast_cache_enabled, ())

    def read(self, getter: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        value = getter(*args)
        self.at_entry.setdefault((getter, args), value)
        return value

    def first_device(self) -> int:
        """The GPU that was current when the call began."""
        self.read(DEVICE_GETTERS[0], ())
        return int(self.at_entry[DEVICE_GETTERS[0], ()])

    def bind(self, graph: Graph) -> Graph:
        """Guard the switches that a finished graph depends on, though the call never asked for them."""
        if any(part in name for name in {node.op.name for node in graph.nodes} for part in _ATTENDING):
            # Not before the op has run: torch settles the order of its kernels the first time that it chooses one.
            for getter in ATTENTION:
                self.read(getter, ())
        values = (*graph.inputs, *(output for node in graph.nodes for output in node.outputs))
        if not any(value.is_tensor and value.device.type == "cuda" for value in values):
            return graph
        self.first_device()
        return evolve(graph, nodes=tuple(map(_on_its_device, graph.nodes)))

    def changes(self) -> list[Getter]:
        now = {key: key[0](*key[1]) for key in self.switched}
        return [(self.switched[key], (*key[1], value)) for key, value in now.items() if value != self.at_entry[key]]


def _on_its_device(node: Node) -> Node:
    """A program doesn't change the current GPU, so "cuda" must say which one it meant."""
    places = [at for at, argument in enumerate(node.args) if type(argument) is torch.device and argument == _ANY_GPU]
    if not places or not node.outputs or not node.outputs[0].is_tensor or node.op.name.partition(".")[0] != "aten":
        return node
    return evolve(node, args=tuple(node.outputs[0].device if at in places else x for at, x in enumerate(node.args)))


def looks_like_getter(function: Any) -> bool:
    return re.match(r"_?(\w+_)?(get|is|has|are|len)[_A-Z]", function.__name__) is not None


@performs(
    torch.get_default_device,
    *existing(torch.cuda, "is_initialized is_current_stream_capturing"),
    *existing(torch.distributed, "is_available is_initialized get_rank get_world_size get_backend"),
)
def read_state(recorder: TorchRecorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    args = recorder.specialize(args)
    if kwargs.keys() == {"group"} and not args:
        args, kwargs = tuple(kwargs.values()), {}
    if kwargs or any(isinstance(argument, torch.Tensor | list | dict) for argument in args):
        return refused(recorder, function, *args, **kwargs)
    if function is torch.is_autocast_enabled and not args:
        args = ("cuda",)
    with recorder.paused():
        value = recorder.state.read(function, args)
    if not isinstance(value, _PLAIN):
        del recorder.state.at_entry[function, args]
        recorder.fail(f"`{function.__name__}` gives an object of torch's that can't be guarded")
    return value


@performs(*_SWITCHES)
def _switch(recorder: TorchRecorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or not args:
        return refused(recorder, function, *args, **kwargs)
    key = (_SWITCHES[function], args[:-1] or (("cuda",) if function is torch.set_autocast_enabled else ()))
    recorder.state.read(*key)
    recorder.state.switched[key] = function
    function(*args)
    # The node wouldn't say which kernels the caller allows, so the chosen one is recorded in its place.
    restricted = any(_SWITCHES.get(setter) in ATTENTION for setter, _ in recorder.state.changes())
    recorder.divided = frozenset([_ATTENTION] if restricted else [])
    return None


@performs(ATTENTION_ORDER_GETTER)
def _attention_order(recorder: TorchRecorder, function: Any, /) -> list[int]:
    return list(recorder.state.read(attention_order, ()))


@performs(
    *DEVICE_GETTERS,
    *existing(torch.cuda, "current_device is_bf16_supported get_device_capability get_device_properties"),
)
def _about_device(recorder: TorchRecorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.cuda.is_available():
        recorder.state.first_device()
    return unrecorded(recorder, function, *recorder.specialize(args), **kwargs)


performs(*DEVICE_PROPERTIES)(unrecorded)


@performs(*DEVICE_SETTERS)
def _set_device(recorder: TorchRecorder, function: Any, index: Any, /) -> Any:
    """Each op of torch's runs on its tensors' GPU, whichever is current, so no node is needed."""
    if not torch.cuda.is_available():
        return refused(recorder, function, index)
    state = recorder.state
    first = state.first_device()
    state.switched[DEVICE_GETTERS[0], ()] = torch.cuda.set_device
    result = function(recorder.specialize(index))
    state.has_left_device |= torch.cuda.current_device() != first
    return result


performs(*existing(torch.inference_mode, "__enter__ __exit__"))(unrecorded)


@performs(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled)
def _autocast_cache(recorder: TorchRecorder, function: Any, /, *enabled: bool) -> bool | None:
    if not enabled:
        return recorder.autocast_cache
    (recorder.autocast_cache,) = enabled
    return None


@performs(*existing(TensorBase, "to type half bfloat16"))
def _cast(recorder: TorchRecorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    recorder.casts_by_name = True
    try:
        return function(*args, **kwargs)
    finally:
        recorder.casts_by_name = False


@performs(*HAS_TORCH_FUNCTION)
def _has_torch_function(recorder: TorchRecorder, function: Any, /, *args: Any) -> bool:
    # The mode that sets a default device only fills in an argument, which it does again for the C++ binding.
    return bool(function(*args)) and not recorder.state.has_default_device


@performs(torch.backends.mha.get_fastpath_enabled)
def _has_fast_path(recorder: TorchRecorder, function: Any, /) -> bool:
    """Under a default device, eager leaves attention's fast path because of `has_torch_function`."""
    return bool(recorder.state.read(function, ())) and not recorder.state.has_default_device


@performs(*SET_EVAL_FRAME)
def _set_eval_frame(recorder: TorchRecorder, function: Any, callback: Any, /) -> Any:
    """`torch.compiler.disable` turns Dynamo off, which changes nothing here."""
    if callback is None or callback is False:
        return function(callback)
    return give_up(recorder, "the function calls one that `torch.compile` has wrapped", function, callback)
