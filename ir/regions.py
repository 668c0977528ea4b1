"""Regions: the ops that hold nested graphs, with one frozen class for each kind.

To add a kind, subclass `Region` with `@frozen` and give it a `kind`. The printer, the parser, the verifier and the
passes all work from its fields. A field holds a constant, an enum, a `Graph`, a frozen attrs record of such fields, or
a tuple of any of these.
"""

from __future__ import annotations

import typing
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import attrs
from attrs import field, frozen

from sferic.ir.errors import require
from sferic.ir.graph import Graph, GraphRole, Node
from sferic.ir.records import UNCOMPILED, graphs_in, make_record, map_graphs_in
from sferic.ir.values import Argument, argument_key

KINDS: dict[str, type[Region]] = {}


def _in_role(graph: Graph, role: GraphRole) -> Graph:
    """A field's graph, with its role. Anything but a graph is left for the verifier to refuse."""
    return attrs.evolve(graph, role=role) if type(graph) is Graph and graph.role is not role else graph


def _as_backward(graph: Graph) -> Graph:
    return _in_role(graph, GraphRole.BACKWARD)


def _as_block(graph: Graph) -> Graph:
    return _in_role(graph, GraphRole.BLOCK)


def _as_cuda_graph(graph: Graph) -> Graph:
    return _in_role(graph, GraphRole.CUDA_GRAPH)


class _RegionType(type):
    if not typing.TYPE_CHECKING:  # a type checker would take this for the signature of every kind

        def __call__(cls, *args, **kwargs):
            return region_by_name(*args, **kwargs) if cls is Region else super().__call__(*args, **kwargs)


@frozen
class Region(metaclass=_RegionType):
    """An op made of closed graphs. The node's arguments and outputs are those of `graph`, which says what it computes.

    `Region(kind, graphs, options)` makes one by name, so that an executor needs no class for a kind of its own.
    """

    kind: ClassVar[str]
    graph: Graph = field(repr=False)

    def __init_subclass__(cls) -> None:
        if isinstance(kind := vars(cls).get("kind"), str):
            KINDS[kind] = cls

    @property
    def name(self) -> str:
        return f"region.{self.kind}"

    @property
    def packet(self) -> str:
        return self.name

    @property
    def graphs(self) -> tuple[Graph, ...]:
        """Every nested graph, in the order of the fields."""
        return tuple(graphs_in(self))

    @property
    def compiled_graphs(self) -> tuple[Graph, ...]:
        """The nested graphs that passes transform: all but those in `UNCOMPILED` fields."""
        return tuple(graphs_in(self, compiled_only=True))

    def map_graphs(self, transform: Callable[[Graph], Graph], compiled_only: bool = True) -> Self:
        """The same region, with its nested graphs transformed."""
        return typing.cast(Self, map_graphs_in(self, transform, compiled_only))

    def verify(self, node: Node) -> None:
        """Raise an IRError if the fields don't fit the node. The verifier has checked their types already."""

    def __str__(self) -> str:
        return self.name


@frozen
class Overwrite:
    """An output that may be written into an argument's memory, if nothing reads the argument afterwards."""

    output: int
    argument: int


@frozen
class FusionRegion(Region):
    """Primitives that run as one generated kernel. A GPU's may also have a product, attention or a scatter."""

    kind = "fusion"
    may_overwrite: tuple[Overwrite, ...] = ()

    def verify(self, node: Node) -> None:
        for pair in self.may_overwrite:
            require(0 <= pair.output < len(node.outputs), f"there is no output {pair.output}")
            require(0 <= pair.argument < len(node.args), f"there is no argument {pair.argument} to overwrite")


@frozen
class WriteBackRegion(Region):
    """The end of a functional graph, which copies new values into inputs and rebuilds the outputs that are views."""

    kind = "write_back"


@frozen
class PatternRegion(Region):
    """Ops that match a pattern which an executor has registered a kernel for."""

    kind = "pattern"
    claim: int  # the pattern's position among the executor's claims
    parameters: int  # how many of the node's arguments, from the first, the kernel takes

    def verify(self, node: Node) -> None:
        require(self.claim >= 0, f"there is no claim {self.claim}")
        require(0 <= self.parameters <= len(node.args), f"the region doesn't have {self.parameters} arguments")


@frozen
class LibraryRegion(Region):
    """One call of the CPU executor's library: a matmul, say, with the bias and activation that follow it."""

    kind = "library"
    has_workspace: bool = False  # its last argument is a `memory.workspace`, which only the kernel uses


@frozen
class FrozenRegion(Region):
    """Ops that depend on weights alone. Their results are kept between calls, until one of those weights changes."""

    kind = "frozen"
    graph: Graph = field(repr=False, metadata=UNCOMPILED)


@frozen
class RunRegion(Region):
    """Consecutive kernels, which run from one call into C, or as one launch on a GPU."""

    kind = "run"


@frozen
class CudaGraphRegion(Region):
    """Kernels that are captured once and then replayed as a CUDA graph."""

    kind = "cuda_graph"
    graph: Graph = field(repr=False, converter=_as_cuda_graph)
    # The outputs that only backward and other CUDA graphs read, which can stay in the capture's memory.
    uncopied_outputs: tuple[int, ...] = ()

    def verify(self, node: Node) -> None:
        for position in self.uncopied_outputs:
            require(0 <= position < len(node.outputs), f"there is no output {position}")


@frozen
class BlocksRegion(Region):
    """A loop that runs `block` on some rows at a time of the first `split` arguments, and joins its outputs.

    The region's last outputs are sums over all rows. `block` takes those too, and adds its part to them in place.
    """

    kind = "blocks"
    graph: Graph = field(repr=False, metadata=UNCOMPILED)
    block: Graph = field(converter=_as_block)
    split: int

    def verify(self, node: Node) -> None:
        require(0 < self.split <= len(node.args), f"the region doesn't have {self.split} arguments")
        totals = len(node.outputs) - len(self.block.outputs)
        require(len(self.block.inputs) == len(node.args) + totals, "the block must take the arguments and the sums")


@frozen
class GuessRegion(Region):
    """Its first arguments are its results, if each of the `pairs` behind them is equal. Otherwise its graph runs."""

    kind = "guess"
    graph: Graph = field(repr=False, metadata=UNCOMPILED)
    pairs: int

    def verify(self, node: Node) -> None:
        require(0 <= 2 * self.pairs <= len(node.args) - len(node.outputs), f"there are no {self.pairs} pairs")


@frozen
class NamedRegion(Region):
    """A region of a kind that has no class, such as a plugin's. Sferic runs its `graph` and reads nothing else."""

    kind: str  # type: ignore[misc]
    other_graphs: tuple[Graph, ...] = ()
    options: tuple[tuple[str, Argument], ...] = field(default=(), eq=argument_key)

    def option(self, name: str, default: Any = None) -> Any:
        return dict(self.options).get(name, default)


def region_by_name(kind: str, graphs: Sequence[Graph], options: Sequence[tuple[str, Any]] = ()) -> Region:
    """A region of the class that has this kind, with the options as its fields. Without such a class, a NamedRegion."""
    require(bool(graphs), "a region needs a graph")
    if kind not in KINDS:
        return NamedRegion(graphs[0], kind, tuple(graphs[1:]), tuple(options))
    require(len(graphs) == 1, f"region.{kind} has one graph that no field names, not {len(graphs)}")
    return make_record(KINDS[kind], {**dict(options), "graph": graphs[0]})


# An autograd region, and its pieces. `transforms/autograd/__init__.py` explains both.
#
# Values pass between the region's graphs in numbered slots: first the region's arguments, then the outputs of its
# forward graph. What a piece makes by itself has a negative number.


@frozen
class Piece:
    """A part of backward that is one node of torch's autograd graph.

    Gradients come in at the slots `results`, and leave at the slots `edges`. None stands where there is no gradient.
    """

    edges: tuple[int | None, ...]
    results: tuple[int | None, ...]
    # Its gradients have no history even with `create_graph=True`, as inside a reentrant checkpoint.
    is_first_order: bool = field(default=False, kw_only=True)

    @property
    def slots(self) -> tuple[int | None, ...]:
        """Every slot that the piece reads or writes."""
        return self.edges + self.results


@frozen
class ExposedSlot:
    """An input or output that eager saves. It goes through `save_for_backward`, itself or as an alias."""

    slot: int
    is_itself: bool = False


@frozen
class HeldSlot:
    """An input or output that eager's backward reads, but that `save_for_backward` would check wrongly."""

    slot: int
    is_itself: bool = False
    writes: int | None = None  # by how much the function itself will advance its version. None if it isn't checked
    overlaps: tuple[int, ...] = ()  # other inputs that the function will write to, which may advance it too


@frozen
class CompiledPiece(Piece):
    """A piece that runs as a graph. Both graphs take `non_tensors`, `private`, `exposed` and `held`, in that order."""

    non_tensors: tuple[int, ...] = ()
    private: tuple[int, ...] = ()  # saved tensors that users can't reach
    exposed: tuple[ExposedSlot, ...] = ()
    held: tuple[HeldSlot, ...] = ()
    unreached: tuple[int, ...] = ()  # the positions of the edges that get no gradient
    # It also takes the results' gradients, and gives those of the edges that it reaches.
    backward: Graph = field(kw_only=True, converter=_as_backward)
    # It also takes the edges, and gives the results and the edges, joined by eager's own autograd nodes.
    replay: Graph = field(kw_only=True, metadata=UNCOMPILED)

    @property
    def saved(self) -> tuple[int, ...]:
        return (*self.non_tensors, *self.private, *(each.slot for each in self.exposed + self.held))

    @property
    def slots(self) -> tuple[int | None, ...]:
        return (*self.edges, *self.results, *self.saved, *(slot for each in self.held for slot in each.overlaps))


@frozen
class TapePiece(Piece):
    """One op, whose backward is torch's own formula."""

    tape: int
    returned: tuple[int, ...] = ()  # the positions of the results that the op saves and the function returns
    is_overwritten: bool = False  # the function writes to a tensor that the op has saved, so backward raises
    arguments: tuple[int | None, ...] = ()  # for each tensor that the op takes, the output that it is, if it is saved

    @property
    def slots(self) -> tuple[int | None, ...]:
        return (*self.edges, *self.results, self.tape, *self.arguments)


@frozen
class CustomSave:
    """A tensor that a user's `autograd.Function` saves. If it is an edge or a result, it has that one's history."""

    slot: int
    is_itself: bool = False
    edge: int | None = None
    result: int | None = None


@frozen
class CustomPiece(Piece):
    """A user's `autograd.Function`, whose backward stays Python."""

    context: int
    saved: tuple[CustomSave | None, ...]
    differentiable: tuple[bool, ...]
    materialize: bool
    is_overwritten: bool = False

    @property
    def slots(self) -> tuple[int | None, ...]:
        return (*self.edges, *self.results, self.context, *(each.slot for each in self.saved if each))


@frozen
class EagerPiece(Piece):
    """A view or a new leaf. Its graph makes the results from the edges with grad mode on, after forward has run."""

    graph: Graph


@frozen
class AutogradRegion(Region):
    """A differentiated graph: one forward graph, and a backward in pieces."""

    kind = "autograd"
    graph: Graph = field(repr=False, metadata=UNCOMPILED)
    forward: Graph
    pieces: tuple[CompiledPiece | TapePiece | CustomPiece | EagerPiece, ...]  # each after those that make its edges
    outputs: tuple[int, ...]  # slots

    @property
    def backwards(self) -> list[Graph]:
        """The graphs of the compiled pieces, in the order in which backward runs them."""
        return [piece.backward for piece in reversed(self.pieces) if isinstance(piece, CompiledPiece)]

    def verify(self, node: Node) -> None:
        require(len(self.forward.inputs) == len(node.args), "the forward graph must take the region's arguments")
        require(len(self.outputs) == len(node.outputs), "`outputs` must give a slot for each output")
        made = {piece.context for piece in self.pieces if isinstance(piece, CustomPiece)}
        made_by_eager = {slot for piece in self.pieces if isinstance(piece, EagerPiece) for slot in piece.results}
        count = len(self.forward.inputs) + len(self.forward.outputs)
        for slot in (*self.outputs, *(slot for piece in self.pieces for slot in piece.slots)):
            require(slot is None or 0 <= slot < count or slot in made | made_by_eager, f"there is no slot {slot}")
        for piece in self.pieces:
            if isinstance(piece, CompiledPiece):
                saved, edges, results = len(piece.saved), len(piece.edges), len(piece.results)
                _require_arity(piece.backward, saved + results, edges - len(piece.unreached))
                _require_arity(piece.replay, saved + edges, results + edges)
            elif isinstance(piece, EagerPiece):
                _require_arity(piece.graph, len(piece.edges), len(piece.results))


def _require_arity(graph: Graph, inputs: int, outputs: int) -> None:
    fits = (len(graph.inputs), len(graph.outputs)) == (inputs, outputs)
    require(fits, f"its piece needs the graph {graph.name} to take {inputs} values and give {outputs}")
