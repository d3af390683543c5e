"""The manual's table of families is the one that the last sweep gave."""

import json
from pathlib import Path

import pytest

from tests.families.sweep import RESULTS, table


@pytest.mark.parametrize("key", ["families", "images"])
def test_the_manual_has_the_recorded_table_and_no_family_failed(key):
    records = json.loads(RESULTS.read_text())[key]
    assert table(records) in (Path(__file__).parents[2] / "docs/limits.md").read_text()
    assert not {record["result"] for record in records.values()} & {"differs", "crashes"}
