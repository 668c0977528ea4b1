"""Teams: which kernels of a run share a parallel region, and where its threads wait."""

import pytest

from sferic.executors.cpu.native.teams import Member, Role, roles

LETTERS = {
    Role.OUTSIDE: "-",
    Role.BY_LEADER: "l",
    Role.BY_ALL: "a",
    Role.BY_LEADER | Role.AFTER_BARRIER: "|l",
    Role.BY_ALL | Role.AFTER_BARRIER: "|a",
}


def small(reads, writes):
    return Member(True, None, set(reads), set(writes))


def shared(reads, writes, work=10**6, overwrites=False):
    return Member(True, work, set(reads), set(writes), overwrites)


def threaded(reads, writes):
    return Member(False, None, set(reads), set(writes))


CASES = {
    "projections of one input": ([small("x", "h"), *(shared("h", out) for out in "qkv"), small("qk", "r")], "l|aaa|l"),
    "a chain": ([shared("x", "y"), shared("x", "z"), shared("y", "w"), shared("z", "v")], "aa|aa"),
    "a chain of small kernels": ([shared("x", "a"), small("a", "b"), small("b", "c"), shared("c", "d")], "a|ll|a"),
    "a write in place": ([shared("x", "y"), shared("x", "z", overwrites=True)], "a|a"),
    "threads of its own": ([shared("x", "a"), shared("x", "b"), threaded("a", "c"), shared("c", "d")], "aa--"),
    "too little work": ([shared("x", "y", 100), shared("y", "z", 100)], "--"),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_roles(name):
    members, wanted = CASES[name]
    assert "".join(LETTERS[role] for role in roles(members)) == wanted
