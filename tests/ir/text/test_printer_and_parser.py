"""Printing, parsing, drawing and comparing graphs."""

import contextlib
import importlib
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
from attrs import evolve
from hypothesis import given, settings
from hypothesis import strategies as st

import sferic
from sferic.ir import ParseError, diff, parse, to_dot, verify
from sferic.ir.definitions import implementation
from sferic.ir.graph import Source
from sferic.ir.text import in_colour
from sferic.ir.text.tokens import MAX_NESTING

# Users store printed graphs, so this file must parse in every later release. Add to it; never change a line.
TEXT = (Path(__file__).parent / "format_2" / "every_form.sferic").read_text()


def test_every_form_reads_back_as_it_was_printed():
    graph = parse(TEXT)
    assert str(graph) + "\n" == TEXT
    assert parse(str(graph)) == graph


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace("  ", "\t"),
        lambda text: text.replace("\n", "  \n\n  # a remark }\n"),
        lambda text: text.rstrip(),
    ],
)
def test_editors_habits_change_nothing(respell):
    assert parse(respell(TEXT)) == parse(TEXT)


@pytest.mark.parametrize(
    ("line", "column", "message"),
    [
        ("  %y: f32[2] = aten.sin(%z)", 25, "%z is not defined"),
        ("  %y: f33[2] = aten.sin(%x)", 7, "no dtype"),
        ("  %y: f32[2] = aten.sine(%x)", 16, "no op called aten.sine"),
        ("  %y: f32[2] = aten.sin(%x, 1)", 16, "at most 1 arguments"),
        ("  %x: f32[2] = aten.sin(%x)", 3, "defined twice"),
        ("  %y: f32[2//0] = aten.sin(%x)", 12, "division by zero"),
        ("  %y: f32[2] = aten.mul.Tensor(%x, __import__('os'))", 36, "found '__import__'"),
        ("  %y: f32[2] = prims.constant(literal(f32[2], [1.0]))", 31, "don't fit"),
        ("  %y: f32[2] = aten.view(%x, " + "[" * 5000, 30 + MAX_NESTING - 1, "nest at most"),
    ],
)
def test_an_error_gives_line_and_column(line, column, message):
    with pytest.raises(ParseError, match=message) as caught:
        parse(f"graph f(%x: f32[2]) {{\r\n\r\n{line}\n  return %x\n}}")
    assert (caught.value.line, caught.value.column) == (3, column)


def test_a_size_that_would_multiply_out_without_end_is_refused():
    product = "*".join(f"(s{2 * n} + s{2 * n + 1})" for n in range(40))
    with pytest.raises(ParseError, match="too large"):
        parse(f"graph f(%x: f32[{product}]) {{ return }}")


SCRAPS = st.sampled_from([*'[](){},:=%@"#-*!\\\n\0', "//", "9" * 5000, "1e999", "s9", "é", "٣", "None", "literal("])
EDITS = st.lists(st.tuples(st.integers(0, len(TEXT)), st.integers(0, 12), SCRAPS | st.text(max_size=3)), max_size=3)


def damage_and_parse(edits):
    text = TEXT
    for start, length, insertion in edits:
        text = text[:start] + insertion + text[start + length :]
    try:
        graph = parse(text)
    except ParseError as error:
        assert error.line >= 1 and error.column >= 1
    else:
        assert parse(str(verify(graph))) == graph


@settings(max_examples=500, derandomize=True, deadline=None)
@given(EDITS)
def test_damaged_text_is_a_graph_or_a_parse_error(edits):
    damage_and_parse(edits)


@pytest.mark.slow
@settings(max_examples=20_000, deadline=None)
@given(EDITS)
def test_much_damaged_text_is_a_graph_or_a_parse_error(edits):
    damage_and_parse(edits)


def test_users_strings_stay_text():
    hostile = '"]; evil -> <script>\n'
    graph = parse(TEXT)
    nodes = tuple(evolve(node, source=Source(hostile, 1), executor=hostile) for node in graph.nodes)
    graph = evolve(graph, nodes=nodes)
    assert "<script>" not in graph._repr_html_()
    assert parse(str(graph)) == graph
    for line in to_dot(graph).splitlines():
        unquoted = line.replace("\\\\", "").replace('\\"', "").split('"')
        assert len(unquoted) % 2 == 1 and "evil" not in "".join(unquoted[::2])


def test_dot_draws_regions_and_edges():
    dot = to_dot(parse(TEXT))
    assert 'subgraph cluster_node_12 { label="region.fusion by cpu";' in dot
    assert "input0 -> node_12_0;" in dot and "node_12_0 -> result;" in dot


def test_diff_shows_only_what_changed():
    before, after = parse(TEXT), parse(TEXT.replace("prims.tanh", "prims.erf"))
    changed = [line for line in diff(before, after).splitlines()[2:] if line[0] in "+-"]
    assert [line[0] for line in changed] == ["-", "+"] and "prims.erf" in changed[1]
    assert diff(before, before) == ""


def test_colour_is_for_terminals_only(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert in_colour(TEXT) == TEXT
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert "\x1b[36m%x\x1b[0m" in in_colour(TEXT)


def test_every_op_of_ours_is_known_to_a_process_that_only_parses():
    for module in pkgutil.walk_packages(sferic.__path__, "sferic."):
        if module.name.startswith(("sferic.frontends", "sferic.transforms", "sferic.runtime", "sferic.executors")):
            with contextlib.suppress(ImportError):  # a GPU library may be absent
                importlib.import_module(module.name)
    ours = set(implementation.rules)
    assert {"random.seed_all", "distributed.collective", "memory.own", "autograd.leaf"} <= ours
    script = "import sys, sferic.ir as ir\nfor name in sys.argv[1:]: ir.verifier.require_known(ir.Op(name))"
    subprocess.run([sys.executable, "-c", script, *ours], check=True)
