import pytest
import torch

collect_ignore = ["clients"]  # `make test-clients` names them
# These start first, so that no worker is left alone with one at the end.
LONG_FILES = (
    *("test_sanitizers.py", "test_ray.py", "test_manual.py", "test_install.py", "test_compute_compiled.py"),
    *("test_compute_interpreted.py", "test_nvcc.py", "test_realign_compiled.py", "test_pretrained.py"),
    *("test_graphs.py", "test_realign_interpreted.py", "test_docs.py", "test_vector_widths.py"),
)


def pytest_addoption(parser):
    parser.addoption(
        "--combinations", type=int, default=42, help="the random combinations of features to try"
    )
    parser.addoption(
        "--graphs", action="store_true", help="decode on the CPU through the stand-in for graphs"
    )


@pytest.fixture(scope="session", autouse=True)
def graphs_everywhere(request):
    if not request.config.getoption("--graphs"):
        yield
        return
    from tests.stand_in import graphs_on_cpu

    with graphs_on_cpu():
        yield


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: item.path.name not in LONG_FILES)
    if config.getoption("--graphs"):
        items[:] = [item for item in items if not item.get_closest_marker("eager")]
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))
