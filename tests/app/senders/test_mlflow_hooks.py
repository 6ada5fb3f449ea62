"""Hooks of the kind `mlflow`, against a stand-in. tests/long has the real server."""

import base64
import hmac
import json
import time
from uuid import uuid4

import pytest
import torch

from tests import making
from tests.app.hook import Hook
from tests.serving import reply

FILE = "/model-versions/get-artifact?name=my+net&version=3&path="
RUN = "ab" * 16
SET_TAG = "/api/2.0/mlflow/model-versions/set-tag"


def send(hook, entity="model_version", action="created", age=0, **more):
    data = {"name": "my net", "version": "3", "source": "models:/m-1", "tags": {}} | more
    body = json.dumps({"entity": entity, "action": action, "data": data})
    delivery, stamp = str(uuid4()), str(int(time.time()) - age)
    digest = hmac.digest(hook.secret.encode(), f"{delivery}.{stamp}.{body}".encode(), "sha256")
    headers = {
        "X-MLflow-Delivery-Id": delivery,
        "X-MLflow-Timestamp": stamp,
        "X-MLflow-Signature": f"v1,{base64.b64encode(digest).decode()}",
    }
    return hook.post(content=body, headers=headers)


def described(shape, flavor="pytorch"):
    inputs = json.dumps([{"type": "tensor", "tensor-spec": {"dtype": "float32", "shape": shape}}])
    return reply(
        200, f"flavors:\n  {flavor}:\n    model_data: data\nsignature:\n  inputs: '{inputs}'"
    )


def tags(server, at_least=6):
    bodies = [json.loads(seen.body) for seen in server.requests(SET_TAG, at_least)]
    assert {(body["name"], body["version"]) for body in bodies} == {("my net", "3")}
    return {body["key"].removeprefix("modelkiln."): body["value"] for body in bodies}


def test_a_version_is_converted_once_the_hook_has_its_ranges(kiln, server, tmp_path):
    model = making.scripted(torch.nn.Linear(4, 3).eval(), tmp_path / "model.pth")
    server.on(FILE + "MLmodel", described([-1, -1, 4]))
    server.on(FILE + "data%2Fmodel.pth", reply(200, model.read_bytes()))
    server.on(SET_TAG, reply(503), reply(200, {}))
    hook = Hook(kiln, "mlflow", endpoint=server.url, username="me", token="private-word")
    [failed] = hook.jobs(receipt := send(hook))
    assert tags(server, 7)["failure"].startswith("input-shapes-needed: The signature leaves axis 1")

    kiln.api.patch(hook.own, json={"ranges": {"input:1": [2, 5, 9]}}).raise_for_status()
    _, job = hook.jobs(kiln.api.post(f"/v1/deliveries/{receipt.json()['id']}/retry"))
    assert (failed["status"], job["status"], job["name"]) == ("failed", "succeeded", "my net v3")
    shapes = [job["report"]["inputs"][0][field] for field in ("min_shape", "shape", "max_shape")]
    assert shapes == [[1, 2, 4], [1, 5, 4], [1, 9, 4]]
    written = tags(server, 13)
    assert [written[key] for key in ("status", "job", "failure")] == [
        "succeeded",
        job["id"],
        "none",
    ]
    assert kiln.api.get(written["artifacts"]).is_success
    basic = base64.b64encode(b"me:private-word").decode()
    assert {seen.headers["Authorization"] for seen in server.seen} == {f"Basic {basic}"}
    assert "private-word" not in hook.all_that_is_shown()


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        (described([-1, 4], "sklearn"), "foreign-model"),
        (reply(404), "not-downloaded"),
        (reply(200, "<html>"), "not-downloaded"),
    ],
)
def test_a_version_with_nothing_to_convert_is_tagged_so(kiln, server, answer, code):
    server.on(FILE + "MLmodel", answer)
    server.on(SET_TAG, reply(200, {}))
    hook = Hook(kiln, "mlflow", endpoint=server.url)
    [job] = hook.jobs(send(hook))
    assert (job["failure_code"], tags(server)["status"]) == (code, "failed")


def test_other_events_and_other_models_are_ignored_and_stale_ones_refused(kiln, server):
    hook = Hook(kiln, "mlflow", endpoint=server.url, pattern="vision-*")
    replies = [send(hook, "model_version_tag", "set"), send(hook)]
    assert [hook.handled(answer)["status"] for answer in replies] == ["ignored"] * 2
    assert (send(hook, age=600).status_code, server.seen) == (401, [])


def test_its_test_delivery_makes_no_job(kiln, server):
    hook = Hook(kiln, "mlflow", endpoint=server.url)
    delivery = hook.handled(send(hook, name="example_model", version="1", source="models:/123"))
    assert (delivery["status"], delivery["jobs"], server.seen) == ("ignored", [], [])


@pytest.mark.parametrize(
    ("source", "listing"),
    [
        ("models:/m-1", "logged-models/m-1/artifacts/directories?artifact_directory_path=data"),
        (f"runs:/{RUN}/net", f"artifacts/list?run_id={RUN}&path=net%2Fdata"),
        (f"s3://team/7/{RUN}/artifacts/net", f"artifacts/list?run_id={RUN}&path=net%2Fdata"),
        ("s3://team/elsewhere", None),
    ],
)
def test_the_models_file_is_found_where_a_missing_one_gives_500(
    kiln, server, linear, source, listing
):
    server.on(FILE.partition("?")[0], reply(500))
    server.on(FILE + "MLmodel", described([2, 4]))
    server.on(FILE + "data%2Fmodel.pth", reply(200, linear.read_bytes()))
    server.on(f"/api/2.0/mlflow/{listing}", reply(200, {"files": [{"path": "net/data/model.pth"}]}))
    hook = Hook(kiln, "mlflow", endpoint=server.url)
    [job] = hook.jobs(send(hook, source=source))
    assert job["status"] == "succeeded", job["report"]["failure"]
    assert any("model.pt2" in seen.target for seen in server.seen) == (listing is None)


def test_an_onnx_model_comes_with_its_external_data(kiln, server, tmp_path):
    server.on(FILE + "MLmodel", described([2, 64], "onnx"))
    for name, content in making.with_external_data(tmp_path, "7f3a.data").items():
        server.on(FILE + name, reply(200, content))
    hook = Hook(kiln, "mlflow", endpoint=server.url)
    [job] = hook.jobs(send(hook))
    assert job["status"] == "succeeded", job["report"]["failure"]
