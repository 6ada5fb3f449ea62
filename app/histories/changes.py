"""Which jobs make up a history, and which of them broke it or recovered."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from sqlalchemy import Select, func, select
from sqlalchemy.orm import Session

from app.storage.database import upsert
from app.storage.tables import Fact, Job, Label

Kind = Literal["broke", "recovered"]
LOCK = "last job compared"
_LOOKED_BACK = 50
"""How many earlier jobs are searched for one of the same target and precision."""
_DECIDED = ("succeeded", "failed")


@dataclass(frozen=True)
class History:
    project: str
    name: str | None = None
    label: tuple[str, str] | None = None

    @classmethod
    def all_of(cls, job: Job) -> list[History]:
        labels = job.spec.get("labels", {}).items()
        return [cls(job.project, job.name), *(cls(job.project, label=pair) for pair in labels)]

    def __str__(self) -> str:
        return "=".join(self.label) if self.label else self.name or ""

    @property
    def query(self) -> dict[str, str]:
        """The parameters that name it in an address."""
        return {"project": self.project, "label" if self.label else "name": str(self)}

    def newest_first(self, *columns: Any, before: str | None = None) -> Select[Any]:
        query, order = select(*columns).select_from(Job), Job.id
        if self.label:  # its index is in the order of the ids
            query, order = query.join(Label, Label.job_id == Job.id), Label.job_id
            query = query.where(Label.key == self.label[0], Label.value == self.label[1])
        else:
            query = query.where(Job.name == self.name)
        query = query.where(Job.project == self.project).order_by(order.desc())
        return query.where(order < before) if before else query


class Outcome(NamedTuple):
    id: str
    status: str
    target: str
    precision: str

    def is_like(self, other: Outcome) -> bool:
        return (self.target, self.precision) == (other.target, other.precision)


@dataclass(frozen=True)
class Change:
    kind: Kind
    job: str
    previous: str
    target: str
    precision: str


def outcomes(session: Session, history: History, most: int) -> list[Outcome]:
    """Gives those of the jobs that have succeeded or failed, newest first."""
    precision = func.coalesce(Job.spec["precision"].as_string(), "fp32")
    query = history.newest_first(Job.id, Job.status, Job.target, precision)
    return [*map(Outcome._make, session.execute(query.where(Job.status.in_(_DECIDED)).limit(most)))]


def among(newest_first: list[Outcome]) -> Iterator[Change]:
    for index, outcome in enumerate(newest_first, 1):
        if change := _change_at(outcome, newest_first[index : index + _LOOKED_BACK]):
            yield change


def made_by(session: Session, job: Job) -> Iterator[tuple[History, Change]]:
    """Gives what the end of this job changes in the present state of its histories.

    That state is the newest outcome. So a job that a later one has overtaken changes nothing, and
    the last change that a receiver was told of is always true.
    """
    if job.status not in _DECIDED:
        return
    upsert(session, Fact, name=LOCK, value=job.id)  # two jobs that end together see each other
    own = Outcome(job.id, job.status, job.target, job.precision)
    for history in History.all_of(job):
        others = outcomes(session, history, _LOOKED_BACK + 1)
        is_overtaken = any(other.id > own.id and other.is_like(own) for other in others)
        earlier = [other for other in others if other.id < own.id]
        if not is_overtaken and (change := _change_at(own, earlier)):
            yield history, change


def _change_at(outcome: Outcome, earlier: list[Outcome]) -> Change | None:
    """Compares like with like, so that a run whose int8 job fails each time breaks only once."""
    has_failed = outcome.status == "failed"
    previous = next(
        filter(outcome.is_like, earlier), earlier[0] if earlier and has_failed else None
    )
    if previous is None or previous.status == outcome.status:
        return None
    kind: Kind = "broke" if has_failed else "recovered"
    return Change(kind, outcome.id, previous.id, outcome.target, outcome.precision)
