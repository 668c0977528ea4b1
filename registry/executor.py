"""The interface that built-in executors and plugins implement."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

from attrs import frozen

from sferic.ir.definitions import Rule, name_of
from sferic.ir.errors import SfericError, reraise_interruption
from sferic.ir.graph import Graph, Node
from sferic.ir.patterns import Pattern
from sferic.ir.regions import PatternRegion, Region
from sferic.ir.values import Value

__all__ = ["Executor", "ExecutorError", "Kernel"]

F = TypeVar("F", bound=Callable[..., Any])


@frozen(eq=False)
class Kernel:
    """`call(*node.args)` runs the node. It returns a tuple for a region or for several outputs, else the output.

    `arguments`, if set, says what to pass instead: (position in `node.args`, keyword or None) for each.
    """

    call: Callable[..., Any]
    name: str = "kernel"
    source: str | None = None
    arguments: tuple[tuple[int, str | None], ...] | None = None
    returns_tuple: bool = False  # even for one output
    loads_late: bool = False  # a call may build or load code, and if that fails, has written nothing
    binaries: Callable[[], Mapping[str, bytes]] | None = None  # what has been built for it, by name, for `sferic.save`

    def gives_tuple(self, node: Node) -> bool:
        return self.returns_tuple or isinstance(node.op, Region) or len(node.outputs) != 1

    def run(self, args: Sequence[Any]) -> Any:
        """Call it, given all of the node's arguments."""
        if self.arguments is None:
            return self.call(*args)
        named = {name: args[at] for at, name in self.arguments if name}
        return self.call(*[args[at] for at, name in self.arguments if not name], **named)


@frozen
class Claim:
    """A function that runs an op (`target` is its name) or a pattern."""

    target: str | Pattern
    function: Callable[..., Any]
    check: Callable[..., object] | None
    gradient: Rule | None

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "kernel")

    def accepts(self, args: Sequence[Any]) -> bool:
        return self.check is None or bool(self.check(*args))


class Executor:
    """Runs some of a graph's nodes.

    For a simple one, make `Executor(name)` and add functions with `claims`. Otherwise subclass it and override its
    methods, which are called in the order in which they are defined here.
    """

    name: str
    priority: int = 50  # orders the default list, highest first; `torch` is 0
    capture_safe: bool = False  # its kernels may run inside a CUDA graph
    fuses: bool = False  # it is also offered the decompositions of the ops that it declines
    registered: tuple[Claim, ...] = ()
    is_built_in: ClassVar[bool] = False  # the results of its kernels are trusted, and not checked on each call

    def __init_subclass__(cls, *, built_in: bool = False, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.is_built_in = built_in  # not inherited: a user's subclass of ours is a plugin

    def __init__(self, name: str | None = None, *, priority: int | None = None, capture_safe: bool | None = None):
        for attribute, value in (("name", name), ("priority", priority), ("capture_safe", capture_safe)):
            if value is not None:
                setattr(self, attribute, value)

    def claims(
        self, target: Any, *, check: Callable[..., object] | None = None, gradient: Rule | None = None
    ) -> Callable[[F], F]:
        """Decorate a function that runs `target`: an op, or a pattern such as `lambda x, y: aten.silu(x) * y`.

        The function gets the target's arguments as tensors, and must return fresh ones. `check` gets them as IR
        values. `gradient` is a rule as for `sferic.ir.gradient`.
        """

        def register(function: F) -> F:
            claimed = name_of(target) or (target if isinstance(target, Pattern) else Pattern(target))
            self.registered = (*self.registered, Claim(claimed, function, check, gradient))
            return function

        return register

    def unavailable(self) -> str | None:
        """Why the executor can't run here, and how to mend that; None if it can."""
        return None

    def arrange(self, graph: Graph) -> Graph:
        """Choose the strides of a graph that is about to be differentiated, so that what it saves has them too."""
        return graph

    def training_form(self, node: Node) -> Rule | None:
        """A rule that emits what autograd should differentiate in the node's place, to suit this executor's kernels."""
        return None

    def has_built_kernels(self) -> bool:
        """Whether it should be tried even while it is unavailable, since kernels from before need no building."""
        return False

    def gradient(self, node: Node) -> Rule | None:
        """The gradient rule that goes with this executor's kernel for the node."""
        claim = self._claim_for(node)
        return claim.gradient if claim else None

    def prepare(self, graph: Graph) -> Graph:
        """Rewrite a pure graph before any node is claimed."""
        return graph

    def declines(self, node: Node) -> str | None:
        """Why the executor won't take the node; None if it will. Nodes of equal op and types get one answer."""
        if self._claim_for(node):
            return None
        return "its check refused the arguments" if any(self._claims_on(node)) else "it has no kernel for this op"

    def fuse(self, graph: Graph) -> Graph:
        """Wrap the nodes that this executor has claimed into regions, one for each kernel."""
        return graph

    def freeze(self, graph: Graph, constants: Set[Value]) -> Graph:
        """With `freeze=True`, make use of the values that stay the same between calls. What it derives is kept too."""
        return graph

    def finish(self, graph: Graph) -> Graph:
        """Rewrite the final graph, whose nodes may now write in place."""
        return graph

    def build(self, nodes: Sequence[Node]) -> Sequence[Kernel | Exception]:
        """A kernel, or the reason for having none, for each node. They come together so that builds can overlap."""
        return [self._build_claim(node) for node in nodes]

    def __repr__(self) -> str:
        return f"<executor {self.name}>"

    def _claims_on(self, node: Node) -> Iterator[Claim]:
        if isinstance(node.op, Region):
            if isinstance(node.op, PatternRegion) and node.executor == self.name:
                yield self.registered[node.op.claim]
        elif not node.writes:
            yield from (claim for claim in self.registered if claim.target in (node.op.name, node.op.packet))

    def _claim_for(self, node: Node) -> Claim | None:
        matched = isinstance(node.op, Region)  # a pattern's check ran when it was matched
        return next((claim for claim in self._claims_on(node) if matched or claim.accepts(node.args)), None)

    def _build_claim(self, node: Node) -> Kernel | Exception:
        claim = self._claim_for(node)
        if claim is None:
            return SfericError(f"it has no kernel for {node.op}")
        if not isinstance(node.op, PatternRegion):
            return Kernel(claim.function, claim.name)
        function, count = claim.function, node.op.parameters
        return Kernel(lambda *args: (function(*args[:count]),), claim.name)


class ExecutorError(SfericError):
    """An executor failed at its work, and so loses the claims concerned."""

    def __init__(self, executor: Executor, doing: str, cause: BaseException) -> None:
        detail = str(cause) if isinstance(cause, SfericError) else f"{type(cause).__name__}: {cause}"
        super().__init__(f"executor {executor.name!r} failed while {doing}: {detail}")
        self.executor = executor
        self.__cause__ = cause


@contextmanager
def blaming(executor: Executor, doing: str) -> Iterator[None]:
    """Turn any exception into an ExecutorError that names the executor and what it was doing."""
    try:
        yield
    except ExecutorError:
        raise
    except Exception as error:
        reraise_interruption(error)
        raise ExecutorError(executor, doing, error) from error
