"""Every route of the application, with no key, with each role, and with another project's key."""

import re
from contextlib import ExitStack

import pytest
from fastapi.routing import iter_route_contexts

from app.api import create_app
from app.keys.callers import ROLES
from tests.app.callers import bearer, new_key, new_project
from tests.dashboard.browsing import csrf_in, signed_in, stranger
from tests.running import KEY
from tests.serving import new_secret, signed

OPEN = {
    *("GET /healthz", "GET /readyz", "GET /metrics", "GET /openapi.json", "HEAD /openapi.json"),
    *("GET /login", "POST /login", "GET /codes", "GET /codes/{code}", "GET /docs", "GET /static"),
}
# The first pattern that matches a route gives its role. A new kind of route matches none.
NEEDED = {
    r"POST /v1/hooks/\{id\}/deliveries": "a signature",
    r"\w+ (/v1)?/(keys|audit)\b.*": "admin",
    r"GET /(hooks|subscriptions)/new": "admin",
    r"GET /(new|uploads/.*|jobs/.*/retry)": "submit",
    r"(GET|HEAD) (/v1)?/(jobs|uploads|workers|history)\b.*": "read",
    r"GET (/v1)?/(hooks|deliveries|subscriptions|callbacks)\b.*": "read",
    r"GET (/|/v1/codes.*|/v1/schemas/report|/diff|/compare|/netron/.*)|POST /logout": "read",
    r"\w+ (/v1)?/(jobs|uploads|example)\b.*": "submit",
    r"\w+ (/v1)?/(hooks|deliveries|subscriptions|callbacks)\b.*": "admin",
}
SECRET_NAME = "theirs-alone"


@pytest.fixture(scope="module")
def routes(stand_in):
    found = {
        f"{method} {route.path}"
        for route in iter_route_contexts(create_app(stand_in.backend, KEY).routes)
        for method in route.methods or ["GET"]
    }
    assert found > OPEN
    guarded = {
        route: next((role for rule, role in NEEDED.items() if re.fullmatch(rule, route)), None)
        for route in sorted(found - OPEN)
    }
    assert [route for route, role in guarded.items() if role is None] == []
    assert len(guarded) > 80
    return guarded


def one_of_each(strict, stand_in, project):
    """The ids of a project's rows, by the word for them in a path."""
    job = stand_in.start(stand_in.queue(SECRET_NAME, project))
    stand_in.dump(job, "export", SECRET_NAME)
    stand_in.finish(job, {"model.onnx": SECRET_NAME.encode()})
    key, secret = new_key(strict, project, "admin", name=SECRET_NAME), new_secret()

    def post(path, **fields):
        return strict.api.post(path, json=fields, headers=bearer(key)).raise_for_status().json()

    hook = post("/v1/hooks", kind="standard", secret=secret, name=SECRET_NAME)
    subscription = post("/v1/subscriptions", url=f"https://{SECRET_NAME}.invalid", secret=secret)
    receipt = strict.api.post(hook["url"], **signed(secret, {"url": "https://a.invalid/a"})).json()
    post(f"/v1/jobs/{receipt['jobs'][0]}/cancel")
    return {
        "jobs": job,
        "netron": job,
        "uploads": stand_in.upload(SECRET_NAME, project, suggested_spec={}),
        "hooks": hook["id"],
        "deliveries": receipt["id"],
        "subscriptions": subscription["id"],
        "callbacks": strict.api.get("/v1/callbacks", headers=bearer(key)).json()["items"][0]["id"],
        "keys": key["id"],
    }


def ask(client, route, ids, csrf="", **options):
    method, path = route.split()
    path = re.sub(r"(\w+)/\{(\w+_)?id\}", lambda found: f"{found[1]}/{ids[found[1]]}", path)
    name = {"artifacts": "model.onnx", "dumps": "onnx.txt", "netron": "view.js"}
    path = re.sub(r"(\w+)/\{name\}", lambda found: f"{found[1]}/{name[found[1]]}", path)
    path, dump = path.format(stage="export", code="crashed"), f"{ids['jobs']}/export/1/onnx.txt"
    queries = {"/diff": {"left": dump, "right": dump}, "/compare": {"job": ids["jobs"]}}
    queries |= {page: {"name": "net.pt"} for page in ("/history", "/v1/history")}
    options["params"] = {"csrf": csrf} if path == "/uploads" else queries.get(path)
    if method in ("POST", "PATCH"):
        fields = {"secret": new_secret()} if path.endswith("/secret") else {}
        options |= {"json": fields} if "/v1/" in path else {"data": {"csrf": csrf}}
    return client.request(method, path, **options)


def walk(strict, routes, key, ids):
    """Deletions come last, and signing out after them."""
    with ExitStack() as stack:
        api = stack.enter_context(stranger(strict))
        web = stack.enter_context(signed_in(strict, key["key"]))
        api.headers.update(bearer(key))
        csrf = csrf_in(web.get("/jobs").text)
        for route in sorted(routes, key=lambda r: ("logout" in r, "delete" in r.lower())):
            yield route, ask(api if "/v1/" in route else web, route, ids, csrf)


@pytest.fixture(scope="module")
def theirs(strict, stand_in):
    return one_of_each(strict, stand_in, new_project())


def test_with_no_key_every_route_refuses(strict, routes, theirs):
    with stranger(strict) as client:
        for route in routes:
            reply = ask(client, route, theirs)
            wanted = (401, None) if "/v1/" in route else (303, "/login")
            location = reply.headers.get("Location")
            assert (reply.status_code, location and location[:6]) == wanted, route
        for route in OPEN:
            text = ask(client, route, theirs).text
            assert not re.search(f"{SECRET_NAME}|team-|{theirs['jobs']}", text), route


@pytest.mark.parametrize("role", ROLES)
def test_a_role_opens_its_routes_and_no_others(strict, stand_in, routes, role):
    project = new_project()
    ids, key = one_of_each(strict, stand_in, project), new_key(strict, project, role)
    for route, reply in walk(strict, routes, key, ids):
        if routes[route] == "a signature":
            assert reply.status_code == 401
        elif ROLES.index(role) < ROLES.index(routes[route]):
            assert reply.status_code == 403, route
        elif route.startswith(("GET", "HEAD")) and "delete" not in route:
            assert reply.status_code == 200, route
        else:
            assert reply.status_code not in (401, 403, 500), route
            assert reply.headers.get("Location") != "/login" or "logout" in route, route


def test_another_projects_rows_are_404_everywhere(strict, routes, theirs):
    def audited():
        return strict.api.get("/v1/audit", params={"project": job["project"]}).json()

    job = strict.job(theirs["jobs"])
    before, key = audited(), new_key(strict, new_project(), "admin")
    for route, reply in walk(strict, routes, key, theirs):
        if re.search(r"id\}|/diff|/compare", route) and routes[route] != "a signature":
            assert reply.status_code == 404, route
        elif route.startswith("GET"):
            assert not re.search("|".join([job["project"], *theirs.values()]), reply.text), route
        assert SECRET_NAME not in reply.text, route
    reply = strict.api.post("/v1/jobs", data={"upload": theirs["uploads"]}, headers=bearer(key))
    assert (reply.status_code, "no upload with this id" in reply.text) == (422, True)
    assert (strict.job(job["id"]), audited()) == (job, before)
