"""The pages that are the same for everyone: the codes, and the API."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response
from markdown_it import MarkdownIt
from markupsafe import Markup

from app.dashboard.highlighter import highlighted
from app.dashboard.replies import render
from app.reports.endpoints import get_code
from modelkiln.contracts import catalogue

router = APIRouter()


def _highlight(code: str, language: str, _: str) -> str:
    if language not in ("python", "json"):
        return ""
    # Markup would escape the tags that the renderer puts around it.
    return str(highlighted(code.removesuffix("\n"), "python"))


_markdown = MarkdownIt("commonmark", {"html": False, "highlight": _highlight}).enable("table")


@router.get("/codes")
def list_codes(request: Request) -> Response:
    return render(request, "codes.html", pages=catalogue.pages())


@router.get("/codes/{code}")
def show_code(request: Request, code: str) -> Response:
    page = get_code(code)
    return render(request, "code.html", page=page, body=Markup(_markdown.render(page.markdown)))


@router.get("/docs")
def show_api(request: Request) -> Response:
    return render(request, "docs.html", api=request.app.openapi())
