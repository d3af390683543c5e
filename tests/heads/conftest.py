import functools

import pytest

from tests.heads import oracles

KINDS = {"dflash": oracles.assistant, "eagle3": oracles.specforge, "mtp": oracles.glm4_moe}


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    return functools.cache(lambda kind: KINDS[kind](tmp_path_factory.mktemp(kind)))


@pytest.fixture(params=KINDS)
def case(request, cases):
    """One head of each kind. Tests must not change it."""
    return cases(request.param)
