"""Naming a job's dumps, in links and in menus."""

from __future__ import annotations

from dataclasses import dataclass

from sqlalchemy.orm import Session

from app.jobs import history
from app.storage.tables import Job
from modelkiln.contracts.report import STAGES, StageName

_ONNX = ("onnx.txt", "lowered.txt", "fused.txt")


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
    return sorted(found, key=_order)


def step_at(dump: DumpName, dumps: list[DumpName]) -> tuple[DumpName, DumpName] | None:
    """Gives the same graph one step earlier and this dump, or else this dump and the next step."""
    alike = [other for other in dumps if _kind(other) == _kind(dump)]
    start = max(alike.index(dump) - 1, 0)
    return (alike[start], alike[start + 1]) if len(alike) > 1 else None


def last_step(dumps: list[DumpName]) -> tuple[DumpName, DumpName] | None:
    graphs = [dump for dump in dumps if _kind(dump) == _ONNX[0]]
    return step_at(graphs[-1], dumps) if graphs else None


def _kind(dump: DumpName) -> str:
    """Is equal for the dumps that show one graph in one notation. A target has its own."""
    is_onnx = dump.name in _ONNX and dump.stage not in ("build", "validate")
    return _ONNX[0] if is_onnx else f"{dump.stage} {dump.name}"


def _order(dump: DumpName) -> tuple[int, int, int]:
    within = _ONNX.index(dump.name) if dump.name in _ONNX else len(_ONNX)
    return dump.round, STAGES.index(dump.stage), within
