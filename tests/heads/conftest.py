import pytest

from tests.heads import oracles

KINDS = {"dflash": oracles.assistant, "eagle3": oracles.specforge, "mtp": oracles.glm4_moe}


@pytest.fixture(scope="session", params=KINDS)
def case(request, tmp_path_factory):
    """One head of each kind. Tests must not change it."""
    return KINDS[request.param](tmp_path_factory.mktemp(request.param))
