"""Transactions that meet on PostgreSQL, where many may write at once."""

import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from functools import partial

import psutil
import pytest
from sqlalchemy import func, select

from app.jobs import attempts, history, service
from app.settings import Settings
from app.storage.backend import Backend
from app.storage.blobs import Staged
from app.storage.clock import now
from app.storage.leases import LeaseLost
from app.storage.outages import OUTAGES
from app.storage.stores import key_of
from app.storage.tables import Blob, Job, Upload
from app.upkeep import sweeper
from app.uploads import service as uploads
from app.web.forms import Received
from app.web.problems import ApiError
from modelkiln import Report, Spec
from tests.dashboard.staging import claim_job, claim_next
from tests.running import environment, eventually

ROUNDS = 20
SUCCESS = Report(status="succeeded")


@pytest.fixture
def settings(servers):
    return servers.fresh() | {"lease_seconds": 5}


@pytest.fixture
def backend(tmp_path, settings):
    with Backend(Settings(data_dir=tmp_path / "data", **settings)) as opened:
        yield opened


def together(*steps):
    """Each one's result. They start a little apart, so that rounds meet at different points."""
    gate, pauses = threading.Barrier(len(steps)), [random.uniform(0, 0.01) for _ in steps]

    def run(step, pause):
        gate.wait()
        time.sleep(pause)
        with suppress(ApiError, LeaseLost):
            return step()

    with ThreadPoolExecutor(len(steps)) as threads:
        return list(threads.map(run, steps, pauses))


@pytest.fixture(autouse=True)
def _seeded_pauses():
    random.seed(0)


def file_of(backend, text):
    (file := backend.scratch.path / text).write_text(text)
    return Received(text, Staged.from_file(file))


def submit(backend, model, **more):
    return service.submit(backend, service.Submission("default", model, Spec(), **more))


def count(backend, table):
    with backend.database.reading() as session:
        return session.scalar(select(func.count()).select_from(table))


def statuses(backend, job_id):
    with backend.database.reading() as session:
        events = history.events_after(session, session.get(Job, job_id), 0)
        return [event.data.split('"')[3] for event in events]


def is_kept(backend, model):
    return backend.blobs.fetch(model.staged.sha256, backend.scratch.path).exists()


def test_many_claimers_take_each_job_once(backend, model):
    upload = uploads.create(backend, "default", model).id
    jobs = [submit(backend, upload).id for _ in range(60)]

    def take_all():
        return [claim.job.id for claim in iter(lambda: claim_next(backend), None)]

    taken = together(*[take_all] * 8)
    assert sorted(job for some in taken for job in some) == jobs
    assert sum(map(bool, taken)) > 1


def test_one_idempotency_key_makes_one_job(backend, model):
    jobs = together(*[lambda: submit(backend, model, idempotency_key="once").id] * 8)
    assert len(set(jobs)) == count(backend, Job) == count(backend, Upload) == 1


def test_an_upload_is_deleted_or_gets_its_job_but_not_both(backend, model):
    for _ in range(ROUNDS):
        upload = uploads.create(backend, "default", model).id
        deleted, job = together(
            lambda u=upload: uploads.delete(backend, u) or True, lambda u=upload: submit(backend, u)
        )
        assert bool(deleted) != bool(job)
        if job:
            assert is_kept(backend, model)
            service.delete(backend, job.id)
            uploads.delete(backend, upload)
    assert not count(backend, Blob)


def test_a_retry_that_meets_a_delete_keeps_both_its_files(backend, model):
    samples = file_of(backend, "samples")

    def retry(old):
        return submit(
            backend, old.upload_id, samples=service.StoredSamples.of(old), retry_of=old.id
        )

    def in_turn(*steps):
        return [step() for step in reversed(steps)][::-1]

    for run in [in_turn, *[together] * ROUNDS]:  # a race alone may never let the retry win
        old = submit(backend, model, samples=samples)
        _, new = run(partial(service.delete, backend, old.id), partial(retry, old))
        if new:
            assert is_kept(backend, model)
            assert is_kept(backend, samples)
            service.delete(backend, new.id)
        assert not count(backend, Upload)


def test_removing_a_blob_never_takes_it_from_a_new_upload(backend, model):
    job = submit(backend, model)
    for _ in range(ROUNDS):
        *_, job = together(
            lambda j=job: service.delete(backend, j.id),
            backend.blobs.remove_unused,
            lambda: submit(backend, model),
        )
        assert is_kept(backend, model)


def test_a_removal_that_is_slower_than_a_lease_keeps_its_lock(backend, model, monkeypatch):
    job, remove, reached = submit(backend, model), backend.blobs.store.remove, threading.Event()

    def slowly(key):
        reached.set()
        time.sleep(backend.lease.total_seconds() + 1)
        remove(key)

    def submit_until_accepted():
        reached.wait()
        while True:
            with suppress(*OUTAGES):
                return submit(backend, model)

    monkeypatch.setattr(backend.blobs.store, "remove", slowly)
    together(lambda: service.delete(backend, job.id), submit_until_accepted)
    assert backend.blobs.store.has(key_of(model.staged.sha256))


@pytest.mark.long
def test_jobs_that_share_files_do_not_deadlock(backend):
    a, b = file_of(backend, "a"), file_of(backend, "b")
    steps = [lambda: submit(backend, a, samples=b), lambda: submit(backend, b, samples=a)]
    assert all(job for _ in range(ROUNDS // 2) for job in together(*steps * 3))


def test_a_job_that_is_cancelled_as_it_finishes_ends_once(backend, model):
    for _ in range(ROUNDS):
        job = submit(backend, model).id
        lease = claim_job(backend, job).lease
        together(
            lambda j=job: service.cancel(backend, j),
            lambda held=lease: attempts.finish(held, SUCCESS, {}),
        )
        assert statuses(backend, job) == ["queued", "running", "succeeded"]


def test_a_job_that_is_cancelled_as_it_is_claimed_never_stays_queued(backend, model):
    for _ in range(ROUNDS):
        job = submit(backend, model).id
        _, claim = together(
            lambda j=job: service.cancel(backend, j), lambda j=job: claim_job(backend, j)
        )
        assert statuses(backend, job) == ["queued", "running" if claim else "cancelled"]
        assert service.get(backend, job).cancel_requested


def test_a_late_finish_and_two_sweepers_agree_on_one_outcome(backend, model):
    for _ in range(ROUNDS):
        job = submit(backend, model).id
        lease = claim_job(backend, job).lease
        with lease.fenced() as (_, row):
            row.lease_ends_at = now() - timedelta(seconds=1)
        *_, finished = together(
            *[lambda: sweeper.recover_lost_workers(backend)] * 2,
            lambda held=lease: attempts.finish(held, SUCCESS, {}) or True,
        )
        assert statuses(backend, job) == [
            "queued",
            "running",
            "succeeded" if finished else "queued",
        ]
        assert service.get(backend, job).losses == (not finished)


# It stops itself half way through a batch of rows, which psycopg would send as a pipeline.
PAUSING = """
import os, signal
from psycopg import adapt
from sqlalchemy import text
from app.storage.backend import database_of
from app.settings import Settings

class Pause:
    pass

class Dumper(adapt.Dumper):
    def dump(self, _):
        os.kill(os.getpid(), signal.SIGSTOP)
        return b"name"

with database_of(Settings()).writing() as session:
    session.connection().connection.driver_connection.adapters.register_dumper(Pause, Dumper)
    session.execute(text("SELECT 1 FROM jobs FOR UPDATE"))
    names = ["x" * 100_000] * 3 + [Pause()]
    session.execute(text("UPDATE jobs SET name = :name"), [{"name": name} for name in names])
"""


def test_a_process_paused_in_a_transaction_loses_its_locks_after_a_lease(backend, model, settings):
    job = submit(backend, model).id
    with subprocess.Popen([sys.executable, "-c", PAUSING], env=environment(**settings)) as paused:
        try:
            eventually(lambda: psutil.Process(paused.pid).status() == psutil.STATUS_STOPPED)
            # A wait of more than a lease and a half would raise.
            assert service.cancel(backend, job).name == model.filename
        finally:
            paused.kill()
