"""What chooses among the tests leaves out no more than it should."""

from pathlib import Path

import pytest

from tests.conftest import LONG_FILES, ON_TRANSFORMERS
from tests.decoding.support import sampled, two_modes


def test_the_listed_files_and_tests_exist():
    for entry in (*LONG_FILES, *ON_TRANSFORMERS):
        path, _, name = entry.partition("::")
        assert f"def {name.partition('[')[0]}" in (Path(__file__).parent / path).read_text("utf-8"), entry


@pytest.mark.parametrize("name", "abcd")
def test_a_sample_has_each_value_of_each_axis(name):
    def test():
        pass

    test.__name__ = name
    (mark,) = sampled(mode=two_modes, size=range(5), kind="xyz")(test).pytestmark
    modes, sizes, kinds = zip(*mark.args[1], strict=True)
    assert (sorted(sizes), set(kinds)) == ([0, 1, 2, 3, 4], set("xyz"))
    assert {value for mode in modes for value in mode.values()} == {"aligned", "ragged", "eqspec", "exspec"}
