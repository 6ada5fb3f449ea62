"""A server is down, frozen or full, or the store gives back something else than it was given."""

import hashlib
import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from itertools import count

import httpx
import psutil
import pytest
import redis

from app.storage.stores import Missing, key_of
from tests.running import Service, eventually
from tests.servers import Postgres, Redis, Relay

LEASE = 4
PATIENCE = 60
"""Seconds. Far above what a 503 takes, and below the waits that the drivers would allow."""


class Site(Service):
    """An API and a worker, with a database and a broker of their own, and a way to the store."""

    _numbers = count()

    def model(self, text=None):
        file = self.data.parent / f"{next(self._numbers)}.pt"
        file.write_text(text or f"model {file.name}")
        return file

    def jobs(self):
        return [job["id"] for job in self.api.get("/v1/jobs?limit=500").json()["items"]]

    def artifact(self, job_id, **headers):
        return self.api.get(f"/v1/jobs/{job_id}/artifacts/model.onnx", headers=headers)

    def assert_refuses(self, what):
        start, answer = time.monotonic(), self.submit(self.model())
        assert time.monotonic() - start < PATIENCE
        assert (answer.status_code, "Retry-After" in answer.headers) == (503, True)
        assert what in answer.json()["detail"]

    def assert_not_ready(self, what):
        eventually(lambda: self.api.get("/readyz").json().get("detail") == f"Down or full: {what}.")
        assert self.api.get("/healthz").status_code == 200

    def assert_works(self):
        eventually(lambda: self.api.get("/readyz").is_success)
        job = self.convert(model := self.model())
        assert self.artifact(job["id"]).text == model.read_text()[::-1]

    @contextmanager
    def holding(self):
        """A job runs until the block ends, or until the function that it gives is called."""
        gate = self.data.parent / f"gate-{next(self._numbers)}"
        job = self.queue(self.model(f"hold {gate}"))
        eventually(lambda: self.log_of(job, "inspect") == "holding\n")
        try:
            yield job, gate.touch
        finally:
            gate.touch()


@pytest.fixture(scope="module")
def site(servers, tmp_path_factory):
    with Postgres() as database, Redis() as broker, Relay(servers.store.port) as relay:
        store = servers.store.fresh().replace(f":{servers.store.port}", f":{relay.port}")
        urls = {
            "database_url": database.fresh(),
            "broker_url": broker.fresh(),
            "storage_url": store,
        }
        folder = tmp_path_factory.mktemp("site")
        with Site(folder, "--no-worker", lease_seconds=LEASE, **urls) as service:
            service.database, service.broker, service.relay = database, broker, relay
            service.store = servers.store
            service.worker = service.add_worker(stand_in={}).wait_until_ready()
            yield service


@contextmanager
def read_only_database(site):
    """As after a failover to a standby, or as hosted databases become when they are full."""

    def switch(to):
        site.database.run(f"ALTER SYSTEM SET default_transaction_read_only = {to}")
        site.database.run("SELECT pg_reload_conf()")
        eventually(lambda: site.database.run("SHOW transaction_read_only") == [(to,)])

    switch("on")
    try:
        yield
    finally:
        switch("off")


@contextmanager
def read_only_store(site):
    prefix = site.settings["storage_url"].partition("@")[2].partition("?")[0]
    rule = f"fs.configure -locationPrefix=/buckets/{prefix}/ -apply"
    site.store.shell(f"{rule} -readOnly")
    try:
        yield
    finally:
        site.store.shell(f"{rule} -delete")


OUTAGES = {
    "database stopped": lambda site: site.database.stopped(),
    "database frozen": lambda site: site.database.frozen(),
    "database read-only": read_only_database,
    "store stopped": lambda site: site.relay.cut(),
    "store read-only": read_only_store,
}
SLOW = ("database frozen", "database read-only")


@pytest.mark.parametrize(
    "outage", [pytest.param(name, marks=[pytest.mark.long] * (name in SLOW)) for name in OUTAGES]
)
def test_an_outage_gets_a_503_and_costs_a_live_worker_nothing(site, outage):
    server = outage.split()[0]
    with site.holding() as (job, let_go):
        before, lines = site.jobs(), len(site.worker.said())
        with OUTAGES[outage](site):
            past_the_lease = time.monotonic() + 1.5 * LEASE
            site.assert_not_ready(server)
            site.assert_refuses(server)
            let_go()
            if server == "database":
                eventually(lambda: time.monotonic() > past_the_lease)
            else:
                eventually(lambda: "Waiting for a server" in str(site.worker.said()[lines:]))
    ended = site.wait(job)
    assert (ended["status"], ended["attempt"]) == ("succeeded", 1)
    assert site.log_of(job, "inspect") == "holding\nlet go\n"
    assert site.jobs() == before
    assert len(site.worker.said()) - lines < 10
    site.assert_works()
    assert "traceback" not in site.log.read_text() + site.worker.log.read_text()


@pytest.mark.long
def test_a_store_that_hangs_is_given_up_on(site):
    with site.store.frozen():
        site.assert_refuses("store")
    site.assert_works()


@contextmanager
def full_broker(site):
    site.broker.client.config_set("maxmemory", 1)
    try:
        yield
    finally:
        site.broker.client.config_set("maxmemory", 0)


@pytest.mark.long
@pytest.mark.parametrize(
    "outage", ["stopped", *(pytest.param(o, marks=pytest.mark.long) for o in ("frozen", "full"))]
)
def test_with_only_the_broker_out_jobs_are_accepted_and_run_later(site, outage):
    with full_broker(site) if outage == "full" else getattr(site.broker, outage)():
        eventually(
            lambda: site.api.get("/readyz").raise_for_status().json()["checks"]["broker"] == "down"
        )
        jobs = [site.queue(site.model()) for _ in range(15)]  # more than Celery has connections
    assert {site.wait(job)["status"] for job in jobs} == {"succeeded"}


@pytest.mark.long
def test_consumers_reconnect_without_leaving_anything_behind(site):
    process, client = psutil.Process(site.worker.process.pid), site.broker.client

    def waiting_consumers():
        with suppress(redis.RedisError):
            return sum(other["cmd"] == "brpop" for other in client.client_list())

    def reconnect():
        eventually(lambda: waiting_consumers() == 2)
        client.client_kill_filter(_type="normal")
        eventually(lambda: waiting_consumers() == 2)
        return process.num_threads(), process.num_fds()

    (threads, files), lines = reconnect(), len(site.worker.said())
    for _ in range(5):
        reconnect()
    eventually(lambda: process.num_threads() <= threads and process.num_fds() <= files + 3, 30)
    assert len(site.worker.said()) - lines <= 2 * 5
    site.assert_works()


@pytest.mark.long
def test_a_full_database_keeps_every_job_that_it_accepted(site, small_disk):
    (folder, filled), database, url = small_disk, site.database, site.settings["database_url"]
    (link := database.folder / "small").mkdir()  # where the server's user can reach it
    subprocess.run(["mount", "--bind", folder, link], check=True)
    try:
        os.chown(link, database.folder.stat().st_uid, -1)
        database.run(f"CREATE TABLESPACE small LOCATION '{link}'")
        database.run("ALTER TABLE jobs SET TABLESPACE small", url)
        before, accepted = site.jobs(), []
        with filled():
            while (answer := site.submit(site.model())).is_success:
                accepted.append(answer.json()["id"])
            assert (answer.status_code, "Retry-After" in answer.headers) == (503, True)
            assert "No space left" in site.log.read_text()
        assert site.jobs() == [*reversed(accepted), *before]
        assert {site.wait(job)["status"] for job in accepted} <= {"succeeded"}
        site.assert_works()
    finally:
        database.run("ALTER TABLE jobs SET TABLESPACE pg_default", url)
        database.run("DROP TABLESPACE small")
        subprocess.run(["umount", "--lazy", link], check=True)


@pytest.mark.long
def test_the_embedded_set_outlasts_a_full_disk(small_disk, tmp_path):
    folder, filled = small_disk
    (tmp_path / "data").symlink_to(folder)
    with Site(tmp_path, "--no-worker") as site:
        job = site.queue(site.model())
        with filled():
            site.assert_refuses("full")
            assert "disk" in eventually(lambda: site.api.get("/readyz").json().get("detail"))
        assert site.jobs() == [job]
        site.add_worker(stand_in={})
        assert site.wait(job)["status"] == "succeeded"
        site.assert_works()


@pytest.mark.long
def test_a_worker_with_a_full_disk_leaves_jobs_in_the_queue(site, small_disk):
    folder, filled = small_disk
    worker = site.add_worker("--pool", "cramped", stand_in={}, data=folder).wait_until_ready()
    with filled():
        job = site.queue(site.model(), pool="cramped")
        eventually(lambda: worker.times_said("disk is full"))
        assert site.job(job)["status"] == "queued"
    assert site.wait(job)["attempt"] == 1
    assert worker.stop(signal.SIGTERM) == 0


def spoil(backend, content, how):
    key, store = key_of(hashlib.sha256(content).hexdigest()), backend.blobs.store
    store.remove(key)
    if how != "lost":
        file = backend.scratch.path / how
        file.write_bytes(content[:-1] + (b"?" if how == "changed" else b""))
        store.put(key, file)


@pytest.mark.parametrize("how", ["lost", "changed", "cut"])
def test_a_spoilt_blob_is_never_taken_for_the_real_one(site, how):
    job = site.convert(model := site.model())["id"]
    with site.backend() as backend:
        spoil(backend, model.read_bytes(), how)
        spoil(backend, model.read_bytes()[::-1], how)
    assert site.artifact(job).status_code == 410
    again = site.wait(site.api.post(f"/v1/jobs/{job}/retry").json()["id"])
    assert "store has lost" in again["report"]["failure"]["cause"]
    assert site.convert(model)["status"] == "succeeded"  # sending it again fixes both
    assert site.artifact(job).content == model.read_bytes()[::-1]


@pytest.mark.parametrize("how", ["lost", "changed", "cut"])
def test_a_spoilt_blob_is_not_fetched_from_either_kind_of_store(backend, model, how):
    with backend.blobs.keeping(model.staged):
        spoil(backend, model.staged.path.read_bytes(), how)
        with pytest.raises(Missing):
            backend.blobs.fetch(model.staged.sha256, backend.scratch.path)


def test_a_large_file_goes_in_parts_and_comes_back_in_ranges(site):
    text = os.urandom(10 * 1024**2).hex()
    job, content = site.convert(site.model(text))["id"], text[::-1].encode()
    assert site.artifact(job).content == content
    border = 8 * 1024**2
    for asked, part in {
        "0-0": content[:1],
        f"{border - 5}-{border + 4}": content[border - 5 : border + 5],
        f"{2 * border}-": content[2 * border :],
        "-7": content[-7:],
    }.items():
        answer = site.artifact(job, range=f"bytes={asked}")
        assert (answer.status_code, answer.content == part) == (206, True)
    with site.backend() as backend:
        store, key = backend.blobs.store, key_of(hashlib.sha256(content).hexdigest())
        assert store._client.head_object(**store._at(key))["ETag"].endswith('-3"')
        spoil(backend, content, "changed")
    with pytest.raises(httpx.RemoteProtocolError):  # the status has been sent, so it breaks off
        site.artifact(job)
