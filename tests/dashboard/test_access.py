"""Signing in and out, and what is shown to whom."""

import re
from datetime import timedelta

import pytest
from sqlalchemy import update

from app.dashboard import site
from app.keys import sessions
from app.keys.callers import digest_of, operator
from app.keys.keyring import Keyring
from app.storage.clock import now
from app.storage.tables import SignIn
from tests.dashboard.browsing import csrf_in, signed_in, stranger
from tests.running import KEY
from tests.serving import new_secret, signed


def requests_about(job, upload, webhooks):
    """One for each route behind the sign-in."""
    names = {"/artifacts/": "model.onnx", "/dumps/": "onnx.txt", "/netron/": "view.js"}
    dump = f"{job}/export/1/onnx.txt"
    queries = {"/diff": f"?left={dump}&right={dump}", "/compare": f"?job={job}"}
    queries["/history"] = "?name=detector.pt"
    for route in (route for module in site.PRIVATE for route in module.router.routes):
        name = next((name for part, name in names.items() if part in route.path), "")
        path = route.path.format(
            job_id=job, upload_id=upload, stage="export", name=name, **webhooks
        )
        yield from ((method, path + queries.get(path, "")) for method in route.methods)


@pytest.fixture(scope="module")
def webhooks(idle):
    """One of each. This service has no worker, so nothing is ever sent."""
    secret, api = new_secret(), idle.api
    hook = api.post("/v1/hooks", json={"kind": "standard", "secret": secret}).json()
    receiver = {"url": "https://receiver.invalid", "secret": secret}
    subscription = api.post("/v1/subscriptions", json=receiver).json()["id"]
    receipt = api.post(hook["url"], **signed(secret, {"url": "https://files.invalid/a"})).json()
    api.post(f"/v1/jobs/{receipt['jobs'][0]}/cancel")
    yield {
        "key_id": api.post("/v1/keys", json={"role": "read"}).json()["id"],
        "hook_id": hook["id"],
        "delivery_id": receipt["id"],
        "subscription_id": subscription,
        "callback_id": api.get("/v1/callbacks").json()["items"][0]["id"],
    }
    api.delete(f"/v1/subscriptions/{subscription}")


@pytest.fixture
def walk(idle, failed, webhooks):
    found = list(requests_about(failed, idle.job(failed)["upload_id"], webhooks))
    assert len(found) > 20
    return [(method, path + "?anyway" * path.startswith("/uploads/")) for method, path in found]


def test_without_the_cookie_nothing_is_shown_or_done(idle, web, failed, walk):
    assert [p for m, p in walk if m == "GET" and not web.get(p).is_success] == []
    name = next(name for name in web.cookies if "session" in name)
    for headers in ({}, {"Cookie": f"{name}=wrong"}, {"Authorization": f"Bearer {KEY}"}):
        with stranger(idle) as client:
            for method, path in walk:
                reply = client.request(method, path, headers=headers)
                assert (reply.status_code, reply.content) == (303, b""), path
                assert reply.headers["Location"].startswith("/login")
    with stranger(idle) as client:
        for path in ("/login", "/docs", "/codes", "/codes/data-dependent-shape", "/openapi.json"):
            assert not re.search(f"{failed}|detector.pt", client.get(path).raise_for_status().text)


def test_the_cookie_does_not_open_the_api(web):
    assert web.get("/v1/jobs").status_code == 401


def test_a_form_needs_its_token_and_its_own_origin(idle, web, walk):
    before = idle.api.get("/v1/jobs").json()
    with signed_in(idle) as other:
        own, foreign = csrf_in(web.get("/new").text), csrf_in(other.get("/new").text)
    for path in [*(path for method, path in walk if method == "POST"), "/logout", "/login"]:
        for token, origin in (("", None), (foreign, None), ("é", None), (own, "same-site")):
            headers, sent = {"Sec-Fetch-Site": origin} if origin else {}, {"csrf": token}
            reply = web.post(path, params=sent, data=sent, headers=headers)
            assert reply.status_code == 403, path
    assert idle.api.get("/v1/jobs").json() == before


def test_the_printed_link_works_once(idle):
    link = idle.new_link()
    with stranger(idle) as first, stranger(idle) as second:
        cookie = first.get(link).headers["Set-Cookie"]
        assert {"HttpOnly", "SameSite=lax", "Path=/"} <= set(cookie.split("; "))
        assert first.get("/jobs").status_code == 200
        assert first.get(link).headers["Location"] == "/"
        assert "has been used" in second.get(link).text
        assert second.get("/jobs").status_code == 303


def test_behind_https_the_cookie_is_secure(idle, worker):
    token = sessions.issue(worker.backend.database, operator(KEY), "link")
    with stranger(idle) as client:
        reply = client.get(f"/login?token={token}", headers={"X-Forwarded-Proto": "https"})
    assert "Secure" in reply.headers["Set-Cookie"].split("; ")


def test_a_token_expires_and_serves_only_its_own_purpose(worker):
    database, caller = worker.backend.database, operator(KEY)
    keyring = Keyring(worker.backend, KEY)
    link, session = (sessions.issue(database, caller, kind) for kind in ("link", "session"))
    assert sessions.caller_of(database, keyring, session) == caller
    assert sessions.caller_of(database, keyring, link) is None
    assert sessions.spend(database, keyring, session, "link") is None
    ours = SignIn.digest.in_([digest_of(link), digest_of(session)])
    with database.writing() as writing:
        writing.execute(update(SignIn).where(ours).values(expires_at=now() - timedelta(seconds=1)))
    assert sessions.caller_of(database, keyring, session) is None
    assert sessions.spend(database, keyring, link, "link") is None


@pytest.mark.parametrize(
    ("wanted", "reached"),
    [("/jobs?name=a", "/jobs?name=a"), ("//a.invalid", "/"), ("/\\a.invalid", "/"), ("/\t/a", "/")],
)
def test_signing_in_leads_back_but_never_away(idle, wanted, reached):
    with stranger(idle) as client:
        form = {"csrf": csrf_in(client.get("/login").text), "next": wanted}
        refused = client.post("/login", data=form | {"key": "wrong"})
        assert (refused.status_code, "This key is not valid" in refused.text) == (401, True)
        assert (
            client.post("/login", data=form | {"key": f" {KEY}\n"}).headers["Location"] == reached
        )


def test_signing_out_ends_the_session_and_its_streams(idle, worker, web):
    job, cookies = worker.start(worker.queue()), dict(web.cookies)
    with web.stream("GET", f"/jobs/{job}/events") as stream:
        web.post("/logout", data={"csrf": csrf_in(web.get("/new").text)})
        worker.log(job, "build", "too late\n")
        assert b"too late" not in stream.read()
    web.cookies = cookies
    assert web.get("/jobs").status_code == 303


def test_replies_allow_no_inline_script_and_no_caching(web, failed):
    for path in ("", "/artifacts/model.onnx", "/stages/build/log?raw=1", "/report.md", "x"):
        headers = web.get(f"/jobs/{failed}{path}").headers
        assert "default-src 'none'; script-src 'self'; " in headers["Content-Security-Policy"]
        assert "unsafe" not in headers["Content-Security-Policy"]
        assert (headers["Cache-Control"], headers["X-Content-Type-Options"]) == (
            "no-store",
            "nosniff",
        )


def test_no_page_is_in_the_openapi_document(idle):
    paths = idle.api.get("/openapi.json").json()["paths"]
    assert {path for path in paths if not path.startswith("/v1/")} == {
        "/healthz",
        "/readyz",
        "/metrics",
    }
