"""Errors as RFC 9457 problem documents."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from app.storage.outages import OF_THE_DATABASE, OUTAGES, reason
from modelkiln.contracts.parsing import FieldError, SpecError, field_errors
from modelkiln.sandbox.disk import lacks_room

log = logging.getLogger(__name__)

MEDIA_TYPE = "application/problem+json"


class Problem(BaseModel):
    """An error, as RFC 9457 describes."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    errors: list[FieldError] | None = Field(None, description="On a 422: the fields at fault.")


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        detail: str,
        errors: Sequence[FieldError] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(detail)
        self.status, self.detail, self.errors, self.headers = status, detail, errors, headers


def invalid(field: str, message: str) -> ApiError:
    return ApiError(422, f"{field}: {message}", [FieldError(field=field, message=message)])


def unavailable(detail: str) -> ApiError:
    return ApiError(503, detail, headers={"Retry-After": "10"})


def disk_full() -> ApiError:
    detail = "The service's disk is full. Delete jobs or uploads, or ask its operator for room."
    return ApiError(503, detail, headers={"Retry-After": "60"})


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {s: {"description": HTTPStatus(s).phrase, "content": content} for s in statuses}


def install(
    app: FastAPI, as_page: Callable[[Request, ApiError], Awaitable[Response | None]]
) -> None:
    """`as_page` answers in place of the document where a person is the reader."""

    async def respond(request: Request, exception: Exception) -> Response:
        error = _as_api_error(exception)
        return await as_page(request, error) or _document(error)

    expected = (ApiError, SpecError, RequestValidationError, HTTPException, ClientDisconnect)
    for kind in (*expected, *OUTAGES, OSError, Exception):
        app.add_exception_handler(kind, respond)


def _document(error: ApiError) -> JSONResponse:
    problem = Problem(
        title=HTTPStatus(error.status).phrase,
        status=error.status,
        detail=error.detail,
        errors=None if error.errors is None else list(error.errors),
    )
    content = problem.model_dump(exclude_none=True)
    return JSONResponse(content, error.status, error.headers, MEDIA_TYPE)


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestValidationError):
        error = SpecError(field_errors([{**e, "loc": e["loc"][1:]} for e in error.errors()]))
    if isinstance(error, SpecError):
        return ApiError(422, str(error), error.errors)
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail, headers=error.headers)
    if isinstance(error, ClientDisconnect):
        return ApiError(400, "The request was cut short.")
    if isinstance(error, OUTAGES):
        server = "database" if isinstance(error, OF_THE_DATABASE) else "store"
        log.error("The %s failed a request: %s", server, reason(error))
        return unavailable(f"The {server} is down or full.")
    if lacks_room(error):
        log.error("A request found the disk full.")
        return disk_full()
    log.error("A request failed.", exc_info=error)
    return ApiError(500, "The service failed. Its log has the cause.")
