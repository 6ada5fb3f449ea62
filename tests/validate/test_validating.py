from contextlib import contextmanager
from itertools import accumulate, chain, repeat

import numpy as np
import pytest
from torch import nn

from modelkiln.contracts.limits import Limits
from modelkiln.runners.gpu import find_gpu
from modelkiln.targets.tensorrt import flavour, target
from modelkiln.targets.tensorrt import runner as running
from modelkiln.validate import timings as measuring
from modelkiln.validate import validation as validating
from modelkiln.verify.references import Reference
from modelkiln.verify.rejections import EMPTY
from tests.making import FREE_X
from tests.validate.graphs import (  # fmt: skip
    FIRST,
    KEPT,
    RELU,
    SAMPLES,
    SCORES,
    TWO_PROFILES,
    X10,
    N,
    two_layers,
)


def batches(trials):
    return {trial.shapes["x"][0] for trial in trials}


def test_each_profile_is_checked_and_timed_at_its_three_shapes(gpu, job):
    result = job(RELU, FREE_X, engine=TWO_PROFILES)
    assert result.report.engine.executed
    assert [batches(check.trials) for check in result.validated] == [{1, 2, 3}, {4, 5, 6, 7, 8}]
    assert result.validated[1].runner.endswith(", profile 1")
    measured = result.report.measurements
    timed = [[(t.label, t.shapes["x"][0]) for t in p.timings] for p in measured.profiles]
    assert timed == [
        [("smallest", 1), ("usual", 2), ("largest", 3)],
        [("smallest", 4), ("usual", 6), ("largest", 8)],
    ]
    assert [profile.scratch_bytes for profile in measured.profiles] == [1000, 1001]
    assert measured.gpu_bytes == 2 * 8 * 4 * 4  # the largest input and output, and no leak


def test_a_fault_in_the_second_profile_alone_fails_the_job(gpu, job, monkeypatch):
    def run(self, feed):
        return {name: array + self._profile for name, array in sound(self, feed).items()}

    sound = running.GpuRunner.run
    monkeypatch.setattr(running.GpuRunner, "run", run)
    report = job(RELU, FREE_X, engine=TWO_PROFILES, repairs="none").report
    assert (report.failure.code, report.failure.divergence.op) == ("value-mismatch", "Relu")
    assert "profile 1" in report.failure.cause
    assert (report.engine, report.measurements) == (None, None)
    assert [artifact.name for artifact in report.artifacts] == ["model.onnx", "reproducer.zip"]
    assert [check.stage for check in report.checks] == ["verify"]  # none for the first profile


def test_empty_results_are_run_at_each_of_the_three_shapes(gpu, job):
    [check] = job(KEPT, SCORES).validated
    assert batches(trial for trial in check.trials if trial.label == EMPTY) == {5, 20, 60}


def test_an_input_that_holds_sizes_is_tested_only_within_the_profile(gpu, job):
    samples = {"x": np.ones((3, 10), np.float32), "n": np.array([[4], [5], [9]])}
    result = job(FIRST, X10, {"name": "n", "shape": [1]}, samples=samples)
    assert (result.report.domain[1].low, result.report.domain[1].high) == (4, 9)
    assert len(result.validated[0].trials) == len(result.report.checks[0].trials)
    assert job(FIRST, X10, N).report.engine.executed


def test_percentiles_and_throughput_come_from_the_clock(monkeypatch):
    class Runner:
        def repeater(self, feed):
            return lambda: None

        graph_repeater = repeater

    warm_up, timed = [0, 5, 5] * 2, chain([0], repeat(0.001, 899), repeat(0.002, 11), repeat(0.01))
    monkeypatch.setattr(measuring, "perf_counter", accumulate(chain(warm_up, timed)).__next__)
    timing = measuring._time(Runner(), "usual", Reference("usual", {}, {}))
    assert (timing.runs, timing.p50_ms, timing.p90_ms, timing.p99_ms) == (918, 1, 1, 2)
    assert timing.runs_per_second == pytest.approx(918 / 1.001)


class Long(nn.Module):
    def forward(self, x):
        first = x
        for _ in range(20):
            x = (x * 1.1).sin()
        x = x.tanh()
        for _ in range(11):
            x = (x * 1.1).sin()
        return x + first


def test_the_first_layer_that_differs_is_named_with_its_line(gpu, job):
    gpu.faults = {"Tanh": "Sigmoid"}
    failure = job(Long(), FREE_X, repairs="none").report.failure
    assert (failure.code, failure.stage, failure.op) == ("value-mismatch", "validate", "aten::tanh")
    assert failure.location.source.strip() == "x = x.tanh()"
    assert failure.divergence.difference.startswith("It differs from the ONNX file's by up to")
    assert gpu.builds <= 1 + 7 + 1  # of 64 layers, and then the reproducer


@pytest.mark.parametrize("precision", [pytest.param("bf16", marks=pytest.mark.long), "int8"])
def test_a_lower_precision_is_held_to_its_own_bound(gpu, job, precision):
    spec = {"precision": precision, "samples": SAMPLES}
    sound = job(two_layers(), FREE_X, **spec)
    assert sound.report.engine.executed
    assert {1, 2, 8} <= batches(trial for check in sound.validated for trial in check.trials)
    gpu.faults = {"Tanh": "Sigmoid"}
    failure = job(two_layers(), FREE_X, **spec, repairs="none").report.failure
    assert (failure.stage, failure.divergence.op) == ("validate", "Tanh")


def test_int8_is_held_to_the_onnx_file_at_shapes_that_no_sample_has(gpu, job, monkeypatch):
    def run(self, feed):
        return {name: -a if len(a) == 8 else a for name, a in sound(self, feed).items()}

    sound = running.GpuRunner.run
    monkeypatch.setattr(running.GpuRunner, "run", run)
    spec = {"precision": "int8", "repairs": "none"}
    failure = job(two_layers(), FREE_X, samples=SAMPLES, **spec).report.failure
    assert (failure.code, failure.divergence.shapes) == ("value-mismatch", {"x": [8, 4]})


def test_an_offset_does_not_excuse_an_int8_engine_at_such_a_shape(gpu, job, monkeypatch):
    def run(self, feed):
        return {n: a * 0 + 100 if len(a) == 8 else a for n, a in sound(self, feed).items()}

    sound, model = running.GpuRunner.run, nn.Linear(4, 8)
    model.bias.data[:] = 100
    monkeypatch.setattr(running.GpuRunner, "run", run)
    monkeypatch.setattr(validating, "in_force", lambda: Limits(diagnosis_seconds=0))
    failure = job(model, FREE_X, precision="int8", repairs="none", samples=SAMPLES).report.failure
    assert (failure.code, failure.divergence.shapes) == ("value-mismatch", {"x": [8, 4]})


def test_no_layer_is_blamed_unless_it_was_seen_to_differ(gpu, job, monkeypatch):
    """As with a fault that any change to the graph hides."""

    def engine(order):
        data, gpu.faults = build(order), {}
        return data

    build, gpu.faults = gpu.engine, {"Relu": "Abs"}
    monkeypatch.setattr(gpu, "engine", engine)
    failure = job(RELU, FREE_X, repairs="none").report.failure
    assert (failure.code, failure.divergence.node) == ("value-mismatch", None)


def test_with_diagnosis_switched_off_nothing_is_built_again(gpu, job, monkeypatch):
    monkeypatch.setattr(validating, "in_force", lambda: Limits(diagnosis_seconds=0))
    gpu.faults = {"Relu": "Abs"}
    assert (job(RELU, FREE_X, repairs="none").report.failure.code, gpu.builds) == (
        "value-mismatch",
        1,
    )


def test_an_engine_that_does_not_load_gives_the_runtimes_words(gpu, job):
    gpu.loads = False
    failure = job(RELU, FREE_X).report.failure
    assert (failure.code, failure.stage) == ("run-failed", "validate")
    assert failure.cause.endswith("The engine is for another GPU.")


def test_a_runner_that_is_no_engines_is_checked_and_not_measured(gpu, job, monkeypatch):
    @contextmanager
    def plain(*arguments):
        with load(*arguments) as runner:
            yield validating._Named("plain", runner)

    load = target.engine_runner
    monkeypatch.setattr(target, "engine_runner", plain)
    result = job(RELU, FREE_X)
    assert ([check.runner for check in result.validated], result.report.measurements) == (
        ["plain"],
        None,
    )


@pytest.mark.gpu
def test_on_a_gpu_every_profile_runs_and_is_measured(tensorrt, convert):
    if reason := flavour.installed()[-1].why_not_on(find_gpu()):
        pytest.skip(reason)
    spec = {"target": "tensorrt", "engine": TWO_PROFILES, "require_validation": True}
    report = convert(two_layers(), FREE_X, **spec).report
    assert report.failure is None
    timings = [timing for profile in report.measurements.profiles for timing in profile.timings]
    assert len(timings) == 6
    assert all(0 < timing.p50_ms <= timing.p90_ms <= timing.p99_ms for timing in timings)
