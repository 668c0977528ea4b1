"""The views that calls on wrapper subclasses take under autograd, which the graph doesn't show as views."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from torch import Tensor

from sferic.frontends.bytecode.interpreter import Interpreter
from sferic.frontends.recording.wrappers import is_wrapper_subclass, parts_of
from sferic.ir._torch import storage_of
from sferic.ir.graph import Node
from sferic.ir.values import Value, values_in


class SharedMemory:
    """What shares memory in one recording. A write that would have to reach both sides ends it."""

    def __init__(self, vm: Interpreter) -> None:
        self.vm = vm
        self.shared: set[int] = set()  # storages
        # Each plain view of a wrapper's memory: as it was computed, as it is with its history, and the real one.
        self.views: list[tuple[Value, Value, weakref.ref[Tensor]]] = []
        vm.finalizers.append(self.close)

    def note_views(self, arguments: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        given = _storages(*arguments)
        for result in results:
            if not any(result is tensor for tensor in arguments):
                self.shared |= given & _storages(result)

    def is_alone(self, wrapper: Tensor) -> bool:
        """Whether a write to the wrapper changes no other tensor's history."""
        return id(wrapper) not in self.vm.outside.paths and self.shared.isdisjoint(_storages(wrapper))

    def note_result(self, arguments: Sequence[Tensor], computed: Tensor, attached: Tensor | None) -> None:
        if attached is None or is_wrapper_subclass(computed) or _storages(*arguments).isdisjoint(_storages(computed)):
            return
        if values := self.vm.recorder.value((computed, attached)):
            self.views.append((values[0], values[1], weakref.ref(attached)))

    def close(self) -> None:
        roots: dict[Value, Value] = {}
        written: dict[Value, list[int]] = {}  # by root, the positions of the writes
        read: dict[Value, int] = {}
        made_at: dict[Value, int] = {}
        nodes: list[Node] = self.vm.recorder.builder.nodes if self.views else []
        for position, node in enumerate(nodes):
            for output, at in zip(node.outputs, node.aliases, strict=False):
                if at is not None and type(source := node.args[at]) is Value:
                    roots[output] = roots.get(source, source)
            made_at.update(dict.fromkeys(node.outputs, position))
            read.update((roots.get(value, value), position) for value in node.inputs)
            for value in values_in(node.args[at] for at in node.writes):
                written.setdefault(roots.get(value, value), []).append(position)
        for computed, attached, real in self.views:
            later = [at for at in written.get(roots.get(computed, computed), ()) if at > made_at[attached]]
            is_stale = bool(later) and (real() is not None or read.get(attached, -1) > later[0])
            if is_stale or attached in written:
                self.vm.recorder.fail("under autograd, it writes to memory that a tensor shares with a subclass")


def _storages(*tensors: Tensor) -> set[int]:
    return {storage_of(part) for tensor in tensors for part in parts_of(tensor) if not is_wrapper_subclass(part)}
