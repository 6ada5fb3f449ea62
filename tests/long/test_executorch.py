"""The target `executorch`. For the corpus, the judge runs each .pte itself, on fresh inputs."""

import os
import signal

import numpy as np
import pytest

from tests import edge_graphs
from tests.figures import claimed

pytestmark = pytest.mark.long


@pytest.mark.parametrize("name", ["archives", "cases", "zoo"])
def test_a_set_converts_or_has_a_code(built, judged, name):
    assert len(judged(built(name), "executorch").converted) >= claimed(name, "ExecuTorch")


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
