"""The job that a route's path names, if it is within the caller's reach."""

from __future__ import annotations

from typing import Annotated

from fastapi import Depends

from app.jobs import service
from app.keys.gate import TheCaller
from app.storage.tables import Job
from app.web.dependencies import TheBackend


def _job(job_id: str, backend: TheBackend, caller: TheCaller) -> Job:
    return service.get(backend, job_id, caller)


TheJob = Annotated[Job, Depends(_job)]
