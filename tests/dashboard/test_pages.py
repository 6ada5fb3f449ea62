"""What the server renders, and what it makes of wrong requests."""

import hashlib
import html
import re
import subprocess
import sys
import zipfile
from datetime import timedelta

import pytest
import torch
from sqlalchemy import update

from app.dashboard import example
from app.storage.clock import now
from app.storage.tables import Upload
from app.upkeep import retention
from tests.dashboard.browsing import csrf_in
from tests.dashboard.staging import full_failure
from tests.running import ROOT, environment

X = {"inputs[0].name": "x", "inputs[0].shape": "2x4"}


def text_of(reply):
    return " ".join(html.unescape(re.sub("<[^>]*>", "", reply.text)).split())


def link_in(reply, relation):
    found = re.search(f'rel="{relation}" href="([^"]*)"', reply.text)
    return found and html.unescape(found[1])


def names_in(reply):
    return re.findall(r'<td class="name"><a [^>]*>([^<]*)', reply.text)


@pytest.fixture
def post(web):
    token = csrf_in(web.get("/new").text)
    return lambda path, fields=(), **more: web.post(
        path, data={"csrf": token, **dict(fields)}, **more
    )


def test_a_failure_shows_all_that_its_report_has(web, failed):
    reply = web.get(f"/jobs/{failed}")
    assert "return <mark>boxes[scores &gt; 0.7]</mark>" in reply.text
    assert f'href="/jobs/{failed}/artifacts/reproducer.zip">Download the reproducer' in reply.text
    assert 'href="/codes/data-dependent-shape"' in reply.text
    assert 'href="/codes/wide-topk"' not in reply.text
    for part in (
        "Failed at build The number of rows depends on the data",
        "models/detector.py:41 in head.filter node node_nonzero",
        "models/detector.py:78 return self.head(x)",
        "torch/functional.py:9 library",
        "image 1x3x65x64",
        "Resize_2 (Resize)",
        "best = scores.topk(100) use(best)",
        "2 nodes; the search for a smaller one ran out of time. It holds some of your model's",
        "There may be more blockers",
        "Other blockers 1 This TensorRT has no RoiAlign.",
        "code/pool.py:7 This is the code in the archive",
        "wide-topk Split a topk. models/detector.py:41",
        "lifter, optimized It differed.",
        "error: NonZero is not supported",
    ):
        assert part in text_of(reply)


@pytest.mark.parametrize(
    ("executed", "says"),
    [(True, "The engine ran on NVIDIA L4, and agreed"), (False, "built, but not run on a GPU")],
)
def test_success_claims_only_the_checks_that_ran(web, worker, executed, says):
    engine = {"runtime": "tensorrt", "version": "10.9", "executed": executed, "gpu": "NVIDIA L4"}
    job = worker.finish(worker.start(worker.queue()), engine=engine)
    text = text_of(web.get(f"/jobs/{job}"))
    assert says in text
    assert "Converted, but not verified" in text


def test_the_list_pages_both_ways_and_keeps_its_filters(web, worker):
    odd = {"status": "failed", "failure_code": "timed-out", "target": "onnx"}
    worker.fill(({"name": f"paged_{n}"} | (odd if n % 2 else {}) for n in range(240)), run="7")
    first = web.get("/jobs?status=failed&label=run%3D7")
    second = web.get(link_in(first, "next"))
    third = web.get(link_in(second, "next"))
    assert [n for page in (first, second, third) for n in names_in(page)] == [
        f"paged_{n}" for n in range(239, 0, -2)
    ]
    assert (link_in(first, "prev"), link_in(third, "next")) == (None, None)
    assert names_in(web.get(link_in(third, "prev"))) == names_in(second)
    assert link_in(second, "prev") == "/jobs?status=failed&label=run%3D7"
    assert names_in(web.get("/jobs?name=D_10&target=tensorrt"))[-2:] == ["paged_100", "paged_10"]
    assert names_in(web.get("/jobs?name=paged_23&failure_code=timed-out"))[-1] == "paged_23"
    assert "No job matches." in web.get("/jobs?name=paged%25").text


@pytest.mark.parametrize(
    ("path", "status", "says"),
    [
        ("/jobs/none", 404, "There is no such job."),
        ("/jobs/%00%ff", 404, "There is no such job."),
        ("/nowhere", 404, "There is no page at this address."),
        ("/uploads/none", 404, "There is no such upload."),
        ("/codes/value-mismatc", 404, "Did you mean value-mismatch?"),
        ("/netron/server.py", 404, "no such file"),
        ("/jobs?status=done", 422, "Should be 'queued'"),
        ("/jobs?cursor=1", 422, "not the address of a page"),
        ("/jobs/{job}/artifacts/model.engine", 404, "It has: model.onnx"),
        ("/jobs/{job}/stages/none/log", 422, "stage"),
        ("/jobs/{job}/stages/build/log?attempt=9", 404, "has had 1 attempts"),
        ("/jobs/{job}/stages/build/log?line=0", 422, "line"),
        ("/jobs/{job}/stages/build/log?line=99999999999999999999", 200, "Lines 1 to 2 of 2."),
        ("/jobs/{job}/stages/build/log?q=(", 200, "0 lines match."),
        ("/jobs/{job}/stages/verify/log", 200, "There is nothing here."),
        ("/jobs/{job}/stages/export/dumps/none", 404, "It has: onnx.txt"),
        ("/diff", 422, "left"),
        ("/diff?left={job}/a&right={job}", 404, "no such dump"),
        ("/compare", 200, "Select exactly two jobs"),
        ("/compare?job={job}&job=none", 404, "There is no such job."),
    ],
)
def test_a_wrong_address_gets_a_page_that_says_so(web, failed, path, status, says):
    reply = web.get(path.format(job=failed), headers={"Accept": "text/html"})
    assert (reply.status_code, reply.headers["Content-Type"]) == (
        status,
        "text/html; charset=utf-8",
    )
    assert says in text_of(reply)


def test_a_mistake_is_shown_at_its_field_and_nothing_is_lost(idle, worker, post):
    page = f"/uploads/{worker.upload()}"
    typed = X | {"inputs[0].max_shape": "1x4", "opset": "three", "name": "kept"}
    reply = post(page, typed, files={"samples": ("real.npz", b"a")})
    assert reply.status_code == 422
    assert re.search(r'id="e-inputs\[0\].max_shape">Axis 0 is 1, below', reply.text)
    assert 'id="e-opset"' in reply.text
    assert '<details id="more" open>' in reply.text
    assert "real.npz will be used" in text_of(reply)
    for name, value in typed.items():
        assert re.search(rf'name="{re.escape(name)}"[^>]* value="{value}"', reply.text)
    job = post(page, X | {"name": "kept"}).headers["Location"]
    assert idle.api.get(f"/v1{job}").json()["name"] == "kept"


def test_samples_go_with_their_job_and_stay_within_their_project(idle, worker, post):
    def stored():
        return hashlib.sha256(b"private samples").hexdigest() in idle.stored()

    page = f"/uploads/{worker.upload()}"
    shown = post(page, X | {"action": "show"}, files={"samples": ("a.npz", b"private samples")})
    kept = {"kept_samples": re.search(r'name="kept_samples" value="(\w+)"', shown.text)[1]}
    theirs = post(f"/uploads/{worker.upload(project='others')}", X | kept)
    assert (theirs.status_code, "no longer kept" in theirs.text) == (422, True)
    job = post(page, X | kept).headers["Location"]
    assert stored()
    post(f"{job}/delete")
    assert not stored()


def test_a_job_that_lacked_shapes_is_retried_with_a_row_for_each_tensor(web, worker):
    types = {"image": "Tensor", "levels": "List[Tensor]", "mode": "str"}
    signature = [{"name": name, "type": kind} for name, kind in types.items()]
    model = full_failure()["model"] | {"signature": signature}
    job = worker.finish(worker.start(worker.queue()), model=model)
    form = web.get(f"/jobs/{job}/retry").text
    assert re.findall(r'name="(\w+)\[\d\]\.(?:name|key)" value="([^"]*)"', form) == [
        ("inputs", "image"),
        ("inputs", "levels.0"),
        ("constants", "mode"),
    ]


def test_a_double_click_makes_one_job(worker, post):
    page, form = f"/uploads/{worker.upload()}", X | {"once": "a"}
    made = [post(page, f).headers["Location"] for f in (form, form, form | {"target": "onnx"})]
    assert made[0] == made[1] != made[2]


@pytest.mark.parametrize(
    ("file", "status", "says"),
    [(("", b""), 422, "Choose a file."), (("a.pt", bytes(5_000_001)), 413, "5,000,000 bytes")],
    ids=["none", "too large"],
)
def test_without_javascript_a_refused_file_is_shown_at_the_field(web, file, status, says):
    token = csrf_in(web.get("/new").text)
    reply = web.post(f"/uploads?csrf={token}", files={"model": file})
    assert reply.status_code == status
    assert says in re.search('id="e-model"[^>]*>(.*)</p>', reply.text)[1]


def test_an_upload_goes_with_its_job_or_after_a_day_without_one(idle, worker, post):
    used, abandoned, recent = (worker.upload(f"{n}.pt") for n in ("used", "abandoned", "recent"))
    kept = idle.api.post("/v1/uploads", files={"model": b"by the API"}).json()["id"]
    job = post(f"/uploads/{used}", X).headers["Location"]
    with worker.backend.database.writing() as session:
        old = update(Upload).where(Upload.id.in_([used, abandoned, kept]))
        session.execute(old.values(created_at=now() - timedelta(hours=25)))

    def left():
        ids = (used, abandoned, recent, kept)
        return [i for i in ids if idle.api.get(f"/v1/uploads/{i}").is_success]

    retention.tidy(worker.backend)
    assert left() == [used, recent, kept]
    assert post(f"{job}/delete").headers["Location"] == "/jobs"
    assert left() == [recent, kept]


def test_the_api_page_has_every_route_and_a_code_its_page(idle, web):
    text = text_of(web.get("/docs"))
    for path, methods in idle.api.get("/openapi.json").json()["paths"].items():
        assert all(f"{method.upper()} {path}" in text for method in methods)
    page = web.get("/codes/data-dependent-shape").text
    assert "<h1>data-dependent-shape</h1>" in page
    assert '<pre><code class="language-python"><span class="t-keyword">import</span>' in page


def test_the_saved_example_is_the_one_in_examples(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import small_model

    small_model.save(str(tmp_path / "model.pt"))
    image = torch.rand(2, 3, 40, 40)
    saved, fresh = (torch.jit.load(path)(image) for path in (example.MODEL, tmp_path / "model.pt"))
    torch.testing.assert_close(saved, fresh)


@pytest.mark.long
def test_a_wheel_serves_the_pages_without_torch(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)
    script = """
import os, re, sys
from fastapi.testclient import TestClient
import app.api, app.storage.backend, app.settings
assert app.__file__.startswith(os.getcwd())
client = TestClient(app.api.create_app(app.storage.backend.Backend(app.settings.Settings()), "k"))
token = lambda path: re.search(r'name="csrf" value="(\\w+)"', client.get(path).text)[1]
client.post("/login", data={"key": "k", "csrf": token("/login")})
upload = client.post("/example", data={"csrf": token("/")}, follow_redirects=False)
for path in (upload.headers["Location"] + "?anyway", "/static/style.css", "/static/job.js",
             "/netron/view.js", "/codes/crashed"):
    client.get(path).raise_for_status()
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment(), check=True)
