"""The nodes that a recording has added so far, or the reason why it failed."""

import collections
from collections.abc import Callable, Sequence

from sferic.ir.builder import Builder
from sferic.ir.errors import SfericError
from sferic.ir.graph import Effect, Node, Source
from sferic.ir.operators import Op, prims, scalar
from sferic.ir.ops.autograd import begin_checkpoint, custom, leaf
from sferic.ir.ops.backward import edge
from sferic.ir.raising import LateNodes
from sferic.ir.sizes import Size, symbol
from sferic.ir.types import ScalarType, Type
from sferic.ir.values import Argument, Value, values_in

TOO_LATE = "the path depends on tensor data after an op whose effect can't be undone"
_TAKING_HANDLES = (custom, leaf, edge, begin_checkpoint)


class Unrecordable(SfericError):
    """Why a call can't be recorded. It is `transient` if a call on other data might be."""

    def __init__(self, reason: str, source: Source | None = None, transient: bool = False) -> None:
        super().__init__(reason)
        self.source = source
        self.transient = transient


def nowhere() -> Source | None:
    return None


class RecordingBuilder(Builder):
    """A builder that is given each node's types, since the op has really run. `locate` gives the user's line."""

    def __init__(self, locate: Callable[[], Source | None] = nowhere) -> None:
        super().__init__()
        self.locate = locate
        self.failure: Unrecordable | None = None
        self.op: str | None = None  # the op that is being recorded, unless Python code is running
        self.is_open = True  # until the recording fails or is finished
        self.origins: dict[str, int] = {}  # for an input, and each view of it, the input's position
        self.views: dict[str, tuple[Node, int]] = {}  # the node that makes each view, and which output that is
        self.input_writes: list[int] = []  # the position of the input, for each write to one
        self._late, self._followed = LateNodes(), 0
        self._letters: collections.Counter[str] = collections.Counter()
        self.handles: set[str] = set()  # the values that stand for wrapper subclasses, and hold no data
        self.is_irreversible = False  # an op has had an external effect, so the call can no longer miss

    def fail(self, reason: str, transient: bool = False) -> None:
        if self.is_open:
            self.failure = Unrecordable(reason, self.locate(), transient)
            self.is_open = False

    def fresh_symbol(self, letter: str) -> Size:
        self._letters[letter] += 1
        return symbol(f"{letter}{self._letters[letter] - 1}")

    def add(
        self,
        op: Op,
        args: tuple[Argument, ...],
        types: Sequence[Type] = (),
        effect: Effect = Effect.NONE,
        writes: tuple[int, ...] = (),
        aliases: tuple[int | None, ...] = (),
    ) -> tuple[Value, ...]:
        if self.handles and op not in _TAKING_HANDLES and any(value.name in self.handles for value in values_in(args)):
            self.fail(f"{op} can't take a nested tensor or a tensor subclass")
        stem = op.name.split(".")[1].strip("_")
        outputs = tuple([self.value(kind, stem) for kind in types])
        self.nodes.append(Node(op, args, outputs, self.locate(), effect, writes, aliases))
        if writes:
            written = values_in(args[at] for at in writes)
            self.input_writes += [self.origins[value.name] for value in written if value.name in self.origins]
        for number, (output, at) in enumerate(zip(outputs, aliases, strict=False)):
            if at is not None and type(args[at]) is Value:
                self.views[output.name] = self.nodes[-1], number
                if args[at].name in self.origins:
                    self.origins[output.name] = self.origins[args[at].name]
        self.is_irreversible |= effect is Effect.EXTERNAL
        if self.is_irreversible:
            for node in self.nodes[self._followed :]:
                self._late.follow(node)
            self._followed = len(self.nodes)
        return outputs

    def compute(self, name: str, args: tuple[Argument, ...], kind: type, size: Size | None = None) -> Value:
        """Add one of the `scalar` ops."""
        return self.add(getattr(scalar, name), args, [ScalarType(kind, size)])[0]

    def check(self, condition: Value, expected: bool, message: str) -> None:
        """Add a check node: a later call misses unless `condition` is `expected` again."""
        if self._late.has_late(condition):  # any other check is moved ahead
            self.fail(TOO_LATE)
        if not expected:
            condition = self.compute("not_", (condition,), bool)
        self.add(prims.check, (condition, message), effect=Effect.CHECK)
