"""The corpus through the service. Every run also asserts 0 WRONG, and a report for each job."""

import pytest

from modelkiln.contracts.report import STAGES
from tests.running import ROOT, Service

pytestmark = pytest.mark.long


def test_every_case_that_can_becomes_onnx(built, judged, corpus):
    possible = {name for name in corpus if not name.startswith("impossible")}
    assert judged(built("cases"), "onnx").converted >= possible


def test_the_cases_become_engines_or_are_explained(built, judged):
    verdicts = judged(built("cases"), repairs="none")
    assert len(verdicts.converted) >= 56
    assert not any(name.startswith("impossible") for name in verdicts.converted)
    assert verdicts.refused == set()


def test_repairs_turn_the_cases_into_engines(built, judged, corpus):
    converted = judged(built("cases")).converted
    headline = {name for name, case in corpus.items() if case.module.__module__ == "cases_headline"}
    assert len(headline) == 8
    assert converted >= headline
    assert len(converted) >= 80
    assert not any(name.startswith("impossible") for name in converted)


def test_repairs_turn_the_zoo_into_engines(built, judged):
    """Two of the fourteen are detectors, so this takes a whole one."""
    assert len(judged(built("zoo")).converted) >= 13


def test_repairs_turn_newcomers_into_engines(built, judged):
    """docs/figures.md says why two fail."""
    assert len(judged(built("newcomers")).converted) >= 18


@pytest.mark.parametrize(
    ("folder", "count"),
    [
        ("recorded/wrong", 15),
        ("recorded/sound", 11),
        ("recorded/field", 30),
        ("recorded/forms", 14),
    ],
)
def test_recorded_models_convert_and_are_right_on_their_own_inputs(replayed, folder, count):
    assert replayed(folder) == {"cases": count, "converted": count, "refused": 0, "WRONG": 0}


def test_the_zoo_becomes_onnx(built, judged):
    assert len(judged(built("zoo"), "onnx").converted) == 14


def test_everyday_models_become_onnx(built, judged):
    assert len(judged(built("everyday"), "onnx").converted) == 20


@pytest.mark.parametrize("target", ["onnx", "tensorrt"])
def test_the_archives_of_older_releases_convert(judged, target):
    assert len(judged(ROOT / "tests/corpus/archives", target).converted) == 8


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
