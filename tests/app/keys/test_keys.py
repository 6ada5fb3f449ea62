"""Making and ending keys, and the audit log."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from sqlalchemy import select, update

from app.cli import main
from app.storage.clock import now
from app.storage.tables import Key, Table
from app.uploads import inspections
from app.uploads import service as uploads
from modelkiln.contracts.report import Inspection
from tests.app.callers import bearer, new_key, new_project, problem
from tests.dashboard.browsing import signed_in
from tests.running import eventually


def test_a_key_is_shown_once_and_stored_as_a_hash(strict, stand_in):
    key = new_key(strict, project := new_project(), "admin", name="ci")
    [listed] = strict.api.get("/v1/keys", headers=bearer(key)).json()["items"]
    assert (listed["project"], listed["name"], "key" in listed) == (project, "ci", False)
    assert listed["used_at"]
    with stand_in.backend.database.reading() as session:
        rows = [session.execute(select(table)).all() for table in Table.metadata.sorted_tables]
    assert key["id"] in str(rows)
    assert key["key"] not in str(rows)


def test_a_projects_admin_makes_keys_only_for_it(strict):
    admin = bearer(new_key(strict, project := new_project(), "admin"))
    made = strict.api.post("/v1/keys", json={"role": "read"}, headers=admin)
    assert (made.status_code, made.json()["project"]) == (201, project)
    for other in ("default", new_project()):
        reply = strict.api.post("/v1/keys", json={"project": other, "role": "read"}, headers=admin)
        assert project in problem(reply, 403)["detail"]
    assert strict.api.get("/v1/audit", params={"project": other}).json()["items"] == []


@pytest.mark.parametrize(
    "wrong",
    [{"role": "owner"}, {"project": "a b"}, {"expires_at": "2001-01-01T00:00:00Z"}, {"days": 3}],
)
def test_a_wrong_field_is_named(strict, wrong):
    reply = strict.api.post("/v1/keys", json={"role": "read"} | wrong)
    assert problem(reply, 422)["errors"][0]["field"] in wrong


def test_a_revoked_key_does_not_get_the_inspection_that_it_waited_for(strict, stand_in):
    key = new_key(strict, project := new_project(), "read")
    upload, database = stand_in.upload(project=project), stand_in.backend.database

    def is_asked_for():
        with database.reading() as session:
            return uploads.find(session, upload).status == "queued"

    with ThreadPoolExecutor() as threads:
        path = f"/v1/uploads/{upload}?wait=100"
        waiting = threads.submit(strict.api.get, path, headers=bearer(key))
        eventually(is_asked_for)
        strict.api.delete(f"/v1/keys/{key['id']}")
        with database.writing() as session:
            inspections.end(uploads.find(session, upload), Inspection(suggested_spec={}))
        problem(waiting.result(), 401)


@pytest.mark.parametrize("how", ["revoked", "expired"])
def test_a_key_that_ends_takes_its_sign_ins_streams_and_waits_along(strict, stand_in, how):
    key = new_key(strict, project := new_project(), "read", expires_at="2999-01-01T00:00:00+09:00")
    assert key["expires_at"] == "2998-12-31T15:00:00Z"
    job, own = stand_in.start(stand_in.queue(project=project)), {"headers": bearer(key)}
    with (
        ThreadPoolExecutor() as threads,
        signed_in(strict, key["key"]) as web,
        strict.api.stream("GET", f"/v1/jobs/{job}/events", **own) as stream,
        web.stream("GET", f"/jobs/{job}/events") as page_stream,
    ):
        waiting = threads.submit(strict.api.get, f"/v1/jobs/{job}?wait=100", **own)
        eventually(waiting.running)
        if how == "revoked":
            assert strict.api.delete(f"/v1/keys/{key['id']}").status_code == 204
        else:
            with stand_in.backend.database.writing() as session:
                past = now() - timedelta(seconds=1)
                session.execute(update(Key).filter_by(id=key["id"]).values(expires_at=past))
        stand_in.log(job, "build", "too late\n")
        stand_in.finish(job)
        assert b"too late" not in stream.read() + page_stream.read()
        problem(waiting.result(), 401)
        assert web.get("/jobs").status_code == 303


def test_projects_share_no_idempotency_key_and_the_operator_sees_all(strict):
    projects = [new_project(), new_project()]
    for project in projects:
        headers = bearer(new_key(strict, project)) | {"Idempotency-Key": "nightly"}
        job = strict.api.post("/v1/jobs", files={"model": b"same"}, headers=headers).json()
        listed = strict.api.get("/v1/jobs", params={"project": project}).json()["items"]
        assert [(item["id"], item["project"]) for item in listed] == [(job["id"], project)]
    assert strict.api.post(f"/v1/jobs/{job['id']}/retry").json()["project"] == project


def test_the_audit_log_says_who_changed_what(strict):
    key = new_key(strict, project := new_project(), "admin")
    own = {"headers": bearer(key)}
    job = strict.api.post("/v1/jobs", files={"model": b"a"}, **own).json()["id"]
    strict.api.post(f"/v1/jobs/{job}/cancel", **own)
    strict.api.post("/v1/jobs", data={"upload": "none"}, **own)
    with signed_in(strict, key["key"]):
        strict.api.delete(f"/v1/jobs/{job}")
    entries = strict.api.get("/v1/audit", **own).json()["items"][::-1]
    assert [(entry["actor"], entry["action"], entry["subject"]) for entry in entries] == [
        ("operator", "project.create", None),
        ("operator", "key.create", key["id"]),
        (key["id"], "job.create", job),
        (key["id"], "job.cancel", job),
        (key["id"], "dashboard.sign_in", None),
        ("operator", "job.delete", job),
    ]
    assert {(entry["project"], entry["address"]) for entry in entries} == {(project, "127.0.0.1")}


def test_the_command_line_manages_keys(strict, monkeypatch, capsys):
    def run(*words, status=0):
        assert main(["keys", *words, "--data-dir", str(strict.data)]) == status
        return "".join(capsys.readouterr())

    for name, value in strict.environment.items():
        monkeypatch.setenv(name, value)
    project = new_project()
    key = {"key": run("create", "--project", project, "--role", "read", "--days", "7").strip()}
    assert strict.api.get("/v1/jobs", headers=bearer(key)).json()["items"] == []
    [listed] = json.loads(run("list", "--project", project, "--json"))["items"]
    assert listed["expires_at"]
    assert listed["id"] in run("list")
    run("revoke", listed["id"])
    problem(strict.api.get("/v1/jobs", headers=bearer(key)), 401)
    assert "command line" in run("audit", "--project", project).splitlines()[1]
    assert "no such key" in run("revoke", "none", status=2)
    assert "--project" in run("create", "--project", "a/b", "--role", "read", status=2)
