"""What the benchmarks on PostgreSQL, Redis and S3 share."""

import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from tests import making
from tests.running import Service
from tests.servers import Servers


def size(default):
    """The first argument makes a run smaller or larger."""
    return int(sys.argv[1]) if len(sys.argv) > 1 else default


@contextmanager
def production():
    """An API with no worker, its servers, and a small model."""
    with tempfile.TemporaryDirectory() as name, Servers() as servers:
        layer = torch.nn.Linear(4, 3).eval()
        model = making.traced(layer, Path(name, "linear.pt"), torch.zeros(2, 4))
        with Service(Path(name), "--no-worker", **servers.fresh()) as service:
            yield service, servers, model


def batch(service, models, target="onnx", **spec):
    """The seconds from sending the first until all have succeeded."""
    start = time.perf_counter()
    jobs = [service.queue(model, target=target, **spec) for model in models]
    service.wait(jobs[-1])
    seconds = time.perf_counter() - start
    unfinished = {"status": ["queued", "running"]}
    for job in service.api.get("/v1/jobs", params=unfinished).json()["items"]:
        service.wait(job["id"])
        seconds = time.perf_counter() - start
    assert not service.api.get("/v1/jobs", params={"status": "failed"}).json()["items"]
    return seconds


def cpu_seconds(owner, *, descendants=True):
    """Of anything with a `process`."""
    process = psutil.Process(owner.process.pid)
    if not descendants:
        return sum(process.cpu_times()[:2])
    total = 0
    for one in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += sum(one.cpu_times()[:4])
    return total


@contextmanager
def cpu_used(service, servers, workers):
    """Gives a dict, which after the block has each part's CPU seconds."""

    def so_far():
        own = sum(cpu_seconds(worker, descendants=False) for worker in workers)
        parts = {"API": service, "PostgreSQL": servers.database, "Redis": servers.broker}
        found = {name: cpu_seconds(part) for name, part in (parts | {"S3": servers.store}).items()}
        return found | {"workers": own, "models": sum(map(cpu_seconds, workers)) - own}

    before, used = so_far(), {}
    yield used
    used.update({name: seconds - before[name] for name, seconds in so_far().items()})


def milliseconds_each(used, count):
    return ", ".join(f"{name} {seconds / count * 1e3:.1f}" for name, seconds in used.items())
