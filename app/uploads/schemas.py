"""An upload as the API shows it."""

from __future__ import annotations

from datetime import datetime
from typing import Literal

from app.storage import tables
from modelkiln.contracts.report import Inspection, ModelKind, Parameter


class Upload(Inspection):
    """A model file, and what a worker found it to be."""

    id: str
    status: Literal["queued", "running", "succeeded", "failed"]
    filename: str
    bytes: int | None
    sha256: str | None
    created_at: datetime
    kind: ModelKind | None = None
    signature: list[Parameter] | None = None

    @classmethod
    def of(cls, row: tables.Upload) -> Upload:
        found = row.inspection or {}
        model = found.get("model") or {}
        return cls.model_validate(
            {
                **found,
                "id": row.id,
                "status": row.status,
                "filename": row.filename,
                "bytes": row.size,
                "sha256": row.sha256,
                "created_at": row.created_at,
                "kind": model.get("kind"),
                "signature": model.get("signature"),
            }
        )
