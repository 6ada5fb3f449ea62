"""`modelkiln keys`. It works on the database itself, so it needs no key and no running API."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from datetime import datetime, timedelta

from pydantic import BaseModel, ValidationError

from app.cli.errors import WrongCall
from app.cli.existing_service import existing_service
from app.keys import service
from app.keys.callers import Caller
from app.keys.schemas import AuditFilter, KeyList, NewKey
from app.storage.backend import Backend
from app.storage.clock import now
from app.storage.tables import DEFAULT_PROJECT
from app.web.problems import ApiError
from modelkiln.contracts.parsing import field_errors

_CALLER = Caller(DEFAULT_PROJECT, "", "admin", "command line", is_operator=True)
_MOST_DAYS = 36_500


def run(options: Namespace) -> int:
    with existing_service(options) as backend:
        try:
            result, text = _act(backend, options)
        except ValidationError as error:
            fault = field_errors(error.errors())[0]
            raise WrongCall(f"--{fault.field}: {fault.message}") from None
        except ApiError as error:
            raise WrongCall(error.detail) from None
    print(result.model_dump_json(indent=2) if options.json else text)
    return 0


def _act(backend: Backend, options: Namespace) -> tuple[BaseModel, str]:
    if options.action == "create":
        if options.days is not None and not 0 < options.days <= _MOST_DAYS:
            raise WrongCall(f"--days: must be above 0, and at most {_MOST_DAYS:,}")
        until = now() + timedelta(days=options.days) if options.days else None
        wanted = NewKey(
            project=options.project, role=options.role, name=options.name, expires_at=until
        )
        issued = service.create(backend, _CALLER, wanted)
        return issued, issued.key
    if options.action == "revoke":
        service.revoke(backend, _CALLER, options.id)
        key = next(key for key in service.keys(backend, _CALLER) if key.id == options.id)
        return key, f"Revoked the {key.role} key {key.id} of the project {key.project}."
    if options.action == "list":
        keys = KeyList(items=service.keys(backend, _CALLER, options.project))
        return keys, _table(keys.items, "id project role expires_at revoked_at used_at name")
    filters = AuditFilter(project=options.project, limit=options.limit)
    page = service.audit_page(backend, _CALLER, filters)
    return page, _table(page.items, "at project actor address action subject")


def _table(items: Sequence[BaseModel], fields: str) -> str:
    def cell(value: object) -> str:
        text = f"{value:%Y-%m-%d %H:%M}Z" if isinstance(value, datetime) else str(value or "-")
        return "".join(filter(str.isprintable, text))

    names = fields.split()
    rows = [names, *([cell(getattr(item, name)) for name in names] for item in items)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
