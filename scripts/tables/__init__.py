"""Generates the manual's reference pages from the code. `make docs` writes them.

A module here that has a `PAGE`, a path under docs/, gives that page's whole Markdown as `text()`.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Sequence
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
MARK = "<!-- Generated"
"""Starts each page that is not written by hand."""


def pages(names: Sequence[str] = ()) -> dict[Path, str]:
    """The text of the named modules' pages, or of all, as it should be."""
    every = [found.name for found in pkgutil.iter_modules(__path__) if found.name != "__main__"]
    modules = [importlib.import_module(f"{__name__}.{name}") for name in names or every]
    return {
        DOCS / module.PAGE: f"{MARK} by `make docs`. Do not edit. -->\n\n{module.text().strip()}\n"
        for module in modules
        if hasattr(module, "PAGE")
    }
