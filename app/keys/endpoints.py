"""/v1/keys and /v1/audit"""

from __future__ import annotations

from typing import Annotated

from fastapi import APIRouter, Query, Response

from app.keys import service
from app.keys.gate import TheCaller
from app.keys.schemas import AuditFilter, AuditPage, IssuedKey, KeyList, NewKey, ProjectName
from app.web.dependencies import TheBackend
from app.web.problems import documented

router = APIRouter(tags=["keys"])


@router.post("/keys", status_code=201)
def create_key(
    wanted: NewKey, response: Response, backend: TheBackend, caller: TheCaller
) -> IssuedKey:
    """Makes a key. The reply is the only place where the key itself is shown.

    Only the operator's key can name another project, which is created if it is new.
    """
    response.headers["Cache-Control"] = "no-store"
    return service.create(backend, caller, wanted)


@router.get("/keys")
def list_keys(
    backend: TheBackend,
    caller: TheCaller,
    project: Annotated[ProjectName | None, Query(description="Only keys of this project.")] = None,
) -> KeyList:
    """Lists keys without their secrets, newest first."""
    return KeyList(items=service.keys(backend, caller, project))


@router.delete("/keys/{id}", status_code=204, responses=documented(404))
def revoke_key(id: str, backend: TheBackend, caller: TheCaller) -> None:
    """Revokes a key, and ends its dashboard sign-ins and open event streams."""
    service.revoke(backend, caller, id)


@router.get("/audit")
def list_audit_entries(
    wanted: Annotated[AuditFilter, Query()], backend: TheBackend, caller: TheCaller
) -> AuditPage:
    """Lists the audit log, newest first.

    It records each sign-in and each change for 400 days. It does not record reads.
    """
    return service.audit_page(backend, caller, wanted)
