"""/v1/codes, and a report in its other forms."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response

from app.jobs.access import TheJob
from app.reports.schemas import CodePage, CodeSummary
from app.web.problems import ApiError, documented
from modelkiln.contracts import catalogue
from modelkiln.contracts.report import Report
from modelkiln.render import markdown, terminal
from modelkiln.render.schema import schema

router = APIRouter(tags=["reports"])

_TEXT = {"schema": {"type": "string"}}
_JSON = {"schema": {"$ref": "#/components/schemas/Report"}}
_FORMS = {"content": {"application/json": _JSON, "text/plain": _TEXT, "text/markdown": _TEXT}}
_FORMAT = "`text` is what the terminal shows, and `markdown` is for a bug tracker."
# A report quotes the model, so no browser may take it for a page.
_AS_DECLARED = {"X-Content-Type-Options": "nosniff"}


@router.get("/codes")
def list_codes() -> list[CodeSummary]:
    """Lists every failure code and warning code."""
    return [CodeSummary.model_validate(page) for page in catalogue.pages()]


@router.get("/codes/{code}", responses=documented(404))
def get_code(code: str) -> CodePage:
    """Returns a code with the page that `modelkiln explain` prints.

    The 404 for an unknown code names the nearest one.
    """
    try:
        return CodePage.model_validate(catalogue.page(code))
    except catalogue.UnknownCode as error:
        raise ApiError(404, str(error)) from None


@router.get("/schemas/report")
def get_report_schema() -> dict[str, Any]:
    """Returns the JSON Schema of a report."""
    return schema()


@router.get(
    "/jobs/{job_id}/report",
    response_class=Response,
    responses={200: _FORMS, **documented(404, 409)},
)
def get_report(
    job: TheJob,
    form: Annotated[
        Literal["json", "text", "markdown"], Query(alias="format", description=_FORMAT)
    ] = "json",
) -> Response:
    """Returns a job's report alone. A job that has not ended gets 409."""
    if job.report is None:
        raise ApiError(409, f"The job is {job.status}, and has a report only once it has ended.")
    report = Report.model_validate(job.report)
    if form == "text":
        return Response(terminal.render(report), headers=_AS_DECLARED, media_type="text/plain")
    if form == "markdown":
        return Response(markdown.render(report), headers=_AS_DECLARED, media_type="text/markdown")
    return Response(report.model_dump_json(), media_type="application/json")
