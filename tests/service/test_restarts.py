"""Processes of the service are stopped and killed for real."""

import signal
import stat
import subprocess

import httpx
import psutil

from tests.making import X
from tests.running import MODELKILN, Service, eventually, is_gone


def test_jobs_and_their_records_outlive_a_kill(tmp_path, linear, endless):
    with Service(tmp_path, lease_seconds=2) as service:
        done = service.convert(linear, target="onnx")
        paths = ("stages/verify/log", "stages/export/dumps/onnx.txt", "artifacts/model.onnx")
        urls = [f"/v1/jobs/{done['id']}/{path}" for path in paths]
        before = [service.api.get(url).raise_for_status().content for url in urls]
        running, queued = service.queue(endless, inputs=[X]), service.queue(linear, target="onnx")
        eventually(lambda: "looping now" in service.log_of(running, "inspect"))

        [worker] = psutil.Process(service.process.pid).children()
        processes = service.descendants()
        worker.suspend()  # so that it cannot hand its job back
        service.stop(signal.SIGKILL)
        worker.kill()
        eventually(lambda: all(map(is_gone, processes)))
        for message in service.data.glob("queue/*.msg"):
            message.unlink()

        service.environment["MODELKILN_JOB_SECONDS"] = "5"
        service.start()
        assert service.wait(queued)["status"] == "succeeded"
        again = service.wait(running)
        assert (again["attempt"], again["failure_code"]) == (2, "timed-out")
        assert "looping now" in service.log_of(running, "inspect", attempt=1)
        assert [service.api.get(url).content for url in urls] == before
        assert len(list((service.data / "scratch").iterdir())) == 2  # the API's and the worker's


def test_a_separate_worker_keeps_its_lease_and_hands_back_on_sigterm(tmp_path, endless, linear):
    with Service(tmp_path, "--no-worker", lease_seconds=2) as service:
        jobs = [service.queue(endless, inputs=[X]), service.queue(linear, target="onnx")]
        command = [MODELKILN, "worker", "--data-dir", service.data, "--concurrency", "2"]
        with subprocess.Popen(command, env=service.environment) as worker:
            try:
                assert service.wait(jobs[1])["status"] == "succeeded"
                job = service.job(jobs[0], wait=5)
                assert (job["status"], job["attempt"]) == ("running", 1)
                processes = psutil.Process(worker.pid).children(recursive=True)
            finally:
                worker.terminate()
        assert (worker.returncode, service.job(jobs[0])["status"]) == (0, "queued")
        eventually(lambda: all(map(is_gone, processes)))


def test_serve_replaces_a_dead_worker_and_takes_it_along_when_killed(tmp_path, linear):
    with Service(tmp_path) as service:
        eventually(psutil.Process(service.process.pid).children)[0].kill()
        assert service.convert(linear, target="onnx")["status"] == "succeeded"
        processes = service.descendants()
        service.stop(signal.SIGKILL)
        eventually(lambda: all(map(is_gone, processes)))


def test_the_first_start_makes_a_private_key_that_lasts(tmp_path):
    with Service(tmp_path, "--no-worker", admin_key="") as service:
        file = service.data / "admin.key"
        headers = {"Authorization": f"Bearer {file.read_text().strip()}"}
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        assert service.stop() == 0
        service.start("--no-worker")
        assert httpx.URL(service.url).host == "127.0.0.1"
        assert service.api.get("/v1/jobs", headers=headers).status_code == 200
        assert service.api.get("/v1/jobs").status_code == 401
