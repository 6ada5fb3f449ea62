"""Hooks of the kind `huggingface`, against a stand-in for the Hub."""

import hashlib
from datetime import datetime

import pytest

from tests import making
from tests.app.hook import Hook
from tests.running import eventually
from tests.serving import Server, reply
from tests.small_transformers import small_model

COMMIT = "5" * 40
TREE = f"/api/models/team/net/tree/{COMMIT}"
FILES = f"/team/net/resolve/{COMMIT}"


def push(ref="refs/heads/main", commit=COMMIT, scope="repo.content", kind="model"):
    return {
        "event": {"action": "update", "scope": scope},
        "repo": {"type": kind, "name": "team/net", "headSha": "9" * 40, "private": True},
        "updatedRefs": [{"ref": ref, "oldSha": "4" * 40, "newSha": commit}],
        "webhook": {"id": "6390e855", "version": 3},
    }


def entry(path, content=None):
    stored = {"lfs": {"oid": hashlib.sha256(content).hexdigest()}} if content else {}
    return {"type": "file", "path": path, "oid": "1" * 40, **stored}


@pytest.fixture
def hook(kiln, server):
    return Hook(kiln, "huggingface", endpoint=server.url, token="hf_private", pattern="*.pt")


def send(hook, body):
    return hook.post(json=body, headers={"X-Webhook-Secret": hook.secret})


def test_the_matching_files_of_a_push_are_converted_at_its_commit(hook, server, linear):
    model = linear.read_bytes()
    more = server.on(f"{TREE}?cursor=2", reply(200, [entry("old/b c.pt", b"other")]))
    first = [entry("README.md"), entry("a.pt", model), {"type": "directory", "path": "d.pt"}]
    server.on(f"{TREE}?recursive=true", reply(502), reply(200, first, link=f'<{more}>; rel="next"'))
    server.on(f"{FILES}/old/b%20c.pt", reply(200, b"changed"))
    with Server() as store:
        server.on(f"{FILES}/a.pt", reply(302, location=store.on("/blob", reply(200, model))))
        good, bad = hook.jobs(send(hook, push()))
    assert (good["name"], good["status"]) == ("team/net/a.pt", "succeeded")
    assert good["spec"]["labels"]["huggingface.commit"] == COMMIT
    assert (bad["name"], bad["failure_code"]) == ("team/net/old/b c.pt", "damaged-file")
    assert {seen.headers["Authorization"] for seen in server.seen} == {"Bearer hf_private"}
    assert [seen.headers["Authorization"] for seen in store.seen] == [None]
    assert "hf_private" not in hook.all_that_is_shown()


def test_other_events_are_ignored(hook, server):
    others = [push("refs/pr/3"), push(commit=None), push(scope="discussion"), push(kind="dataset")]
    assert [hook.handled(send(hook, body))["status"] for body in others] == ["ignored"] * 4
    assert server.seen == []
    server.on(TREE, reply(200, [entry("README.md")]))
    assert "No file" in hook.handled(send(hook, push()))["reason"]


def test_a_wrong_secret_gets_401(hook):
    for headers in ({}, {"X-Webhook-Secret": hook.secret[:-1]}):
        assert hook.post(json=push(), headers=headers).status_code == 401


@pytest.mark.parametrize(
    ("answer", "says"),
    [
        (reply(401), "answered 401"),
        (reply(200, "<html>"), "list of files"),
        (reply(200, [entry(f"{n}.pt") for n in range(21)]), "More than 20 files"),
    ],
)
def test_a_repository_that_cannot_be_listed_is_a_failed_job(kiln, hook, server, answer, says):
    server.on(TREE, answer)
    [job] = hook.jobs(send(hook, push()))
    assert says in job["report"]["failure"]["cause"]
    assert "delivery again" in kiln.api.post(f"/v1/jobs/{job['id']}/retry").json()["detail"]


@pytest.mark.long
def test_a_push_of_a_transformers_model_is_one_job_for_its_folder(kiln, server, tmp_path):
    hook = Hook(kiln, "huggingface", endpoint=server.url)
    small_model("BertModel").save_pretrained(tmp_path / "model", max_shard_size="60KB")
    files = {file.name: file.read_bytes() for file in (tmp_path / "model").iterdir()}
    listed = [entry(name, content) for name, content in files.items()]
    server.on(TREE, reply(200, [*listed, entry("pytorch_model.bin"), entry("onnx/config.json")]))
    for name, content in files.items():
        server.on(f"{FILES}/{name}", reply(200, content))
    [job] = hook.jobs(send(hook, push()))
    assert (job["name"], job["status"]) == ("team/net", "succeeded"), job["report"]["failure"]
    assert job["report"]["model"]["architecture"] == "BertModel"


def test_an_onnx_file_comes_with_its_external_data(kiln, server, tmp_path):
    hook = Hook(kiln, "huggingface", endpoint=server.url, pattern="onnx/*")
    files = making.with_external_data(tmp_path, "model.onnx_data")
    server.on(TREE, reply(200, [entry(f"onnx/{name}", content) for name, content in files.items()]))
    for name, content in files.items():
        server.on(f"{FILES}/onnx/{name}", reply(200, content))
    [job] = hook.jobs(send(hook, push()))
    assert (job["name"], job["status"]) == ("team/net/onnx/model.onnx", "succeeded"), job["report"]


def test_the_hubs_rate_limit_is_waited_out(kiln, hook, server):
    server.on(TREE, reply(429, ratelimit='"api";r=0;t=200'))
    path = f"/v1/deliveries/{send(hook, push()).json()['id']}"
    delivery = eventually(lambda: (found := kiln.api.get(path).json())["tries"] and found)
    tried, due = map(datetime.fromisoformat, (delivery["tries"][0]["at"], delivery["due_at"]))
    assert (delivery["status"], (due - tried).total_seconds() >= 200) == ("queued", True)
    kiln.api.delete(hook.own)


def test_a_replay_runs_again_for_as_long_as_the_delivery_has_failed(hook, server, linear):
    server.on(TREE, reply(401), reply(200, [entry("a.pt")]))
    server.on(f"{FILES}/a.pt", reply(403), reply(200, linear.read_bytes()))
    for _ in range(3):
        jobs = hook.jobs(receipt := send(hook, push()))
        assert not receipt.json()["repeated"]
    assert [job["status"] for job in jobs] == ["failed", "failed", "succeeded"]
    repeat = send(hook, push()).json()
    assert (repeat["repeated"], repeat["jobs"]) == (True, [jobs[-1]["id"]])
