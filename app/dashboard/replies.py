"""Templates into replies."""

from __future__ import annotations

import hmac
from collections.abc import Mapping
from functools import cache
from typing import Any
from urllib.parse import quote, unquote, urlencode

from fastapi import Request, Response
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from app.dashboard import formats, plot, prose
from app.dashboard.access import Viewer, cookie_name, root_of, set_cookie
from app.dashboard.forms import Form
from app.jobs.schemas import UNFINISHED
from app.web.paging import Paged
from app.web.prefix import own_path
from modelkiln.contracts import catalogue
from modelkiln.render import diagnostics, domain


def link(path: str, query: Mapping[str, object] | None = None, **more: object) -> str:
    """The path with those parameters that have a value."""
    given = {name: value for name, value in {**(query or {}), **more}.items() if value}
    return f"{path}?{urlencode(given, doseq=True)}" if given else path


def page_links(request: Request, wanted: Paged, cursor: str | None) -> dict[str, Any]:
    """The links from one page of a list to its first and its next, which keep its filters."""
    filters = wanted.model_dump(exclude={"cursor"}, exclude_defaults=True)
    path = root_of(request) + own_path(request.scope)
    return {
        "filtered": bool(filters),
        "newest": wanted.cursor and link(path, filters),
        "older": cursor and link(path, filters, cursor=cursor),
    }


@cache
def _templates(root: str) -> Environment:
    """In a template, an address starts with `root` or comes from `link`."""
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        auto_reload=False,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals |= {
        "root": root,
        "link": lambda path, /, *query, **more: root + link(path, *query, **more),
        "new_form": Form,
        "plot_of": plot.plot,
        "chart_of": plot.chart,
        "of_axes": domain.of_axes,
        "of_values": domain.of_values,
        "latency_of": diagnostics.latency,
        "KNOWN_CODES": catalogue.KINDS,
        "UNFINISHED": UNFINISHED,
    }
    templates.filters |= {
        "count": formats.count,
        "duration": formats.duration,
        "elapsed": formats.elapsed,
        "number": formats.number,
        "shape": formats.shape,
        "share": formats.share,
        "size": formats.size,
        "hint": prose.hint,
        "marked": prose.marked,
        "sentence": prose.sentence,
    }
    return templates


def render(request: Request, template: str, status: int = 200, **context: object) -> HTMLResponse:
    viewer = getattr(request.state, "viewer", None)
    may = viewer.caller.may if viewer else lambda _: False
    notice = _notice(request, viewer) if viewer else ""
    page = (
        _templates(root_of(request))
        .get_template(template)
        .render(context, viewer=viewer, may=may, path=own_path(request.scope), notice=notice)
    )
    # A model's own text can hold half a surrogate pair.
    response = HTMLResponse(page.encode(errors="replace"), status)
    if notice:
        set_cookie(request, response, "notice", None)
    return response


def is_scripted(request: Request) -> bool:
    """Whether a page's script sent it, which takes an error as a problem document."""
    return request.headers.get("accept") == "application/json"


def go_to(request: Request, page: str, notice: str = "") -> Response:
    """Leads to a page, which shows the notice once. A script goes there by itself."""
    status = 204 if is_scripted(request) else 303
    response = Response(None, status, {"Location": root_of(request) + page})
    if text := quote(notice.strip()):
        set_cookie(request, response, "notice", f"{request.state.viewer.signature(text)}.{text}")
    return response


def _notice(request: Request, viewer: Viewer) -> str:
    if "x-refresh" in request.headers:  # a live page in another tab
        return ""
    signature, _, text = request.cookies.get(cookie_name(request, "notice"), "").partition(".")
    is_ours = hmac.compare_digest(
        signature.encode(errors="replace"), viewer.signature(text).encode()
    )
    return unquote(text) if is_ours else ""
