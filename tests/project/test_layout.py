"""Rules for the source that import-linter can't state. An import inside a function counts like any other."""

import ast
import collections
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = ["api", "ir", "frontends", "transforms", "registry", "executors", "runtime"]


def module_name(path):
    parts = ("sferic", *path.relative_to(ROOT).with_suffix("").parts)
    return ".".join(parts).replace("sferic.api", "sferic").removesuffix(".__init__")


def sources_of(*layers):
    sources = {module_name(path): path.read_text() for layer in layers for path in (ROOT / layer).rglob("*.py")}
    assert len(sources) > len(layers)
    return sources


def imported_at_run_time(node, modules):
    if isinstance(node, ast.Import):
        return {alias.name for alias in node.names}
    if isinstance(node, ast.ImportFrom):
        names = [f"{node.module}.{alias.name}" for alias in node.names]
        return {name if name in modules else node.module for name in names}
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    children = node.orelse if is_for_types else ast.iter_child_nodes(node)
    return {name for child in children for name in imported_at_run_time(child, modules)}


def circle_in(sources):
    imports = {name: imported_at_run_time(ast.parse(text), sources) for name, text in sources.items()}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return " imports ".join(reversed(error.args[1]))
    return None


def test_the_package_has_no_import_circle():
    assert circle_in(sources_of(*LAYERS)) is None


@pytest.mark.parametrize(
    ("text", "is_circle"),
    [("import p.a", True), ("def f():\n from p import a", True), ("if TYPE_CHECKING:\n from p.a import A", False)],
)
def test_a_planted_circle_is_found(text, is_circle):
    assert (circle_in({"p.a": "from p.b import B", "p.b": text}) is not None) == is_circle


def test_no_layer_imports_the_api():
    api, modules = sources_of("api").keys(), sources_of(*LAYERS)
    for name in modules.keys() - api:
        assert not imported_at_run_time(ast.parse(modules[name]), modules) & api, name


def test_no_two_classes_share_a_name():
    homes = collections.defaultdict(list)
    for module, text in sources_of(*LAYERS).items():
        for node in ast.parse(text).body:
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(module)
    assert not {name: modules for name, modules in homes.items() if len(modules) > 1}
