"""Keys, wrong requests, and the OpenAPI document."""

import importlib
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from app.api import openapi_document
from tests.app.callers import problem
from tests.running import KEY, environment, eventually

MULTIPART = {"Content-Type": "multipart/form-data; boundary=b"}
PART = b'--b\r\nContent-Disposition: form-data; name="model"; filename="m.pt"\r\n\r\n'


def stored(service):
    return service.stored(), [file for file in service.data.glob("scratch/*/*") if file.is_file()]


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ({"inputs": [{"name": "x", "shape": [2], "max_shape": [1]}]}, "inputs[0].max_shape"),
        ({"target": "coreml"}, "target"),
        ({"target": "executorch", "precision": "int8"}, "precision"),
        ({"callback": {"url": "https://example.com"}}, "callback.secret"),
    ],
)
def test_a_wrong_spec_gets_422_and_leaves_nothing(strict, linear, spec, field):
    before = stored(strict), strict.api.get("/v1/jobs").json()
    assert problem(strict.submit(linear, **spec), 422)["errors"][0]["field"] == field
    assert (stored(strict), strict.api.get("/v1/jobs").json()) == before


@pytest.mark.parametrize(
    ("request_parts", "status", "says"),
    [
        ({}, 422, "either"),
        ({"data": {"upload": "none"}}, 422, "no upload"),
        ({"data": {"upload": "a"}, "files": {"model": b"a"}}, 422, "either"),
        ({"data": {"model": "net.pt"}}, 422, "-F model=@PATH"),
        ({"files": {"file": b"a"}}, 422, "unknown field"),
        ({"files": [("model", b"a"), ("model", b"b")]}, 422, "twice"),
        ({"files": {"model": b"a", "spec": b"{"}}, 422, "JSON"),
        ({"json": {}}, 415, "multipart"),
        ({"content": PART + b"cut", "headers": MULTIPART}, 400, "closing boundary"),
        ({"content": b"--b\r\nno header\r\n", "headers": MULTIPART}, 400, "malformed"),
        ({"files": {"model": bytes(1_000_001)}}, 413, "1,000,000 bytes"),
        ({"files": {"model": bytes(9_000_000)}}, 413, "MODELKILN_MAX_UPLOAD"),
    ],
)
def test_a_wrong_form_is_refused_and_leaves_nothing(strict, request_parts, status, says):
    before = stored(strict)
    assert says in problem(strict.api.post("/v1/jobs", **request_parts), status)["detail"]
    assert stored(strict) == before


def test_the_limit_holds_without_a_content_length(strict):
    before, chunks = stored(strict), iter([PART, *[bytes(100_000)] * 50])
    problem(strict.api.post("/v1/uploads", content=chunks, headers=MULTIPART), 413)
    assert stored(strict) == before


def test_a_file_at_the_limit_is_taken_and_waits_for_a_worker(strict):
    reply = strict.api.post("/v1/jobs", files={"model": bytes(1_000_000)})
    assert (reply.status_code, reply.json()["status"]) == (202, "queued")


def test_an_upload_that_is_dropped_leaves_nothing(strict):
    before, url = stored(strict), httpx.URL(strict.url)
    head = (
        f"POST /v1/jobs HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\n"
        f"Content-Type: {MULTIPART['Content-Type']}\r\nContent-Length: 2000000\r\n\r\n"
    )
    second = PART.replace(b'"model"', b'"samples"')
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(
            head.encode() + PART + bytes(700_000) + b"\r\n" + second + bytes(700_000)
        )
        eventually(lambda: stored(strict) != before)
    eventually(lambda: stored(strict) == before)


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/v1/jobs/a", 404),
        ("/v1/jobs/a?wait=-1", 422),
        ("/v1/jobs/a/stages/b/log", 404),
        ("/v1/jobs?limit=many", 422),
        ("/a", 404),
    ],
)
def test_other_errors_are_problem_documents_too(strict, path, status):
    assert problem(strict.api.get(path), status)["detail"]


def test_the_document_that_the_manual_is_made_from_is_the_one_served(strict):
    assert strict.api.get("/openapi.json").json() == openapi_document()


def test_every_route_and_parameter_is_described():
    for path, methods in openapi_document()["paths"].items():
        for route in methods.values():
            named = [p for p in route.get("parameters", ()) if p["in"] != "path"]
            assert all(item.get("description") for item in (route, *named)), path


@pytest.mark.long
def test_a_client_generated_from_the_document_converts_a_model(
    service, linear, tmp_path, monkeypatch
):
    (tmp_path / "openapi.json").write_text(service.api.get("/openapi.json").text)
    tools = Path(sys.executable).parent
    command = "generate --path openapi.json --meta none --output-path kiln --fail-on-warning"
    subprocess.run(
        [tools / "openapi-python-client", *command.split()],
        cwd=tmp_path,
        env=environment() | {"PATH": str(tools)},
        check=True,
    )
    monkeypatch.syspath_prepend(tmp_path)
    kiln, models, types, create, get, artifact = (
        importlib.import_module(f"kiln{name}")
        for name in (
            "",
            ".models",
            ".types",
            ".api.jobs.create_job",
            ".api.jobs.get_job",
            ".api.jobs.get_artifact",
        )
    )
    client = kiln.AuthenticatedClient(service.url, KEY, httpx_args={"trust_env": False})
    with linear.open("rb") as file:
        form = models.CreateJobBody(model=types.File(file, "linear.pt"), spec='{"target": "onnx"}')
        job = create.sync(client=client, body=form)
    report = get.sync(job.id, client=client, wait=120).report
    content = artifact.sync(job.id, "model.onnx", client=client).payload.read()
    assert len(content) == report.artifacts[0].bytes_
    assert get.sync("none", client=client).status == 404
