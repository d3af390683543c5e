import pytest
import torch

collect_ignore = ["clients"]  # `make test-clients` names them


def pytest_addoption(parser):
    parser.addoption(
        "--graphs", action="store_true", help="decode on the CPU through the stand-in for graphs"
    )


@pytest.fixture(scope="session", autouse=True)
def graphs_everywhere(request):
    if not request.config.getoption("--graphs"):
        yield
        return
    from bench.stand_in import graphs_on_cpu

    with graphs_on_cpu():
        yield


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))
