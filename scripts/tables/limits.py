"""The settings that are limits."""

from scripts.tables.settings import rows

PAGE = "security.md"


def tables() -> dict[str, list[list[str]]]:
    found = [[row.description, row.default, row.variable, row.past] for row in rows("limit")]
    return {"limits": [["Limit", "Default", "Setting", "Past it"], *found]}
