import enum

import pytest
import torch
from attrs import evolve, field, frozen

import sferic
from sferic.ir import Graph, IRError, ParseError, Region, evaluate, parse, verify
from sferic.ir.graph import GraphRole
from sferic.ir.records import UNCOMPILED
from sferic.ir.regions import CudaGraphRegion, FusionRegion, Overwrite, PatternRegion
from sferic.ir.rewriting import map_nested, outline, rewrite

SINE = parse("graph sine(%x: f32[2]) {\n  %y: f32[2] = aten.sin(%x)\n  return %y\n}")
COSINE = parse(str(SINE).replace("sin", "cos"))


class Speed(enum.Enum):
    SLOW = 0
    FAST = 1


@frozen
class Stage:
    speed: Speed
    body: Graph | None = None
    meaning: Graph | None = field(default=None, metadata=UNCOMPILED)


@frozen
class StagedRegion(Region):
    kind = "staged"
    stages: tuple[Stage, ...]
    label: str = ""


STAGED = StagedRegion(SINE, (Stage(Speed.SLOW), Stage(Speed.FAST, SINE, SINE)), "a }")


def holding(region):
    return evolve(SINE, nodes=(evolve(SINE.nodes[0], op=region),))


def test_a_new_kind_needs_only_its_class():
    graph = verify(holding(STAGED))
    assert 'region.staged(%x, label="a }") {' in str(graph) and "  Stage(speed=Speed.SLOW),\n" in str(graph)
    assert parse(str(graph)) == graph
    x = torch.randn(2)
    assert torch.equal(evaluate(graph, x)[0], x.sin())


def test_passes_reach_the_graphs_in_records_unless_they_are_uncompiled():
    graph = map_nested(holding(STAGED), lambda _: COSINE, StagedRegion)
    assert graph.nodes[0].op.graphs == (COSINE, COSINE, SINE)
    assert [str(node.op) for node in graph.walk()] == ["region.staged", "aten.cos", "aten.cos"]
    assert map_nested(holding(STAGED), lambda _: COSINE, FusionRegion) == holding(STAGED)


@pytest.mark.parametrize(
    ("region", "message"),
    [
        (FusionRegion(SINE, ((0, 0),)), "`may_overwrite` of FusionRegion must be of type"),
        (FusionRegion(SINE, (Overwrite(0, True),)), "`argument` of Overwrite must be of type int"),
        (FusionRegion(SINE, (Overwrite(0, 1),)), "no argument 1"),
        (CudaGraphRegion(SINE, (1,)), "no output 1"),
        (PatternRegion(SINE, 0, 2), "doesn't have 2 arguments"),
        (StagedRegion(SINE, (Stage(Speed.FAST, evolve(SINE, nodes=())),)), "used before it is defined"),
    ],
)
def test_the_verifier_checks_fields(region, message):
    with pytest.raises(IRError, match=message):
        verify(holding(region))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("label=", "title=", "StagedRegion has no field `title`"),
        ("speed=Speed.SLOW", "", "Stage needs the field `speed`"),
        ("Speed.SLOW", "1", "`speed` of Stage must be of type"),
        ("Speed.SLOW", "Speed.NONE", "Speed.NONE"),
        ("format 2", "format 3", "reads formats 1 to 2, not 3"),
    ],
)
def test_the_parser_names_a_wrong_field(old, new, message):
    with pytest.raises(ParseError, match=message):
        parse(str(holding(STAGED)).replace(old, new))


def test_a_region_can_be_made_by_the_name_of_its_kind():
    assert Region("fusion", (SINE,)) == FusionRegion(SINE)
    assert outline(SINE, [[0]], FusionRegion).nodes[0].op.kind == "fusion"
    region = Region("mine", (SINE, COSINE), (("block", 64),))
    assert isinstance(region, Region)
    assert (region.kind, region.graphs, region.option("block")) == ("mine", (SINE, COSINE), 64)
    assert parse(str(verify(holding(region)))) == holding(region)


def test_a_graphs_role_comes_from_its_region_and_not_from_its_name():
    named = evolve(SINE, name="cuda_graph")
    held = CudaGraphRegion(SINE).graph
    assert (named.role, held.role) == (GraphRole.PLAIN, GraphRole.CUDA_GRAPH) and held == SINE
    assert rewrite(held, lambda node: None).role is GraphRole.CUDA_GRAPH


def test_each_backward_has_its_role_until_it_is_built():
    fast = sferic.compile(lambda x, y: (x.sin(), y.cos()), executors=["torch"])
    fast(*(torch.ones(2, requires_grad=True) for _ in range(2)))
    roles = {name: graph.role for name, graph in sferic.graphs(fast).items() if name.startswith("finish.")}
    assert roles == {
        "finish.forward": GraphRole.PLAIN,
        "finish.backward": GraphRole.BACKWARD,
        "finish.backward_1": GraphRole.BACKWARD,
    }
