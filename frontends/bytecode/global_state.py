"""Torch's global state around one call: what the call reads is guarded, and what it leaves changed is changed again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from attrs import evolve

from sferic.frontends._torch.state import AMBIENT, DEVICE_GETTERS, active_transform, default_devices
from sferic.frontends.recording import Recorder
from sferic.ir import traits
from sferic.ir._torch import ATTENTION, any_autocast, count_dispatch_modes, is_deterministic
from sferic.ir.graph import Graph, Node

Getter: TypeAlias = tuple[Callable[..., Any], tuple[Any, ...]]
_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps", "hpu", "xla", "mtia")
_ANY_GPU = torch.device("cuda")


def unsupported_state() -> str | None:
    """Why no call can be recorded at present, if so."""
    if count_dispatch_modes() > Recorder.is_listening():
        return "a dispatch mode is active"
    if None in default_devices():
        return "a torch function mode is active"
    transform = active_transform()
    return transform and f"{transform} is active"


class GlobalState:
    """The state as one call found it, and the switches that the call has set."""

    def __init__(self) -> None:
        self.at_entry: dict[Getter, Any] = {}  # what each getter must give when a later call begins
        self.switched: dict[Getter, Callable[..., Any]] = {}  # the setter of each switch that the call has set
        self.asked: set[Getter] = set()  # the getters whose answers the call has used
        self.at_entry.update({(getter, args): getter(*args) for getter, args in AMBIENT})
        self.read(is_deterministic, ())  # it makes some ops raise
        self.has_left_device = False  # the call has made another GPU the current one
        # A recording that is open around this one takes its mode off meanwhile, and isn't there on later calls.
        self.at_entry[count_dispatch_modes, ()] = 0
        self.inference = torch.is_inference_mode_enabled()
        self.has_default_device = bool(default_devices()) and self.read(default_devices, ())
        self.autocast: tuple[str, ...] = ()  # the device types for which the caller has autocast on
        if any_autocast():
            self.autocast = tuple(kind for kind in _AUTOCAST_DEVICES if self.read(torch.is_autocast_enabled, (kind,)))
        for kind in self.autocast:
            self.read(torch.get_autocast_dtype, (kind,))
            self.read(torch.is_autocast_cache_enabled, ())

    def read(self, getter: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        value = getter(*args)
        self.asked.add((getter, args))
        self.at_entry.setdefault((getter, args), value)
        return value

    def first_device(self) -> int:
        """The GPU that was current when the call began."""
        self.read(DEVICE_GETTERS[0], ())
        return int(self.at_entry[DEVICE_GETTERS[0], ()])

    def guard_for(self, graph: Graph) -> Graph:
        """Guard the switches that a finished graph depends on, though the call never asked for them."""
        if any(node.op in traits.attends for node in graph.nodes):
            # Not before the op has run: torch settles the order of its kernels the first time that it chooses one.
            for getter in ATTENTION:
                self.read(getter, ())
        values = (*graph.inputs, *(output for node in graph.nodes for output in node.outputs))
        devices = {value.device.type for value in values if value.is_tensor}
        is_unaware = not (self.autocast or self.switched or (any_autocast, ()) in self.asked)
        if is_unaware and devices == {"cpu"} and any(value.is_tensor for value in graph.inputs):
            del self.at_entry[any_autocast, ()]  # the guard on a CPU tensor's dispatch keys sees the CPU's autocast
        if "cuda" not in devices:
            return graph
        self.first_device()
        return evolve(graph, nodes=tuple(map(_on_its_device, graph.nodes)))

    def restore(self) -> None:
        for (getter, args), setter in self.switched.items():
            setter(*args, self.at_entry[getter, args])

    def changes(self) -> list[Getter]:
        """The calls of setters that lead from the state at entry to the present one."""
        now = {key: key[0](*key[1]) for key in self.switched}
        return [(self.switched[key], (*key[1], value)) for key, value in now.items() if value != self.at_entry[key]]


def _on_its_device(node: Node) -> Node:
    """A program doesn't change the current GPU, so "cuda" must say which one it meant."""
    places = [at for at, argument in enumerate(node.args) if type(argument) is torch.device and argument == _ANY_GPU]
    if not places or not node.outputs or not node.outputs[0].is_tensor or node.op.name.partition(".")[0] != "aten":
        return node
    return evolve(node, args=tuple(node.outputs[0].device if at in places else x for at, x in enumerate(node.args)))
