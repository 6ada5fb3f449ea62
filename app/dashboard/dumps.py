"""Naming a job's dumps, in links and in menus."""

from __future__ import annotations

from dataclasses import dataclass

from sqlalchemy.orm import Session

from app.jobs import history
from app.storage.tables import Job
from modelkiln.contracts.report import STAGES, StageName


@dataclass(frozen=True)
class DumpName:
    job_id: str
    stage: StageName
    name: str
    round: int

    @property
    def key(self) -> str:
        return f"{self.job_id}/{self.stage}/{self.round}/{self.name}"

    @property
    def url(self) -> str:
        return f"/jobs/{self.job_id}/stages/{self.stage}/dumps/{self.name}?round={self.round}"

    def __str__(self) -> str:
        return f"{self.stage}: {self.name}" + (f" (round {self.round})" if self.round > 1 else "")


def dumps_of(session: Session, job: Job) -> list[DumpName]:
    """Of the latest attempt, in the order in which they were made."""
    found = [
        DumpName(job.id, stage, dump.name, dump.round)
        for stage in STAGES
        for dump in history.dumps_of(session, job, stage, job.attempt)
    ]
    return sorted(found, key=lambda dump: dump.round)


def predecessor(dump: DumpName, dumps: list[DumpName]) -> DumpName | None:
    """The same graph, one step earlier."""
    earlier = [other for other in dumps[: dumps.index(dump)] if other.name == dump.name]
    return earlier[-1] if earlier else None
