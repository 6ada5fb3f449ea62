"""`modelkiln backup` and `modelkiln restore`."""

import hashlib
import itertools
import json
import shutil
from datetime import timedelta

import pytest
from sqlalchemy import func, select

from app.jobs import service as jobs
from app.operations import rows
from app.operations.backup_folder import BackupFolder
from app.storage.clock import now
from app.storage.outages import StoreUnavailable
from app.storage.stores import key_of
from app.storage.stores.folder import FolderStore
from app.storage.stores.s3 import S3Store
from app.storage.tables import BlobHold, Callback, Fact, Job, SignIn, Worker
from tests.app.sites import Site, database_only, served, staged_job
from tests.dashboard.staging import full_failure


@pytest.fixture
def site(tmp_path):
    numbers = itertools.count()
    return lambda **settings: Site(tmp_path / f"data{next(numbers)}", **settings)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "backup"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("original")
    with (old := Site(root / "old")).serving() as (api, worker):
        staged_job(worker, "first")
        staged_job(worker, "second")
        assert old.run("backup", root / "backup").status == 0
        assert file_of(root / "backup", b"first").stat().st_nlink == 1
        return root, served(api)


@pytest.fixture
def saved(original, tmp_path):
    """An embedded service with two jobs, backed up into `folder`. And what it served."""
    shutil.copytree(original[0], tmp_path, dirs_exist_ok=True)
    return Site(tmp_path / "old"), original[1]


def key_of_the(old):
    (file := old.data.with_name("kiln.key")).write_text(old.run("secret-key").out)
    return "--secret-key", file


def restored(new, folder, *ids, flags=()):
    done = new.run("restore", folder, *flags)
    assert done.status == 0, done.err
    with new.serving() as (api, _):
        return served(api, *ids)


def file_of(root, content):
    return root / "blobs" / key_of(hashlib.sha256(content).hexdigest())


def contents(root):
    return {file: file.read_bytes() for file in root.rglob("*") if file.is_file()}


def every_row(worker, *left_out):
    with worker.backend.database.reading() as session:
        return {
            table.name: session.execute(select(table).order_by(*table.primary_key)).all()
            for table in rows.tables_but(*left_out)
        }


def before_call(monkeypatch, owner, name, step, number=1):
    """`step` runs once, just before that call of the function."""
    real, calls = getattr(owner, name), itertools.count(1)

    def wrapped(*arguments, **options):
        if next(calls) == number:
            step()
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, wrapped)


def outage():
    raise StoreUnavailable("the store went away")


@pytest.mark.long
def test_a_running_services_real_jobs_are_served_from_its_backup(
    service, site, urls, folder, linear
):
    ids = [
        service.convert(linear, target="onnx")["id"],
        service.convert(linear, target="onnx", inputs=[{"name": "x", "shape": [2, 5]}])["id"],
    ]
    before = served(service.api, *ids)
    assert [before[job]["job"]["status"] for job in ids] == ["succeeded", "failed"]
    assert before[ids[0]]["model.onnx"]
    assert before[ids[0]][1, "export", 1, "onnx.txt"]
    done = Site(service.data, **service.settings).run("backup", folder)
    assert done.status == 0, done.err
    flags = key_of_the(Site(service.data, **service.settings))
    assert restored(site(**urls()), folder, *ids, flags=flags) == before


def test_every_row_and_file_comes_back_on_the_other_set(site, urls, servers, folder):
    with (old := site(**urls())).serving() as (api, worker):
        staged_job(worker, "good", files={"model.onnx": b"graph", "model.engine": b""})
        staged_job(worker, "large", files={"model.onnx": bytes(range(256)) * 40_000})
        staged_job(worker, "bad", **full_failure("☃"))
        twice = worker.start(worker.queue(project="other"))
        worker.log(twice, "inspect", "the first attempt\n")
        worker.hand_back(twice)
        for line in range(3):
            worker.log(twice if line else worker.start(twice), "inspect", f"{line}\n")
        worker.finish(twice)
        api.post(
            "/v1/hooks", json={"kind": "standard", "secret": "whsec_" + "A" * 32}
        ).raise_for_status()
        before, tables = served(api), every_row(worker, Fact, SignIn)
        assert len(before) == 4
        assert old.run("backup", folder).status == 0
    servers.store.wait()  # it can stall for longer than the store's probe waits
    new = site(**servers.fresh() if urls is dict else {})
    assert restored(new, folder, flags=key_of_the(old)) == before
    with new.serving() as (_, worker):
        assert every_row(worker, Fact, SignIn) == tables


def test_what_was_running_is_queued_and_no_worker_is_live(site, urls, folder):
    with (old := site(**database_only(urls))).serving() as (_, worker):
        running, cancelled = (worker.start(worker.queue(name)) for name in ("a.pt", "b.pt"))
        worker.log(running, "inspect", "cut short\n")
        jobs.cancel(worker.backend, cancelled)
        later = now() + timedelta(hours=1)
        machine = {"architecture": "aarch64", "targets": [], "confined": True}
        facts = {"host": "desk", "version": "0", "slots": 1, "machine": machine}
        task = {"lane": "", "url": "", "event": {}, "status": "running", "lease_ends_at": later}
        with worker.backend.database.writing() as session:
            session.add(Worker(pool="orin", seen_at=now(), live_until=later, **facts))
            session.add(Callback(project="default", job_id=running, **task))
        assert old.run("backup", folder).status == 0
    new = site(**database_only(urls))
    assert new.run("restore", folder, *key_of_the(old)).status == 0
    with new.serving() as (api, worker):
        assert api.get(f"/v1/jobs/{cancelled}").json()["status"] == "cancelled"
        pools = api.get("/v1/workers").json()["pools"]
        assert [(p["name"], p["workers"], p["queued"]) for p in pools] == [
            ("default", 0, 1),
            ("orin", 0, 0),
        ]
        with worker.backend.database.reading() as session:
            assert session.scalars(select(Callback.status)).all() == ["queued"]
            assert session.get(Job, running).losses == 0
        worker.finish(worker.start(running))
        assert served(api, running)[running][1, "inspect"] == "cut short\n"


def test_a_job_deleted_midway_is_still_whole_in_the_backup(site, urls, folder, monkeypatch):
    with (old := site(**database_only(urls))).serving() as (api, worker):
        job = staged_job(worker, "doomed")
        before = served(api)
        before_call(monkeypatch, rows, "copy", lambda: jobs.delete(worker.backend, job))
        assert old.run("backup", folder).status == 0
        assert not served(api)
        with worker.backend.database.reading() as session:
            assert session.scalar(select(func.count()).select_from(BlobHold)) == 0
    assert restored(site(), folder) == before


def test_a_job_deleted_before_its_files_are_held_is_left_out(site, urls, folder, monkeypatch):
    with (old := site(**database_only(urls))).serving() as (api, worker):
        doomed, kept = staged_job(worker, "doomed"), staged_job(worker, "kept")
        before = served(api, kept)
        before_call(monkeypatch, rows, "batches", lambda: jobs.delete(worker.backend, doomed))
        assert old.run("backup", folder).status == 0
    assert restored(site(), folder) == before


def test_a_snapshot_may_pause_for_longer_than_a_lease(site, servers, folder, monkeypatch):
    def pause(tables, source, target):
        for session in (source, target):
            if session.get_bind().dialect.name == "postgresql":
                limit = func.current_setting("idle_in_transaction_session_timeout")
                limits.append(session.scalar(select(limit)))
        copy(tables, source, target)

    limits, copy = [], rows.copy
    monkeypatch.setattr(rows, "copy", pause)
    with (old := site(**servers.fresh())).serving():
        assert old.run("backup", folder).status == 0
    assert site(**servers.fresh()).run("restore", folder).status == 0
    assert limits == ["0", "0"]


def test_a_second_backup_copies_only_what_is_new_or_damaged(saved, site, folder):
    old, before = saved
    with old.serving() as (api, worker):
        jobs.delete(worker.backend, min(before))
        staged_job(worker, "third")
        file_of(folder, b"second").write_bytes(b"rotten")
        assert "Files: 4 (28B), of which 3 were copied" in old.run("backup", folder).out
        assert not file_of(folder, b"first").exists()
        assert len(list(folder.glob("blobs/*/*"))) == 5
        assert restored(site(), folder) == served(api)


@pytest.mark.parametrize("call", [1, 3, 4], ids=["file", "database", "manifest"])
def test_a_backup_that_is_cut_short_leaves_the_last_one(saved, site, folder, monkeypatch, call):
    old, before = saved
    with old.serving() as (_, worker):
        jobs.delete(worker.backend, min(before))
        staged_job(worker, "third")
    before_call(monkeypatch, FolderStore, "put", outage, call)
    done = old.run("backup", folder)
    assert (done.status, done.err) == (1, "modelkiln backup: error: the store went away\n")
    assert restored(site(), folder) == before


def test_a_first_backup_that_is_cut_short_is_not_restored(saved, site, tmp_path, monkeypatch):
    (old, before), folder = saved, tmp_path / "other"
    before_call(monkeypatch, FolderStore, "put", outage, 3)
    assert old.run("backup", folder).status == 1
    assert "no finished backup" in site().run("restore", folder).err
    assert old.run("backup", folder).status == 0
    assert restored(site(), folder) == before


@pytest.mark.parametrize("during", ["files", "rows"])
def test_a_restore_that_is_cut_short_is_run_again(saved, site, urls, folder, monkeypatch, during):
    def copy_and_fail(*arguments):
        copy(*arguments)
        outage()

    new, copy, as_taken = site(**urls()), rows.copy, contents(folder)
    with monkeypatch.context() as patch:
        if during == "files":
            before_call(patch, FolderStore if urls is dict else S3Store, "put", outage, 3)
        else:
            patch.setattr(rows, "copy", copy_and_fail)
        assert new.run("restore", folder).status == 1
    with new.serving() as (api, _):  # an API that has started leaves it empty
        assert not served(api)
    assert restored(new, folder) == saved[1]
    assert contents(folder) == as_taken


def test_a_service_that_has_jobs_is_not_restored_into(saved, site, urls, folder):
    with (busy := site(**database_only(urls))).serving() as (_, worker):
        worker.queue()
        before = every_row(worker)
        done = busy.run("restore", folder)
        assert (done.status, every_row(worker)) == (1, before)
        assert "is not empty: it has blobs" in done.err


def test_a_copy_never_shares_the_store_of_its_original(saved, site, folder):
    done = site(storage_url=f"file://{saved[0].data}/blobs").run("restore", folder)
    assert done.status == 1
    assert "the store of the service that was backed up" in done.err


def test_a_wiped_service_does_not_replace_its_own_backup(saved, folder):
    old, as_taken = saved[0], contents(folder)
    shutil.rmtree(old.data)
    assert old.run("backup", folder).status == 2
    with old.serving():
        assert "backup of another service" in old.run("backup", folder).err
    assert contents(folder) == as_taken


def test_a_file_that_the_store_has_damaged_stops_a_backup_unless_skipped(saved, tmp_path):
    old, other = saved[0], tmp_path / "other"
    file_of(old.data, b"first").write_bytes(b"worst")
    done = old.run("backup", other)
    assert (done.status, (other / "backup.json").exists()) == (1, False)
    assert "the store has lost or damaged 1 of the files" in done.err
    done = old.run("backup", other, "--skip-lost")
    assert done.status == 0
    assert file_of(other, b"first").name in done.err


def test_a_damaged_file_stops_a_restore_unless_skipped(saved, site, folder):
    file_of(folder, b"first").write_bytes(b"worst")
    new, (first, second) = site(), sorted(saved[1])
    assert "the backup has lost or damaged 1 of the files" in new.run("restore", folder).err
    assert new.run("restore", folder, "--skip-lost").status == 0
    with new.serving() as (api, _):
        assert api.get(f"/v1/jobs/{first}/artifacts/model.onnx").status_code == 410
        assert served(api, second)[second] == saved[1][second]


def test_a_damaged_database_or_manifest_is_not_restored(saved, site, folder):
    database = (
        folder / "blobs" / key_of(json.loads((folder / "backup.json").read_text())["database"])
    )
    database.write_bytes(database.read_bytes().replace(b"first.pt", b"worst.pt"))
    assert "is lost or damaged" in site().run("restore", folder).err
    (folder / "backup.json").write_text("{")
    assert "backup.json is damaged" in site().run("restore", folder).err


def test_a_folder_that_cannot_take_a_backup_is_named(saved, site, folder, tmp_path):
    old = saved[0]
    assert "holds other files" in old.run("backup", old.data).err
    assert "Not a directory" in old.run("backup", folder / "backup.json/inside").err
    with BackupFolder(folder).writing():
        assert "another backup or restore" in old.run("backup", folder).err
        assert "another backup or restore" in site().run("restore", folder).err
    assert folder.stat().st_mode & 0o077 == 0


def test_a_store_that_is_not_the_apis_is_not_backed_up(saved, folder, tmp_path):
    done = saved[0].run("backup", folder, "--skip-lost", storage_url=f"file://{tmp_path}")
    assert done.status == 1
    assert "not the API's" in done.err
