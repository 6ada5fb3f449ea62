"""Times a job as its user sees it: from the start of the upload to the report."""

import contextlib
import statistics
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from tests import making
from tests.running import Service


class JobFailed(Exception):
    pass


@dataclass(frozen=True)
class Timed:
    seconds: float
    report: dict

    def __str__(self):
        stages = {stage["name"]: stage["seconds"] for stage in self.report["stages"]}
        stages["the rest"] = self.seconds - sum(stages.values())
        parts = ", ".join(
            f"{name} {seconds:.2f}" for name, seconds in stages.items() if seconds > 0.005
        )
        return f"{self.seconds:.2f} s ({parts})"


def median(runs):
    return sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]


def command(*words, **options):
    start = time.perf_counter()
    ended = subprocess.run([*map(str, words)], capture_output=True, text=True, **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return time.perf_counter() - start


def geometric_mean(ratios, aim):
    print(f"  geometric mean {statistics.geometric_mean(ratios):.3f} (the aim: {aim})", flush=True)


class Bench:
    def __init__(self, service: Service, folder: Path):
        self.service, self.folder = service, folder
        self.job(making.traced(torch.nn.ReLU(), folder / "first.pt", torch.zeros(1)))

    def job(self, model, **spec):
        start = time.perf_counter()
        job = self.service.convert(model, **spec)
        seconds = time.perf_counter() - start
        if failure := job["report"]["failure"]:
            raise JobFailed(f"{failure['code']}: {failure['cause']}")
        assert job["status"] == "succeeded"
        return Timed(seconds, job["report"])

    def job_with_memory(self, model, **spec):
        """And the peak of what the job's processes hold of their own, without mapped files."""
        ended, peaks = threading.Event(), [0]

        def watch():
            while not ended.wait(0.02):
                with contextlib.suppress(psutil.Error, OSError):
                    children = self.service.model_processes()
                    forks = (fork.memory_full_info().uss for c in children for fork in c.children())
                    peaks.append(sum(map(_own_bytes, children)) + sum(forks))

        (watcher := threading.Thread(target=watch)).start()
        try:
            return self.job(model, **spec), max(peaks)
        finally:
            ended.set()
            watcher.join()


def _own_bytes(process):
    memory = process.memory_info()
    return memory.rss - memory.shared
