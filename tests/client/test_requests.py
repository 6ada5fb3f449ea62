"""Submitting, waiting and following, over a connection that fails."""

import json
import pickle
import random
import shutil
import socket
import time
import uuid

import modelkiln_client
import pytest
from modelkiln_client import ApiError, Client, ConversionFailed, Unavailable, WaitTimedOut

from tests.running import KEY

ONNX = {"target": "onnx"}


def jobs_named(service, name):
    return [job["id"] for job in service.api.get("/v1/jobs", params={"name": name}).json()["items"]]


def test_the_parts_work_as_functions_set_up_by_the_environment(
    service, linear, tmp_path, monkeypatch
):
    monkeypatch.setenv("MODELKILN_URL", f"{service.url}/")
    monkeypatch.setenv("MODELKILN_KEY", f"{KEY}\n")
    (tmp_path / "spec.yaml").write_text("target: onnx\nname: from YAML\n")
    job = modelkiln_client.submit(linear, spec=tmp_path / "spec.yaml")
    statuses = [e.data["status"] for e in modelkiln_client.events(job) if e.type == "status"]
    assert statuses == ["queued", "running", "succeeded"]
    assert modelkiln_client.wait(job.id).name == "from YAML"
    assert list(modelkiln_client.download(job, tmp_path)) == ["model.onnx", "report.json"]


def test_a_lost_reply_makes_no_second_job_even_if_the_file_is_replaced(
    service, proxy, proxied, linear, tmp_path
):
    model, name = shutil.copy(linear, tmp_path / "best.pt"), uuid.uuid4().hex

    def replace(_):
        (tmp_path / "next.pt").write_bytes(b"the next checkpoint")
        (tmp_path / "next.pt").replace(model)

    proxy.spoil("POST", lose=True)
    proxy.spoil("POST", answer=(502, {}, b"<html>"))
    proxy.spoil("POST", cut=10)
    state = random.getstate()
    job = proxied.submit(model, spec=ONNX | {"name": name}, on_transfer=replace)
    keys = proxy.sent("POST", "Idempotency-Key")
    assert keys == [keys[0]] * 4
    assert jobs_named(service, name) == [job.id]
    assert proxied.wait(job).status == "succeeded"
    assert random.getstate() == state


def test_the_callers_own_key_gives_the_same_job_again(client, linear):
    key = uuid.uuid4().hex
    first, second = (client.submit(linear, spec=ONNX, idempotency_key=key) for _ in range(2))
    assert first.id == second.id
    with pytest.raises(ApiError, match=f"was used for job {first.id}"):
        client.submit(linear, spec=ONNX | {"name": "other"}, idempotency_key=key)


def test_a_refusal_names_the_field_and_is_not_tried_again(proxy, proxied, linear):
    with pytest.raises(ApiError, match="did you mean 'target'") as caught:
        proxied.submit(linear, spec={"targte": "onnx"})
    assert (caught.value.status, list(caught.value.fields)) == (422, ["targte"])
    assert len(proxy.requests) == 1


def test_a_wrong_key_is_reported_though_the_upload_is_large(service, tmp_path):
    (tmp_path / "large.pt").write_bytes(bytes(30_000_000))
    with pytest.raises(ApiError, match="401 Unauthorized: The key is wrong"):
        modelkiln_client.submit(tmp_path / "large.pt", url=service.url, key="wrong")


def test_retry_after_is_kept(proxy, proxied, done):
    proxy.spoil("GET", answer=(503, {"Retry-After": "1"}, b""))
    start = time.monotonic()
    assert proxied.job(done).status == "succeeded"
    assert time.monotonic() - start >= 1


def test_a_service_that_is_down_is_given_up_on():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{held.getsockname()[1]}"
        with Client(url, KEY, retries=2) as client, pytest.raises(Unavailable) as caught:
            client.job("any")
    assert str(caught.value).startswith(f"The request to {url} failed")
    assert str(caught.value).endswith("Gave up after 3 tries.")


def test_a_redirect_is_not_followed(service, proxy, proxied, done):
    proxy.spoil("GET", answer=(307, {"Location": f"{service.url}/v1/jobs/{done}"}, b""))
    with pytest.raises(ApiError, match="Redirects are not followed"):
        proxied.job(done)


@pytest.mark.parametrize("body", [b"<html>Sign in</html>", b"[]", b'{"id": "a"}'])
def test_another_servers_reply_is_named_as_such(proxy, proxied, body):
    proxy.spoil("GET", answer=(200, {}, body), times=2)
    with pytest.raises(Unavailable, match="not a job"):
        proxied.wait("any")
    with pytest.raises(Unavailable, match="does not answer with a job's events"):
        list(proxied.events("any"))


def test_a_proxy_in_the_environment_is_not_used_for_loopback(service, proxy, done, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.setenv(name, proxy.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert modelkiln_client.wait(done, url=service.url, key=KEY).status == "succeeded"
    assert proxy.requests == []


def test_wrong_settings_are_refused_without_quoting_a_secret(proxy, proxied):
    host = proxy.url.removeprefix("http://")
    for url, key, message in [
        (None, KEY, "set MODELKILN_URL"),
        (host, KEY, "must be http://"),
        (f"http://me:secret@{host}", KEY, "no user, password"),
        (f"{proxy.url}/login?token=secret", KEY, "no user, password"),
        (proxy.url, None, "set MODELKILN_KEY"),
        (proxy.url, "secret\nsecret", "a header cannot"),
    ]:
        with pytest.raises(ValueError, match=message) as caught:
            Client(url, key)
        assert "secret" not in str(caught.value)
    with pytest.raises(ValueError, match="not the id of a job"):
        proxied.job("../codes")
    assert proxy.requests == []


def test_events_resume_after_each_drop_with_none_lost_or_doubled(client, proxy, proxied, done):
    whole = list(client.events(done))
    assert [event.id for event in whole] == list(range(1, len(whole) + 1))
    proxy.spoil("/events", change=lambda body: body[: body.index(b"id: 3")])  # a clean close
    proxy.spoil("/events", cut=333, times=5)
    assert list(proxied.events(done)) == whole
    resumed = list(map(int, proxy.sent("/events", "Last-Event-ID")))
    assert resumed[:2] == [0, 2]
    assert resumed == sorted(set(resumed))
    assert len(resumed) > 4  # more drops than retries, since it advanced between them


def test_events_start_after_the_id_given(client, proxy, proxied, done):
    whole = list(client.events(done))
    assert list(client.events(done, after=whole[-1].id)) == []
    proxy.spoil("/events", without="last-event-id", change=lambda b: b.replace(b"\n", b"\r\n"))
    assert list(proxied.events(done, after=4)) == whole[4:]


def test_events_that_never_advance_are_given_up_on(proxy, proxied, done):
    proxy.spoil("/events", cut=5, times=99)
    with pytest.raises(Unavailable, match="Gave up after 4 tries"):
        list(proxied.events(done))


def test_a_connection_that_goes_silent_is_replaced(client, proxy, done, monkeypatch):
    monkeypatch.setattr("modelkiln_client.following._QUIET_SECONDS", 0)
    proxy.spoil("/events", cut=100, stall=True)
    with Client(proxy.url, KEY, request_timeout=0.5, retries=99) as impatient:
        assert list(impatient.events(done)) == list(client.events(done))


def test_waiting_ends_at_its_timeout_and_leaves_the_job_to_be_cancelled(client, running):
    for on_event in (None, lambda _: None):
        with pytest.raises(WaitTimedOut, match=f"{running} has not ended after 0.3 s") as caught:
            client.wait(running, timeout=0.3, on_event=on_event)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert not client.job(running).ended
    client.cancel(running)
    with pytest.raises(ConversionFailed, match=f"Job {running} was cancelled"):
        client.wait(running)
    assert client.cancel(running).status == "cancelled"


def test_a_failure_prints_the_services_report_and_crosses_processes(service, client, failed):
    with pytest.raises(ConversionFailed) as caught:
        client.wait(failed)
    report = service.api.get(f"/v1/jobs/{failed}/report?format=text").text
    assert "error[model-rejects-input]" in report
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert str(error) == f"Job {failed} failed.\n\n{report.rstrip()}"
        assert (error.code, error.job.id) == ("model-rejects-input", failed)
    assert client.wait(failed, check=False).status == "failed"


def test_a_failure_keeps_its_cause_when_the_text_cannot_be_fetched(proxy, proxied, failed):
    proxy.spoil("/report", answer=(502, {}, b""), times=99)
    with pytest.raises(ConversionFailed, match=r"error\[model-rejects-input\]") as caught:
        proxied.wait(failed)
    assert caught.value.job.report["failure"]["cause"] in str(caught.value)


def test_a_servers_controls_are_spelt_out(proxy, proxied, failed):
    raw, spelt = "\x1b[2J\r\u202e", r"\x1b[2J\r\u202e"
    proxy.spoil("/report", answer=(200, {}, raw.encode()))
    with pytest.raises(ConversionFailed) as failure:
        proxied.wait(failed)
    proxy.spoil("GET", answer=(404, {}, json.dumps({"detail": raw}).encode()))
    with pytest.raises(ApiError) as refusal:
        proxied.job(failed)
    assert [str(error.value).endswith(spelt) for error in (failure, refusal)] == [True, True]


def test_a_large_file_is_sent_once_while_the_service_copies_it_to_its_store(
    service, proxy, tmp_path
):
    def late(body):
        time.sleep(1)
        return body

    (model := tmp_path / "large.pt").write_bytes(bytes(40_000_000))
    proxy.spoil("POST /v1/jobs", change=late)
    with Client(proxy.url, KEY, request_timeout=0.5) as client:
        service.api.delete(f"/v1/jobs/{client.submit(model, spec=ONNX).id}")
    assert len(proxy.sent("POST /v1/jobs", "Idempotency-Key")) == 1
