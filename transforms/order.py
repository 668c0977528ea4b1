"""The passes, in the order in which they run.

To add a step to a pass, call it in that pass's function below. To add a pass with a name of its own, write such a
function and list it in `PASSES`.
"""

import functools
from collections.abc import Callable, Sequence

from attrs import frozen

from sferic.ir.graph import Graph
from sferic.ir.ops.backward import goes_backward
from sferic.ir.regions import AutogradRegion, BlocksRegion, CudaGraphRegion
from sferic.ir.rewriting import Pass, map_nested
from sferic.ir.storage import returns_history
from sferic.transforms import Claims
from sferic.transforms.autograd import (
    differentiate,
    expand_backwards,
    locate_saves,
    mark_edges,
    route_gradients,
    without_stale_saves,
)
from sferic.transforms.collectives import check_indices, hoist_misses, sink_waits
from sferic.transforms.cuda_graphs import capture_cuda_graphs, hoist_numbers
from sferic.transforms.freezing import freeze
from sferic.transforms.functionalization import functionalize
from sferic.transforms.logits import block_logits
from sferic.transforms.pin import pin
from sferic.transforms.placement import Placed, after
from sferic.transforms.reinplace import reinplace
from sferic.transforms.simplification import simplify, without_gradients
from sferic.transforms.slice_pushdown import push_slices
from sferic.transforms.streams import order_streams, own_early, protect_transfers
from sferic.transforms.write_back import inline_write_back


@frozen
class PassContext:
    """What the passes know about one compilation, besides its graph."""

    claims: Claims
    overlaps: Sequence[Sequence[int]]  # groups of positions of inputs that share memory
    cuda_graphs: bool
    freeze: bool = False


def _functionalize(graph: Graph, context: PassContext) -> Graph:
    graph = protect_transfers(graph)
    graph = check_indices(graph)
    if returns_history(graph):
        graph = route_gradients(graph, context.overlaps)
        graph = locate_saves(graph, context.overlaps)
    graph = functionalize(graph, context.overlaps)
    graph = mark_edges(graph)
    return own_early(graph)


def _simplify(graph: Graph, context: PassContext) -> Graph:
    if not goes_backward(graph):
        graph = without_gradients(graph)
    return simplify(graph)


def _autograd(graph: Graph, context: PassContext) -> Graph:
    graph = context.claims.match_patterns(graph, with_gradient=True)
    graph = context.claims.arrange(graph)
    graph = expand_backwards(graph, context.claims)
    graph = differentiate(graph, context.claims)
    graph = block_logits(graph, context.claims)
    graph = push_slices(graph, context.claims)
    graph = inline_write_back(graph)
    for step in (hoist_misses, sink_waits):
        graph = step(_inside(step, graph))
    return graph


def _cuda_graphs(graph: Graph, context: PassContext) -> Graph:
    return capture_cuda_graphs(graph)


def _pin(graph: Graph, context: PassContext) -> Graph:
    graph = _inside(pin, graph)
    return pin(graph)


def _claim(graph: Graph, context: PassContext) -> Graph:
    graph = context.claims.claim(graph)
    return hoist_numbers(_inside(hoist_numbers, graph)) if context.cuda_graphs else graph


def _freeze(graph: Graph, context: PassContext) -> Graph:
    return freeze(graph, context.claims, context.overlaps)


def _reinplace(graph: Graph, context: PassContext) -> Graph:
    graph = _inside(functools.partial(reinplace, outermost=False), graph)
    graph = _inside(functools.partial(order_streams, outermost=False), graph)
    graph = reinplace(graph)
    return order_streams(graph)


def _finish(graph: Graph, context: PassContext) -> Graph:
    return context.claims.finish(graph)


# The names are public: they are the stages of `sferic.graphs`, and the places for `before` and `after`.
# `finish` stays last: under a profiler, the graph from just before it runs.
PASSES: dict[str, Callable[[Graph, PassContext], Graph]] = {
    "functionalize": _functionalize,
    "simplify": _simplify,
    "autograd": _autograd,
    "cuda_graphs": _cuda_graphs,
    "pin": _pin,
    "claim": _claim,
    "freeze": _freeze,
    "reinplace": _reinplace,
    "finish": _finish,
}


def _inside(transform: Pass, graph: Graph) -> Graph:
    """Apply a pass to the forward, backward, CUDA and block graphs nested in a graph, innermost first."""
    kinds = AutogradRegion, BlocksRegion, CudaGraphRegion
    return map_nested(graph, lambda inner: transform(_inside(transform, inner)), *kinds)


def ordered_passes(context: PassContext, transforms: Sequence[Pass] = ()) -> list[tuple[str, Pass]]:
    """The built-in passes and the user's, in order and with unique names. User passes at one place keep their order."""
    placed = [_placed(transform) for transform in transforms]
    passes: dict[str, Pass] = {}

    def add_placed(side: str, anchor: str) -> None:
        for transform in placed:
            if (transform.side, transform.anchor) == (side, anchor):
                name, count = transform.name, 1
                while name in passes or name in PASSES or name in ("captured", "build"):
                    count += 1
                    name = f"{transform.name}_{count}"
                passes[name] = functools.partial(_run_user_pass, transform)

    for name in PASSES:
        add_placed("before", name)
        if {"cuda_graphs": context.cuda_graphs, "freeze": context.freeze}.get(name, True):
            passes[name] = functools.partial(_run_built_in, name, context)
        add_placed("after", name)
    return list(passes.items())


def check_transforms(transforms: Sequence[object]) -> None:
    """Validate the `transforms` option."""
    for transform in transforms:
        function = transform.transform if isinstance(transform, Placed) else transform
        if not callable(function):
            raise TypeError(
                f"`transforms` takes functions from a Graph to a Graph, not {function!r}."
                " Place one with sferic.transforms.before(name, function) or after(name, function)"
            )
        if isinstance(transform, Placed) and transform.anchor not in tuple(PASSES):
            raise ValueError(f"there is no pass called {transform.anchor!r}. The passes are: {', '.join(PASSES)}")
        if isinstance(transform, Placed) and (transform.side, transform.anchor) == ("after", "finish"):
            raise ValueError("no pass can run after 'finish', which hands the graph over to be built")


def _placed(transform: Pass) -> Placed:
    return transform if isinstance(transform, Placed) else after("simplify", transform)


def _run_built_in(name: str, context: PassContext, graph: Graph) -> Graph:
    return PASSES[name](graph, context)


def _run_user_pass(transform: Pass, graph: Graph) -> Graph:
    def checked(given: Graph) -> Graph:
        result: object = transform(given)
        if not isinstance(result, Graph):
            raise TypeError(f"it must return a Graph, not {type(result).__name__}")
        return result

    return without_stale_saves(graph, checked(_inside(checked, graph)))
