"""Diagnosis where each experiment must start CUDA, and another job may hold the GPU."""

import fcntl
import os
import time
from types import SimpleNamespace

import pytest

from modelkiln import Limits, Spec
from modelkiln.contracts.refusal import GpuOutOfMemory
from modelkiln.contracts.requests import ExamineRequest
from modelkiln.diagnose.examination import examine
from modelkiln.diagnose.experiments import Budget, BudgetSpent
from modelkiln.runners import driver, gpu
from modelkiln.sandbox import stopwatch
from tests import making
from tests.targets.tensorrt import classic

MEMORY = 2**40


@pytest.fixture
def passing(monkeypatch):
    """Lets seconds pass on the stopwatch's own clock."""
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return lambda seconds: setattr(clock, "now", clock.now + seconds)


def test_waits_are_left_out_of_a_budget_up_to_the_grace(passing):
    with stopwatch.allowing(100):
        budget = Budget(10, MEMORY)
        for _ in range(2):
            with stopwatch.stopped():
                passing(50)
            passing(4)
            assert budget.run(lambda: 1) == 1
        with stopwatch.stopped():
            passing(3)
        with pytest.raises(BudgetSpent):
            budget.run(lambda: 1)


def test_a_full_gpu_or_a_crash_at_the_start_blames_no_graph():
    def full():
        raise GpuOutOfMemory("It is full.")

    def dying():
        with stopwatch.stopped():
            os._exit(1)

    with stopwatch.allowing(100):
        for experiment in (full, dying):
            with pytest.raises(BudgetSpent):
                Budget(10, MEMORY).run(experiment)


def examined_on_a_slow_gpu(request):
    """Each start of CUDA takes an hour by the stopwatch, and so does the wait for the lock."""
    hours, call, flock = request.folder / "hours", driver.call, fcntl.flock
    hours.touch()

    def slowly(function, name):
        with hours.open("a") as file:
            file.write(name)
        return function()

    stopwatch.time = SimpleNamespace(
        monotonic=lambda: time.monotonic() + 3600 * hours.stat().st_size
    )
    driver.call = lambda name, *rest: slowly(lambda: call(name, *rest), "c" * (name == "cuInit"))
    gpu.fcntl = SimpleNamespace(
        LOCK_EX=fcntl.LOCK_EX, flock=lambda *a: slowly(lambda: flock(*a), "l")
    )
    Limits.diagnosis_gpu_seconds = 10**6
    return examine(request, lambda _: None), hours.read_text(), driver.has_started()


def test_diagnosis_outlasts_slow_starts_and_waits_once_for_the_lock(tmp_path, tensorrt):
    pytest.importorskip("tensorrt_rtx")
    text = "g (float[3,3] x) => (float y) { r = Relu(x) d = Det(r) y = Neg(d) }"
    model, spec = making.onnx_file(text, tmp_path / "model.pt"), Spec(repairs="none")
    request = ExamineRequest(
        model=model,
        folder=tmp_path,
        spec=spec,
        report=classic.convert(tmp_path, spec),
        limits=Limits(diagnosis_seconds=600),
        gpu_lock=tmp_path / "gpu.lock",
    )
    report, hours, has_started = classic.run(None, examined_on_a_slow_gpu, request)
    assert (report.blockers_complete, report.failure.op) == (True, "Det")
    assert report.reproducer
    assert (hours.count("l"), hours.count("c") > 2, has_started) == (1, True, False)
