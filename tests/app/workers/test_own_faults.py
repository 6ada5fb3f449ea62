"""A fault of a worker's own is not the model's, and loses no work."""

import secrets
import time
from contextlib import contextmanager

import pytest

from tests.app.callers import bearer, new_key, problem
from tests.app.hook import Hook
from tests.app.sites import Site
from tests.running import Service, eventually
from tests.servers import PASSWORD, Relay
from tests.serving import Server, reply

LEASE = 2


@pytest.fixture(scope="module")
def api(servers, tmp_path_factory):
    settings = {"lease_seconds": LEASE, "allowed_hosts": "127.0.0.1", "retry_seconds": 0.02}
    folder = tmp_path_factory.mktemp("api")
    with Service(folder, "--no-worker", **settings, **servers.fresh()) as service:
        yield service


@contextmanager
def worker_of(service, *flags, **settings):
    worker = service.add_worker(*flags, **{"stand_in": {}} | settings).wait_until_ready()
    try:
        yield worker
    finally:
        worker.stop()


def held(api, tmp_path):
    (model := tmp_path / "model.pt").write_text(f"hold {tmp_path}/gate")
    job = api.queue(model)
    eventually(lambda: api.log_of(job, "inspect") == "holding\n")
    return job, (tmp_path / "gate").touch


@pytest.mark.parametrize("urls", ["embedded"], indirect=True)
def test_a_killed_warm_parent_queues_its_job_again(service, endless):
    job = service.queue(endless, inputs=["x:2x4"], target="onnx")
    eventually(lambda: "looping now" in service.log_of(job, "inspect"))
    [child] = service.model_processes()
    child.parent().kill()
    eventually(lambda: (found := service.job(job))["attempt"] == 2 or found["ended_at"])
    assert service.job(job)["status"] == "running"
    service.api.post(f"/v1/jobs/{job}/cancel")
    assert service.wait(job)["status"] == "cancelled"


@pytest.mark.long
def test_a_worker_whose_key_is_revoked_hands_back_stops_and_is_unhealthy(api, servers, tmp_path):
    user = f"-user={(name := secrets.token_hex(8))} -access_key={name} -secret_key={PASSWORD}"
    grant = f"s3.configure {user} -actions=Read,Write,List -apply"
    servers.store.shell(grant)
    own_key = api.settings["storage_url"].replace("//kiln:", f"//{name}:")
    with worker_of(api, storage_url=own_key) as worker:
        job, let_go = held(api, tmp_path)
        servers.store.shell(f"s3.configure -user={name} -delete -apply")
        let_go()
        eventually(lambda: "cannot use the store" in (api.job(job)["waiting"] or ""))
        alive = worker.data / "worker.alive"
        eventually(lambda: time.time() - alive.stat().st_mtime > LEASE)
        [shown] = [w for w in api.api.get("/v1/workers").json()["items"] if w["trouble"]]
        assert (shown["live"], api.job(job)["attempt"]) == (False, 1)
        assert "takes no work" in Site(api.data, **api.settings).run("doctor", "--skip-machine").out
        servers.store.shell(grant)
        assert (api.wait(job)["status"], api.job(job)["attempt"]) == ("succeeded", 2)


@pytest.fixture
def cut_off(api, servers):
    """A worker, and the relay through which it alone reaches the store."""
    with Relay(servers.store.port) as relay:
        url = api.settings["storage_url"].replace(f":{servers.store.port}", f":{relay.port}")
        with worker_of(api, storage_url=url) as worker:
            yield worker, relay


@pytest.mark.long
def test_a_worker_that_alone_cannot_reach_the_store_gives_way(api, cut_off, tmp_path):
    job, let_go = held(api, tmp_path)
    with cut_off[1].cut(), worker_of(api):
        let_go()
        assert (api.wait(job)["status"], api.job(job)["attempt"]) == ("succeeded", 2)


def test_a_hooks_download_waits_for_the_store_with_its_file(api, cut_off):
    worker, relay = cut_off

    def once_and_then_the_store_goes(_):
        relay.__exit__()
        return reply(200, "a model")

    with Server() as server:
        url = server.on("/m.pt", once_and_then_the_store_goes, reply(403))
        [job] = Hook(api).send({"url": url}).json()["jobs"]
        eventually(lambda: worker.times_said("Waiting for a server") or api.job(job)["ended_at"])
        eventually(lambda: "cannot use the store" in api.job(job)["waiting"])
        relay.__enter__()
        assert (api.wait(job)["status"], len(server.seen)) == ("succeeded", 1)


def test_without_confinement_only_the_operators_models_run(tmp_path):
    (model := tmp_path / "model.pt").write_text("model")
    with Server() as server, Service(tmp_path, "--no-worker", allowed_hosts="127.0.0.1") as service:
        theirs = bearer(new_key(service, "default"))
        upload = service.api.post("/v1/uploads", files={"model": b"theirs"}, headers=theirs).json()
        waiting = [service.queue(model, headers=theirs)]
        waiting += Hook(service).send({"url": server.on("/m.pt", reply(200, "m"))}).json()["jobs"]
        with worker_of(service, stand_in={"confined": False}):
            own = service.convert(model)
            assert own["status"] == "succeeded"
            for refused in (
                service.submit(model, headers=theirs),
                service.api.post("/v1/uploads", files={"model": b"more"}, headers=theirs),
                service.api.post(f"/v1/jobs/{own['id']}/retry", headers=theirs),
            ):
                assert "MODELKILN_ALLOW_UNCONFINED" in problem(refused, 403)["detail"]
            for job in map(service.job, waiting):
                assert (job["attempt"], "MODELKILN_ALLOW_UNCONFINED" in job["waiting"]) == (0, True)
            assert service.api.get(f"/v1/uploads/{upload['id']}").json()["status"] == "queued"
        service.api.delete(f"/v1/uploads/{upload['id']}")
        with worker_of(service, stand_in={"confined": False}, allow_unconfined=1):
            assert [service.wait(job)["status"] for job in waiting] == ["succeeded"] * 2
