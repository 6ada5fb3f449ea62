import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from app.jobs.schemas import EventData, JobSummary
from modelkiln import Spec
from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.report import STAGES
from modelkiln.contracts.requests import ConvertRequest
from tests.making import FREE_X, X
from tests.running import eventually, is_gone


@pytest.fixture(scope="module")
def done(service, linear, tensorrt):
    return service.convert(linear, inputs=[FREE_X], repairs="all", cache=False)


def events_of(service, job_id, **headers):
    text = service.api.get(f"/v1/jobs/{job_id}/events", headers=headers).text
    blocks = [block for block in text.split("\n\n") if block.startswith("id")]
    events = [dict(line.split(": ", 1) for line in block.split("\n")) for block in blocks]
    return [event | {"data": json.loads(event["data"])} for event in events]


def looping(service, endless):
    job_id = service.queue(endless, inputs=[X])
    eventually(lambda: "looping now" in service.log_of(job_id, "inspect"))
    return job_id


def test_a_model_goes_in_and_an_engine_comes_out(service, done):
    report = done["report"]
    assert (done["status"], report["status"], done["name"]) == (
        "succeeded",
        "succeeded",
        "linear.pt",
    )
    assert [stage["name"] for stage in report["stages"]] == list(STAGES)
    assert [artifact["name"] for artifact in report["artifacts"]] == ["model.onnx", "model.engine"]
    for artifact in report["artifacts"]:
        reply = service.api.get(f"/v1/jobs/{done['id']}/artifacts/{artifact['name']}")
        assert hashlib.sha256(reply.content).hexdigest() == artifact["sha256"]
        assert reply.headers["ETag"] == f'"{artifact["sha256"]}"'


def test_artifacts_are_served_in_ranges_and_conditionally(service, done):
    url = f"/v1/jobs/{done['id']}/artifacts/model.engine"
    whole = service.api.get(url)
    etag = whole.headers["ETag"]
    part = service.api.get(url, headers={"Range": "bytes=10-19", "If-Range": etag})
    assert (part.status_code, part.content) == (206, whole.content[10:20])
    assert service.api.get(url, headers={"If-None-Match": etag}).status_code == 304
    assert service.api.head(url).headers["Content-Length"] == str(len(whole.content))
    assert "model.onnx" in service.api.get(f"{url}.bak").json()["detail"]


def test_every_log_and_dump_comes_back(service, done):
    for stage in done["report"]["stages"]:
        url = f"/v1/jobs/{done['id']}/stages/{stage['name']}"
        assert service.api.get(f"{url}/log").raise_for_status().text
        assert [dump["name"] for dump in service.api.get(f"{url}/dumps").json()] == stage["dumps"]
        for name in stage["dumps"]:
            assert service.api.get(f"{url}/dumps/{name}").raise_for_status().text
        assert service.api.get(f"{url}/dumps/other.txt").status_code == 404


def test_events_follow_a_job_to_its_end_and_resume(service, linear):
    job_id = service.queue(linear, target="onnx")
    events = events_of(service, job_id)
    assert [int(event["id"]) for event in events] == list(range(1, len(events) + 1))
    for data in (event["data"] for event in events):
        assert EventData.model_validate(data).model_dump(exclude_unset=True) == data
    of = {
        kind: [e["data"] for e in events if e["event"] == kind]
        for kind in ("status", "stage", "log")
    }
    assert [data["status"] for data in of["status"]] == ["queued", "running", "succeeded"]
    assert [data["stage"] for data in of["stage"] if data["status"] == "running"] == list(STAGES)
    assert any("agreed with the model" in data["text"] for data in of["log"])
    assert events_of(service, job_id, **{"Last-Event-ID": "5"}) == events[5:]
    at_the_end = {"Last-Event-ID": events[-1]["id"]}
    assert service.api.get(f"/v1/jobs/{job_id}/events", headers=at_the_end).status_code == 204


def test_a_running_job_can_be_read_and_cancelled(service, endless, linear):
    job_id = looping(service, endless)
    [child] = service.model_processes()
    job = service.job(job_id, wait=0.2)
    assert (job["status"], job["stage"], job["report"]) == ("running", "inspect", None)
    assert "while" in service.api.get(f"/v1/jobs/{job_id}/stages/inspect/dumps/code.py").text

    behind = service.queue(linear)
    assert service.api.post(f"/v1/jobs/{behind}/cancel").json()["status"] == "cancelled"
    service.api.post(f"/v1/jobs/{job_id}/cancel").raise_for_status()
    assert service.wait(job_id)["report"]["status"] == "cancelled"
    assert is_gone(child)
    assert service.convert(linear, target="onnx")["status"] == "succeeded"
    assert service.job(behind)["attempt"] == 0


def test_a_job_that_has_ended_cannot_be_cancelled(service, done):
    assert service.api.post(f"/v1/jobs/{done['id']}/cancel").status_code == 409


def test_deleting_a_running_job_stops_it(service, endless):
    job_id = looping(service, endless)
    [child] = service.model_processes()
    assert service.api.delete(f"/v1/jobs/{job_id}").status_code == 204
    eventually(lambda: is_gone(child))
    assert service.api.get(f"/v1/jobs/{job_id}").status_code == 404


def test_an_upload_is_inspected_while_a_conversion_runs(service, endless, linear):
    job_id = looping(service, endless)
    upload = service.api.post("/v1/uploads", files={"model": linear.read_bytes()}).json()
    found = service.api.get(f"/v1/uploads/{upload['id']}", params={"wait": 120}).json()
    assert (found["status"], service.job(job_id)["status"]) == ("succeeded", "running")
    service.api.delete(f"/v1/jobs/{job_id}")


def test_a_blob_goes_with_the_last_job_that_uses_it(service, tmp_path):
    (model := tmp_path / "m.pt").write_text("only here")
    sha256 = hashlib.sha256(b"only here").hexdigest()
    first, second = service.convert(model), service.convert(model)
    service.api.delete(f"/v1/jobs/{first['id']}")
    assert sha256 in service.stored()
    service.api.delete(f"/v1/jobs/{second['id']}")
    assert sha256 not in service.stored()
    assert service.api.get(f"/v1/uploads/{second['upload_id']}").status_code == 404


def test_retry_takes_a_new_spec_and_keeps_the_samples(service, linear, tmp_path):
    np.savez(samples := tmp_path / "s.npz", x=np.ones((5, 4)))
    failed = service.convert(linear, samples=samples, inputs=[X], target="onnx")
    assert (failed["failure_code"], failed["report"]["failure"]["stage"]) == (
        "bad-samples",
        "inspect",
    )
    url, spec = f"/v1/jobs/{failed['id']}/retry", {"inputs": [FREE_X], "target": "onnx"}
    assert service.wait(service.api.post(url).json()["id"])["failure_code"] == "bad-samples"
    for body in ({"json": spec}, {"json": {"spec": spec}}, {"data": {"spec": json.dumps(spec)}}):
        job = service.wait(service.api.post(url, **body).json()["id"])
        assert (job["retry_of"], job["upload_id"]) == (failed["id"], failed["upload_id"])
        assert "sample 0" in [trial["label"] for trial in job["report"]["checks"][0]["trials"]]
    assert service.api.post(url, json={"taget": "onnx"}).status_code == 422


def test_an_idempotency_key_gives_one_job_even_in_a_race(service, linear):
    key = {"Idempotency-Key": "run-7"}
    with ThreadPoolExecutor(6) as pool:
        ids = set(pool.map(lambda _: service.queue(linear, headers=key, target="onnx"), range(6)))
    assert len(ids) == 1
    other = service.submit(linear, headers=key, target="tensorrt")
    assert (other.status_code, other.json()["errors"][0]["field"]) == (422, "Idempotency-Key")


def test_jobs_are_listed_newest_first_with_filters_and_pages(service, linear):
    names = ["100% a", "100x b", "Other"]
    jobs = [
        service.convert(linear, target="onnx", name=name, labels={"suite": "list", name: "yes"})
        for name in names
    ]

    def listed(**params):
        page = service.api.get("/v1/jobs", params={"label": "suite=list"} | params).json()
        return [job["name"] for job in page["items"]], page["next"]

    first, cursor = listed(limit=2)
    assert (first, listed(limit=2, cursor=cursor)) == (["Other", "100x b"], (["100% a"], None))
    assert listed(name="100%")[0] == ["100% a"]
    assert listed(name="other", status="succeeded", target="onnx")[0] == ["Other"]
    assert listed(label=["suite", "100x b=yes"])[0] == ["100x b"]
    assert listed(created_after=jobs[1]["created_at"])[0] == ["Other"]
    assert listed(upload=jobs[0]["upload_id"])[0] == ["100% a"]
    assert listed(status="failed")[0] == listed(failure_code="crashed")[0] == []
    assert service.api.get("/v1/jobs", params={"state": "failed"}).status_code == 422


def test_a_stored_spec_whose_axis_only_looks_like_a_sum_still_opens(done):
    inputs = [
        FREE_X | {"axes": ["past", None]},
        FREE_X | {"name": "mask", "axes": ["past + 1", None]},
    ]
    with pytest.raises(ValueError, match="makes it 'past \\+ 1'"):
        Spec(inputs=inputs)
    shown = JobSummary.model_validate(done | {"spec": {"inputs": inputs}})
    request = ConvertRequest.model_validate(
        {"model": "m", "folder": "f", "spec": shown.spec.model_dump(mode="json")}
    )
    assert len(ShapeRange(request.spec.inputs).dynamic) == 2
