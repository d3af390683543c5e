"""Imports run one way, and transformers' private names stay in one file."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
# From the top down. A module may import those of its own folder, and of any line below.
LAYERS = [
    ("__main__",),
    ("cli", "ray", "compare", "harness"),
    ("tools",),
    ("jobs",),
    ("decoder",),
    ("hf", "assembly"),
    ("drafting",),
    ("loading", "options"),
    ("checkpoints",),
    ("requests",),
    ("engine",),
    ("drafters",),
    ("sampling",),
    ("runtime",),
    ("model.probe",),
    ("model.model", "model.vision"),
    ("model.forward",),
    ("model.rewrite",),
    ("model.weights",),
    ("model",),
    ("cache", "exact"),
    ("progress",),
    ("hf_private", "messages", "errors", "stats", "signals", "spelling", "draft_names"),
]
DEPTHS = {part: i for i, layer in enumerate(LAYERS) for part in layer}
BENCHMARK_TESTS = ("tests.test_bench", "tests.test_gpu_check", "tests.kernels.test_microbenchmark")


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


def part_of(name):
    """The top-level package only names the public classes, so importing it is importing the decoder."""
    short = name.removeprefix("batchspec.") if name != "batchspec" else "decoder"
    return max((part for part in DEPTHS if f"{short}.".startswith(f"{part}.")), key=len)


def test_imports_run_one_way():
    graph = {name: set(imports(name, path)) & SOURCES.keys() for name, path in SOURCES.items()}
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle
    del graph["batchspec"]  # which names its classes for type checkers alone
    pairs = [(name, other) for name in graph for other in graph[name] if part_of(name) != part_of(other)]
    assert not [(name, other) for name, other in pairs if DEPTHS[part_of(other)] <= DEPTHS[part_of(name)]]


def test_kernels_benchmarks_and_the_products_tests_keep_to_themselves():
    banned = {"specdec_kernels": {"batchspec", "transformers"}, "bench": {"tests"}, "tests": {"bench"}}
    for package, others in banned.items():
        for name, path in modules(package, ROOT):
            if name not in BENCHMARK_TESTS:
                assert not {other.split(".")[0] for other in imports(name, path)} & others, name


def test_the_private_names_that_we_use_appear_in_one_file():
    names = set(re.findall(r'[."](_[a-z]\w+)', SOURCES["batchspec.hf_private"].read_text()))
    assert "_attn_implementation" in names
    for name, path in SOURCES.items():
        if name != "batchspec.hf_private":
            assert not names & set(re.findall(r'[."](_[a-z]\w+)', path.read_text())), name
