"""Runs the Python examples of the manual. The pages on jobs and on images have tests of their own."""

import re
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    """The small model's first two layers, with its tokenizer and settings."""
    folder = tmp_path_factory.mktemp("shallow")
    AutoModelForCausalLM.from_pretrained(SMALL, num_hidden_layers=2).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMALL).save_pretrained(folder)
    return str(folder)


@pytest.mark.hub
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.name not in ("jobs.md", "images.md") and BLOCK.search(page.read_text())],
    ids=lambda page: page.name,
)
def test_examples_run(page, shallow):
    """Smaller models stand in. Only the guide's examples need a target whose answers make sense."""
    names, target = {}, SMALL if page.name == "usage.md" else shallow
    for block in BLOCK.findall(page.read_text()):
        exec(compile(block.replace(SMALL, shallow).replace(LARGE, target), page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
