"""Hooks of the kind `standard`. The `standardwebhooks` package signs the deliveries."""

import base64
import hashlib
import hmac
import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from app.senders import s3
from app.senders.configuration import S3
from app.storage import tables
from tests.app.hook import Hook
from tests.running import eventually
from tests.serving import Server, new_secret, reply, signed

JUNK = b"not a model"


@pytest.fixture
def hook(kiln):
    return Hook(kiln)


def failure_of(job):
    return job["report"]["failure"]


def arrived(kiln, job):
    return kiln.api.get(f"/v1/uploads/{job['upload_id']}").json()["sha256"] is not None


def test_a_delivery_becomes_a_converted_model_and_a_callback(kiln, server, linear):
    callback = {"url": server.on("/done", reply(200)), "secret": new_secret()}
    hook = Hook(kiln, spec={"target": "onnx", "labels": {"team": "a"}, "callback": callback})
    model = linear.read_bytes()
    body = {
        "url": server.on("/best.pt", reply(200, model)) + "?signature=private-signature",
        "sha256": hashlib.sha256(model).hexdigest().upper(),
        "name": "epoch 3",
        "labels": {"run": "7"},
        "output_names": ["scores"],
    }
    [job] = hook.jobs(hook.send({"type": "model.saved", "data": body}))
    assert (job["status"], job["name"], job["target"]) == ("succeeded", "epoch 3", "onnx")
    assert job["spec"]["labels"] == {"team": "a", "run": "7"}
    assert job["report"]["outputs"][0]["name"] == "scores"
    assert server.requests("/best.pt")[0].target == "/best.pt?signature=private-signature"
    assert server.requests("/done", 1)[0].verified(callback["secret"])["data"]["id"] == job["id"]
    shown = hook.all_that_is_shown()
    assert [s for s in (hook.secret[6:], callback["secret"][6:], "private-sig") if s in shown] == []


def test_repeats_make_one_job_even_at_the_same_time(hook, server):
    body = {"url": server.on("/m.pt", reply(200, JUNK))}
    with ThreadPoolExecutor(8) as pool:
        receipts = list(pool.map(lambda _: hook.send(body, message_id="one").json(), range(8)))
    assert sorted(receipt["repeated"] for receipt in receipts) == [False] + [True] * 7
    assert len({job for receipt in receipts for job in receipt["jobs"]}) == 1
    again = hook.service.api.post(f"/v1/deliveries/{receipts[0]['id']}/retry")
    assert [job["name"] for job in hook.jobs(again)] == ["m.pt", "m.pt"]


def test_what_is_not_proved_gets_401_and_is_not_stored(hook):
    body, minutes = {"type": "ping"}, timedelta(minutes=7)
    wrong = [
        {"json": body},
        signed(new_secret(), body),
        signed(hook.secret, body) | {"content": '{"type": "other"}'},
        signed(hook.secret, body, at=datetime.now(UTC) - minutes),
        signed(hook.secret, body, at=datetime.now(UTC) + minutes),
        {"json": body, "headers": {"X-Wandb-Signature": "é".encode()}},
        {"json": body, "headers": {"X-Webhook-Secret": hook.secret}},
    ]
    assert [hook.post(**request).status_code for request in wrong] == [401] * len(wrong)
    assert hook.deliveries() == []
    hook.post(**wrong[3])
    refused = hook.service.api.get(hook.own).json()["refused"]
    assert (refused["count"], "timestamp" in refused["last_cause"]) == (len(wrong) + 1, True)
    rotated = hook.service.api.post(f"{hook.own}/secret", json={"secret": new_secret()})
    assert (hook.made["refused"], rotated.json()["refused"]) == (None, None)


def test_refusals_past_their_bound_are_seldom_written(hook):
    def refused_after(**request):
        assert hook.post(**request).status_code == 401
        return hook.service.api.get(hook.own).json()["refused"]

    with hook.service.backend() as backend, backend.database.writing() as session:
        row = session.get_one(tables.Hook, hook.made["id"])
        row.refusals, row.refused_at = 1000, datetime.now(UTC) - timedelta(minutes=2)
    first = refused_after(json={})
    assert (first["count"], "not signed" in first["last_cause"]) == (1000, True)
    assert refused_after(**signed(new_secret(), {})) == first


def test_a_delivery_has_failed_until_its_download_works(hook, server, linear):
    sent = hook.send({"url": f"{server.url}/m.pt"})
    [job] = hook.jobs(sent)
    delivery = hook.handled(sent)
    assert (delivery["status"], "answered 404" in delivery["reason"]) == ("failed", True)
    server.on("/m.pt", reply(200, linear.read_bytes()))
    again = hook.service.api.post(f"/v1/jobs/{job['id']}/retry").json()
    assert hook.service.wait(again["id"])["status"] == "succeeded"
    assert [hook.handled(sent)[field] for field in ("status", "reason")] == ["accepted", None]


def test_a_failed_delivery_is_sent_again_with_a_fresh_url(hook, server, linear):
    [failed] = hook.jobs(hook.send({"url": f"{server.url}/expired.pt"}, message_id="one"))
    fresh = server.on("/fresh.pt", reply(200, linear.read_bytes()))
    [job] = hook.send({"url": fresh}, message_id="one").json()["jobs"]
    assert (failed["status"], hook.service.wait(job)["status"]) == ("failed", "succeeded")


def test_an_old_secret_works_until_the_overlap_ends(hook):
    def statuses():
        secrets = (hook.secret, newer)
        return [hook.post(**signed(secret, {"type": "ping"})).status_code for secret in secrets]

    api, newer = hook.service.api, new_secret()
    assert api.post(f"{hook.own}/secret", json={"secret": "short"}).status_code == 422
    for _ in range(2):
        api.post(f"{hook.own}/secret", json={"secret": newer}).raise_for_status()
    assert statuses() == [202, 202]
    api.post(f"{hook.own}/secret", json={"secret": newer, "overlap_seconds": 0})
    assert statuses() == [401, 202]
    assert api.delete(hook.own).status_code == 204
    assert statuses() == [401, 401]


def test_weights_and_biases_signs_in_its_own_way_and_an_equal_body_is_no_repeat(hook):
    digest = hmac.digest(hook.secret.encode(), body := b'{"type": "ping"}', "sha256")
    replies = [
        hook.post(content=body, headers={"X-Wandb-Signature": signature})
        for signature in (base64.b64encode(digest), digest.hex())
    ]
    assert [(r.status_code, r.json()["repeated"]) for r in replies] == [(202, False)] * 2
    body = b'{"url": "wandb-artifact://_id/QXJ0aWZhY3Q6MQ=="}'
    signature = hmac.new(hook.secret.encode(), body, "sha256").hexdigest()
    refused = hook.post(content=body, headers={"X-Wandb-Signature": signature})
    assert (refused.status_code, "cannot be downloaded" in refused.text) == (422, True)


def test_another_event_is_acknowledged_and_logged_as_ignored(hook):
    delivery = hook.handled(hook.send({"type": "run.started"}))
    assert (delivery["status"], delivery["jobs"]) == ("ignored", [])
    assert "run.started" in delivery["reason"]
    assert f"{delivery['id']} is ignored" in hook.service.log.read_text()


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ("[", "body"),
        ("[" * 100_000, "body"),
        ('{"url": "\\ud800"}', "body"),
        ({}, "url"),
        ({"url": "ftp://a.test/m.pt"}, "url"),
        ({"url": "s3://bucket/../other/m.pt"}, "url"),
        ({"url": "HERE", "sha256": "abc"}, "sha256"),
        ({"url": "HERE", "lables": {}}, "lables"),
        ({"url": "HERE", "spec": {"opset": 2}}, "opset"),
    ],
    ids=range(9),
)
def test_a_wrong_body_gets_422_and_its_id_can_be_used_again(hook, server, body, field):
    text = (body if isinstance(body, str) else json.dumps(body)).replace("HERE", server.url)
    refusal = hook.send(text, message_id="one")
    assert (refusal.status_code, refusal.json()["errors"][0]["field"]) == (422, field)
    assert not hook.send({"type": "ping"}, message_id="one").json()["repeated"]
    assert [delivery["status"] for delivery in hook.deliveries()] == ["ignored", "rejected"]


def test_a_body_past_the_limit_gets_413(hook):
    refusal = hook.send({"name": "a" * 1024**2})
    assert (refusal.status_code, "1,048,576 bytes" in refusal.text) == (413, True)


@pytest.mark.parametrize(
    ("answer", "tries", "says"),
    [
        (reply(404), 1, "127.0.0.1 answered 404 Not Found."),
        (reply(503), 5, "in 5 tries. 127.0.0.1 answered 503"),
        (reply(200, b"cut", content_length=100), 5, "before its reply was whole"),
        (reply(200, b"", content_length=10**12), 1, "past the limit of 1,000,000 bytes"),
        (reply(200, lambda: [bytes(400_000)] * 3), 1, "past the limit of 1,000,000 bytes"),
    ],
)
def test_a_download_that_fails_is_a_failed_job_that_says_so(hook, server, answer, tries, says):
    [job] = hook.jobs(hook.send({"url": server.on("/m.pt", answer) + "?key=private-key"}))
    assert (failure_of(job)["code"], len(server.seen)) == ("not-downloaded", tries)
    assert says in failure_of(job)["cause"]
    assert "private-key" not in hook.all_that_is_shown()
    scratch = hook.service.data / "scratch"
    eventually(lambda: not any(path.is_file() for path in scratch.glob("*/*")))


def test_a_wrong_hash_fails_the_job_and_a_retry_downloads_again(kiln, hook, server):
    url = server.on("/m.pt", reply(200, b"half"), reply(500), reply(200, JUNK))
    [job] = hook.jobs(hook.send({"url": url, "sha256": hashlib.sha256(JUNK).hexdigest()}))
    assert (failure_of(job)["code"], arrived(kiln, job)) == ("damaged-file", False)
    assert hashlib.sha256(b"half").hexdigest() in failure_of(job)["cause"]
    again = kiln.wait(kiln.api.post(f"/v1/jobs/{job['id']}/retry").json()["id"])
    assert (failure_of(again)["code"], arrived(kiln, again)) == ("unrecognised-file", True)


def test_cancelling_the_job_stops_its_download(kiln, hook, server):
    def endless():
        while not server.closing.wait(0.05):
            yield b"."

    receipt = hook.send({"url": server.on("/m.pt", reply(200, endless))})
    server.requests("/m.pt", 1)
    kiln.api.post(f"/v1/jobs/{receipt.json()['jobs'][0]}/cancel").raise_for_status()
    eventually(lambda: hook.handled(receipt)["downloads"][0]["status"] == "cancelled")


def test_a_token_goes_only_to_the_hooks_endpoint(kiln, server):
    hook = Hook(kiln, endpoint=server.url, token="private-token")
    with Server() as other:
        elsewhere = other.on("/m.pt", reply(200, JUNK))
        for url in (server.on("/m.pt", reply(302, location=elsewhere)), elsewhere):
            assert arrived(kiln, *hook.jobs(hook.send({"url": url})))
        sent = [seen.headers["Authorization"] for seen in (*server.seen, *other.seen)]
        assert sent == ["Bearer private-token", None, None]
        assert kiln.api.patch(hook.own, json={"endpoint": other.url}).status_code == 422
    changed = kiln.api.patch(hook.own, json={"name": "new"}).json()
    assert (changed["name"], changed["hidden"], changed["url"]) == ("new", ["token"], hook.url)
    assert "private-token" not in hook.all_that_is_shown()


def bucket(secret_key):
    """Checks Signature Version 4 by Amazon's description, and quotes the request as S3 does."""

    def answer(seen):
        said = seen.headers["Authorization"]
        given = dict(part.strip(",").split("=") for part in said.split()[1:])
        names, scope = given["SignedHeaders"], given["Credential"].partition("/")[2]
        headers = "".join(f"{name}:{seen.headers[name]}\n" for name in names.split(";"))
        request = ["GET", seen.path, "", headers, names, seen.headers["X-Amz-Content-SHA256"]]
        digest = hashlib.sha256("\n".join(request).encode()).hexdigest()
        text = "\n".join(["AWS4-HMAC-SHA256", seen.headers["X-Amz-Date"], scope, digest])
        key = f"AWS4{secret_key}".encode()
        for part in (*scope.split("/"), text):
            key = hmac.digest(key, part.encode(), "sha256")
        if key.hex() == given["Signature"]:
            return reply(200, JUNK)
        return reply(403, f"<Error><Code>SignatureDoesNotMatch</Code><Sent>{said}</Sent></Error>")

    return answer


def test_s3_is_read_with_the_hooks_own_keys(kiln, server):
    server.on("/models/run%201/a%2Bb%3F.pt", bucket("right-secret"))
    body, jobs = {"url": "s3://models/run 1/a+b?.pt"}, []
    for secret in ("right-secret", "wrong-secret"):
        keys = {
            "access_key_id": "key-id",
            "secret_access_key": secret,
            "session_token": "session-1",
        }
        hook = Hook(kiln, s3={"endpoint": server.url, **keys})
        jobs += hook.jobs(hook.send(body))
    assert [arrived(kiln, job) for job in jobs] == [True, False]
    assert "403 SignatureDoesNotMatch" in failure_of(jobs[1])["cause"]
    shown = hook.all_that_is_shown()
    assert [s for s in ("right-secret", "wrong-secret", "key-id", "session-1") if s in shown] == []


def test_the_services_own_aws_keys_are_never_used(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "own")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "own")
    address = "https://models.s3.eu-west-1.amazonaws.com/m.pt"
    assert s3.request("s3://models/m.pt", S3(region="eu-west-1")) == (address, {})


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"kind": "github"}, "kind"),
        ({"secret": "private"}, "secret"),
        ({"token": "private"}, "endpoint"),
        ({"pattern": "*.pt"}, "pattern"),
        ({"s3": {"access_key_id": "private"}}, "s3.secret_access_key"),
        ({"spec": {"opset": 2}}, "spec.opset"),
        ({"kind": "mlflow"}, "endpoint"),
        ({"kind": "mlflow", "ranges": {"0": [4, 2, 1]}}, "ranges.0"),
    ],
)
def test_a_wrong_hook_names_the_field(kiln, fields, field):
    refusal = kiln.api.post("/v1/hooks", json={"kind": "standard", "secret": new_secret()} | fields)
    assert (refusal.status_code, refusal.json()["errors"][0]["field"]) == (422, field)
    assert "private" not in refusal.text
