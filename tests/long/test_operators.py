"""The census of PyTorch's operators: to an engine when traced, and to ONNX in other forms."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.census import forks, table
from tests.figures import claimed, claimed_by_census

pytestmark = pytest.mark.long

FAULTS = ("wrong", "invalid", "crashed")


@pytest.fixture(scope="module")
def census(tensorrt, tmp_path_factory):
    """In a new process, since one that has run a convolution cannot fork."""
    results = tmp_path_factory.mktemp("census") / "census.jsonl"
    command = [sys.executable, "-m", "tests.census.run", results]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    return list(forks.read(results).values())


def test_most_operators_become_an_engine_and_none_is_wrong(census):
    assert [record for record in census if record.get("verdict") in ("WRONG", "crashed")] == []
    tally = Counter(record["verdict"] for record in table.counted(census))
    engines, total = claimed_by_census("operators")
    assert (tally["engine"] >= engines, tally.total()) == (True, total), tally


def test_no_operator_lifts_to_a_wrong_graph_and_most_take_dynamic_axes(census):
    runs = [(record["name"], *each) for record in census for each in record.get("lifted", ())]
    assert [(name, kind, why) for name, _, kind, why in runs if kind in FAULTS] == []
    tried = {name for name, free, _, _ in runs if free}
    refused = {name for name, free, kind, _ in runs if free and kind != "converted"}
    assert len(tried - refused) >= claimed("operators with dynamic axes", "Converted")
