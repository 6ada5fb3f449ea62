"""Pools of workers, and the order in which they take jobs."""

import json
import platform
from datetime import timedelta

import pytest
from sqlalchemy import update

from app.hooks import deliveries
from app.jobs import attempts
from app.jobs import service as jobs
from app.operations.doctor import fleet
from app.pools import service as pools
from app.pools.offer import Offer
from app.senders.base import Model
from app.storage.clock import now
from app.storage.tables import Delivery, Worker
from app.upkeep import retention, sweeper
from app.web import specs
from app.web.problems import ApiError
from modelkiln import Report, Spec
from modelkiln.contracts.parsing import SpecError
from tests.app.callers import problem
from tests.dashboard.browsing import signed_in
from tests.dashboard.staging import StandIn, claim_next, join
from tests.running import Service, eventually


@pytest.mark.long
def test_a_job_for_a_second_pool_runs_only_there(production, linear):
    def fleet():
        return production.api.get("/v1/workers").json()

    assert production.convert(linear, target="onnx")["pool"] == "default"
    refused = problem(production.submit(linear, pool="orin"), 422)["errors"][0]
    assert (refused["field"], "the pools are default." in refused["message"]) == ("pool", True)

    with production.backend() as backend:
        join(backend, "orin").leave()
    job_id = production.queue(linear, target="onnx", pool="orin")
    usual = production.convert(linear, target="onnx")
    job = production.job(job_id)
    assert (job["status"], job["attempt"]) == ("queued", 0)
    assert "No worker of the pool 'orin'" in job["waiting"]
    assert [(p["name"], p["workers"], p["queued"]) for p in fleet()["pools"]] == [
        ("default", 1, 0),
        ("orin", 0, 1),
    ]

    worker = production.add_worker("--pool", "orin")
    job = production.wait(job_id)
    [there] = [item for item in fleet()["items"] if item["pool"] == "orin" and item["live"]]
    assert (job["status"], job["waiting"], job["worker"]) == ("succeeded", None, there["id"])
    assert usual["worker"] != there["id"]
    assert (there["architecture"], "onnx" in there["targets"]) == (platform.machine(), True)
    assert production.api.get(f"/v1/jobs/{job_id}/artifacts/model.onnx").status_code == 200
    eventually(lambda: f"{job_id}: succeeded" in worker.log.read_text())
    assert worker.stop() == 0
    lines = [json.loads(line) for line in worker.log.read_text().splitlines()]
    assert {line["job"] for line in lines if "job" in line} == {job_id}
    assert not {"blobs", "modelkiln.db", "queue"} & {file.name for file in worker.data.iterdir()}
    assert fleet()["pools"][1]["workers"] == 0


@pytest.mark.parametrize("slots", [1, 2])
def test_a_burst_does_not_starve_another_project(backend, slots):
    staging, running, order = StandIn(backend), [], []
    jobs = [staging.queue(project=name) for name in "aaaaabbc"]
    while claim := claim_next(backend):
        order.append(jobs.index(claim.job.id))
        running.append(claim.lease)
        if len(running) == slots:
            attempts.finish(running.pop(0), Report(status="succeeded"), {})
    assert order == [0, 5, 7, 1, 6, 2, 3, 4]


def test_the_page_shows_gpus_and_what_is_amiss(strict, stand_in):
    backend = stand_in.backend
    join(backend, "desk", gpu="Orin <b>", compute_capability="8.7", driver="540.4", tensorrt="10.3")
    join(backend, "desk", confined=False, not_confined_because="It has no Landlock.")
    job = stand_in.queue(pool="desk")
    with signed_in(strict) as web:
        page = web.get("/workers").text
        assert "its turn on a worker of the pool" in web.get(f"/jobs/{job}").text
        assert 'value="desk" selected' in web.get(f"/jobs/{job}/retry").text
    for text in ("Orin &lt;b&gt; (8.7)", "540.4", "10.3", "1 queued", "differ in GPU", "Landlock"):
        assert text in page


def test_a_pool_outlives_its_workers_for_a_while(backend):
    def after(time):
        with backend.database.writing() as session:
            session.execute(update(Worker).values(live_until=now() - time))
            session.get(Worker, last.id).live_until += timedelta(seconds=1)
        retention.tidy(backend)
        with backend.database.reading() as session:
            return [worker.id for worker in pools.fleet(session).items], Offer(session).pools

    _, last = join(backend, "desk"), join(backend, "desk")
    assert after(timedelta(days=30)) == ([last.id], ["default", "desk"])
    assert after(timedelta(days=100)) == ([], ["default"])


def submitted(backend, model, **spec):
    return jobs.submit(backend, jobs.Submission("default", model, Spec(**spec)))


def test_a_worker_takes_only_the_jobs_that_it_has_the_target_for(backend):
    staging = StandIn(backend)
    queued = [staging.queue(target=target) for target in ("dlc", "onnx", "executorch", "onnx")]

    def taken(*targets):
        fitting = join(backend, "default", targets=targets).servable()
        claims = iter(lambda: claim_next(backend, fitting), None)
        return [queued.index(claim.job.id) for claim in claims]

    assert [taken("onnx"), taken("onnx", "executorch"), taken("dlc")] == [[1, 3], [2], [0]]


def test_a_target_that_the_pool_lacks_is_refused_with_what_would_work(backend, model):
    early = submitted(backend, model, target="dlc")  # no worker yet, so it waits
    join(backend, "default", targets=["onnx", "executorch"])
    join(backend, "phones", targets=["onnx", "dlc"])
    with pytest.raises(ApiError) as refused:
        submitted(backend, early.upload_id, target="dlc")
    [fault] = refused.value.errors
    assert (refused.value.status, fault.field) == (422, "target")
    for part in ("have executorch, onnx.", "set `pool` to phones", '"modelkiln[dlc]"'):
        assert part in fault.message
    assert submitted(backend, early.upload_id, target="dlc", pool="phones").status == "queued"

    join(backend, "default", targets=["dlc"]).leave()  # it is restarting
    assert submitted(backend, early.upload_id, target="dlc").status == "queued"
    with backend.database.reading() as session:
        assert "has the target dlc" in pools.why_waiting(session, [early])[early.id]


def test_a_worker_whose_driver_is_at_fault_is_not_told_to_install_an_extra(backend, model):
    fault = {"code": "driver-mismatch", "cause": "They differ.", "hints": ["Reboot."]}
    join(backend, "default", targets=["onnx"], target_faults={"tensorrt": fault})
    with pytest.raises(ApiError) as refused:
        submitted(backend, model, target="tensorrt")
    assert refused.value.errors[0].message.endswith("They differ. Reboot. Then restart the worker.")
    with backend.database.reading() as session:
        assert any("They differ. Reboot." in found.detail for found in fleet.examine(session))


def test_a_waiting_job_fails_once_its_pool_is_known_to_lack_the_target(backend, model):
    lacking = submitted(backend, model, target="dlc")
    served = submitted(backend, lacking.upload_id, target="onnx")
    join(backend, "default", targets=["onnx"])
    sweeper.end_unserved(backend, "default")
    assert jobs.get(backend, lacking.id).status == "queued"  # others may be starting
    with backend.database.writing() as session:
        session.execute(update(Worker).values(started_at=now() - timedelta(minutes=11)))
    sweeper.end_unserved(backend, "default")
    assert jobs.get(backend, lacking.id).failure_code == "target-missing"
    assert jobs.get(backend, served.id).status == "queued"


def test_a_hook_is_held_to_its_pools_targets(backend):
    join(backend, "default", targets=["onnx"])
    models = [Model("m.pt", "https://models.example/m.pt", specs.validate({"target": "dlc"}))]
    with backend.database.writing() as session, pytest.raises(SpecError, match=r"spec\.target"):
        deliveries.accept(backend, session, Delivery(), models)


@pytest.mark.long
def test_jobs_reach_the_worker_that_has_their_target(tmp_path, urls):
    (model := tmp_path / "model.pt").write_text("model")
    with Service(tmp_path, "--no-worker", **urls()) as service:
        early = service.queue(model, target="dlc")
        service.add_worker(stand_in={"targets": ["onnx"]}).wait_until_ready()
        assert service.convert(model, target="onnx")["status"] == "succeeded"
        assert "has the target dlc" in service.job(early)["waiting"]
        assert problem(service.submit(model, target="dlc"), 422)["errors"][0]["field"] == "target"

        service.add_worker(stand_in={"targets": ["onnx", "dlc"]}).wait_until_ready()
        later = [service.queue(model, target="dlc", cache=False) for _ in range(6)]
        workers = service.api.get("/v1/workers").json()["items"]
        [able] = [worker["id"] for worker in workers if "dlc" in worker["targets"]]
        assert {service.wait(job)["worker"] for job in (early, *later)} == {able}
