"""Callbacks and subscriptions. The `standardwebhooks` package checks every signature."""

import hashlib
import json
import signal
import subprocess
from datetime import datetime, timedelta

import psutil
import pytest
from sqlalchemy import select
from standardwebhooks.webhooks import WebhookVerificationError

from app.callbacks import tasks
from app.callbacks.schemas import CallbackBody
from app.jobs import attempts, service
from app.settings import Settings
from app.storage import background_tasks
from app.storage.backend import Backend
from app.storage.blobs import Staged
from app.storage.clock import now
from app.storage.tables import Callback
from app.upkeep import sweeper
from app.web import specs
from app.web.forms import Received
from modelkiln import Report
from tests.dashboard.staging import claim_job
from tests.running import MODELKILN, Service, eventually, is_gone
from tests.serving import Server, new_secret, reply

SECRET = new_secret()


@pytest.fixture
def junk(tmp_path):
    (file := tmp_path / "junk.pt").write_text("not a model")
    return file


def to(url):
    return {"url": url, "secret": SECRET}


def callbacks(kiln, **wanted):
    return kiln.api.get("/v1/callbacks", params=wanted).raise_for_status().json()["items"]


def ended(kiln, job_id):
    return eventually(lambda: [c for c in callbacks(kiln, job=job_id) if not c["due_at"]])[0]


def test_a_callback_is_signed_and_links_to_the_artifacts(kiln, server, linear):
    callback = to(server.on("/done", reply(204)))
    job = kiln.convert(linear, target="onnx", labels={"run": "7"}, callback=callback)
    [seen] = server.requests("/done", 1)
    event = seen.verified(SECRET)
    data = event["data"]
    assert CallbackBody.model_validate(event).model_dump(mode="json")["data"] == data
    assert (event["type"], data["id"], data["failure"]) == ("job.succeeded", job["id"], None)
    assert (data["status"], data["labels"]) == ("succeeded", {"run": "7"})
    [artifact] = data["artifacts"]
    assert hashlib.sha256(kiln.api.get(artifact["url"]).content).hexdigest() == artifact["sha256"]
    assert artifact["url"].startswith(kiln.url)
    assert ended(kiln, job["id"])["id"] == seen.headers["webhook-id"]


def test_it_is_repeated_until_it_is_taken_and_shows_no_secret(kiln, server, junk):
    def quoting(seen):
        return reply(500, f"no handler for {seen.target} with {SECRET}")

    url = server.on("/done", quoting, reply(302, location="/other"), reply(200, "thanks"))
    job = kiln.convert(junk, callback=to(f"{url}?token=private-token"))
    callback = ended(kiln, job["id"])
    assert (callback["status"], callback["url"]) == ("succeeded", f"{url}?…")
    assert [(t["status"], t["reply"]) for t in callback["tries"]] == [
        (500, "no handler for /done?[hidden] with whsec_[hidden]"),
        (302, ""),
        (200, "thanks"),
    ]
    assert {seen.headers["webhook-id"] for seen in server.seen} == {callback["id"]}
    assert server.seen[-1].verified(SECRET)["data"]["failure"] == job["report"]["failure"]
    paths = ["/v1/jobs", "/v1/callbacks", f"/v1/jobs/{job['id']}", f"/v1/jobs/{job['id']}/events"]
    shown = kiln.log.read_text() + "".join(kiln.api.get(path).text for path in paths)
    assert SECRET[6:] not in shown
    assert "private-token" not in shown


def test_a_retry_of_the_job_keeps_the_callback_and_a_new_spec_replaces_it(kiln, server, junk):
    first = kiln.convert(junk, callback=to(server.on("/done", reply(200))))["id"]
    same = kiln.api.post(f"/v1/jobs/{first}/retry").json()["id"]
    other = kiln.api.post(f"/v1/jobs/{first}/retry", json={"name": "other"}).json()["id"]
    told = {seen.verified(SECRET)["data"]["id"] for seen in server.requests("/done", 2)}
    assert (told, kiln.wait(other)["status"]) == ({first, same}, "failed")
    assert callbacks(kiln, job=other) == []


def test_a_receiver_that_hangs_holds_up_no_job_and_no_other_receiver(kiln, server, junk):
    upload = kiln.convert(junk)["upload_id"]
    with Server() as slow:
        form = {"upload": upload, "spec": json.dumps({"callback": to(slow.on("/", slow.hang))})}
        for _ in range(20):
            kiln.api.post(f"/v1/jobs/{kiln.api.post('/v1/jobs', data=form).json()['id']}/cancel")
        slow.requests("/", 4)
        job = kiln.convert(junk, callback=to(server.on("/done", reply(200))))
        assert ended(kiln, job["id"])["status"] == "succeeded"
        waiting = [c for c in callbacks(kiln) if c["url"] == f"{slow.url}/" and not c["tries"]]
        assert len(waiting) > 4
        slow.on("/", reply(410))
        slow.closing.set()
        eventually(lambda: not any(c["due_at"] for c in callbacks(kiln)))


def test_a_subscription_is_rotated_ended_by_410_and_woken(kiln, server, junk):
    url, newer = server.on("/all", reply(200), reply(410), reply(200)), new_secret()
    made = kiln.api.post("/v1/subscriptions", json=to(url) | {"statuses": ["failed"]})
    assert (made.status_code, SECRET[6:] in made.text) == (201, False)
    own = f"/v1/subscriptions/{made.json()['id']}"
    kiln.api.post(f"{own}/secret", json={"secret": newer}).raise_for_status()
    ended(kiln, kiln.queue(junk))
    assert server.seen[0].verified(SECRET) == server.seen[0].verified(newer)

    kiln.api.post(f"{own}/secret", json={"secret": newer, "overlap_seconds": 0})
    gone = ended(kiln, kiln.queue(junk))
    assert (gone["status"], len(gone["tries"])) == ("failed", 1)
    with pytest.raises(WebhookVerificationError):
        server.seen[1].verified(SECRET)
    assert not kiln.api.get("/v1/subscriptions").json()["items"][0]["active"]
    assert callbacks(kiln, job=kiln.convert(junk)["id"]) == []

    assert kiln.api.post(f"/v1/callbacks/{gone['id']}/retry").status_code == 202
    assert [t["status"] for t in ended(kiln, gone["job_id"])["tries"]] == [410, 200]
    assert kiln.api.get("/v1/subscriptions").json()["items"][0]["active"]
    assert [kiln.api.delete(own).status_code for _ in range(2)] == [204, 404]


@pytest.mark.parametrize(
    ("callback", "field", "says"),
    [
        ("https://a.test", "callback", "must be an object"),
        ({"url": "https://a.test", "secret:private": None}, "callback", "unknown field"),
        (to("a.test/done"), "callback.url", "https://"),
        (to("https://me:private@a.test"), "callback.url", "password"),
        ({"url": "https://a.test", "secret": "private"}, "callback.secret", "openssl"),
    ],
)
def test_a_wrong_callback_is_named_and_not_repeated(callback, field, says):
    with pytest.raises(specs.SpecError) as caught:
        specs.validate({"callback": callback})
    [error] = caught.value.errors
    assert (error.field, says in error.message, "private" in error.message) == (field, True, False)


@pytest.mark.parametrize(
    "form", ['{"callback": {"secret": "%s" "url"}}', "callback: {secret: %s", '{"callback": %s}']
)
def test_a_spec_that_cannot_be_read_is_not_quoted(kiln, form):
    refusal = kiln.api.post("/v1/jobs", data={"spec": form % SECRET})
    assert (refusal.status_code, SECRET[6:14] in refusal.text) == (422, False)


def queued(backend, url):
    (file := backend.scratch.path / "model").write_text("model")
    model, spec = Received("model", Staged.from_file(file)), specs.validate({"callback": to(url)})
    backend.claim_the_store()
    return service.submit(backend, service.Submission("default", model, spec))


def test_a_private_address_is_refused_when_the_job_is_submitted(tmp_path, server):
    with Backend(Settings(data_dir=tmp_path)) as backend, pytest.raises(service.ApiError) as caught:
        queued(backend, server.url)
    assert "MODELKILN_ALLOWED_HOSTS" in caught.value.detail


def test_the_pauses_grow_from_5_seconds_and_end_after_a_day(tmp_path, server):
    with Backend(Settings(data_dir=tmp_path, allowed_hosts="127.0.0.1")) as backend:
        job = queued(backend, server.on("/", reply(503), reply(429, retry_after=100), reply(503)))
        assert "callback" not in job.spec  # which is all that the converter is given
        attempts.finish(claim_job(backend, job.id).lease, Report(status="succeeded"), {})
        pauses = []
        while lease := background_tasks.claim(backend, Callback):
            tasks.send(lease)
            with backend.database.writing() as session:
                if (row := session.scalar(select(Callback))).due_at:
                    pause = row.due_at - datetime.fromisoformat(row.tries[-1]["at"])
                    pauses.append(pause.total_seconds())
                    row.due_at, row.begun_at = now(), row.begun_at - pause
    assert (4 <= pauses[0] < 15, pauses[1] >= 100, row.status) == (True, True, "failed")
    assert timedelta(hours=23.9) < timedelta(seconds=sum(pauses)) < timedelta(hours=27)


@pytest.mark.long
def test_a_503_is_followed_by_another_callback_though_the_service_is_killed(tmp_path, server, junk):
    url = server.on("/done", reply(503), reply(200))
    with Service(tmp_path, allowed_hosts="127.0.0.1") as kiln:
        job_id = kiln.queue(junk, callback=to(url))
        eventually(lambda: any(callback["tries"] for callback in callbacks(kiln)))
        processes = [psutil.Process(kiln.process.pid), *kiln.descendants()]
        for process in processes[:2]:
            process.send_signal(signal.SIGKILL)
        kiln.stop(signal.SIGKILL)
        eventually(lambda: all(map(is_gone, processes)))
        assert len(server.seen) == 1
        kiln.start()
        first, second = ended(kiln, job_id)["tries"]
    waited = datetime.fromisoformat(second["at"]) - datetime.fromisoformat(first["at"])
    print(f"The second callback came after {waited.total_seconds():.1f} s.")
    assert (first["status"], second["status"], waited < timedelta(minutes=1)) == (503, 200, True)
    assert [seen.verified(SECRET)["data"]["id"] for seen in server.seen] == [job_id] * 2


def test_a_callback_whose_worker_died_is_sent_by_another(tmp_path, server):
    with Backend(Settings(data_dir=tmp_path, allowed_hosts="127.0.0.1")) as backend:
        service.cancel(backend, queued(backend, server.on("/", reply(200))).id)
        with background_tasks.claim(backend, Callback).fenced() as (_, row):
            row.lease_ends_at = now() - timedelta(seconds=1)
        sweeper.recover_lost_workers(backend)
        tasks.send(background_tasks.claim(backend, Callback))
    assert [seen.verified(SECRET)["type"] for seen in server.seen] == ["job.cancelled"]


def test_convert_says_that_a_callback_needs_the_service(junk, tmp_path):
    (spec := tmp_path / "spec.json").write_text(json.dumps({"callback": to("https://a.test")}))
    command = [MODELKILN, "convert", junk, "--spec", spec, "--out", tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "callback: needs the service" in done.stderr) == (2, True)
