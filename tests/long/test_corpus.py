"""The corpus through the service. Every run also asserts 0 WRONG, and a report for each job."""

import pytest

pytestmark = pytest.mark.long


def test_the_cases_become_engines(built, judged):
    converted = judged(built("cases"))
    assert len(converted) >= 15
    assert not any(name.startswith("impossible") for name in converted)


def test_resnet18_becomes_an_engine_that_holds_its_weights(built, judged, tmp_path):
    assert judged(built("zoo", "resnet18")) == {"resnet18"}
    assert (tmp_path / "results/resnet18/model.engine").stat().st_size > 10**7
