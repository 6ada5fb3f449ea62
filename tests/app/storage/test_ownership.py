"""We delete and replace only what we can show that we made."""

import hashlib
import os
import random
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from app.settings import Settings, SettingsError
from app.storage.backend import Backend
from app.storage.stores import key_of
from app.storage.stores.folder import FolderStore
from app.upkeep import retention
from app.uploads import service as uploads
from tests.app.callers import bearer, new_key, new_project
from tests.app.sites import Site, served, staged_job
from tests.running import Service, eventually

KILLED = """
import os, sys, pathlib
from modelkiln.sandbox.folders import work_folder
with work_folder(pathlib.Path(sys.argv[1])) as folder:
    (folder / "half").write_text("half")
    print(folder, flush=True)
    os._exit(1)
"""


def abandoned_in(root):
    left = subprocess.run([sys.executable, "-c", KILLED, root], capture_output=True, check=False)
    return root / left.stdout.decode().strip()


def users_files_in(root):
    names = ("notes", "tmpk3j2h1ab", "unfinished", f".modelkiln-work-{'0' * 24}", "ab")
    for name in names:
        (root / name).mkdir(parents=True)
        (root / name / "mine.txt").write_text("mine")
    return [root / name / "mine.txt" for name in names]


def test_a_sweep_takes_only_our_own_abandoned_folders(tmp_path):
    mine = users_files_in(scratch := tmp_path / "data/scratch")
    with Service(tmp_path, "--no-worker") as service, service.backend() as live:
        dead = abandoned_in(scratch)
        eventually(lambda: not dead.exists())
        assert live.scratch.path.exists()
    assert [file.read_text() for file in mine] == ["mine"] * 5


def test_a_backup_leaves_the_users_files_in_its_folder(tmp_path):
    folder = tmp_path / "backup"
    with (site := Site(tmp_path / "data")).serving() as (_, worker):
        staged_job(worker, "first")
    assert site.run("backup", folder).status == 0
    mine = [*users_files_in(folder), *users_files_in(folder / "blobs")]
    dead = [abandoned_in(folder), abandoned_in(folder / "blobs")]
    assert site.run("backup", folder).status == 0
    assert dead[1].exists()  # another machine may be writing to a store
    os.utime(dead[1], (0, 0))
    assert site.run("backup", folder).status == 0
    assert [path.exists() for path in (*mine, *dead)] == [True] * 10 + [False] * 2


def test_a_folder_with_another_programs_manifest_is_left_as_it_is(tmp_path):
    mine = users_files_in(folder := tmp_path / "backup")
    (folder / "backup.json").write_text('{"of": "another program"}')
    before = sorted(folder.rglob("*"))
    with (site := Site(tmp_path / "data")).serving():
        assert site.run("backup", folder).status == 1
    assert (sorted(folder.rglob("*")), mine[0].read_text()) == (before, "mine")


@pytest.fixture
def store(tmp_path, urls):
    (folder := tmp_path / "store").mkdir()
    return {"storage_url": urls().get("storage_url", folder.as_uri())}


def test_a_store_of_another_database_is_refused(tmp_path, store):
    first, second = Site(tmp_path / "first", **store), Site(tmp_path / "second", **store)
    with first.serving() as (api, worker):
        staged_job(worker, "kept")
        before = served(api)
    with pytest.raises(SettingsError, match="belongs to another database"), second.serving():
        pass
    done = second.run("doctor", "--skip-machine")
    assert (done.status, "belongs to another database" in done.out) == (1, True)
    with (other := Site(tmp_path / "other")).serving():
        other.run("backup", tmp_path / "backup")
    assert "belongs to another database" in second.run("restore", tmp_path / "backup").err
    with first.serving() as (api, _):
        assert served(api) == before
    assert first.run("doctor", "--skip-machine").status == 0


def test_of_two_databases_that_start_at_once_on_one_store_at_most_one_stays(tmp_path):
    def starts(backend):
        try:
            backend.claim_the_store()
        except SettingsError:
            return False
        return True

    (store := tmp_path / "store").mkdir()
    settings = [Settings(data_dir=tmp_path / name, storage_url=store.as_uri()) for name in "ab"]
    with Backend(settings[0]) as a, Backend(settings[1]) as b, ThreadPoolExecutor() as threads:
        assert sum(threads.map(starts, (a, b))) == len(list(store.glob("mark-*"))) <= 1


def test_a_store_that_two_databases_have_marked_loses_no_file(backend, model):
    backend.claim_the_store()
    store, other, key = backend.blobs.store, f"mark-{7:024x}", key_of(model.staged.sha256)
    store.write(other, b"")
    backend.claim_the_store()
    uploads.delete(backend, uploads.create(backend, "default", model).id)
    retention.tidy(backend)
    assert store.has(key)
    urls = {n: v.get_secret_value() for n, v in backend.settings if n.endswith("_url") and v}
    done = Site(backend.settings.data_dir, **urls).run("doctor", "--skip-machine")
    assert (done.status, f"remove {other}" in done.out) == (1, True)
    store.remove(other)
    retention.tidy(backend)
    assert not store.has(key)


def test_a_lost_database_is_restored_into_its_own_store(tmp_path, store):
    with (site := Site(tmp_path / "data", **store)).serving() as (api, worker):
        staged_job(worker, "kept")
        api.post("/v1/hooks", json={"kind": "standard", "secret": "whsec_" + "A" * 32})
        before, its_store = served(api), worker.backend.blobs.store
    site.run("backup", tmp_path / "backup")
    shutil.rmtree(site.data)
    [mark] = its_store.names("mark-")
    assert f"remove {mark}" in site.run("restore", tmp_path / "backup").err
    its_store.remove(mark)
    assert site.run("restore", tmp_path / "backup").status == 0
    with site.serving() as (api, _):
        assert (served(api), len(api.get("/v1/hooks").json()["items"])) == (before, 1)
    assert site.run("doctor", "--skip-machine").status == 0


def test_a_stored_file_keeps_its_inode_however_often_it_comes_again(tmp_path):
    store, key = FolderStore(tmp_path), key_of(hashlib.sha256(b"model").hexdigest())

    def put(number):
        (file := tmp_path / str(number)).write_bytes(b"model")
        store.put(key, file)
        return store.local(key).stat().st_ino

    with ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(put, range(40)))) == 1


@pytest.mark.parametrize("count", [16, pytest.param(200, marks=pytest.mark.long)])
def test_submissions_of_one_file_at_short_intervals_all_succeed(service, linear, count):
    service.convert(linear, target="onnx")  # so that jobs run while the others arrive
    pauses, jobs = random.Random(0), []
    for _ in range(count):
        jobs.append(service.queue(linear, target="onnx", cache=False))
        time.sleep(pauses.uniform(0, 0.15))
    assert [service.wait(job)["failure_code"] for job in jobs] == [None] * count


def test_a_project_is_lent_no_timing_cache_but_its_own(service, linear):
    """A damaged cache is dropped by the job that is lent it, which shows whose that was."""
    projects = [new_project(), new_project()]
    workers = service.workers or [service]
    caches = [workers[0].data / "timing/default" / name / f"{'0' * 64}.cache" for name in projects]
    for cache in caches:
        cache.parent.mkdir(parents=True)
        cache.write_text("damaged")
    theirs = bearer(new_key(service, projects[0]))
    assert service.convert(linear, headers=theirs, target="onnx")["status"] == "succeeded"
    assert [cache.exists() for cache in caches] == [False, True]
