"""Teams: the stretches of a run that hold one parallel region, so that threads needn't be started for each kernel.

Every thread of a team calls the kernels that can be shared, and the leader alone calls those too small for threads.
A barrier stands only where a kernel needs another's result. So several projections of one input are one piece of work.

With symbolic sizes, a kernel may be too large for its role in some calls. It then stands between two teams.
"""

import enum
import itertools
from collections.abc import Iterator, Sequence, Set

from attrs import frozen

from sferic.executors.cpu.native.compiler import constant
from sferic.ir.values import Value

_WORTH_THREADS = constant("abi.h", "WORTH_THREADS")


class Role(enum.IntFlag):
    """Who calls a kernel."""

    OUTSIDE = 0
    BY_LEADER = constant("runner.c", "BY_LEADER")
    BY_ALL = constant("runner.c", "BY_ALL")
    AFTER_BARRIER = constant("runner.c", "AFTER_BARRIER")


@frozen
class Member:
    """A kernel of a run, with the roots of the tensors that it touches."""

    may_join: bool
    shared_work: int | None  # in multiplications, if a team can share it
    reads: Set[Value]
    writes: Set[Value]
    overwrites: bool = False  # its results take memory that the kernels before it may read


def roles(members: Sequence[Member]) -> list[Role]:
    """A role for each kernel. One that starts threads of its own stands between teams."""
    found: list[Role] = []
    for can_join, group in itertools.groupby(members, lambda each: each.may_join):
        stretch = list(group)
        works = [member.shared_work for member in stretch if member.shared_work is not None]
        is_team = can_join and len(works) > 1 and sum(works) > _WORTH_THREADS * len(works)
        found += _in_team(stretch) if is_team else [Role.OUTSIDE] * len(stretch)
    return found


def _in_team(members: Sequence[Member]) -> Iterator[Role]:
    before: Role | None = None
    written: set[Value] = set()  # since the last barrier
    for member in members:
        role = Role.BY_LEADER if member.shared_work is None else Role.BY_ALL
        conflicts = member.overwrites or not written.isdisjoint(member.reads)
        waits = before is not None and (role != before or (role == Role.BY_ALL and conflicts))
        if waits:
            written = set()
        yield role | Role.AFTER_BARRIER if waits else role
        before = role
        written |= member.writes
