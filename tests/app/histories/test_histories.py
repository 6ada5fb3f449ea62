"""A model's checkpoints over time, in the API and in callbacks."""

import pytest

from tests.app.callers import bearer, new_key, new_project
from tests.app.sites import Site, database_only
from tests.dashboard.staging import checkpoint
from tests.serving import new_secret


@pytest.fixture
def site(tmp_path, urls):
    with Site(tmp_path, **database_only(urls)).serving() as (api, worker):
        yield api, worker


def changes_of(api, **wanted):
    page = api.get("/v1/history", params=wanted).raise_for_status().json()
    return [(change["kind"], change["job"], change["previous"]) for change in page["changes"]]


def test_a_history_has_each_jobs_figures_and_pages(site):
    api, worker = site
    ids = [checkpoint(worker, f"epoch {n}", n != 2, n, labels={"run": "a=b"}) for n in (1, 2, 3)]
    checkpoint(worker, "epoch 1", False, labels={"run": "other"})
    first = api.get("/v1/history", params={"label": "run=a=b", "limit": 2}).json()
    rest = api.get("/v1/history", params={"label": "run=a=b", "cursor": first["next"]}).json()
    assert [item["id"] for item in first["items"] + rest["items"]] == ids[::-1]
    figures = ("error", "bytes", "kept_layers", "latency_ms")
    assert [[item[name] for name in figures] for item in first["items"]] == [
        [3e-6, 300, 3, 4.5],
        [0.25, None, None, None],
    ]
    assert changes_of(api, label="run=a=b") == [("recovered", *ids[:0:-1]), ("broke", *ids[1::-1])]
    assert len(api.get("/v1/history", params={"name": "epoch 1"}).json()["items"]) == 2
    for wrong in ({}, {"label": "run"}, {"name": "a", "label": "b=c"}, {"label": "a=\0"}):
        assert api.get("/v1/history", params=wrong).status_code == 422


def test_a_precision_that_always_fails_breaks_once(site):
    api, worker = site
    ids = [
        checkpoint(worker, "net", precision == "fp16", precision=precision)
        for precision in ("fp16", "int8") * 3
    ]
    assert changes_of(api, name="net") == [("broke", ids[1], ids[0])]


def test_a_callback_says_when_a_checkpoint_is_the_first_to_fail_or_to_recover(site):
    api, worker = site
    api.post("/v1/subscriptions", json={"url": "https://ci.invalid", "secret": new_secret()})
    ids = []
    for epoch, works in enumerate([True, True, False, None, False, True, True]):
        if works is None:
            ids.append(worker.queue(labels={"run": "7"}))
            api.post(f"/v1/jobs/{ids[-1]}/cancel")
        else:
            ids.append(checkpoint(worker, f"epoch {epoch}", works, labels={"run": "7"}))
    events = [item["event"]["data"] for item in api.get("/v1/callbacks").json()["items"]][::-1]
    history = {"project": "default", "label": "run=7"}
    assert {data["id"]: data["changes"] for data in events if data["changes"]} == {
        ids[2]: [{"kind": "broke", "previous": ids[1], "history": history}],
        ids[5]: [{"kind": "recovered", "previous": ids[4], "history": history}],
    }
    assert len(events) == len(ids)


def test_histories_hooks_and_subscriptions_keep_to_their_project(site):
    api, worker = site
    key = new_key(type("Service", (), {"api": api}), project := new_project(), "admin")
    receiver = {"url": "https://ci.invalid", "secret": new_secret()}
    hook = {"kind": "standard", "secret": new_secret()}
    for path, body in (("/v1/subscriptions", receiver), ("/v1/hooks", hook)):
        assert api.post(path, json=body | {"project": project}).json()["project"] == project
        assert api.post(path, json=body | {"project": "none"}).status_code == 422
        refused = api.post(path, json=body | {"project": "default"}, headers=bearer(key))
        assert refused.status_code == 403
    checkpoint(worker, "net", True)
    theirs = checkpoint(worker, "net", False, project=project)
    [callback] = api.get("/v1/callbacks").json()["items"]
    assert (callback["project"], callback["event"]["data"]["changes"]) == (project, [])
    own = api.get("/v1/history?name=net", headers=bearer(key)).json()
    assert ([item["id"] for item in own["items"]], own["changes"]) == ([theirs], [])
    assert api.get("/v1/history?name=net&project=default", headers=bearer(key)).status_code == 403


def test_a_job_that_was_overtaken_reports_no_change(site):
    api, worker = site
    api.post("/v1/subscriptions", json={"url": "https://ci.invalid", "secret": new_secret()})
    checkpoint(worker, "net", False)
    slow = worker.start(worker.queue(name="net"))
    checkpoint(worker, "net", False)
    worker.finish(slow)
    checkpoint(worker, "net", True, precision="fp16")
    callbacks = api.get("/v1/callbacks").json()["items"]
    assert [item["event"]["data"]["changes"] for item in callbacks] == [[]] * 4
