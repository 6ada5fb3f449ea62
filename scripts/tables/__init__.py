"""Generates the docs' tables from the code. `make docs` writes them.

Each module here has a `PAGE`, and `tables()`, which gives each table's rows by its name, the
headings first. On the page, a table stands between `<!-- table: NAME -->` and `<!-- end -->`.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Sequence
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def pages() -> dict[Path, str]:
    """The text of each page that has a generated table, as it should be."""
    texts: dict[Path, str] = {}
    for found in pkgutil.iter_modules(__path__):
        if found.name != "__main__":
            module = importlib.import_module(f"{__name__}.{found.name}")
            page = DOCS / module.PAGE
            for name, rows in module.tables().items():
                before, rest = (texts.get(page) or page.read_text()).split(start := _start(name))
                texts[page] = before + start + _markdown(rows) + rest[rest.index("<!-- end -->") :]
    return texts


def _start(name: str) -> str:
    return f"<!-- table: {name} -->\n"


def _markdown(rows: Sequence[Sequence[str]]) -> str:
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines) + "\n"
