import re
from pathlib import Path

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
