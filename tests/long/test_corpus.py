"""The corpus through the service. Every run also asserts 0 WRONG, and a report for each job."""

import pytest

from modelkiln.contracts.report import STAGES
from tests.figures import claimed
from tests.running import Service

pytestmark = pytest.mark.long


@pytest.mark.parametrize("name", ["cases", "zoo", "everyday", "archives"])
def test_a_set_becomes_onnx(built, judged, name):
    assert len(judged(built(name), "onnx").converted) >= claimed(name, "ONNX")


@pytest.mark.parametrize("name", ["cases", "zoo", "newcomers", "archives"])
def test_a_set_becomes_engines(built, judged, name):
    assert len(judged(built(name)).converted) >= claimed(name, "TensorRT")


def test_with_no_repairs_each_case_becomes_an_engine_or_names_its_line(built, judged):
    verdicts = judged(built("cases"), repairs="none")
    assert len(verdicts.converted) >= claimed("cases", "With no repairs")
    assert verdicts.refused == set()


@pytest.mark.parametrize("kind", ["wrong", "sound", "field", "forms"])
def test_recorded_models_convert_and_are_right_on_their_own_inputs(replayed, kind):
    count = claimed(name := f"recorded/{kind}", "ONNX")
    assert replayed(name) == {"cases": count, "converted": count, "refused": 0, "WRONG": 0}


def test_resnet18_becomes_an_engine_that_holds_its_weights(built, judged, tmp_path):
    assert judged(built("zoo", "resnet18")).converted == {"resnet18"}
    assert (tmp_path / "results/resnet18/model.engine").stat().st_size > 10**7


def test_its_logs_and_dumps_come_back_after_a_restart(built, tmp_path, tensorrt):
    def records(service, job):
        base, stages = f"/v1/jobs/{job['id']}/stages", job["report"]["stages"]
        paths = [f"{base}/{stage}/log" for stage in STAGES]
        paths += [f"{base}/{s['name']}/dumps/{name}" for s in stages for name in s["dumps"]]
        return [service.api.get(path).raise_for_status().text for path in paths]

    with Service(tmp_path) as service:
        image = {"name": "x", "shape": [1, 3, 64, 64]}
        job = service.convert(built("zoo", "resnet18") / "resnet18.pt", inputs=[image])
        before = records(service, job)
    assert (len(before), all(before)) == (12, True)
    with Service(tmp_path) as service:
        assert records(service, job) == before
