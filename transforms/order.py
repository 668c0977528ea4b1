"""The passes, in the order in which they run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from attrs import frozen

from sferic.ir.definitions import Rule
from sferic.ir.graph import Graph, Node
from sferic.ir.regions import AutogradRegion, CudaGraphRegion
from sferic.ir.rewriting import Pass, map_nested
from sferic.transforms.autograd import differentiate, locate_saves, watch_outputs, without_stale_saves
from sferic.transforms.cuda_graphs import capture_cuda_graphs
from sferic.transforms.functionalization import functionalize
from sferic.transforms.pin import pin
from sferic.transforms.placement import Placed, after
from sferic.transforms.reinplace import reinplace
from sferic.transforms.simplification import simplify, without_gradients
from sferic.transforms.streams import order_streams, own_early, protect_transfers

__all__ = ["PASSES", "Context", "check_transforms", "ordered_passes"]


@frozen
class Context:
    """What the passes need from the layers that they can't import."""

    overlaps: tuple[tuple[int, ...], ...]  # the groups of inputs that share memory
    cuda_graphs: bool
    claim_patterns: Pass  # wraps the patterns for which an executor brings its own gradient
    gradient: Callable[[Node], Rule | None]
    decomposed: Callable[[Node], bool]  # whether a node will be claimed in pieces
    claim: Pass
    finish: Pass


def _functionalize(graph: Graph, context: Context) -> Graph:
    return own_early(
        functionalize(locate_saves(watch_outputs(protect_transfers(graph)), context.overlaps), context.overlaps)
    )


def _reinplace(graph: Graph, context: Context) -> Graph:
    graph = _inside(lambda inner: order_streams(reinplace(inner, outermost=False), outermost=False), graph)
    return order_streams(reinplace(graph))


def _autograd(graph: Graph, context: Context) -> Graph:
    return differentiate(context.claim_patterns(graph), context.gradient, context.decomposed)


PASSES: dict[str, Callable[[Graph, Context], Graph]] = {
    "functionalize": _functionalize,
    "simplify": lambda graph, _: simplify(without_gradients(graph), keep_errors=True),
    "autograd": _autograd,
    "cuda_graphs": lambda graph, _: capture_cuda_graphs(graph),
    "pin": lambda graph, _: pin(_inside(pin, graph)),
    "claim": lambda graph, context: context.claim(graph),
    "reinplace": _reinplace,
    "finish": lambda graph, context: context.finish(graph),
}


def _inside(transform: Pass, graph: Graph) -> Graph:
    """Apply a pass to the forward, backward and CUDA graphs nested in a graph, innermost first."""
    return map_nested(graph, lambda inner: transform(_inside(transform, inner)), AutogradRegion, CudaGraphRegion)


def ordered_passes(context: Context, transforms: Sequence[Pass] = ()) -> list[tuple[str, Pass]]:
    """Every pass of one compilation, under a name of its own. Users' passes at one place keep their order."""
    placed = [_placed(transform) for transform in transforms]
    passes: dict[str, Pass] = {}

    def add_placed(side: str, anchor: str) -> None:
        for transform in placed:
            if (transform.side, transform.anchor) == (side, anchor):
                name, count = transform.name, 1
                while name in passes or name in PASSES or name in ("captured", "build"):
                    count += 1
                    name = f"{transform.name}_{count}"
                passes[name] = functools.partial(_everywhere, transform)

    for name, run in PASSES.items():
        add_placed("before", name)
        if name != "cuda_graphs" or context.cuda_graphs:
            passes[name] = functools.partial(_with_context, run, context)
        add_placed("after", name)
    return list(passes.items())


def check_transforms(transforms: Sequence[object]) -> None:
    """Raise at once for what is no pass, or has no place."""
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


def _with_context(run: Callable[[Graph, Context], Graph], context: Context, graph: Graph) -> Graph:
    return run(graph, context)


def _everywhere(transform: Pass, graph: Graph) -> Graph:
    return without_stale_saves(graph, transform(_inside(transform, graph)))
