"""The same job is answered from the earlier result, and a new checkpoint follows its recipe."""

import hashlib
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import Tensor, nn

from app.jobs import attempts, cache
from app.jobs import service as jobs
from app.pools import service as pools
from app.storage.stores import key_of
from modelkiln import Report
from modelkiln.contracts.codes import Code
from modelkiln.contracts.report import Failure
from tests import making
from tests.dashboard.staging import StandIn, claim_job, claim_next, join


class Selects(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)[x[:, 0] > 0]


@pytest.fixture
def fresh(tmp_path):
    """Gives a model that no job has had."""

    def make(module=lambda: nn.Linear(4, 3)):
        path = tmp_path / f"{len([*tmp_path.iterdir()])}.pt"
        torch.manual_seed(zlib.crc32(bytes(path)))
        return making.scripted(module().eval(), path)

    return make


def test_a_repeat_gets_the_earlier_result_which_outlives_its_job(service, fresh):
    model, spec = fresh(), {"inputs": [making.X], "target": "onnx"}
    first = service.convert(model, **spec)
    again = service.convert(model, **spec, name="again", labels={"run": "2"}, repairs="safe")
    assert again["report"] == first["report"] | {"cached_from": first["id"]}
    assert first["report"]["cached_from"] is None
    log = service.log_of(first["id"], "verify")
    service.api.delete(f"/v1/jobs/{first['id']}").raise_for_status()
    assert service.log_of(again["id"], "verify") == log != ""
    assert "Gemm" in service.api.get(f"/v1/jobs/{again['id']}/stages/export/dumps/onnx.txt").text
    content = service.api.get(f"/v1/jobs/{again['id']}/artifacts/model.onnx").content
    assert hashlib.sha256(content).hexdigest() == again["report"]["artifacts"][0]["sha256"]
    for other in ({"cache": False}, {"pad_to": 7}):
        report = service.convert(model, **spec, **other)["report"]
        assert (report["cached_from"], report["followed_recipe"]) == (None, False)


@pytest.mark.parametrize("damage", ["missing", "changed"])
def test_a_damaged_result_is_converted_again(service, fresh, tmp_path, damage):
    model, spec = fresh(), {"inputs": [making.X], "target": "onnx"}
    [artifact] = service.convert(model, **spec)["report"]["artifacts"]
    with service.backend() as backend:
        backend.blobs.store.remove(key := key_of(artifact["sha256"]))
        if damage == "changed":
            (tmp_path / "other").write_bytes(bytes(artifact["bytes"]))
            backend.blobs.store.put(key, tmp_path / "other")
    again = service.convert(model, **spec)
    assert again["report"]["cached_from"] is None
    content = service.api.get(f"/v1/jobs/{again['id']}/artifacts/model.onnx").content
    assert hashlib.sha256(content).hexdigest() == again["report"]["artifacts"][0]["sha256"]


def test_a_new_checkpoint_follows_the_recipe(service, fresh, tensorrt):
    spec = {"inputs": [making.FREE_X], "repairs": "all"}
    first, second = (service.convert(fresh(Selects), **spec)["report"] for _ in range(2))
    assert (second["status"], second["followed_recipe"], second["cached_from"]) == (
        "succeeded",
        True,
        None,
    )
    assert second["artifacts"][0]["sha256"] != first["artifacts"][0]["sha256"]


def claimed(backend, identity="one kind"):
    return claim_next(backend, identity=identity)


def test_the_same_jobs_in_flight_run_once(backend):
    worker = StandIn(backend)
    join(backend, "default")
    same = [worker.queue("same.pt") for _ in range(4)]
    others = [
        worker.queue("same.pt", cache=False),
        worker.queue("same.pt", "another"),
        worker.queue("other.pt"),
    ]
    with ThreadPoolExecutor(4) as threads:
        claims = {c.job.id: c for c in threads.map(lambda _: claimed(backend), range(8)) if c}
    assert claims.keys() == {same[0], *others}
    with backend.database.reading() as session:
        waiting = pools.why_waiting(session, [jobs.find(session, same[1])])
    assert "is the same and is running" in waiting[same[1]]
    for claim in claims.values():
        attempts.finish(claim.lease, Report(status="succeeded"), {})
    assert cache.earlier_result(backend, claimed(backend).job).id in (same[0], others[0])


@pytest.mark.parametrize(
    ("code", "stage", "lasts"),
    [
        (Code.UNSUPPORTED_OPERATOR, "export", True),
        (Code.VALUE_MISMATCH, "verify", True),
        (Code.VALUE_MISMATCH, "validate", False),
        (Code.DLC_UNSUPPORTED, "build", True),
        ("a-code-that-is-gone", "build", False),
        *(
            (code, "build", False)
            for code in (Code.OUT_OF_MEMORY, Code.TIMED_OUT, Code.CRASHED, Code.BUILD_FAILED)
        ),
    ],
)
def test_only_a_failure_that_lasts_is_cached(stand_in, code, stage, lasts):
    backend, name = stand_in.backend, f"{code}-{stage}.pt"
    first, second = (jobs.get(backend, stand_in.queue(name)) for _ in range(2))
    claim = claim_job(backend, first.id)
    with claim.lease.fenced() as (_, job):
        cache.label(job, claim.model, "one kind")
    failure = Failure(code=code, stage=stage, cause="It failed.", hints=[])
    attempts.finish(claim.lease, Report().failed(failure), {})
    cache.label(second, claim.model, "one kind")
    assert bool(cache.earlier_result(backend, second)) == lasts
    cache.label(second, claim.model, "another kind")
    assert cache.earlier_result(backend, second) is None
    for job in (first, second):
        jobs.delete(backend, job.id)
