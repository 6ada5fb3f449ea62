"""Times an engine at each profile's three shapes.

Each time is the host's clock around one run and the wait for it, with the inputs already on the
GPU. After the warm-up, the engine runs for `_SECONDS` or `_MOST_RUNS` times, and at least `_RUNS`
times, one run after another on one stream. A run is one launch of a CUDA graph if its replay gives
the engine's own results, and otherwise an enqueue.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from time import perf_counter

import numpy as np

from modelkiln.contracts.codes import Code
from modelkiln.contracts.dimensions import describe_shapes
from modelkiln.contracts.measurements import Measurements, ProfileMeasurements, Timing
from modelkiln.contracts.profiles import profiles_of
from modelkiln.contracts.refusal import Refusal, gist, lacks_memory
from modelkiln.graph.feeds import Feed
from modelkiln.runners.engines import EngineRunner, NotCapturable
from modelkiln.targets.base import BuildOrder
from modelkiln.validate.rounds import Round, ends_of, references_in
from modelkiln.verify.references import Reference

log = logging.getLogger(__name__)

# A GPU raises its clocks only under load, and TensorRT-RTX tunes a kernel on first meeting a shape.
_WARM_UP_SECONDS, _WARM_UP_RUNS = 0.2, 2
_SECONDS, _RUNS = 1.0, 10
_MOST_RUNS = 1000


def measure(runner: EngineRunner, rounds: Sequence[Round], order: BuildOrder) -> Measurements:
    profiles, gpu_bytes = [], 0
    for index, profile in enumerate(profiles_of(order.shapes, order.options)):
        runner.select(index)
        timings = []
        for label, at in ends_of(profile, order.shapes).items():
            if found := next((r for r in references_in(rounds, index) if r.shapes == at), None):
                timings.append(timing := _time(runner, label, found))
                gpu_bytes = max(gpu_bytes, runner.gpu_bytes())
                how = (
                    "as a CUDA graph." if timing.cuda_graph else f"enqueued. {timing.why_no_graph}"
                )
                log.info(
                    "Profile %d, %s: %.3g ms, %s", index, describe_shapes(at), timing.p50_ms, how
                )
        profiles.append(ProfileMeasurements(scratch_bytes=runner.scratch_bytes(), timings=timings))
    return Measurements(gpu=runner.gpu, gpu_bytes=gpu_bytes, profiles=profiles)


def _time(runner: EngineRunner, label: str, reference: Reference) -> Timing:
    try:
        run, why_no_graph = _repeater(runner, reference.feed)
        _repeat(run, _WARM_UP_SECONDS, _WARM_UP_RUNS)
        seconds = _repeat(run, _SECONDS, _RUNS)
    except Exception as error:
        if lacks_memory(error):
            raise
        raise Refusal(
            Code.RUN_FAILED,
            f"{runner.name} ran at {describe_shapes(reference.shapes)}, but failed there when it "
            f"was run again and again: {gist(error)}",
            "If the engine has a plugin, check that it can run twice on the same buffers.",
            detail=error,
        ) from error
    # Each is a time that was seen: with few runs, p99 is the slowest.
    p50, p90, p99 = np.percentile(seconds, (50, 90, 99), method="inverted_cdf") * 1000
    return Timing(
        label=label,
        shapes=reference.shapes,
        runs=len(seconds),
        p50_ms=round(p50, 4),
        p90_ms=round(p90, 4),
        p99_ms=round(p99, 4),
        runs_per_second=round(len(seconds) / sum(seconds), 3),
        cuda_graph=why_no_graph is None,
        why_no_graph=why_no_graph,
    )


def _repeater(runner: EngineRunner, feed: Feed) -> tuple[Callable[[], None], str | None]:
    """Gives a CUDA graph's launch, or else the engine's own enqueue and the reason."""
    # A graph keeps the kernels that it was captured with, so they are tuned first.
    _repeat(runner.repeater(feed), _WARM_UP_SECONDS, _WARM_UP_RUNS)
    try:
        return runner.graph_repeater(feed), None
    except NotCapturable as why:
        return runner.repeater(feed), str(why)


def _repeat(run: Callable[[], None], least_seconds: float, least_runs: int) -> list[float]:
    times = [perf_counter()]
    while len(times) <= least_runs or (
        times[-1] - times[0] < least_seconds and len(times) <= _MOST_RUNS
    ):
        run()
        times.append(perf_counter())
    return np.diff(times).tolist()
