"""The target `executorch`. For the corpus, the judge runs each .pte itself, on fresh inputs."""

import os
import signal

import numpy as np
import pytest

from tests import edge_graphs
from tests.running import ROOT

pytestmark = pytest.mark.long


def test_the_archives_of_older_releases_convert(judged):
    assert len(judged(ROOT / "tests/corpus/archives", "executorch").converted) == 8


def test_the_cases_convert_or_have_a_code(built, judged):
    converted = judged(built("cases"), "executorch").converted
    assert len(converted) >= 85
    assert not any(name.startswith("impossible") for name in converted)


def test_the_zoo_converts_or_has_a_code(built, judged):
    assert len(judged(built("zoo"), "executorch").converted) >= 12


@pytest.mark.parametrize("name", edge_graphs.GRAPHS)
def test_each_family_of_operators_runs_in_the_runtime(convert, name, tmp_path):
    file, _ = edge_graphs.saved(name, tmp_path)
    report = convert(file, edge_graphs.GRAPHS[name][0], target="executorch", repairs="none").report
    assert report.status == "succeeded", report.failure


def test_a_runtime_that_aborts_or_refuses_is_an_error_and_not_our_end(convert, linear):
    from modelkiln.targets.executorch.runner import PteRuntimeError, pte_runner

    result = convert(linear, {"name": "x", "shape": [2, 4]}, target="executorch")
    with pte_runner(result.out / "model.pte", ["x"], ["y"]) as runner:
        with pytest.raises(PteRuntimeError, match="resize"):
            runner.run({"x": np.zeros((3, 4), np.float32)})
        assert runner.run({"x": np.zeros((2, 4), np.float32)})["y"].shape == (2, 3)
        os.kill(runner._pid, signal.SIGABRT)
        with pytest.raises(PteRuntimeError, match=r"crashed \(Aborted"):
            runner.run({"x": np.zeros((2, 4), np.float32)})
