"""Templates into replies."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

from fastapi import Request
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from app.dashboard import formats, plot, prose
from app.jobs.schemas import UNFINISHED
from app.web.paging import Paged
from modelkiln.contracts import catalogue
from modelkiln.render import diagnostics, domain


def link(path: str, query: Mapping[str, object] | None = None, **more: object) -> str:
    """The path with those parameters that have a value."""
    given = {name: value for name, value in {**(query or {}), **more}.items() if value}
    return f"{path}?{urlencode(given, doseq=True)}" if given else path


def page_links(path: str, wanted: Paged, cursor: str | None) -> dict[str, Any]:
    """The links from one page of a list to its first and its next, which keep its filters."""
    filters = wanted.model_dump(exclude={"cursor"}, exclude_defaults=True)
    return {
        "filtered": bool(filters),
        "newest": wanted.cursor and link(path, filters),
        "older": cursor and link(path, filters, cursor=cursor),
    }


_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    auto_reload=False,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals |= {
    "link": link,
    "plot_of": plot.plot,
    "chart_of": plot.chart,
    "of_axes": domain.of_axes,
    "of_values": domain.of_values,
    "latency_of": diagnostics.latency,
    "KNOWN_CODES": catalogue.KINDS,
    "UNFINISHED": UNFINISHED,
}
_templates.filters |= {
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


def render(request: Request, template: str, status: int = 200, **context: object) -> HTMLResponse:
    viewer = getattr(request.state, "viewer", None)
    may = viewer.caller.may if viewer else lambda _: False
    page = _templates.get_template(template).render(
        context, viewer=viewer, may=may, path=request.url.path
    )
    # A model's own text can hold half a surrogate pair.
    return HTMLResponse(page.encode(errors="replace"), status)


def go_to(location: str) -> RedirectResponse:
    return RedirectResponse(location, 303)
