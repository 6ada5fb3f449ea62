"""Ranges that cannot be served, and retries as curl sends them."""

import json
from urllib.parse import urlencode

import pytest

FORM = {"Content-Type": "application/x-www-form-urlencoded"}
# Each of &, =, + and % means something else in a form.
SPEC = json.dumps({"target": "onnx", "name": "a&b=c+d%20e"})


@pytest.fixture(scope="module")
def job(service, linear):
    return service.convert(linear, target="onnx")["id"]


@pytest.mark.parametrize("wanted", ["bytes={size}-", "bytes=9-2", "bytes=a-b", "rows=0-1", "0-1"])
def test_a_bad_range_gets_a_problem_with_the_size(service, job, wanted):
    url = f"/v1/jobs/{job}/artifacts/model.onnx"
    size = len(service.api.get(url).raise_for_status().content)
    reply = service.api.get(url, headers={"Range": wanted.format(size=size)})
    assert (reply.status_code, reply.json()["status"]) == (416, 416)
    assert reply.headers["Content-Type"] == "application/problem+json"
    assert reply.headers["Content-Range"] == f"bytes */{size}"


@pytest.mark.parametrize("body", [SPEC, urlencode({"spec": SPEC})], ids=["bare", "field"])
def test_a_retry_takes_json_that_is_labelled_as_a_form(service, job, body):
    reply = service.api.post(f"/v1/jobs/{job}/retry", content=body, headers=FORM)
    assert reply.status_code == 202, reply.text
    again = service.wait(reply.json()["id"])
    assert again["id"] != job
    assert (again["status"], again["spec"]["name"]) == ("succeeded", "a&b=c+d%20e")


def test_a_wrong_field_in_such_a_retry_is_named(service, job):
    reply = service.api.post(f"/v1/jobs/{job}/retry", content='{"targt": "onnx"}', headers=FORM)
    assert reply.status_code == 422
    assert "targt" in reply.text
