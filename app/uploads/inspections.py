"""The worker's side of an upload."""

from __future__ import annotations

from sqlalchemy import ColumnElement, select

from app.storage.backend import Backend
from app.storage.leases import Lease, requeue
from app.storage.tables import Upload
from modelkiln.contracts.refusal import Refusal
from modelkiln.contracts.report import Inspection


def claim(
    backend: Backend, upload_id: str, *fitting: ColumnElement[bool]
) -> tuple[Lease[Upload], Upload] | None:
    ready = select(Upload).filter_by(id=upload_id, status="queued")
    ready = ready.where(Upload.sha256.is_not(None), *fitting)
    with backend.database.writing() as session:
        if (upload := session.scalar(ready.with_for_update())) is None:
            return None
        return Lease.take(backend, upload), upload


def end(upload: Upload, inspection: Inspection) -> None:
    upload.status = "failed" if inspection.failure else "succeeded"
    upload.inspection, upload.lease_ends_at = inspection.model_dump(mode="json"), None


def give_up(upload: Upload, final: Refusal | None) -> None:
    """Ends an attempt that has no result: for good with `final`, else for another to be made."""
    if final:
        end(upload, Inspection(failure=final.at("inspect")))
    else:
        requeue(upload)
