"""The kinds of rule that an op can have. Each is optional: an op with none still runs, through torch.

The rules themselves are in `ir/ops/`, and yes-or-no facts about ops are in `ir/traits.py`.
"""

import functools
import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

from sferic.ir._torch import torch_name
from sferic.ir.operators import Op, Packet

__all__ = ["decomposition", "effect_rule", "gradient", "implementation", "training_form", "type_rule"]

Rule: TypeAlias = Callable[..., Any]
R = TypeVar("R", bound=Rule)

_loading = ContextVar("loading_built_in_rules", default=False)
_built_in: dict[int, Rule] = {}  # by id, since a user's rule need not be hashable


class RuleTable:
    """Rules of one kind. `@table(op, ...)` registers one; a Packet stands for all its overloads but `out=`."""

    def __init__(self) -> None:
        self.rules: dict[str, Rule] = {}

    def __call__(self, *ops: Any) -> Callable[[R], R]:
        def register(rule: R) -> R:
            if _loading.get():
                _built_in[id(rule)] = rule
            else:
                load_built_ins()  # so that a user's rule replaces ours, whichever is imported first
            for op in ops:
                name = name_of(op)
                if name is None:
                    raise TypeError(f"a rule is for an op, such as `aten.tanh` or `torch.ops.aten.tanh`, not {op!r}")
                self.rules[name] = rule
            return rule

        return register

    def find(self, op: object) -> Rule | None:
        if not isinstance(op, Op):
            return None
        load_built_ins()
        rule = self.rules.get(op.name)
        if rule is None and op.packet in self.rules and not op.schema.is_out:
            return self.rules[op.packet]
        return rule


def name_of(op: Any) -> str | None:
    """The name of an Op, a Packet or one of torch's own op objects; None for anything else."""
    return op.name if isinstance(op, Op | Packet) else torch_name(op)


def is_built_in(rule: Rule | None) -> bool:
    """Whether the rule is one of ours, and not a user's or an executor's."""
    return id(rule) in _built_in


@contextmanager
def defining_built_ins() -> Iterator[None]:
    """The rules that are registered inside this block are ours."""
    token = _loading.set(True)
    try:
        yield
    finally:
        _loading.reset(token)


@functools.cache
def load_built_ins() -> None:
    """Fill the tables. The files that do so import this one, so they are loaded on first use."""
    importlib.import_module("sferic.ir.ops")


type_rule = RuleTable()
"""`rule(*args)` gives the output's Type, or a tuple of them. The builder sets `requires_grad` itself."""

decomposition = RuleTable()
"""`rule(*args)` emits simpler ops and gives their result, or NotImplemented."""

gradient = RuleTable()
"""`rule(grad, out, *args)` gives the first argument's gradient, or a tuple aligned with `args` (None for none).

For an op with several outputs, `grad` and `out` are tuples.
"""

training_form = RuleTable()
"""`rule(*args)` emits what autograd differentiates in the op's place, or gives NotImplemented."""

implementation = RuleTable()
"""The Python function that runs one of our own ops. Its signature is the op's."""

effect_rule = RuleTable()
"""`rule(*args)` gives the Effect, where the schema would mislead: dropout draws nothing when it isn't training."""

alias_rule = RuleTable()
"""`rule(*args)` gives the position of the argument whose memory the outputs may share (None for none)."""

view_rule = RuleTable()
"""`rule(*args)` tells whether eager shares the first argument's memory, for an op that does so only at some sizes.

The recorder calls it so that the comparisons of sizes that it makes become guards.
"""

axis_rule = RuleTable()
"""`rule(axis, out, *args)` tells whether a part of the result along `axis` follows from that part of some arguments.

It gives their axes, by their positions, or an empty dict if the op mixes the elements along that axis.
"""

wrapped_call = RuleTable()
"""`rule(*args)` gives the op and the arguments of the call that one of our own ops makes, as `memory.apply` does."""

error_rule = RuleTable()
"""`rule(*args)` tells whether the op may raise, given arguments that its type rule accepts. See `raising`."""

index_rule = RuleTable()
"""`rule(*args)` gives the indices, their limit and one more value that they may take, if only an index can raise."""
