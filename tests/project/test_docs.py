import ast
import itertools
import pkgutil
import re
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page):
    """The page's Python blocks as one script, on the page's own line numbers."""
    lines, inside = [], False
    for line in page.read_text().splitlines():
        if line.startswith("```"):
            inside, line = line == "```python", ""
        lines.append(line if inside else "")
    return "\n".join(lines)


@pytest.mark.filterwarnings("ignore:sferic. executor .(nvfuser|triton|cupy). is unavailable")
@pytest.mark.parametrize("page", [page for page in PAGES if samples(page).strip()], ids=lambda page: page.name)
def test_the_samples_run(page):
    exec(compile(samples(page), str(page), "exec"), {"__name__": "samples"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def indexed_names():
    """The full name of each entry of api.md's index, where a heading gives a module and a table's rows its names."""
    index = (ROOT / "docs" / "api.md").read_text().partition("\n## Index of names\n")[2]
    names = set()
    for module, section in re.findall(r"(?s)### `([\w.]+)`\n(.*?)(?=\n### |\Z)", index):
        cells = " ".join(re.findall(r"(?m)^\| (.*?) \|", section))
        names |= {f"{module}.{name}" for name in re.findall(r"`(\w+)`", cells)}
    return names


def used_names(page):
    """What the page imports from a module of ours, or spells in full. Attributes of such a name don't count."""
    imports = [node for node in ast.walk(ast.parse(samples(page))) if isinstance(node, ast.ImportFrom)]
    paths = [f"{node.module}.{alias.name}" for node in imports for alias in node.names]
    paths += re.findall(r"(?<![\w./-])sferic(?:\.[A-Za-z_]\w*)+", page.read_text())
    for parts in [path.split(".") for path in paths if path.startswith("sferic.")]:
        prefixes = (".".join(parts[:end]) for end in range(2, len(parts) + 1))
        yield from itertools.islice((name for name in prefixes if not is_module(name)), 1)


def is_module(name):
    return isinstance(pkgutil.resolve_name(name), ModuleType)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_api_page_lists_every_name_that_a_page_uses(page):
    assert set(used_names(page)) - indexed_names() == set()


def test_the_api_page_lists_what_is_exported_and_nothing_that_is_gone():
    packages = [
        "sferic",
        *(f"sferic.{name}" for name in ("ir", "transforms", "executors", "executors.fusion", "testing")),
    ]
    exported = {f"{package}.{name}" for package in packages for name in pkgutil.resolve_name(package).__all__}
    assert all(map(is_module, exported - indexed_names()))
    for name in indexed_names():
        pkgutil.resolve_name(name)
