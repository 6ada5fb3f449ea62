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
MEANINGS = {
    400: "The body is incomplete or malformed.",
    401: "The key is missing, wrong, expired or revoked, or a delivery's signature is wrong.",
    403: "The key's role or project does not allow this, or the workers cannot confine its model.",
    404: "There is no such thing in the key's project.",
    409: "The request conflicts with the present state, as when a job has already ended.",
    410: "The store has lost the artifact.",
    413: "A file, the body or the project's storage is past its limit. Nothing was kept.",
    415: "The body is not a form.",
    416: "The range is malformed or outside the file. The Content-Range header gives its size.",
    422: "A field is wrong. The reply names each field at fault.",
    429: "There are too many requests, wrong keys or queued jobs. Retry-After says when to retry.",
    503: "The database, the store or the disk is down or full. Retry-After says when to retry.",
}
"""What each error status means, for the OpenAPI document."""


class Problem(BaseModel):
    """The body of every error reply, as RFC 9457 defines it.

    A model that cannot be converted is not an error of the request. It is a failed job.
    """

    type: str = "about:blank"
    title: str = Field(description="The name of the HTTP status.")
    status: int
    detail: str = Field(description="What is wrong, in a sentence.")
    errors: list[FieldError] | None = Field(
        None,
        description="With a 422, up to 20 fields at fault, each named as in `inputs[0].max_shape`.",
    )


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
    detail = "The service's disk is full. Delete jobs or uploads, or ask its operator for space."
    return ApiError(503, detail, headers={"Retry-After": "60"})


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {s: {"description": MEANINGS[s], "content": content} for s in statuses}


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
