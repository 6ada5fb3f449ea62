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
    """Make a key. The operator's key also creates the project, if it is new."""
    response.headers["Cache-Control"] = "no-store"
    return service.create(backend, caller, wanted)


@router.get("/keys")
def list_keys(
    backend: TheBackend, caller: TheCaller, project: ProjectName | None = None
) -> KeyList:
    """Keys without their secrets, newest first."""
    return KeyList(items=service.keys(backend, caller, project))


@router.delete("/keys/{id}", status_code=204, responses=documented(404))
def revoke_key(id: str, backend: TheBackend, caller: TheCaller) -> None:
    """End a key, with its dashboard sign-ins and its open streams."""
    service.revoke(backend, caller, id)


@router.get("/audit")
def list_audit_entries(
    wanted: Annotated[AuditFilter, Query()], backend: TheBackend, caller: TheCaller
) -> AuditPage:
    """Who changed what, newest first."""
    return service.audit_page(backend, caller, wanted)
