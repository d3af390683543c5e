"""Imports run one way, and transformers' private names stay in one file."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
# From the top down. A module may import those of its own line, and of any line below.
LAYERS = [
    ("__main__", "cli", "ray", "compare", "jobs"),
    ("decoder",),
    ("hf.hook", "hf.lockstep", "assembly", "loading", "options"),
    ("requests",),
    ("engine",),
    ("drafters",),
    ("model", "exact"),
    ("cache", "hf.dynamic_cache"),
    ("hf.private", "hf", "messages", "errors", "stats", "progress"),
]


def modules(package, root):
    for path in sorted((root / package).rglob("*.py")):
        yield ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"), path


SOURCES = dict(modules("batchspec", ROOT / "python"))


def imports(name, path):
    package = name.split(".") if path.name == "__init__.py" else name.split(".")[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            home = ".".join([*base, *filter(None, [node.module])])
            yield from (f"{home}.{a.name}" if f"{home}.{a.name}" in SOURCES else home for a in node.names)


def depth(name):
    """The top-level package only names the public classes, so importing it is importing the decoder."""
    short = name.removeprefix("batchspec.") if name != "batchspec" else "decoder"
    places = {part: i for i, layer in enumerate(LAYERS) for part in layer}
    return places[max((part for part in places if f"{short}.".startswith(f"{part}.")), key=len)]


def test_imports_run_one_way():
    graph = {name: set(imports(name, path)) & SOURCES.keys() for name, path in SOURCES.items()}
    upward = [(name, other) for name in graph for other in graph[name] if depth(other) < depth(name)]
    assert not upward
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle


def test_kernels_and_benchmarks_import_nothing_from_above():
    for package, banned in (("specdec_kernels", {"batchspec", "transformers"}), ("bench", {"tests"})):
        for name, path in modules(package, ROOT):
            assert not {other.split(".")[0] for other in imports(name, path)} & banned, name


def test_the_private_names_that_we_use_appear_only_in_hf():
    text = (ROOT / "python/batchspec/hf_private.py").read_text()
    names = set(re.findall(r'[."](_[a-z]\w+)', text))
    assert "_attn_implementation" in names
    for name, path in SOURCES.items():
        if not name.startswith("batchspec.hf."):
            assert not names & set(re.findall(r'[."](_[a-z]\w+)', path.read_text())), name
