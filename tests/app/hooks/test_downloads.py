"""Downloads in this process, where the guard and the clock can be set."""

from datetime import timedelta
from ipaddress import ip_address

import httpcore
import pytest

from app.hooks import downloads, intake, schemas, service
from app.jobs import service as jobs
from app.keys.callers import operator
from app.outgoing.guard import Guard
from app.outgoing.policy import Policy
from app.settings import Settings
from app.storage import background_tasks
from app.storage.backend import Backend
from app.storage.clock import now
from app.storage.outages import outlast
from app.storage.tables import Download
from app.upkeep import sweeper
from tests.serving import new_secret, reply, signed

ADMIN = operator("key")


@pytest.fixture
def backend(tmp_path):
    limits = {"stall_seconds": 0.1, "retry_seconds": 1e-6, "allowed_hosts": "127.0.0.1"}
    with Backend(Settings(data_dir=tmp_path, **limits)) as opened:
        opened.claim_the_store()
        yield opened


def announce(backend, url):
    secret = new_secret()
    hook = service.create(backend, ADMIN, schemas.NewHook(kind="standard", secret=secret))
    sent = signed(secret, {"url": url})
    key = intake.prove(backend, hook.id, sent["headers"], body := sent["content"].encode())
    delivery, _ = intake.Intake(backend).store(hook.id, key, body)
    return hook, service.jobs_of(backend, delivery.id)[0]


def cause(backend, job_id):
    while lease := background_tasks.claim(backend, Download):
        downloads.download(lease, outlast)
    return jobs.get(backend, job_id).report["failure"]["cause"]


def test_a_download_that_stalls_is_tried_again_and_then_fails_the_job(backend, server):
    def stalling():
        yield b"start"
        server.closing.wait()

    _, job_id = announce(backend, server.on("/m.pt", reply(200, stalling)))
    assert "in 5 tries. 127.0.0.1 stalled" in cause(backend, job_id)


def test_a_name_with_a_private_address_fails_the_job_at_once(backend):
    nowhere = httpcore.MockBackend([])
    backend.guard = Guard(Policy(), 1, lambda _: [ip_address("10.0.0.1")], nowhere)
    _, job_id = announce(backend, "https://inner.test/m.pt")
    assert "downloaded. inner.test is a loopback, private" in cause(backend, job_id)


def test_no_job_waits_for_ever_when_its_hook_is_deleted(backend, server):
    hook, job_id = announce(backend, server.url)
    service.delete(backend, ADMIN, hook.id)
    assert ("has been deleted" in cause(backend, job_id), server.seen) == (True, [])


def test_a_download_that_keeps_losing_workers_fails_the_job(backend, server):
    _, job_id = announce(backend, server.url)
    for _ in range(3):
        with background_tasks.claim(backend, Download).fenced() as (_, row):
            row.lease_ends_at = now() - timedelta(seconds=1)
        sweeper.recover_lost_workers(backend)
    assert "died 3 times" in cause(backend, job_id)
