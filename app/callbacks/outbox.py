"""Notes who must hear of a job's end, in the transaction that ends it."""

from __future__ import annotations

from typing import Any

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from app.outgoing import urls
from app.senders.events import outcome_url
from app.storage.tables import Callback, Job, Subscription
from modelkiln.contracts.report import Report


def record(session: Session, job: Job, report: Report) -> None:
    if job.callback:
        add(session, job, report, job.callback["url"], secret=job.callback["secret"])
    its_own = select(Subscription).filter_by(project=job.project)
    # The lock keeps each from being deleted before its callback is committed.
    for subscription in session.scalars(its_own.with_for_update(read=True, key_share=True)):
        if subscription.active and job.status in subscription.statuses:
            add(session, job, report, subscription.url, subscription_id=subscription.id)
    if url := outcome_url(session, job.delivery_id):
        # An earlier job's outcome that is still on its way must not land on top of this one.
        stale = update(Callback).filter_by(delivery_id=job.delivery_id)
        stale = stale.where(Callback.due_at.is_not(None))
        session.execute(stale.values(status="cancelled", due_at=None))
        add(session, job, report, url, delivery_id=job.delivery_id)


def add(session: Session, job: Job, report: Report, url: str, **more: str | None) -> None:
    lane, event = urls.origin(urls.parse(url)), _event(job, report)
    session.add(
        Callback(project=job.project, job_id=job.id, url=url, lane=lane, event=event, **more)
    )


def _event(job: Job, report: Report) -> dict[str, Any]:
    told = {"failure", "artifacts", "engine"}
    data = {"id": job.id, "status": job.status, "name": job.name}
    data |= {"labels": job.spec.get("labels", {})} | report.model_dump(mode="json", include=told)
    ended = job.ended_at and job.ended_at.isoformat()
    return {"type": f"job.{job.status}", "timestamp": ended, "data": data}


def with_links(event: dict[str, Any], base: str) -> dict[str, Any]:
    """The event with its links, which are added late since the service's address can change."""
    data = event["data"]
    job = f"{base}/v1/jobs/{data['id']}"
    artifacts = [a | {"url": f"{job}/artifacts/{a['name']}"} for a in data["artifacts"]]
    links = {"url": job, "page": f"{base}/jobs/{data['id']}", "artifacts": artifacts}
    return event | {"data": data | links}
