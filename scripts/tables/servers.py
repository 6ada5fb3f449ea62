"""The settings that name the three servers."""

from scripts.tables.settings import rows

PAGE = "production.md"


def tables() -> dict[str, list[list[str]]]:
    found = [[row.variable, row.description, row.default] for row in rows("server")]
    return {"servers": [["Setting", "Holds", "Unset"], *found]}
