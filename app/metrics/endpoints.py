"""/metrics: the service's figures, in the text format of Prometheus."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate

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


@router.get(
    "/metrics",
    response_class=Response,
    responses={200: {"content": {"text/plain": {}}}} | problems.documented(503),
)
def get_metrics(backend: TheBackend) -> Response:
    """For Prometheus. Every API process gives the figures of the whole service."""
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
        for name, meaning, of in (
            ("queue_depth", "Jobs that are queued.", lambda pool: pool.queued),
            ("queue_age_seconds", "Since the oldest queued job was submitted.", _age),
            ("jobs_running", "Jobs that a worker has.", lambda pool: pool.running),
            ("workers", "Live workers.", lambda pool: pool.workers),
            ("slots", "Jobs that the live workers can run at once.", lambda pool: pool.slots),
        ):
            gauge = GaugeMetricFamily(f"modelkiln_{name}", meaning, labels=["pool"])
            for pool in self.pools:
                gauge.add_metric([pool.name], of(pool))
            yield gauge
        yield GaugeMetricFamily("modelkiln_callbacks_waiting", "Yet to arrive.", self.unsent)
        for name, meaning, tally, labels in (
            ("jobs", "Jobs that have ended.", "ended", ["pool", "status", "code"]),
            ("attempts_lost", "Attempts of those jobs whose worker died.", "lost", ["pool"]),
        ):
            counter = CounterMetricFamily(f"modelkiln_{name}", meaning, labels=labels)
            for values, amount in sorted(self.totals[tally].items()):
                counter.add_metric(values, amount)
            yield counter
        yield self._stage_times()

    def _stage_times(self) -> Metric:
        meaning, labels = "The time of each stage that ran.", ["pool", "stage"]
        times = HistogramMetricFamily("modelkiln_stage_seconds", meaning, labels=labels)
        for values, seconds in sorted(self.totals["seconds"].items()):
            counts = accumulate(self.totals["stage"].get((*values, b), 0) for b in tallies.BUCKETS)
            times.add_metric(values, list(zip(tallies.BUCKETS, counts, strict=True)), seconds)
        return times


def _age(pool: Pool) -> float:
    return (now() - pool.oldest_queued_at).total_seconds() if pool.oldest_queued_at else 0
