"""The schema's revisions on SQLite and PostgreSQL, and the procedure for an upgrade."""

import hashlib
import json
import subprocess
import sys
import zlib
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.script import ScriptDirectory

from app.operations import schema
from app.operations.backup_folder import BackupFolder, Manifest
from app.settings import Settings
from app.storage.backend import Backend, store_of
from app.storage.blobs import Staged
from app.storage.database import alembic_config
from app.storage.encryption import EncryptedBytes, EncryptedText
from app.storage.stores import key_of
from app.storage.tables import Table
from tests.app.sites import Site, database_only, served
from tests.running import environment

REVISIONS = [s.revision for s in ScriptDirectory.from_config(alembic_config(None)).walk_revisions()]
# The upgrade of a released revision passes through each one that has come since.
HEAD, EARLIER = REVISIONS[0], REVISIONS[REVISIONS.index("0007") :]
FILES = {hashlib.sha256(content).hexdigest(): content for content in (b"a model", b"a graph")}
MODEL, GRAPH = FILES
THEN = datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC)
UPLOAD, ENDED, QUEUED, HOOK, DELIVERY = (f"{number:024x}" for number in range(1, 6))


def event(number, kind, **data):
    packed = zlib.compress(json.dumps(data | {"attempt": 1}).encode())
    return {"number": number, "type": kind, "stage": data.get("stage"), "data": packed}


# Rows as earlier releases wrote them. A revision gets the tables and columns that it has, and a
# required column that a row leaves out comes from USUAL.
USUAL = {
    **{"project": "default", "id": f"{9:024x}", "job_id": ENDED, "upload_id": UPLOAD},
    **dict.fromkeys(("created_at", "begun_at", "started_at", "seen_at", "live_until"), THEN),
    **{"attempt": 1, "losses": 0, "failures": 0, "tries": [], "lane": "ci.test"},
    **{"status": "succeeded", "url": "https://ci.test/", "secret": "whsec_" + "A" * 32},
    **{"spec": {"target": "onnx"}, "name": "net.pt", "target": "onnx", "pool": "default"},
    **{"request_digest": "", "cancel_requested": False, "last_event": 0},
}
REPORT = {"status": "succeeded", "artifacts": [{"name": "model.onnx", "bytes": 7, "sha256": GRAPH}]}
ROWS = {
    "projects": [{"name": "other"}],
    "blobs": [{"sha256": sha256, "size": 7} for sha256 in FILES],
    "uploads": [
        {"id": UPLOAD, "filename": "net.pt", "sha256": MODEL, "size": 7, "standalone": True}
    ],
    "jobs": [
        {"id": ENDED, "report": REPORT, "last_event": 2, "started_at": THEN, "ended_at": THEN},
        {"id": QUEUED, "status": "queued", "attempt": 0},
    ],
    "artifacts": [{"name": "model.onnx", "sha256": GRAPH}],
    "labels": [{"key": "team", "value": "vision"}],
    "events": [
        event(1, "log", stage="export", round=1, text="an old line\n"),
        event(2, "status", status="succeeded"),
    ],
    "dumps": [{"stage": "export", "name": "onnx.txt", "round": 1, "text": zlib.compress(b"old")}],
    "sign_ins": [{"digest": "d", "kind": "session", "key_digest": "k", "expires_at": THEN}],
    "subscriptions": [{"statuses": ["failed"], "active": True}],
    "callbacks": [{"event": {"type": "job.succeeded"}, "subscription_id": USUAL["id"]}],
    "hooks": [{"id": HOOK, "kind": "standard", "settings": {"name": "old", "spec": {}}}],
    "deliveries": [{"id": DELIVERY, "hook_id": HOOK, "body": b"{}"}],
    "downloads": [{"delivery_id": DELIVERY}],
    "facts": [{"name": "url", "value": "http://127.0.0.1:8000"}],
    "tallies": [{"amounts": {}}],
    "workers": [
        {"host": "old", "version": "0.1.0", "slots": 1}
        | {"machine": {"architecture": "x86_64", "targets": ["onnx"], "confined": True}}
    ],
    "blob_holds": [{"holder": "gone", "sha256": MODEL, "until": THEN}],
    "keys": [{"digest": "d", "role": "read"}],
    "audit_log": [{"at": THEN, "actor": "operator", "action": "key.create"}],
}


@pytest.fixture
def site(tmp_path, urls):
    return Site(tmp_path / "data", **database_only(urls))


def database_of(site):
    return schema.as_found(Settings(**site.settings))


def tables_of(connection):
    (found := sa.MetaData()).reflect(connection)
    return [table for table in found.sorted_tables if table.name != "alembic_version"]


def fill_as_of(revision, site):
    with database_of(site) as database, database.engine.begin() as connection:
        command.upgrade(alembic_config(connection), revision)
        for table in (tables := tables_of(connection)):
            usual = {c.name: USUAL[c.name] for c in table.c if c.name in USUAL and not c.nullable}
            for row in ROWS[table.name]:
                known = {name: value for name, value in row.items() if name in table.c}
                connection.execute(table.insert().values(usual | known))
    site.data.mkdir(exist_ok=True)
    for sha256, content in FILES.items():
        (file := site.data / sha256).write_bytes(content)
        store_of(Settings(**site.settings)).put(key_of(sha256), file)
    return tables


def rows_in(site, tables):
    with database_of(site) as database, database.engine.connect() as connection:
        return [connection.execute(t.select().order_by(*t.primary_key)).all() for t in tables]


def decrypted_rows_in(site, tables):
    def column_of(column):
        today = Table.metadata.tables[column.table.name].c[column.name].type
        is_encrypted = isinstance(today, EncryptedText | EncryptedBytes)
        return sa.type_coerce(column, today) if is_encrypted else column

    with Backend(Settings(**site.settings)) as backend, backend.database.reading() as session:
        queries = [sa.select(*map(column_of, t.c)).order_by(*t.primary_key) for t in tables]
        return [session.execute(query).all() for query in queries]


def assert_no_drift(site):
    with database_of(site) as database, database.engine.connect() as connection:
        command.check(alembic_config(connection))


def assert_old_jobs_are_served(site):
    with site.serving() as (api, worker):
        old = served(api)[ENDED]
        assert old["job"]["ended_at"] == "2026-01-02T03:04:05Z"
        assert (old["model.onnx"], old[1, "export"]) == (b"a graph", "an old line\n")
        assert old[1, "export", 1, "onnx.txt"] == "old"
        found = api.get("/v1/jobs", params={"label": "team=vision"}).raise_for_status().json()
        assert [job["id"] for job in found["items"]] == [ENDED]
        for path in ("/v1/hooks", "/v1/subscriptions", "/v1/workers", "/metrics"):
            api.get(path).raise_for_status()
        worker.finish(worker.start(QUEUED), {"model.onnx": b"new"})
        assert served(api, QUEUED)[QUEUED]["model.onnx"] == b"new"


def test_an_empty_database_gets_exactly_the_tables_of_the_code(site):
    assert site.run("migrate").out == f"Migrated from an empty database to the schema {HEAD}.\n"
    assert_no_drift(site)
    assert site.run("migrate").out == f"The schema is {HEAD} already.\n"


@pytest.mark.parametrize("revision", EARLIER)
def test_an_earlier_revision_keeps_its_rows_and_serves_them(site, revision):
    tables = fill_as_of(revision, site)
    before = rows_in(site, tables)
    assert site.run("migrate").out == f"Migrated from {revision} to the schema {HEAD}.\n"
    after = decrypted_rows_in(site, tables)
    assert [[row for row in rows if row[0] != "secret key"] for rows in after] == before
    assert_no_drift(site)
    assert_old_jobs_are_served(site)


def test_an_upgrade_names_old_entries_and_fails_a_delivery_whose_download_failed(site):
    fill_as_of(EARLIER[0], site)
    with database_of(site) as database, database.engine.begin() as connection:
        connection.exec_driver_sql(f"UPDATE audit_log SET subject = '{ENDED}'")
        connection.exec_driver_sql("UPDATE deliveries SET status = 'accepted'")
        connection.exec_driver_sql("UPDATE downloads SET status = 'failed'")
    with site.serving() as (api, _):
        assert api.get("/v1/audit").json()["items"][0]["subject_name"] == "net.pt"
        assert api.get(f"/v1/deliveries/{DELIVERY}").json()["status"] == "failed"


@pytest.mark.long
def test_processes_that_migrate_at_the_same_instant_take_turns(site):
    script = (
        "import sys, app.cli.migrate; print(flush=True); sys.stdin.read(); "
        "sys.exit(app.cli.main(['migrate']))"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ExitStack() as stack:
        start = partial(subprocess.Popen, env=environment(**site.settings), **pipes)
        processes = [stack.enter_context(start([sys.executable, "-c", script])) for _ in range(3)]
        for process in processes:
            process.stdout.readline()
        for process in processes:
            process.stdin.close()
        assert [process.wait(120) for process in processes] == [0, 0, 0]
    assert_no_drift(site)


def test_a_migration_that_fails_changes_nothing(site):
    fill_as_of("0001", site)
    with database_of(site) as database:
        with database.engine.begin() as connection:
            connection.exec_driver_sql("CREATE TABLE workers (of_another_program INTEGER)")
            before = [table.name for table in tables_of(connection)]
        done = site.run("migrate")
        assert (done.status, done.err.count("\n")) == (2, 1)
        assert "already exists" in done.err
        assert database.revision() == "0001"
        with database.engine.connect() as connection:
            assert [table.name for table in tables_of(connection)] == before


def test_a_database_of_a_newer_release_is_left_alone(site):
    site.run("migrate")
    with database_of(site) as database:
        with database.engine.begin() as connection:
            connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
        assert "newer modelkiln" in site.run("migrate").err
        assert "newer modelkiln" in site.run("doctor", "--skip-machine").out
        assert database.revision() == "9999"


def test_only_migrate_upgrades_and_the_doctor_asks_for_it(site, tmp_path):
    fill_as_of(EARLIER[0], site)
    done = site.run("doctor", "--skip-machine")
    assert done.status == 1
    assert f"has the schema {EARLIER[0]}" in done.out
    assert "earlier modelkiln" in site.run("backup", tmp_path / "backup").err
    (other := Site(tmp_path / "other")).run("migrate")
    other.run("backup", tmp_path / "backup")
    assert "not empty" in site.run("restore", tmp_path / "backup").err
    with database_of(site) as database:
        assert database.revision() == EARLIER[0]
    assert site.run("migrate").status == 0
    assert_old_jobs_are_served(site)
    assert site.run("doctor", "--skip-machine").status == 0


def test_the_backup_of_an_earlier_release_is_restored(site, tmp_path):
    fill_as_of(EARLIER[0], old := Site(tmp_path / "old"))
    folder, database = (
        BackupFolder(tmp_path / "backup"),
        Staged.from_file(old.data / "modelkiln.db"),
    )
    with folder.writing():
        for file in (database, *(Staged.from_file(old.data / sha256) for sha256 in FILES)):
            folder.files.put(key_of(file.sha256), file.path)
        named = {"database": database.sha256, "database_bytes": database.size}
        folder.commit(Manifest(version="0.1.0", taken_at=THEN, service=None, **named), FILES)
    assert site.run("restore", folder.path).status == 0
    assert_old_jobs_are_served(site)
    assert folder.has_intact(database.sha256)


def test_a_bucket_is_made_only_when_asked_for(tmp_path, servers):
    url = servers.store.fresh().replace("@kiln/", "@made-by-migrate/")
    site = Site(tmp_path, storage_url=url)
    assert site.run("migrate").status == 0
    assert "NoSuchBucket" in site.run("doctor", "--skip-machine").out
    for _ in range(2):
        assert site.run("migrate", "--create-bucket").out.endswith("The store is ready.\n")
    assert site.run("doctor", "--skip-machine").status == 0
