"""Which jobs make up a history, and which of them broke it or recovered."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from sqlalchemy import Select, func, select
from sqlalchemy.orm import Session

from app.storage.tables import Job, Label

Kind = Literal["broke", "recovered"]
LOOKED_BACK = 50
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


@dataclass(frozen=True)
class Change:
    kind: Kind
    job: str
    previous: str
    target: str
    precision: str


def outcomes(
    session: Session, history: History, most: int, before: str | None = None
) -> list[Outcome]:
    """Gives those of the jobs that have succeeded or failed, newest first."""
    precision = func.coalesce(Job.spec["precision"].as_string(), "fp32")
    query = history.newest_first(Job.id, Job.status, Job.target, precision, before=before)
    return [*map(Outcome._make, session.execute(query.where(Job.status.in_(_DECIDED)).limit(most)))]


def change_at(outcome: Outcome, earlier: list[Outcome]) -> Change | None:
    """Compares like with like, so that a run whose int8 job fails each time breaks only once."""
    alike = (e for e in earlier if (e.target, e.precision) == (outcome.target, outcome.precision))
    previous = next(alike, earlier[0] if earlier else None)
    if previous is None or previous.status == outcome.status:
        return None
    kind: Kind = "broke" if outcome.status == "failed" else "recovered"
    return Change(kind, outcome.id, previous.id, outcome.target, outcome.precision)


def among(newest_first: list[Outcome]) -> Iterable[Change]:
    for index, outcome in enumerate(newest_first, 1):
        if change := change_at(outcome, newest_first[index : index + LOOKED_BACK]):
            yield change


def made_by(session: Session, job: Job) -> Iterator[tuple[History, Change]]:
    own = Outcome(job.id, job.status, job.target, job.spec.get("precision", "fp32"))
    for history in History.all_of(job) if job.status in _DECIDED else ():
        if change := change_at(own, outcomes(session, history, LOOKED_BACK, job.id)):
            yield history, change
