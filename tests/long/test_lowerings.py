"""Every rule of the repairs and of both edge targets, on values that noise lacks."""

import gc

import pytest

from modelkiln.targets.base import TargetRefusal
from modelkiln.targets.dlc.target import DlcTarget
from modelkiln.targets.executorch.target import ExecuTorchTarget
from tests import lowered
from tests.lowered_cases import CASES, WIDE
from tests.targets.dlc.conftest import qnn  # noqa: F401
from tests.targets.executorch.conftest import executorch  # noqa: F401

pytestmark = pytest.mark.long
EVERY = [(name, odd) for name, case in CASES.items() for odd in case.kinds]
ROUNDS = 3
NO_DLC = dict.fromkeys(WIDE, "32 bits") | {
    "max pooling with positions": "as a whole",
    "unpooling": "as a whole",
    "roi pool": "control flow",
}
"""The cases that QNN cannot compute, and words of the refusal."""


@pytest.fixture
def _old_objects_frozen():
    """Lowering leaves objects behind, and each collection of garbage would look at them all."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def _thawed():
    yield
    gc.unfreeze()


def test_the_repairs_keep_the_meaning():
    repaired = [lowered.assert_repairs_equal(CASES[name], odd, ROUNDS) for name, odd in EVERY]
    assert sum(repaired) >= 90


@pytest.fixture(scope="module")
def dlc(qnn):  # noqa: F811
    """One for all, since it remembers what QNN said of each form of node."""
    return DlcTarget()


@pytest.mark.parametrize(("name", "odd"), EVERY)
def test_qnn_computes_the_meaning_or_the_job_is_refused(dlc, name, odd, tmp_path, request):
    if name == "division by a negated zero":
        request.applymarker(pytest.mark.xfail(strict=True, reason="QNN cannot tell -0 from 0."))
    if name in NO_DLC:
        with pytest.raises(TargetRefusal, match=NO_DLC[name]):
            lowered.built_for(dlc, CASES[name].context(odd), tmp_path)
    else:
        lowered.assert_target_equal(dlc, CASES[name], odd, tmp_path, ROUNDS)


@pytest.mark.usefixtures("executorch", "_old_objects_frozen")
@pytest.mark.parametrize(("name", "odd"), EVERY)
def test_executorch_computes_the_meaning(name, odd, tmp_path):
    lowered.assert_target_equal(ExecuTorchTarget(), CASES[name], odd, tmp_path, ROUNDS)
