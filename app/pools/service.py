"""Which workers there are, and what waits for them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from datetime import timedelta

from sqlalchemy import delete, exists, func, select
from sqlalchemy.orm import Session, aliased

from app.pools import schemas
from app.pools.offer import LISTED_FOR, UNCONFINED, Offer
from app.storage.clock import now
from app.storage.tables import Job, Upload, Worker

_SHOWN = ("id", "pool", "host", "version", "slots", "started_at", "seen_at", "operator_only")
_TROUBLE_SHOWN_FOR = timedelta(minutes=2)
_POOL_KNOWN_FOR = timedelta(days=90)


def why_waiting(session: Session, jobs: Iterable[Job]) -> dict[str, str]:
    """A sentence for each of the jobs that is queued, by its id."""
    if not (queued := [job for job in jobs if job.status == "queued"]):
        return {}
    offer = Offer(session)
    by_end = sorted(offer.workers, key=lambda worker: worker.live_until)
    live_until = {worker.pool: worker.live_until for worker in by_end}
    troubles, takes_all = dict[str, str](), set[str]()
    for worker in by_end:
        if trouble := _trouble_of(worker):
            troubles[worker.pool] = f"The worker on {worker.host} takes no work for now. {trouble}"
        elif not worker.operator_only and worker.live_until > now():
            takes_all.add(worker.pool)
    theirs = Upload.id.in_({job.upload_id for job in queued})
    no_file = set(session.scalars(select(Upload.id).where(theirs, Upload.sha256.is_(None))))
    keys = Job.result_key.in_({job.result_key for job in queued} - {None})
    running = dict(
        session.execute(select(Job.result_key, Job.id).where(keys, Job.status == "running")).all()
    )

    def why(job: Job) -> str:
        until = live_until.get(job.pool)
        if job.target not in offer.live.get(job.pool, ()) and job.pool in troubles:
            return troubles[job.pool]
        if until is None or until <= now():
            since = f" since {until:%Y-%m-%d %H:%M} UTC" if until else " yet"
            return (
                f"No worker of the pool '{job.pool}' has been live{since}. "
                f"Start one with: modelkiln worker --pool {job.pool}"
            )
        if job.target not in offer.live.get(job.pool, ()):
            return (
                f"No live worker of the pool '{job.pool}' has the target {job.target}. "
                f"{offer.cure(job.pool, job.target)}"
            )
        if not job.by_operator and job.pool not in takes_all:
            return UNCONFINED
        if job.delayed_by:
            return job.delayed_by
        if job.upload_id in no_file:
            return "Its model has not been downloaded yet."
        if twin := running.get(job.result_key):
            return f"The job {twin} is the same and is running, so this one waits for its result."
        return f"It waits for its turn on a worker of the pool '{job.pool}'."

    return {job.id: why(job) for job in queued}


def _trouble_of(worker: Worker) -> str | None:
    """Its trouble, unless it has been silent for so long that it was probably killed."""
    return worker.trouble if worker.seen_at > now() - _TROUBLE_SHOWN_FOR else None


def fleet(session: Session) -> schemas.Fleet:
    running = session.execute(select(Job.pool, Job.worker).filter_by(status="running")).all()
    by_pool, by_worker = (Counter(row[column] for row in running) for column in (0, 1))
    queues = select(Job.pool, func.count(), func.min(Job.created_at)).filter_by(status="queued")
    queued = {pool: (n, oldest) for pool, n, oldest in session.execute(queues.group_by(Job.pool))}
    offer = Offer(session)
    workers = [
        schemas.Worker.model_validate(
            row.machine
            | {name: getattr(row, name) for name in _SHOWN}
            | {"live": row.live_until > now(), "running": by_worker[row.id]}
            | {"trouble": _trouble_of(row)}
        )
        for row in offer.workers
    ]

    def pool(name: str) -> schemas.Pool:
        live = [worker for worker in workers if worker.pool == name and worker.live]
        kinds = {(w.gpu, w.runtime, w.tensorrt, w.architecture) for w in live}
        count, oldest = queued.get(name, (0, None))
        return schemas.Pool(
            name=name,
            workers=len(live),
            targets=sorted({target for worker in live for target in worker.targets}),
            slots=sum(worker.slots for worker in live),
            running=by_pool[name],
            queued=count,
            oldest_queued_at=oldest,
            mixed=len(kinds) > 1,
        )

    return schemas.Fleet(items=workers, pools=list(map(pool, sorted({*offer.pools, *queued}))))


def forget_old_workers(session: Session) -> None:
    """A pool's last worker stays for longer, so that a machine may be off for a while."""
    other = aliased(Worker)
    outlived = exists().where(other.pool == Worker.pool, other.live_until > Worker.live_until)
    session.execute(delete(Worker).where(outlived, Worker.live_until < now() - LISTED_FOR))
    session.execute(delete(Worker).where(Worker.live_until < now() - _POOL_KNOWN_FOR))
