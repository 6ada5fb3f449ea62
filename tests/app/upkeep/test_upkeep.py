"""Metrics and retention."""

import hashlib
from datetime import timedelta

import pytest
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import update

from app.jobs import service
from app.jobs.schemas import JobFilter
from app.metrics import endpoints as metrics
from app.storage.clock import now
from app.storage.stores import key_of
from app.storage.tables import BlobHold, Job, Upload
from app.upkeep import retention
from app.uploads import service as uploads
from modelkiln import Report
from tests.dashboard.staging import StandIn, full_failure

LONG_AGO = now() - timedelta(days=31)


def figures(text):
    samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
    return {
        (s.name.removeprefix("modelkiln_"), *sorted(s.labels.values())): s.value for s in samples
    }


def has(backend, content):
    return backend.blobs.store.has(key_of(hashlib.sha256(content).hexdigest()))


def age(backend, table, row_id, *columns):
    with backend.database.writing() as session:
        session.execute(update(table).filter_by(id=row_id).values(dict.fromkeys(columns, LONG_AGO)))


def test_metrics_count_queues_outcomes_and_times_and_never_fall(backend):
    staging = StandIn(backend)
    for seconds in (0.2, 5):
        stages = Report().with_stage("export", status="succeeded", seconds=seconds).stages
        done = staging.finish(staging.start(staging.queue()), stages=stages)
    staging.finish(staging.start(staging.queue()), failure=full_failure()["failure"])
    age(backend, Job, staging.queue(), "created_at")
    staging.start(staging.queue())
    for _ in range(2):
        found = figures(metrics.text(backend).decode())
        assert found["queue_depth", "default"] == found["jobs_running", "default"] == 1
        assert found["queue_age_seconds", "default"] > 30 * 86400
        assert found["jobs_total", "", "default", "succeeded"] == 2
        assert found["jobs_total", "data-dependent-shape", "default", "failed"] == 1
        buckets = [
            found["stage_seconds_bucket", b, "default", "export"] for b in ("0.1", "3", "10")
        ]
        assert (buckets, found["stage_seconds_sum", "default", "export"]) == ([0, 1, 2], 5.2)
        if done:
            done = service.delete(backend, done)
            retention.tidy(backend)


def test_a_real_job_reaches_the_metrics(service, linear):
    def succeeded():
        found = figures(service.api.get("/metrics").text)
        return found.get(("jobs_total", "", "default", "succeeded"), 0), found["workers", "default"]

    before, _ = succeeded()
    service.convert(linear, target="onnx")
    assert succeeded() == (before + 1, 1)


@pytest.mark.parametrize("days", [None, 30])
def test_retention_takes_old_jobs_and_the_files_that_only_they_use(backend, model, days):
    backend.settings = backend.settings.model_copy(update={"retention_days": days})
    staging = StandIn(backend)
    old = staging.finish(staging.start(staging.queue("old")), {"a": b"own", "b": b"shared"})
    new = staging.finish(staging.start(staging.queue("new")), {"b": b"shared"})
    waiting, lone = staging.queue("waiting"), uploads.create(backend, "default", model).id
    age(backend, Job, old, "created_at", "ended_at")
    age(backend, Job, waiting, "created_at")
    for upload in (lone, service.get(backend, waiting).upload_id, staging.upload("abandoned")):
        age(backend, Upload, upload, "created_at")
    retention.tidy(backend)
    left = [job.id for job in service.page(backend, JobFilter())[0]]
    assert left == [waiting, new] + [old] * (not days)
    assert [has(backend, file) for file in (b"old", b"own", b"model")] == [not days] * 3
    assert [has(backend, file) for file in (b"shared", b"waiting", b"abandoned")] == [1, 1, 0]


def test_a_file_on_its_way_to_a_job_stays_until_its_holder_is_long_dead(backend, model):
    with backend.blobs.keeping(model.staged):
        retention.tidy(backend)
        assert has(backend, b"model")
        with backend.database.writing() as session:
            session.execute(update(BlobHold).values(until=LONG_AGO))
        retention.tidy(backend)
        assert not has(backend, b"model")


def test_the_longest_name_and_label_are_kept_and_found(backend):
    text = "".join(chr(0x20000 + n * 7919 % 40_000) for n in range(1024))  # it does not compress
    job = StandIn(backend).queue(name=text, labels={text[:255]: text})
    for wanted in (JobFilter(name=text[5:9]), JobFilter(label=[text[:255]])):
        assert [found.id for found in service.page(backend, wanted)[0]] == [job]
