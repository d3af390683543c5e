"""Runs the Python examples of the manual. The page on jobs has a test of its own."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.hub
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.name != "jobs.md" and BLOCK.search(page.read_text())],
    ids=lambda page: page.name,
)
def test_examples_run(page):
    names = {}
    for block in BLOCK.findall(page.read_text()):
        exec(compile(block.replace("SmolLM2-1.7B", "SmolLM2-135M"), page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
