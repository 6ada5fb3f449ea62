"""The counts that the manual claims. The long tests take them as their bounds."""

import re

from tests.running import ROOT


def claimed(row, column):
    """A cell of a table in docs/figures.md."""
    for table in re.findall(r"(?m)(?:^\|.*\n)+", (ROOT / "docs/figures.md").read_text()):
        headings, _, *rows = [line[1:-1].split("|") for line in table.splitlines()]
        for cells in rows:
            if cells[0].strip() == f"`{row}`":
                return int(cells[headings.index(f" {column} ")])
    raise KeyError(row)


def claimed_by_census(page):
    """How many become an engine, and of how many, by the first sentence of a generated page."""
    text = (ROOT / f"docs/reference/{page}.md").read_text()
    return tuple(map(int, re.search(r"\*\*(\d+) of (\d+) ", text).groups()))
