"""One page for each code, with an example that provokes it and one that fixes it."""

from __future__ import annotations

import difflib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Literal

from modelkiln.contracts.codes import Caution, Code

Kind = Literal["failure", "warning"]

KINDS: dict[str, Kind] = {
    **{code.value: "failure" for code in Code},
    **{code.value: "warning" for code in Caution},
}


@dataclass(frozen=True)
class Page:
    code: str
    kind: Kind
    summary: str
    markdown: str


class UnknownCode(LookupError):
    def __init__(self, code: str) -> None:
        containing = [known for known in KINDS if code and code in known]
        nearest = containing or difflib.get_close_matches(code, KINDS, n=1, cutoff=0)
        super().__init__(f"There is no code {code!r}. Did you mean {' or '.join(nearest[:3])}?")


def page(code: str) -> Page:
    """Takes a code as people type it, too: VALUE_MISMATCH."""
    usual = code.strip().lower().replace("_", "-")
    if usual not in KINDS:
        raise UnknownCode(usual)
    return _read(usual)


def pages() -> list[Page]:
    """The failures, then the warnings, each in the order in which a job can meet them."""
    return [_read(code) for code in KINDS]


@cache
def _read(code: str) -> Page:
    markdown = files(__name__).joinpath(f"{code}.md").read_text(encoding="utf-8")
    _title, summary, _rest = markdown.split("\n\n", 2)
    return Page(code, KINDS[code], " ".join(summary.split()), markdown)
