"""On a full disk, jobs wait and say why, and deleting always works."""

import os
import shutil
import signal
import sqlite3
import threading
from contextlib import closing, contextmanager, suppress

import numpy as np
import pytest
import torch

from tests import making
from tests.app.sites import Site
from tests.dashboard.browsing import signed_in
from tests.dashboard.staging import standing_in
from tests.running import Service, eventually

MB = 1024**2


@pytest.fixture
def cramped(small_disk, tmp_path):
    (tmp_path / "data").symlink_to(small_disk[0])
    with Service(tmp_path, "--no-worker") as service:
        yield service


def model(service, text):
    (file := service.data.with_name("model.pt")).write_text(text)
    return file


def waits(service, job, words):
    return eventually(lambda: words in (service.job(job)["waiting"] or ""))


@contextmanager
def kept_full(folder):
    """As by another program's log, which takes whatever becomes free."""

    def fill():
        while not done.wait(0.03):
            with suppress(OSError):
                while True:
                    log.write(bytes(4096))

    with (folder / "log").open("wb", buffering=0) as log:
        done = threading.Event()
        (thread := threading.Thread(target=fill)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def test_waiting_jobs_finish_once_others_are_deleted(cramped, small_disk, tmp_path):
    with standing_in(cramped) as staging:
        old = staging.finish(staging.start(staging.queue()), {"model.onnx": bytes(6 * MB)})
    waiting = [cramped.queue(model(cramped, f"model {number}")) for number in range(3)]
    with small_disk[1]():
        cramped.stop(signal.SIGKILL)
        assert Site(cramped.data).run("backup", tmp_path / "backup").status == 0
        cramped.start("--no-worker")
        cramped.add_worker(stand_in={})
        assert "disk is full" in cramped.submit(model(cramped, "one more")).json()["detail"]
        assert waits(cramped, waiting[0], "disk is full")
        with signed_in(cramped) as web:
            assert "disk is full" in web.get("/workers").text
        assert cramped.api.delete(f"/v1/jobs/{old}").status_code == 204
        ended = [cramped.wait(job) for job in waiting]
    assert [(job["status"], job["attempt"]) for job in ended] == [("succeeded", 1)] * 3
    assert "traceback" not in cramped.log.read_text() + cramped.workers[0].log.read_text()


@pytest.mark.long
def test_a_disk_that_is_full_of_dumps_is_freed_though_another_program_competes(cramped, small_disk):
    folder, jobs = small_disk[0], []
    with standing_in(cramped) as staging:
        for _ in range(2):
            jobs.append(job := staging.start(staging.queue()))
            for name in range(5):
                staging.dump(job, "export", os.urandom(MB).hex(), str(name))
            staging.finish(job)
    reserve, file = folder / "modelkiln.reserve", folder / "modelkiln.db"
    half = reserve.stat().st_size // 2
    with closing(sqlite3.connect(file)) as database:  # the service checkpoints it by itself
        [(size,)] = database.execute(
            "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        )
    eventually(lambda: file.stat().st_size >= size)
    with kept_full(folder):
        eventually(lambda: reserve.stat().st_size <= half)
        assert cramped.api.delete(f"/v1/jobs/{jobs[0]}").status_code == 204
    assert cramped.api.delete(f"/v1/jobs/{jobs[1]}").status_code == 204
    eventually(lambda: cramped.api.get("/readyz").is_success)
    assert file.stat().st_size < 7 * MB


@pytest.mark.long
def test_a_job_that_outgrows_the_disk_waits_and_lets_smaller_ones_pass(cramped, small_disk):
    (other := small_disk[0] / "other").write_bytes(bytes(12 * MB))
    large = cramped.queue(model(cramped, f"write {12 * MB}"))
    small = cramped.queue(model(cramped, "small"))
    cramped.add_worker(stand_in={})
    assert cramped.wait(small)["status"] == "succeeded"
    assert waits(cramped, large, "was full")
    other.unlink()
    assert cramped.wait(large)["status"] == "succeeded"


@pytest.mark.long
def test_real_jobs_that_run_out_of_disk_are_not_failed(small_disk, tmp_path):
    wide = making.traced(torch.nn.Linear(1000, 750).eval(), tmp_path / "m.pt", torch.ones(1, 1000))
    np.savez_compressed(samples := tmp_path / "samples.npz", input=np.ones((900, 1, 1000), "f"))
    (tmp_path / "data").symlink_to(small_disk[0])
    with Service(tmp_path, "--no-worker") as service:
        jobs = [service.queue(wide, samples=file, target="onnx") for file in (None, samples)]
        spare = shutil.disk_usage(small_disk[0]).free - 2 * MB
        (other := small_disk[0] / "other").write_bytes(bytes(spare))
        service.add_worker()
        assert all(waits(service, job, "was full") for job in jobs)
        other.unlink()
        assert [service.wait(job)["status"] for job in jobs] == ["succeeded"] * 2
