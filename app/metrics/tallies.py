"""The metrics' counters. They are kept in the database, so every API process gives the same.

A job's end adds a row and changes none, so jobs never wait for each other over a counter.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from app.storage.tables import Job, Tally
from modelkiln.contracts.report import Report

BUCKETS = ("0.1", "0.3", "1", "3", "10", "30", "100", "300", "1000", "3000", "+Inf")


def count(session: Session, job: Job, report: Report) -> None:
    """Each key is a counter's name and labels, between spaces."""
    amounts: dict[str, float] = {f"ended {job.pool} {job.status} {job.failure_code or ''}": 1}
    if job.losses:
        amounts[f"lost {job.pool}"] = job.losses
    for stage in [] if report.cached_from else report.stages:
        if stage.status != "skipped":
            bucket = next(bound for bound in BUCKETS if stage.seconds <= float(bound))
            amounts[f"stage {job.pool} {stage.name} {bucket}"] = 1
            amounts[f"seconds {job.pool} {stage.name}"] = stage.seconds
    session.add(Tally(amounts=amounts))


def totals(session: Session) -> dict[str, dict[tuple[str, ...], float]]:
    found: dict[str, dict[tuple[str, ...], float]] = defaultdict(dict)
    for key, amount in _sum(session.scalars(select(Tally.amounts))).items():
        name, *labels = key.split(" ")
        found[name][tuple(labels)] = amount
    return found


def fold(session: Session) -> None:
    """Replaces the rows with their sum."""
    free = select(Tally.id).with_for_update(skip_locked=True)
    removal = delete(Tally).where(Tally.id.in_(free)).returning(Tally.amounts)
    if total := _sum(session.scalars(removal)):
        session.add(Tally(amounts=total))


def _sum(rows: Iterable[Mapping[str, float]]) -> dict[str, float]:
    total: dict[str, float] = defaultdict(float)
    for amounts in rows:
        for key, amount in amounts.items():
            total[key] += amount
    return dict(total)
