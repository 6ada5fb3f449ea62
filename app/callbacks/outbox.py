"""Notes who must hear of a job's end, in the transaction that ends it."""

from __future__ import annotations

from functools import cache
from typing import Any
from urllib.parse import urlencode

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from app.histories import changes
from app.outgoing import urls
from app.senders.events import outcome_url
from app.storage.tables import Callback, Job, Subscription
from modelkiln.contracts.report import Report


def record(session: Session, job: Job, report: Report) -> None:
    event = cache(lambda: _event(session, job, report))

    def add(url: str, **more: str | None) -> None:
        where = {"project": job.project, "url": url, "lane": urls.origin(urls.parse(url))}
        session.add(Callback(job_id=job.id, event=event(), **where, **more))

    if job.callback:
        add(job.callback["url"], secret=job.callback["secret"])
    its_own = select(Subscription).filter_by(project=job.project)
    # The lock keeps each from being deleted before its callback is committed.
    for subscription in session.scalars(its_own.with_for_update(read=True, key_share=True)).all():
        if subscription.active and job.status in subscription.statuses:
            add(subscription.url, subscription_id=subscription.id)
    if url := outcome_url(session, job.delivery_id):
        # An earlier job's outcome that is still on its way must not land on top of this one.
        stale = update(Callback).filter_by(delivery_id=job.delivery_id)
        stale = stale.where(Callback.due_at.is_not(None))
        session.execute(stale.values(status="cancelled", due_at=None))
        add(url, delivery_id=job.delivery_id)


def _event(session: Session, job: Job, report: Report) -> dict[str, Any]:
    told = {"failure", "artifacts", "engine"}
    data: dict[str, Any] = {"id": job.id, "project": job.project, "status": job.status}
    data |= {"name": job.name, "labels": job.spec.get("labels", {})}
    data |= report.model_dump(mode="json", include=told)
    data["changes"] = [
        {"kind": change.kind, "previous": change.previous, "history": history.query}
        for history, change in changes.made_by(session, job)
    ]
    ended = job.ended_at and job.ended_at.isoformat()
    return {"type": f"job.{job.status}", "timestamp": ended, "data": data}


def with_links(event: dict[str, Any], base: str) -> dict[str, Any]:
    """The event with its links, which are added late since the service's address can change."""
    data = event["data"]
    job = f"{base}/v1/jobs/{data['id']}"
    artifacts = [a | {"url": f"{job}/artifacts/{a['name']}"} for a in data["artifacts"]]
    links = {"url": job, "page": f"{base}/jobs/{data['id']}", "artifacts": artifacts}
    links["changes"] = [
        change | {"page": f"{base}/history?{urlencode(change['history'])}"}
        for change in data.get("changes", ())
    ]
    return event | {"data": data | links}
