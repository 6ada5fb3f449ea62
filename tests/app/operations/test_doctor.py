"""`modelkiln doctor` names each fault, and changes nothing."""

import hashlib
import json
import shutil
from contextlib import nullcontext
from datetime import timedelta
from importlib.metadata import version

import psycopg
import pytest

from app.operations.doctor import machine
from app.settings import Settings
from app.storage import clock
from app.storage.clock import now
from app.storage.stores import key_of
from app.storage.tables import Worker
from modelkiln.contracts.machine import Machine
from tests.app.sites import Site, staged_job
from tests.servers import PASSWORD, free_port

ORIN = {
    **{"gpu": "Orin", "compute_capability": "8.7", "driver": "540.4", "architecture": "aarch64"},
    **{"runtime": "tensorrt", "tensorrt": "10.3", "targets": ["onnx", "tensorrt"]},
    "confined": True,
}
FAULT = {"code": "gpu-unavailable", "cause": "It is gone.", "hints": ["Bring it back."]}


@pytest.fixture
def site(tmp_path, urls):
    return Site(tmp_path / "data", **urls())


@pytest.fixture
def embedded(tmp_path):
    return Site(tmp_path / "data")


@pytest.fixture
def remote(tmp_path, servers):
    site = Site(tmp_path / "data", **servers.fresh())
    assert site.run("migrate").status == 0
    return site


def examine(site, **settings):
    done = site.run("doctor", "--json", "--skip-machine", **settings)
    result = json.loads(done.out)
    faults = [found for found in result["findings"] if found["status"] == "fault"]
    assert (done.status, result["ok"]) == (int(bool(faults)), not faults)
    assert all(
        found["fix"] for found in result["findings"] if found["status"] in ("fault", "warning")
    )
    return result["findings"]


def told(findings, status):
    return [(f["check"], f"{f['detail']} {f['fix']}") for f in findings if f["status"] == status]


def the_fault(site, check, **settings):
    [(named, text)] = told(examine(site, **settings), "fault")
    assert named == check
    return text


def add_worker(backend, release=None, **differences):
    row = {"pool": "default", "host": "desk", "slots": 1, "machine": ORIN | differences}
    times = {"seen_at": now(), "live_until": now() + timedelta(hours=1)}
    with backend.database.writing() as session:
        session.add(Worker(version=release or version("modelkiln"), **row, **times))


def test_a_sound_service_passes_every_check(site):
    with site.serving() as (_, worker):
        staged_job(worker, "net")
        add_worker(worker.backend)
        findings = examine(site, max_upload="1MB")
    passed = [
        "settings",
        "disk",
        "database",
        "store",
        "files",
        "secrets",
        "broker",
        "clock",
        "workers",
    ]
    assert [check for check, _ in told(findings, "ok")] == passed
    assert "has all 2 files" in dict(told(findings, "ok"))["files"]
    assert len(findings) == len(passed) + 1


def test_before_the_first_start_nothing_is_made(embedded):
    done = embedded.run("doctor", "--skip-machine")
    assert done.status == 0
    assert "warning  database     There is no " in done.out
    assert not embedded.data.exists()


def test_an_empty_database_stays_empty(tmp_path, servers):
    site = Site(tmp_path, **servers.fresh())
    for _ in range(2):
        assert "is empty. Run: modelkiln migrate" in the_fault(site, "database")


@pytest.mark.parametrize(
    ("setting", "check"),
    [("database_url", "database"), ("broker_url", "broker"), ("storage_url", "store")],
)
@pytest.mark.parametrize("wrong", ["password", "port"])
def test_a_server_that_cannot_be_used_is_the_only_fault(remote, servers, setting, check, wrong):
    url, port = remote.settings[setting], getattr(servers, check).port
    if wrong == "password":
        url = url.replace(PASSWORD, f"{PASSWORD}-not")
    else:
        url = url.replace(f":{port}", f":{free_port()}")
    assert "annot use " in the_fault(remote, check, **{setting: url})


def test_a_malformed_setting_is_named(embedded):
    url = f"postgresql://kiln:{PASSWORD}/x@127.0.0.1/kiln"
    assert "MODELKILN_DATABASE_URL: " in the_fault(embedded, "settings", database_url=url)
    assert "printable ASCII" in the_fault(embedded, "settings", admin_key="clé")


def test_a_misspelt_variable_and_a_missing_url_are_warned_of(tmp_path, servers):
    site = Site(tmp_path, database_url=servers.database.fresh())
    (tmp_path / "admin.key").touch()
    findings = examine(site, store_url=servers.store.fresh(), url="the client's", key="its key")
    misspelt, storage, broker, key = (t for c, t in told(findings, "warning") if c == "settings")
    assert "Did you mean MODELKILN_STORAGE_URL?" in misspelt
    assert storage.startswith("MODELKILN_STORAGE_URL is not set")
    assert broker.startswith("MODELKILN_BROKER_URL is not set")
    assert "the same MODELKILN_ADMIN_KEY" in key


def test_a_data_directory_that_is_a_file_or_too_small_is_named(embedded, tmp_path):
    too_much = shutil.disk_usage(tmp_path).total + 1
    assert (
        "An upload may take"
        in dict(told(examine(embedded, max_upload=too_much), "warning"))["disk"]
    )
    embedded.data.touch()
    assert "is not a folder" in the_fault(embedded, "disk")


def test_a_read_only_database_is_a_fault(remote, servers):
    name = remote.settings["database_url"].rpartition("/")[2]
    servers.database.run(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    assert "is read-only" in the_fault(remote, "database")


def test_a_store_that_is_not_the_apis_is_a_fault(remote, servers):
    with remote.serving():
        for other in (servers.store.fresh(), ""):
            assert "is not where the API keeps" in the_fault(remote, "store", storage_url=other)


def test_a_file_that_the_store_has_lost_is_named(site):
    key = key_of(hashlib.sha256(b"net").hexdigest())
    with site.serving() as (_, worker):
        staged_job(worker, "net")
        worker.backend.blobs.store.remove(key)
        assert f"lacks 1 of the 2 files in use, such as {key}" in the_fault(site, "files")


@pytest.mark.parametrize(
    ("seconds", "status", "words"), [(60, "warning", "behind"), (-900, "fault", "ahead of")]
)
def test_a_clock_that_is_off_is_named(remote, monkeypatch, seconds, status, words):
    monkeypatch.setattr(clock, "_ahead", timedelta())  # so that it is put back
    url = remote.settings["database_url"]
    with psycopg.connect(url, autocommit=True) as connection:
        shifted = f"pg_catalog.now() + interval '{seconds} seconds'"
        connection.execute(f"CREATE FUNCTION now() RETURNS timestamptz RETURN {shifted}")
        name = url.rpartition("/")[2]
        connection.execute(f"ALTER DATABASE {name} SET search_path = public, pg_catalog")
    assert f" s {words} the database's" in dict(told(examine(remote), status))["clock"]


def test_a_queue_with_no_worker_is_a_fault_and_odd_workers_are_warned_of(embedded):
    with embedded.serving() as (_, worker):
        assert not told(examine(embedded), "fault")
        worker.queue()
        assert "queued 1. Start one: modelkiln worker --pool default" in the_fault(
            embedded, "workers"
        )
        add_worker(worker.backend)
        add_worker(worker.backend, "0.0.1", tensorrt="11.0", confined=False)
        warnings = told(examine(embedded), "warning")
    mixed, release, unconfined = (text for check, text in warnings if check == "workers")
    assert "differ in GPU or TensorRT" in mixed
    assert "desk (0.0.1)" in release
    assert "unconfined on desk" in unconfined


@pytest.mark.long
def test_this_machine_is_asked_through_a_job(embedded, converter, tensorrt, monkeypatch):
    monkeypatch.setattr(machine, "Converter", lambda limits, **_: nullcontext(converter))
    lines, found = embedded.run("doctor").out, converter.machine()
    assert f"ok       tensorrt     {found.runtime} {found.tensorrt}" in lines
    assert ("ok       confinement" in lines) == found.confined
    assert ("ok       gpu" in lines) == bool(found.gpu)


@pytest.mark.parametrize(
    ("facts", "settings", "statuses"),
    [
        ({}, {}, "ok ok ok"),
        ({"runtime": None, "target_faults": {"tensorrt": FAULT}}, {}, "ok warning ok"),
        ({"no_gpu_because": FAULT, "target_faults": {"tensorrt": FAULT}}, {}, "warning fault ok"),
        ({"not_runnable_because": {"tensorrt": "It is an H100."}}, {}, "ok warning ok"),
        ({"confined": False}, {}, "ok ok warning"),
        ({"confined": False}, {"broker_url": "redis://redis"}, "ok ok fault"),
        (
            {"confined": False},
            {"broker_url": "redis://redis", "allow_unconfined": True},
            "ok ok warning",
        ),
    ],
)
def test_a_machine_is_judged_as_a_worker_would_find_it(facts, settings, statuses):
    findings = machine.judge(Machine(**ORIN | facts), Settings(**settings))
    assert [finding.status for finding in findings] == statuses.split()
