"""Which workers there are, and what waits for them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from datetime import timedelta

from sqlalchemy import delete, exists, func, select
from sqlalchemy.orm import Session, aliased

from app.keys.callers import Caller
from app.pools import offer as targets, schemas
from app.storage.clock import now
from app.storage.tables import DEFAULT_POOL, Job, Upload, Worker
from app.web.problems import ApiError, invalid
from modelkiln.contracts.parsing import FieldError
from modelkiln.contracts.spec import Spec

_SHOWN = ("id", "pool", "host", "version", "slots", "started_at", "seen_at", "operator_only")
_UNCONFINED = f"The workers cannot confine models. {targets.OPERATOR_ONLY}"
_TROUBLE_SHOWN_FOR = timedelta(minutes=2)
_POOL_KNOWN_FOR = timedelta(days=90)


def known(session: Session) -> list[str]:
    return sorted({DEFAULT_POOL, *session.scalars(select(Worker.pool).distinct())})


def objection(session: Session, pool: str | None) -> str | None:
    if pool is None or pool in (pools := known(session)):
        return None
    return (
        f"no worker has joined the pool '{pool}'; the pools are {', '.join(pools)}. "
        f"A new one begins with: modelkiln worker --pool {pool}"
    )


def fault_in(session: Session, spec: Spec, prefix: str = "") -> FieldError | None:
    """Why no worker would ever take a job of this spec."""
    if message := objection(session, spec.pool):
        return FieldError(field=f"{prefix}pool", message=message)
    if message := targets.Offer.now(session).objection(spec.pool or DEFAULT_POOL, spec.target):
        return FieldError(field=f"{prefix}target", message=message)
    return None


def require_served(session: Session, spec: Spec, prefix: str = "") -> None:
    if fault := fault_in(session, spec, prefix):
        raise invalid(fault.field, fault.message)


def require_trust(session: Session, caller: Caller | None, pool: str | None = None) -> None:
    """Refuses a key whose model no worker would run: of that pool, or else of any."""
    if caller is None or caller.is_operator:
        return
    offer = targets.Offer.now(session)
    pools = offer.live.keys() & {pool} if pool else offer.live.keys()
    if pools and not offer.open_to_all & ({pool} if pool else offer.lately.keys()):
        raise ApiError(403, _UNCONFINED)


def why_waiting(session: Session, jobs: Iterable[Job]) -> dict[str, str]:
    """A sentence for each of the jobs that is queued, by its id."""
    if not (queued := [job for job in jobs if job.status == "queued"]):
        return {}
    latest = select(Worker.pool, func.max(Worker.live_until)).group_by(Worker.pool)
    live_until = dict(session.execute(latest).all())
    offer = targets.Offer.now(session)
    workers = session.scalars(select(Worker).where(Worker.live_until > now() - _TROUBLE_SHOWN_FOR))
    troubles, takes_all = dict[str, str](), set[str]()
    for worker in workers:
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
                f"{targets.how_to_add(job.pool, job.target)}"
            )
        if not job.by_operator and job.pool not in takes_all:
            return _UNCONFINED
        if job.delayed_by:
            return job.delayed_by
        if job.upload_id in no_file:
            return "Its model has not been downloaded yet."
        if twin := running.get(job.result_key):
            return f"The job {twin} is the same and is running, so this one waits for its result."
        return f"It waits for its turn on a worker of the pool '{job.pool}'."

    return {job.id: why(job) for job in queued}


def _trouble_of(worker: Worker) -> str | None:
    """Not of one that has since been killed."""
    return worker.trouble if worker.seen_at > now() - _TROUBLE_SHOWN_FOR else None


def fleet(session: Session) -> schemas.Fleet:
    running = session.execute(select(Job.pool, Job.worker).filter_by(status="running")).all()
    by_pool, by_worker = (Counter(row[column] for row in running) for column in (0, 1))
    queues = select(Job.pool, func.count(), func.min(Job.created_at)).filter_by(status="queued")
    queued = {pool: (n, oldest) for pool, n, oldest in session.execute(queues.group_by(Job.pool))}
    workers = [
        schemas.Worker.model_validate(
            row.machine
            | {name: getattr(row, name) for name in _SHOWN}
            | {"live": row.live_until > now(), "running": by_worker[row.id]}
            | {"trouble": _trouble_of(row)}
        )
        for row in session.scalars(select(Worker).order_by(Worker.pool, Worker.id.desc()))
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

    return schemas.Fleet(items=workers, pools=list(map(pool, sorted({*known(session), *queued}))))


def forget_old_workers(session: Session) -> None:
    """A pool's last worker stays for longer, so that a machine may be off for a while."""
    other = aliased(Worker)
    outlived = exists().where(other.pool == Worker.pool, other.live_until > Worker.live_until)
    session.execute(delete(Worker).where(outlived, Worker.live_until < now() - targets.LISTED_FOR))
    session.execute(delete(Worker).where(Worker.live_until < now() - _POOL_KNOWN_FOR))
