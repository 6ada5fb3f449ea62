"""A job's six stages as they stand, whether it runs or has ended."""

from __future__ import annotations

import json
from collections import deque
from dataclasses import dataclass, field

from sqlalchemy.orm import Session

from app.dashboard import listing
from app.jobs import history
from app.storage.tables import Job
from modelkiln.contracts.report import STAGES, Report, StageName

TAIL_LINES = 200


@dataclass
class Step:
    name: StageName
    status: str = "waiting"
    reason: str | None = None
    seconds: float = 0
    lines: int = 0
    tail: deque[str] = field(default_factory=lambda: deque(maxlen=TAIL_LINES))


def steps(session: Session, job: Job, report: Report | None) -> list[Step]:
    found = {name: Step(name) for name in STAGES}
    # A job that is queued again has only the events of the attempt that was lost.
    for event in () if job.status == "queued" else history.events_so_far(session, job):
        data = json.loads(event.data)
        if event.type == "log":
            step, lines = found[data["stage"]], listing.split(data["text"])
            step.lines += len(lines)
            step.tail.extend(line[: listing.LONGEST_LINE] for line in lines[-TAIL_LINES:])
        elif event.type == "stage":
            step = found[data["stage"]]
            step.status, step.reason = data["status"], data.get("reason")
            step.seconds += data.get("seconds", 0)
    for stage in report.stages if report else ():
        step = found[stage.name]
        step.status, step.reason, step.seconds = stage.status, stage.reason, stage.seconds
    return list(found.values())
