"""The docs' samples run, and the links, paths, make targets and names that they mention exist."""

import ast
import itertools
import pkgutil
import re
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FOLDERS = [path.name for path in ROOT.iterdir() if path.is_dir() and path.name.isalpha() and path.name != "build"]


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


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    """The anchor that GitHub gives to each heading."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


def missing_paths(page):
    """A path starts at a folder of the repository. A source file may also be named alone, in backquotes."""
    paths = re.findall(rf"(?<![\w./-])(?:{'|'.join(FOLDERS)})/[\w./*-]*", page.read_text())
    yield from (path for path in paths if not any(ROOT.glob(path.rstrip("./"))))
    for name in re.findall(r"`(\w+\.(?:py|c|h|cuh|cpp))`", prose(page)):
        if name != "model.py" and not any(any((ROOT / folder).rglob(name)) for folder in FOLDERS):  # ir.md's example
            yield name


def missing_targets(page):
    makefiles = "\n".join(path.read_text() for path in (ROOT / "Makefile", *ROOT.glob("mk/*.mk")))
    named = re.findall(r"(?m)(?:`|^(?:\w+=\S+ )?)make ([a-z][\w-]*)", page.read_text())
    return [target for target in named if f"\n{target}:" not in makefiles]


def stale_references(page):
    return [*broken_links(page), *missing_paths(page), *missing_targets(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_paths_and_make_targets_exist(page):
    assert stale_references(page) == []


def test_planted_stale_references_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `check=True` page\n```python\n# comment\n```\n"
        "[a](#a-checktrue-page) [b](page.md#comment) [c](#gone) [d](gone.md)\n"
        "`ir/ops/`, ir/graph.py. `ir/gone.py` `graph.py` `gone.py` `make lint` `make gone`\n"
    )
    assert stale_references(page) == ["page.md#comment", "#gone", "gone.md", "ir/gone.py", "gone.py", "gone"]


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
