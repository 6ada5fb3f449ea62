"""/metrics: the service's figures, in the text format of Prometheus."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from fastapi import APIRouter, Response
from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from sqlalchemy import func, select

from app.metrics import tallies
from app.pools import service as pools
from app.pools.schemas import Pool
from app.storage.backend import Backend
from app.storage.clock import now
from app.storage.tables import Callback
from app.web import problems
from app.web.dependencies import TheBackend

router = APIRouter(tags=["health"])

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Definition(NamedTuple):
    kind: str
    meaning: str
    labels: tuple[str, ...] = ("pool",)


METRICS = {
    "modelkiln_queue_depth": Definition("gauge", "The jobs that are queued."),
    "modelkiln_queue_age_seconds": Definition(
        "gauge", "The time since the oldest queued job was submitted."
    ),
    "modelkiln_jobs_running": Definition("gauge", "The jobs that are running."),
    "modelkiln_workers": Definition("gauge", "The workers that are live."),
    "modelkiln_slots": Definition("gauge", "The jobs that the live workers can run at a time."),
    "modelkiln_callbacks_waiting": Definition(
        "gauge", "The callbacks that are waiting to be sent.", ()
    ),
    "modelkiln_jobs_total": Definition(
        "counter",
        "The jobs that have ended, including deleted ones.",
        ("pool", "status", "code"),
    ),
    "modelkiln_attempts_lost_total": Definition(
        "counter", "The attempts of ended jobs whose worker died."
    ),
    "modelkiln_stage_seconds": Definition(
        "histogram", "The time of each stage that ran.", ("pool", "stage")
    ),
}


@router.get(
    "/metrics",
    response_class=Response,
    responses={200: {"content": {"text/plain": {}}}} | problems.documented(503),
)
def get_metrics(backend: TheBackend) -> Response:
    """Returns the metrics in Prometheus's text format.

    Every API process reports the whole service, so scrape one of them or take the `max`. Since this
    route needs no key, keep it off the public side of your proxy.
    """
    return Response(text(backend), media_type=MEDIA_TYPE)


def text(backend: Backend) -> bytes:
    with backend.database.reading() as session:
        unsent = session.scalar(select(func.count()).where(Callback.status == "queued"))
        figures = _Figures(pools.fleet(session).pools, tallies.totals(session), unsent or 0)
    return generate_latest(figures)


@dataclass
class _Figures(Collector):
    pools: list[Pool]
    totals: Mapping[str, Mapping[tuple[str, ...], float]]
    unsent: int

    def collect(self) -> Iterator[Metric]:
        for name, of in (
            ("modelkiln_queue_depth", lambda pool: pool.queued),
            ("modelkiln_queue_age_seconds", _age),
            ("modelkiln_jobs_running", lambda pool: pool.running),
            ("modelkiln_workers", lambda pool: pool.workers),
            ("modelkiln_slots", lambda pool: pool.slots),
        ):
            gauge = GaugeMetricFamily(name, METRICS[name].meaning, labels=METRICS[name].labels)
            for pool in self.pools:
                gauge.add_metric([pool.name], of(pool))
            yield gauge
        name = "modelkiln_callbacks_waiting"
        yield GaugeMetricFamily(name, METRICS[name].meaning, self.unsent)
        for name, tally in (
            ("modelkiln_jobs_total", "ended"),
            ("modelkiln_attempts_lost_total", "lost"),
        ):
            counter = CounterMetricFamily(name, METRICS[name].meaning, labels=METRICS[name].labels)
            for values, amount in sorted(self.totals[tally].items()):
                counter.add_metric(values, amount)
            yield counter
        yield self._stage_times("modelkiln_stage_seconds")

    def _stage_times(self, name: str) -> Metric:
        times = HistogramMetricFamily(name, METRICS[name].meaning, labels=METRICS[name].labels)
        for values, seconds in sorted(self.totals["seconds"].items()):
            counts = accumulate(self.totals["stage"].get((*values, b), 0) for b in tallies.BUCKETS)
            times.add_metric(values, list(zip(tallies.BUCKETS, counts, strict=True)), seconds)
        return times


def _age(pool: Pool) -> float:
    return (now() - pool.oldest_queued_at).total_seconds() if pool.oldest_queued_at else 0
