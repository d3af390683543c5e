import gc
import zlib
from pathlib import Path

import pytest
import torch

collect_ignore = ["clients"]  # `make test-clients` names them
# Workers take whole files. These go first, longest first, so that no worker is left alone with one.
LONG_FILES = (
    "test_install.py",
    "kernels/triton_host/test_compute_compiled.py",
    "kernels/cuda_host/test_sanitizers.py",
    "kernels/triton_host/test_compute_interpreted.py",
    "decoding/test_compile.py",
    "jobs/test_ray.py",
    "jobs/test_resume.py",
    "test_draft_length.py",
    "combinations/test_combinations.py",
    "kernels/triton_host/test_realign_compiled.py",
    "kernels/cuda_host/test_nvcc.py",
    "test_docs.py",
    "decoding/test_graphs.py",
    "decoding/test_exact.py",
    "test_bench.py",
    "jobs/test_manual.py",
    "kernels/triton_host/test_realign_interpreted.py",
    "test_vector_widths.py",
    "decoding/test_pretrained.py",
)
# How the names begin of the tests that depend on the release of transformers. They get the marker `oldest`.
ON_TRANSFORMERS = (
    # Its models, and what is read from them or rewritten in them.
    "decoding/test_families.py",
    "decoding/test_fusions.py",
    "decoding/test_hybrid.py",
    "decoding/test_isolation.py",
    "decoding/test_norms.py",
    "decoding/test_compile.py::test_families",
    "decoding/test_exact.py::test_experts",
    "decoding/test_exact.py::test_families",
    "decoding/test_wrapped_models.py::test_a_model_that_is_changed",
    "decoding/test_wrapped_models.py::test_an_adapter",
    # Its `generate`, caches and loaders.
    "decoding/test_callbacks.py",
    "decoding/test_dynamic_cache.py",
    "decoding/test_hook.py",
    "decoding/test_loading.py",
    "decoding/test_settings.py",
    "decoding/test_exact_ops.py::test_warpers",
    "requests/test_numbers.py::test_warping",
    # Its masks and experts, which must not read the device or break a capture.
    "decoding/test_costs.py::test_a_forward_never_reads",
    "decoding/test_graphs.py::test_a_model_that_reads",
    "decoding/test_graphs.py::test_a_window",
    "decoding/test_graphs.py::test_eager_attention",
    "decoding/test_graphs.py::test_experts",
    "decoding/test_graphs.py::test_recurrent_state",
    "decoding/test_graphs.py::test_windows",
    *(
        f"combinations/test_combinations.py::test_every_row_gets_what_stock_gives_it_alone[{seed}]"
        for seed in range(6)
    ),
)


def pytest_addoption(parser):
    parser.addoption(
        "--combinations", type=int, default=42, help="the random combinations of features to try"
    )
    parser.addoption(
        "--graphs", action="store_true", help="decode on the CPU through the stand-in for graphs"
    )
    parser.addoption("--sample", type=int, metavar="N", help="run only N of the tests, always the same")


@pytest.fixture(scope="session", autouse=True)
def graphs_everywhere(request):
    if not request.config.getoption("--graphs"):
        yield
        return
    from tests.stand_in import graphs_on_cpu

    with graphs_on_cpu():
        yield


def path_of(item):
    return item.path.relative_to(Path(__file__).parent).as_posix()


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """Marks the tests before `-m` selects among them, and then samples and orders what it leaves."""
    for item in items:
        if f"{path_of(item)}::{item.name}".startswith(ON_TRANSFORMERS):
            item.add_marker(pytest.mark.oldest)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
    yield
    if config.getoption("--graphs"):
        items[:] = [item for item in items if not item.get_closest_marker("eager")]
    if count := config.getoption("--sample"):  # by hash, so that a new test displaces at most one other
        chosen = set(sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode()))[:count])
        items[:] = [item for item in items if item in chosen]
    places = {path: place for place, path in enumerate(LONG_FILES)}
    items.sort(key=lambda item: places.get(path_of(item), len(places)))


def pytest_collection_finish():
    """Spares every later garbage collection a walk through all that has been imported."""
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports its objects as leaked
