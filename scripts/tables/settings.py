"""The settings, from their fields. `limits` and `servers` put theirs on other pages."""

from typing import NamedTuple

from pydantic import ByteSize
from pydantic.fields import FieldInfo

from app.settings import Settings

PAGE = "running.md"
_SERVERS = ("database_url", "broker_url", "storage_url")


class Row(NamedTuple):
    variable: str
    default: str
    description: str
    past: str


def tables() -> dict[str, list[list[str]]]:
    return {"settings": [["Variable", "Default", "Sets"], *([*row[:3]] for row in rows("other"))]}


def rows(kind: str) -> list[Row]:
    """Those of the kind `limit`, `server` or `other`."""
    found: dict[str, list[Row]] = {"limit": [], "server": [], "other": []}
    for name, field in Settings.model_fields.items():
        assert field.description, f"{name} has no docstring"
        text, _, past = " ".join(field.description.split()).partition(" Past it: ")
        text, _, unset = text.partition(" Unset: ")
        row = Row(f"`MODELKILN_{name.upper()}`", unset[:-1] or _default(field), text, past[:-1])
        found["limit" if row.past else "server" if name in _SERVERS else "other"].append(row)
    return found[kind]


def _default(field: FieldInfo) -> str:
    value = field.default
    if field.annotation is ByteSize:
        return ByteSize(value).human_readable(separator=" ").replace(".0 ", " ")
    if isinstance(value, int):
        return f"{value:,}" if value >= 10_000 else f"{value:d}"
    return f"`{value}`" if value else "none"
