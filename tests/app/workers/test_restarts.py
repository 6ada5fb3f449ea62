"""Processes of the service are stopped and killed for real."""

import signal
import stat

import httpx
import psutil
import pytest

from tests.making import X
from tests.running import Service, eventually, is_gone


@pytest.mark.long
def test_the_embedded_set_outlives_a_kill_and_the_loss_of_its_queue(tmp_path):
    (quick := tmp_path / "quick.pt").write_text("model")
    (slow := tmp_path / "slow.pt").write_text(f"hold {tmp_path / 'gate'}")
    with Service(tmp_path, "--no-worker", lease_seconds=3) as service:
        worker = service.add_worker(stand_in={})
        artifact = f"/v1/jobs/{service.convert(quick)['id']}/artifacts/model.onnx"
        running, queued = service.queue(slow), service.queue(quick)
        eventually(lambda: service.log_of(running, "inspect"))
        worker.stop(signal.SIGKILL)
        service.stop(signal.SIGKILL)
        for message in service.data.glob("queue/*.msg"):
            message.unlink()

        (tmp_path / "gate").touch()
        service.add_worker(stand_in={})
        service.start("--no-worker")
        ended = [service.wait(job) for job in (queued, running)]
        assert [(j["status"], j["attempt"]) for j in ended] == [("succeeded", 1), ("succeeded", 2)]
        assert service.log_of(running, "inspect", attempt=1) == "holding\n"
        assert service.api.get(artifact).text == "ledom"
        assert len(list((service.data / "scratch").iterdir())) == 2  # the API's and the worker's


@pytest.mark.long
def test_serve_replaces_its_worker_which_hands_back_on_sigterm(tmp_path, endless):
    with Service(tmp_path) as service:
        children = psutil.Process(service.process.pid).children
        eventually(children)[0].kill()
        job = service.queue(endless, inputs=[X])
        eventually(lambda: "looping now" in service.log_of(job, "inspect"))

        processes = service.descendants()
        for process in (*children(), *service.model_processes()):  # as systemd stops a service
            process.terminate()
        eventually(lambda: all(map(is_gone, processes)))
        assert service.job(job)["status"] == "queued"

        processes = eventually(lambda: [p for p in service.descendants() if not is_gone(p)])
        service.stop(signal.SIGKILL)
        eventually(lambda: all(map(is_gone, processes)))


def test_the_first_start_makes_a_private_key_that_lasts(tmp_path):
    with Service(tmp_path, "--no-worker", admin_key="") as service:
        file = service.data / "admin.key"
        headers = {"Authorization": f"Bearer {file.read_text().strip()}"}
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        job = service.api.post("/v1/jobs", files={"model": b"a"}, headers=headers).json()["id"]
        events = f"{service.url}/v1/jobs/{job}/events"
        with httpx.stream("GET", events, headers=headers, trust_env=False) as stream:
            assert service.stop() == 0
            assert b"queued" in stream.read()  # it ends, and is not cut off
        assert "Traceback" not in service.log.read_text()
        service.start("--no-worker")
        assert httpx.URL(service.url).host == "127.0.0.1"
        assert service.api.get("/v1/jobs", headers=headers).status_code == 200
        assert service.api.get("/v1/jobs").status_code == 401
