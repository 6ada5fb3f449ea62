"""An upload as the API shows it."""

from __future__ import annotations

from datetime import datetime
from typing import Literal

from pydantic import Field

from app.storage import tables
from modelkiln.contracts.report import Inspection, ModelKind, Parameter


class Upload(Inspection):
    """A model's file, and what a worker found by inspecting it.

    If the file cannot be loaded, `failure` says why. For TorchScript, `archive` describes the
    file's format and the torch that wrote it.
    """

    id: str
    status: Literal["queued", "running", "succeeded", "failed"] = Field(
        description="The status of the inspection."
    )
    filename: str
    bytes: int | None = Field(
        description="The file's size. It is null until a hook's download has finished."
    )
    sha256: str | None = Field(
        description="The file's hash. It is null until a hook's download has finished."
    )
    created_at: datetime
    kind: ModelKind | None = Field(None, description="What kind of model it is.")
    signature: list[Parameter] | None = Field(None, description="The model's arguments.")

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
