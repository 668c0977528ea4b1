"""One variant as bytes, and the way back: its references are followed in the first call that may fit it."""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Iterator
from typing import Any

import torch
from attrs import evolve, frozen

from sferic.dispatch.variants import (
    RETRIES,
    Args,
    CompiledVariant,
    Kwargs,
    RecordedVariant,
    RefusedVariant,
    UnbuildableVariant,
    Variant,
    VariantGuards,
)
from sferic.frontends.bytecode import Refusal
from sferic.frontends.guards.boundary import Boundary, Guard, GuardKind, same_value
from sferic.frontends.guards.entry import EntryCode, TensorCheck
from sferic.frontends.guards.failures import Failure, Failures
from sferic.frontends.guards.paths import Attribute, CallArgument, CallResult, Constant, Item, address_as_key
from sferic.ir.errors import reraise_interruption
from sferic.options import Options
from sferic.pipeline import Program
from sferic.report import LoadEvent
from sferic.stored import programs
from sferic.stored.fingerprints import Unstorable
from sferic.stored.packing import CONTAINERS, pack, unpack
from sferic.stored.programs import StoredProgram
from sferic.stored.references import Reference, References, Unresolved, resolve, starts_at_argument
from sferic.stored.surroundings import Surrounding, gpus_of, surroundings

_log = logging.getLogger("sferic")


@frozen(eq=False)
class StoredVariant:
    """It has a refusal or a recording. A recording with no program is built again, from the kernels in the file."""

    signature: tuple[int, tuple[str, ...]]  # how many positional arguments its calls have, and their keywords
    references: tuple[Reference, ...]
    entry: bytes
    settled: frozenset[int]  # the `progress` of each guard that reads the program's own state, and no argument
    addresses: frozenset[int]  # of objects in the process that saved it, which it uses only as keys
    surroundings: tuple[Surrounding, ...]
    refusal: Refusal | None = None
    recording: bytes | None = None
    program: StoredProgram | None = None
    settings: tuple[Any, ...] = ()  # of its build


def store(variant: Variant, given: dict[str, object], options: Options, binaries: dict[str, bytes]) -> StoredVariant:
    """The variant's kernels join `binaries`. Raises Unstorable."""
    if isinstance(variant, UnbuildableVariant):
        raise Unstorable(variant.refusal.reason)
    source = variant.recorded if isinstance(variant, CompiledVariant) else variant
    assert source is not None
    guards, graph = source.guards, None if isinstance(source, RefusedVariant) else source.graph
    if graph and programs.launches_users_kernel(graph):
        raise Unstorable("it launches a Triton kernel, whose source no guard covers")
    boundary, references = guards.boundary, References(given)
    own = _own_arguments(boundary)
    references.follow_guards(boundary.guards, own)
    stored = StoredVariant(
        signature=_signature(boundary.positional, boundary.keywords),
        references=(),
        entry=_packed_entry(guards, references),
        settled=_settled(guards.entry, own),
        addresses=_addresses(guards),
        surroundings=surroundings(boundary.guards, graph),
    )
    if isinstance(source, RefusedVariant):
        return evolve(stored, references=tuple(references.table), refusal=source.refusal)
    recording, program = _packed_recording(source, references), _stored_program(source, options, binaries)
    table = tuple(references.table)
    return evolve(stored, references=table, recording=recording, program=program, settings=source.settings)


def _packed_entry(guards: VariantGuards, references: References) -> bytes:
    if any(isinstance(constant, inspect.Signature) for constant in _constants_in_epilogue(guards.boundary)):
        raise Unstorable("a signature outlives the call")
    entry = guards.entry
    names = {name: value for name, value in entry.globals.items() if name not in (*entry.tensor_checks, "__builtins__")}
    for value in names.values():
        if isinstance(value, CONTAINERS) and type(value) is not Failures:  # a copy would not do
            references.number(value)
    return pack(evolve(entry, globals=names), references, has_users_objects=True)


def _packed_recording(source: RecordedVariant, references: References) -> bytes:
    graph = source.graph
    for op in programs.foreign_ops(graph):
        references.number(op.overload)
    # Of the boundary, a build reads only the plain fields.
    bare = evolve(source.boundary, guards=(), streams=(), inputs=(), epilogue=(), result=Constant(None))
    recording = evolve(source, guards=None, get_graph=lambda: graph, boundary=bare, event=None)  # type: ignore[arg-type]
    return pack(recording, references)


def _settled(entry: EntryCode, own: set[int | str]) -> frozenset[int]:
    guards = entry.globals["failures"].guard_at_line
    return frozenset(
        at for at, guard in enumerate(guards) if type(guard) is Guard and not starts_at_argument(guard.path, own)
    )


def _stored_program(source: RecordedVariant, options: Options, binaries: dict[str, bytes]) -> StoredProgram | None:
    if (program := source.event.program) is None:
        return None
    binaries |= binaries_of(program)
    if program.notes or programs.depends_on_users_code(options, options.choose_executors()):
        return None
    if gpus_of(source.graph) or (unused := source.make_program(options)) is None or unused.notes:
        return StoredProgram.of(program, options, has_run=True)
    binaries |= binaries_of(unused)
    return StoredProgram.of(unused, options)


def binaries_of(program: Program) -> dict[str, bytes]:
    listers = dict.fromkeys(kernel.binaries for kernel in program.kernels.values() if kernel.binaries)
    return {name: data for lister in listers for name, data in lister().items()}


def _signature(positional: int, keywords: Any) -> tuple[int, tuple[str, ...]]:
    return positional, tuple(map(str.__str__, keywords))


def _addresses(guards: VariantGuards) -> frozenset[int]:
    equal = [each for each in guards.boundary.guards if each.kind is GuardKind.EQUALS and type(each.path) is CallResult]
    addresses = frozenset(each.expected for each in equal if each.path.function is address_as_key)  # type: ignore[union-attr]
    is_computed_with = any(each.path.function in (id, object.__hash__) for each in equal)  # type: ignore[union-attr]
    if is_computed_with or not addresses.isdisjoint(guards.entry.code.co_consts):
        raise Unstorable("it depends on the address of an object")
    return addresses


def _own_arguments(boundary: Boundary) -> set[int | str]:
    """The arguments that are part of the program: a method's object, and any module."""
    typed = [(g.path, g.expected) for g in boundary.guards if g.kind is GuardKind.TYPE and type(g.path) is CallArgument]
    return {path.key for path, cls in typed if path.label == "self" or issubclass(cls, torch.nn.Module)}


def _constants_in_epilogue(boundary: Boundary) -> Iterator[Any]:
    waiting: list[Any] = [boundary.result, *(operand for call in boundary.epilogue for operand in call.args)]
    while waiting:
        match waiting.pop():
            case Constant(value):
                yield value
            case Attribute(base, _) | Item(base, _):
                waiting.append(base)
            case CallResult(_, args):
                waiting += args


class BoundGuards(VariantGuards):
    """The guards of a stored variant, with this process's objects in them."""

    def __init__(self, entry: EntryCode) -> None:
        self.entry = entry
        self._alone = self.stopping_after_guards(entry)


class WaitingVariant:
    """A stored variant that no call has fitted yet."""

    def __init__(self, stored: StoredVariant) -> None:
        self.stored = stored
        self._objects: list[Any] = []
        self._entry: EntryCode | None = None

    def bind(self, given: dict[str, object], args: Args, kwargs: Kwargs) -> BoundGuards | Failure | None:
        """Its guards, if the call passes them. None for a call with other parameters. Raises Unresolved."""
        stored = self.stored
        if stored.signature != _signature(len(args), kwargs):
            return None
        if self._entry is None:
            self._objects = resolve(stored.references, given | {"args": args, "kwargs": kwargs})
            self._entry = unpack(stored.entry, self._objects)
        entry, trial = self._entry, _Trial(stored.addresses)
        checks = {name: functools.partial(trial.check, name, check) for name, check in entry.tensor_checks.items()}
        on_trial = BoundGuards(evolve(entry, globals=entry.globals | checks | {"same": trial.same}))
        if failure := on_trial.failure(args, kwargs):
            return failure
        for surrounding in stored.surroundings:
            if change := surrounding.change():
                raise Unresolved(change, True)
        names = {name: trial.equals.get(id(value), value) for name, value in entry.globals.items()}
        return BoundGuards(evolve(entry, globals=names | trial.checkers))

    def variant(self, guards: BoundGuards, options: Options, event: LoadEvent) -> Variant:
        stored = self.stored
        if stored.refusal:
            return RefusedVariant(guards, stored.refusal, RETRIES[1:])
        if stored.program and not programs.depends_on_users_code(options):
            try:
                event.program = program = stored.program.restore(options, stored.settings)
                return CompiledVariant(guards.entry.linked(program.run, program), None)
            except Exception as error:
                reraise_interruption(error)
                _log.info("a saved program can't be restored, so its graph is built again", exc_info=error)
        assert stored.recording is not None
        recorded: RecordedVariant = unpack(stored.recording, self._objects)
        return evolve(recorded, guards=guards, event=event)


class _Trial:
    """One run of the guards, which learns what only a real call can supply."""

    def __init__(self, addresses: frozenset[int]) -> None:
        self.addresses = addresses
        self.moved: dict[int, int] = {}  # for each address here, the one that it stands for
        self.checkers: dict[str, Any] = {}
        self.equals: dict[
            int, Any
        ] = {}  # this process's own value for each constant, which a hit then meets by identity

    def check(self, name: str, check: TensorCheck, *tensors: Any) -> bool:
        checker = self.checkers[name] = check.checker_for(tensors)
        return checker is not None and checker(*tensors)

    def same(self, found: Any, constant: Any) -> bool:
        if type(constant) is int and constant in self.addresses:
            is_same = self.moved.setdefault(found, constant) == constant
        else:
            is_same = _same_in_any_order(found, constant)
        if is_same:
            self.equals[id(constant)] = found
        return is_same


def _same_in_any_order(found: Any, constant: Any) -> bool:
    """A set's order differs between processes. A trace that iterates over one guards the order by itself."""
    if type(found) is type(constant) is frozenset:
        items = {item: item for item in found}
        return found == constant and all(same_value(items[item], item) for item in constant)
    return same_value(found, constant)
