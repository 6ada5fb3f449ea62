"""The service's own limits. Each refusal names its setting, and keeps nothing."""

import resource
import socket

import httpx
import psutil
import pytest

from tests.app.callers import bearer, new_key, new_project, problem
from tests.dashboard.browsing import csrf_in, signed_in, stranger
from tests.running import KEY, Service


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    """It has 300 MB to spare, so it would die of reading any of the endless bodies."""
    limits = {"max_requests": 5, "max_failed_sign_ins": 3, "max_spec": "2KB", "max_spec_depth": 6}
    with Service(tmp_path_factory.mktemp("capped"), "--no-worker", **limits) as service:
        process = psutil.Process(service.process.pid)
        process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + 300_000_000,) * 2)
        service.api.timeout = 60
        yield service


def refusal(reply, status, setting):
    assert f"MODELKILN_{setting}" in problem(reply, status)["detail"]
    assert status != 429 or int(reply.headers["Retry-After"]) > 0


def submit(service, key, content, route="/v1/jobs", **headers):
    return service.api.post(route, files={"model": content}, headers=bearer(key) | headers)


def answer_to_a_body_without_end(service, path, kind, key):
    url, piece = httpx.URL(service.url), b"[" * 65536
    head = f"POST {path} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {key}\r\n"
    head += f"Content-Type: {kind}\r\nTransfer-Encoding: chunked\r\n\r\n"
    with socket.create_connection((url.host, url.port), timeout=60) as connection:
        connection.sendall(head.encode() + b"%x\r\n%b\r\n" % (len(piece), piece))
        return int(connection.recv(4096).split()[1])


def test_a_full_queue_refuses_at_once_but_not_a_repeat_or_another_project(strict):
    key = new_key(strict, new_project(), "admin")
    once = {"Idempotency-Key": "a"}
    jobs = [submit(strict, key, b"a", **once), *(submit(strict, key, b"a") for _ in range(3))]
    before = strict.stored()
    for route in ("/v1/jobs", "/v1/uploads"):
        refusal(submit(strict, key, b"one more", route), 429, "MAX_QUEUED")
    first = f"/v1/jobs/{jobs[0].json()['id']}"
    refusal(strict.api.post(f"{first}/retry", headers=bearer(key)), 429, "MAX_QUEUED")
    form = "multipart/form-data; boundary=b"
    assert answer_to_a_body_without_end(strict, "/v1/jobs", form, key["key"]) == 429
    assert strict.stored() == before

    assert submit(strict, key, b"a", **once).json()["id"] == jobs[0].json()["id"]
    assert submit(strict, new_key(strict, new_project()), b"a").status_code == 202
    strict.api.post(f"{first}/cancel")
    assert strict.api.post(f"{first}/retry", headers=bearer(key)).status_code == 202
    assert strict.api.post(f"{first}/retry").status_code == 202  # the operator has no limit


def test_storage_counts_each_file_once_and_is_freed_by_deleting(strict, stand_in):
    key = new_key(strict, new_project())
    first, second, third = (bytes([n]) * 900_000 for n in (1, 2, 3))
    jobs = [submit(strict, key, file).json()["id"] for file in (first, first, second)]
    before = strict.stored()
    refusal(submit(strict, key, third), 413, "MAX_STORAGE")
    assert strict.stored() == before
    stand_in.finish(stand_in.start(jobs[0]), {"model.onnx": bytes(300_000)})
    strict.api.delete(f"/v1/jobs/{jobs[2]}")
    refusal(submit(strict, key, third, "/v1/uploads"), 413, "MAX_STORAGE")  # for the artifact
    strict.api.delete(f"/v1/jobs/{jobs[0]}")
    assert submit(strict, key, third).status_code == 202


def test_each_key_has_its_own_rate_and_the_operator_none(capped):
    busy, quiet = (bearer(new_key(capped, "default", "read")) for _ in range(2))
    replies = [capped.api.get("/v1/jobs", headers=busy) for _ in range(10)]
    assert [reply.status_code for reply in replies[:5]] == [200] * 5
    refusal(replies[-1], 429, "MAX_REQUESTS")
    assert capped.api.get("/v1/jobs", headers=quiet).status_code == 200
    assert {capped.api.get("/v1/jobs").status_code for _ in range(10)} == {200}


def test_wrong_keys_lock_an_address_out_but_not_those_who_share_it(capped):
    def status(key, address="127.0.0.2"):
        headers = {"Authorization": f"Bearer {key}", "X-Forwarded-For": address}
        return capped.api.get("/v1/jobs", headers=headers).status_code

    made = new_key(capped, "default", "read")["key"]
    assert [status(guess) for guess in ("a", "b", "c", "d")] == [401, 401, 401, 429]
    assert (status(KEY), status(made)) == (429, 200)  # a right guess looks like a wrong one
    with stranger(capped) as client:
        client.headers["X-Forwarded-For"] = "127.0.0.2"
        form = {"key": KEY, "csrf": csrf_in(client.get("/login").text)}
        reply = client.post("/login", data=form)
    assert (reply.status_code, "MODELKILN_MAX_FAILED_SIGN_INS" in reply.text) == (429, True)
    shared = [status(key, "127.0.0.3") for key in (KEY, "a", "b", "c", "d", KEY)]
    assert shared == [200, 401, 401, 401, 429, 200]


@pytest.mark.parametrize("path", ["/v1/keys", "/v1/hooks", "/v1/hooks/a/deliveries", "/login"])
def test_a_body_without_end_is_refused_without_being_read(capped, path):
    assert answer_to_a_body_without_end(capped, path, "application/json", KEY) == 413
    refusal(capped.api.post("/v1/keys", json={"name": "a" * 2000}), 413, "MAX_SPEC")


def test_a_spec_is_held_to_its_size_and_depth(capped, linear):
    refusal(capped.submit(linear, constants={"a": "a" * 2000}), 422, "MAX_SPEC")
    refusal(capped.submit(linear, constants={"a": [[[[[1]]]]]}), 422, "MAX_SPEC_DEPTH")
    assert capped.submit(linear, constants={"a": [[[[1]]]]}).status_code == 202


def test_the_fields_of_a_pages_form_count_together(capped):
    fields = {f"labels[{n}].value": "a" * 500 for n in range(5)}
    with signed_in(capped) as web:
        reply = web.post("/uploads/none", data=fields, files={"samples": bytes(10_000)})
    assert (reply.status_code, "MODELKILN_MAX_SPEC" in reply.text) == (413, True)
