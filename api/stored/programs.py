"""A linked program as bytes, and the disk cache of those, with which a second process only records."""

from __future__ import annotations

import functools
import logging
import os
import pickle
import sys
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from attrs import fields, frozen

from sferic import pipeline
from sferic.executors.cpu.native.compiler import cpu_description
from sferic.frontends._torch.state import READ_BY_PASSES
from sferic.ir import definitions
from sferic.ir.errors import ignoring, reraise_interruption
from sferic.ir.graph import Graph
from sferic.ir.operators import Op
from sferic.ir.ops.triton_kernels import launch
from sferic.ir.sizes import Size
from sferic.options import Options
from sferic.pipeline import Program
from sferic.registry import Executor
from sferic.runtime import cache
from sferic.stored.fingerprints import OUR_SOURCE, Unstorable, fingerprint
from sferic.stored.packing import collector_paused, pack, pickled, unpack
from sferic.stored.references import Reference, References, resolve
from sferic.stored.surroundings import describe_gpu, gpus_of

_DETAILS = ("stages", "decisions", "kernels")  # the fields of a program that only `explain` and its like read
LARGE_NODES = 256  # a program of more is kept in its stored form, in which its graphs take a tenth of the memory

_log = logging.getLogger("sferic")


@frozen
class StoredProgram:
    """One with no `code` has only the passes' result, and is linked again."""

    details: bytes
    code: bytes | None = None
    references: tuple[Reference, ...] = ()

    @staticmethod
    def of(program: Program, options: Options, has_run: bool = False) -> StoredProgram:
        """Kernels keep handles and addresses once they have run, and a GPU's as soon as they are built."""
        positions = {id(node): at for at, node in enumerate(program.stages["finish"].walk())}
        details = _compressed((program.stages, program.decisions, [positions.get(key) for key in program.kernels]))
        if has_run or gpus_of(program.stages["captured"]):
            return StoredProgram(details)
        references = References({"options": options})
        eager = {each.name: getattr(program, each.name) for each in fields(Program) if each.name not in _DETAILS}
        try:
            code = pack((eager, list(program.kernels.values())), references)
        except Unstorable as error:
            _log.debug("a program will be linked again when it is restored", exc_info=error)
            return StoredProgram(details)
        return StoredProgram(details, code, tuple(references.table))

    def restore(self, options: Options, settings: Sequence[Any], seconds: dict[str, float] | None = None) -> Program:
        """`settings` are those of `pipeline.build`, and `seconds` what its stages took, if this process ran them."""
        start = time.perf_counter()
        if self.code is None:
            stages, decisions, _ = _decompressed(self.details)
            return pipeline.build(stages["captured"], options, *settings, passed=(stages, decisions))  # type: ignore[misc]
        eager, kernels = unpack(self.code, resolve(self.references, {"options": options}))
        eager["seconds"] = seconds or {"load": time.perf_counter() - start}
        return _RestoredProgram(eager, kernels, self.details)


class _RestoredProgram(Program):
    """Its graphs are most of its bytes, so they are read only when someone asks for them."""

    def __init__(self, eager: dict[str, Any], kernels: list[Any], details: bytes) -> None:
        vars(self)["_unread"] = kernels, details
        self._fill(eager)

    def __getattr__(self, name: str) -> Any:
        if name not in _DETAILS:
            raise AttributeError(name)
        kernels, details = self._unread
        stages, decisions, positions = _decompressed(details)
        nodes = list(stages["finish"].walk())
        by_node = {
            id(kernel if at is None else nodes[at]): kernel for at, kernel in zip(positions, kernels, strict=True)
        }
        self._fill({"stages": stages, "decisions": decisions, "kernels": by_node})
        return getattr(self, name)

    def _fill(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)


def _compressed(thing: object) -> bytes:
    return zlib.compress(pickled(thing, {}), 1)


def _decompressed(data: bytes) -> Any:
    with collector_paused():
        return pickle.loads(zlib.decompress(data))


def set_aside(graph: Graph) -> Callable[[], Graph]:
    """A function that gives a graph which may never be needed. A large one is packed, unless it names a user's code."""
    if len(graph.nodes) > LARGE_NODES and not foreign_ops(graph) and not launches_users_kernel(graph):
        with ignoring(Exception):
            return functools.partial(_decompressed, _compressed(graph))
    return lambda: graph


def depends_on_users_code(options: Options, executors: Sequence[Executor] | None = None) -> bool:
    """Whether the passes or the kernels run code that is not Sferic's, and so may differ in another process."""
    if executors is None:  # they are not asked whether they are available, since that takes time
        executors = [each.executor for each in options.executors or () if each.executor]
    tables = [table for table in vars(definitions).values() if isinstance(table, definitions.RuleTable)]
    return (
        bool(options.transforms or options.check)
        or any(not executor.is_built_in or executor.registered for executor in executors)
        or not all(definitions.is_built_in(rule) for table in tables for rule in table.rules.values())
    )


def foreign_ops(graph: Graph) -> list[Op]:
    """The graph's ops that are neither torch's nor Sferic's."""
    ops = {node.op.name: node.op for node in graph.walk() if isinstance(node.op, Op)}
    return [op for op in ops.values() if op.is_custom]


def launches_users_kernel(graph: Graph) -> bool:
    """Such a node names its Triton kernel as only this process does."""
    return any(node.op == launch for node in graph.walk())


@collector_paused()  # most of what the passes make lives until the end, and then dies at once
def build(graph: Graph, options: Options, *settings: Any) -> Program:
    """As `pipeline.build`, but from the cache if this graph has been built before."""
    key = _key(graph, options, settings)
    if key and (data := cache.read("program", key, ".pickle")):
        try:
            restored: Program = pickle.loads(data).restore(options, settings)
            return restored
        except Exception as error:  # its kernels may have been evicted
            reraise_interruption(error)
            _log.debug("the cached program of %s can't be used", graph.name, exc_info=error)
    program = pipeline.build(graph, options, *settings)
    if key and not program.notes:
        try:
            stored = StoredProgram.of(program, options)
            cache.store("program", key, ".pickle", pickle.dumps(stored))
            if stored.code is not None and sum(1 for _ in program.stages["autograd"].walk()) > LARGE_NODES:
                return stored.restore(options, settings, program.seconds)
        except Exception as error:
            reraise_interruption(error)
            _log.debug("the program of %s can't be cached", graph.name, exc_info=error)
    return program


def _key(graph: Graph, options: Options, settings: Sequence[Any]) -> str | None:
    """A digest of all that the program follows from. None if that isn't known, or if the passes are wanted."""
    executors = options.choose_executors()
    if os.environ.get("SFERIC_VERIFY") == "1" or depends_on_users_code(options, executors):
        return None
    if launches_users_kernel(graph):
        return None
    keywords = options.to_keywords() | {"executors": executors}
    torchs = torch.__version__, torch.version.git_version, torch.backends.cpu.get_cpu_capability()
    state = [repr(getter()) for getter in READ_BY_PASSES], torch.get_num_threads()
    as_text: dict[type, Any] = {cls: lambda thing: (str, (repr(thing),)) for cls in (Size, Op, torch.device)}
    try:
        ops = [fingerprint(op.overload) for op in foreign_ops(graph)]
        data = pickled(
            (graph, settings, keywords, ops, torchs, state, [*map(describe_gpu, gpus_of(graph))]),
            as_text,
            is_canonical=True,
        )
    except Exception as error:
        reraise_interruption(error)
        _log.debug("%s has no key in the cache", graph.name, exc_info=error)
        return None
    return cache.key(OUR_SOURCE, sys.version, cpu_description(), data)
