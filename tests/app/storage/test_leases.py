"""Claims, fencing and the sweeper, on a real database with no worker running."""

from datetime import timedelta

import pytest

from app.jobs import attempts, history, service
from app.storage.broker import celery_app, job_queue
from app.storage.clock import now
from app.storage.leases import LeaseLost
from app.storage.tables import Job, Upload
from app.upkeep import sweeper
from app.uploads import inspections
from app.uploads import service as uploads
from modelkiln import Report, Spec
from modelkiln.contracts.events import Logged, StageEnded, StageStarted
from tests.dashboard.staging import claim_job


@pytest.fixture
def job_id(backend, model):
    return service.submit(backend, service.Submission("default", model, Spec())).id


def lose_worker(lease):
    with lease.fenced() as (_, row):
        row.lease_ends_at = now() - timedelta(seconds=1)
    sweeper.recover_lost_workers(lease.backend)


def record(lease, *events):
    with lease.fenced() as (session, job):
        for event in events:
            history.add_event(session, job, event)


def messages(backend):
    """Takes them out of the queue, and counts them."""
    with celery_app(backend.doorbell.place).connection_for_read() as connection:
        return connection.default_channel.queue_purge(job_queue("default", Spec().target))


def test_a_repeated_message_makes_no_second_claim(backend, job_id):
    assert claim_job(backend, job_id).lease.attempt == 1
    sweeper.recover_lost_workers(backend)
    assert claim_job(backend, job_id) is None


def test_a_worker_that_lost_its_lease_cannot_write(backend, job_id):
    paused = claim_job(backend, job_id).lease
    record(paused, Logged(stage="inspect", round=1, text="first\n"))
    lose_worker(paused)
    successor = claim_job(backend, job_id).lease
    with pytest.raises(LeaseLost):
        record(paused, Logged(stage="inspect", round=1, text="late\n"))
    with pytest.raises(LeaseLost):
        attempts.finish(paused, Report(status="succeeded"), {})
    record(successor, Logged(stage="inspect", round=1, text="second\n"))
    with successor.fenced() as (session, job):
        logs = [history.log_of(session, job, "inspect", attempt) for attempt in (1, 2)]
    assert logs == ["first\n", "second\n"]


def test_a_job_that_keeps_losing_workers_fails_with_a_report(backend, job_id):
    for _ in range(sweeper.MAX_LOSSES):
        lease = claim_job(backend, job_id).lease
        ended = StageEnded(stage="inspect", round=1, status="succeeded", seconds=2)
        record(lease, ended, StageStarted(stage="export", round=1))
        lose_worker(lease)
    report = Report.model_validate(service.get(backend, job_id).report)
    assert (report.failure.code, report.failure.stage) == ("worker-lost", "export")
    assert [stage.status for stage in report.stages[:3]] == ["succeeded", "failed", "skipped"]


def test_a_cancelled_job_is_not_run_again_after_its_worker_dies(backend, job_id):
    lease = claim_job(backend, job_id).lease
    service.cancel(backend, job_id)
    lose_worker(lease)
    assert service.get(backend, job_id).status == "cancelled"


def test_an_inspection_that_keeps_losing_workers_fails_too(backend, model):
    upload_id = uploads.create(backend, "default", model).id
    for _ in range(sweeper.MAX_LOSSES):
        lose_worker(inspections.claim(backend, upload_id)[0])
    assert uploads.inspected(backend, upload_id).inspection["failure"]["code"] == "worker-lost"


def test_a_lost_message_is_sent_again_once_it_is_overdue(backend, job_id):
    assert messages(backend) == 1
    sweeper.send_again(backend, Job)
    assert not messages(backend)
    with backend.database.writing() as session:
        session.get(Job, job_id).sent_at = now() - timedelta(minutes=1)
    for _ in range(2):
        sweeper.send_again(backend, Job)
    assert messages(backend) == 1


def test_a_job_waits_until_its_upload_has_a_file(backend, job_id, model):
    upload_id = service.get(backend, job_id).upload_id
    for sha256, claimed in ((None, False), (model.staged.sha256, True)):
        with backend.database.writing() as session:
            session.get(Upload, upload_id).sha256 = sha256
        assert bool(claim_job(backend, job_id)) is claimed
