"""Earlier jobs of a project, as answers to the same job and as recipes for a new checkpoint.

Two jobs are the same if they share the project, pool, model, samples and spec, and their workers
have the same machine and software. A failure is reused only if it follows from the model and the
spec. A crash, a limit, or anything on the GPU may not happen again, so such a job is run again.

The cache has no storage of its own. A result lasts for as long as a job that has it does.
"""

from __future__ import annotations

from collections import deque
from contextlib import suppress

from sqlalchemy import ColumnElement, exists, select
from sqlalchemy.orm import Session, aliased

from app.storage.backend import Backend
from app.storage.stores import Missing
from app.storage.tables import Job
from modelkiln.contracts import identity
from modelkiln.contracts.codes import Code
from modelkiln.contracts.recipe import Recipe
from modelkiln.contracts.report import Report
from modelkiln.contracts.spec import StoredSpec

_RECENT_RECIPES = 20
# A set, since an earlier release's report may have a code that is gone.
_CACHEABLE = {code for code in Code if code.cacheable}
_TWIN = aliased(Job)
WAITS_FOR_ITS_TWIN: ColumnElement[bool] = exists().where(
    _TWIN.result_key == Job.result_key, _TWIN.status == "running"
)


def label(job: Job, model: str, worker: str) -> None:
    """Gives the job its keys, within its project. `worker` is a digest of machine and software."""
    try:
        spec = identity.of_spec(StoredSpec.model_validate(job.spec))
    except ValueError:  # a newer release's, which must not hold up the queue
        spec = job.id
    job.recipe_key = identity.digest(job.project, job.pool, worker, spec)
    job.result_key = identity.digest(job.recipe_key, model, job.samples)


def is_wanted(job: Job) -> bool:
    return bool(job.spec.get("cache", True))


def has_running_twin(session: Session, job: Job) -> bool:
    twin = select(Job.id).filter_by(result_key=job.result_key, status="running")
    return is_wanted(job) and session.scalar(twin.limit(1)) is not None


def earlier_result(backend: Backend, job: Job) -> Job | None:
    """The same job's latest result, if it lasts and each of its files is whole."""
    if not (is_wanted(job) and job.result_key):
        return None
    ended = select(Job).where(
        Job.result_key == job.result_key, Job.status.in_(("succeeded", "failed"))
    )
    with backend.database.reading() as session:
        earlier = session.scalar(ended.order_by(Job.ended_at.desc()).limit(1))
    if earlier is None:
        return None
    report = Report.model_validate(earlier.report)
    if (failure := report.failure) and (
        failure.code not in _CACHEABLE or failure.stage == "validate"
    ):
        return None
    with suppress(Missing):
        for artifact in report.artifacts:
            deque(backend.blobs.read(artifact.sha256, artifact.bytes, None), maxlen=0)
        return earlier
    return None


def recipes_for(backend: Backend, job: Job) -> list[Recipe]:
    """Of recent jobs with this spec, the newest first. The converter sees which fits the model."""
    if not (is_wanted(job) and job.recipe_key):
        return []
    alike = select(Job.report["recipe"]).filter_by(recipe_key=job.recipe_key, status="succeeded")
    with backend.database.reading() as session:
        found = session.scalars(alike.order_by(Job.id.desc()).limit(_RECENT_RECIPES))
        return [Recipe.model_validate(recipe) for recipe in found if recipe]
