"""The page of settings, from the fields of `Settings` and their docstrings."""

from pydantic import ByteSize
from pydantic.fields import FieldInfo

from app.settings import JobLimits, Settings
from scripts.tables.markdown import table

PAGE = "reference/settings.md"
_SERVERS = ("database_url", "broker_url", "storage_url")
_HEADINGS = ("Variable", "Default", "Meaning")


def text() -> str:
    servers, limits, others = [], [], []
    for name, field in Settings.model_fields.items():
        assert field.description, f"{name} has no docstring"
        meaning, _, past = " ".join(field.description.split()).partition(" Past the limit: ")
        meaning, _, default = meaning.partition(" Default: ")
        variable = f"`MODELKILN_{name.upper()}`{' †' if name in JobLimits.model_fields else ''}"
        row = [variable, default.removesuffix(".") or _default(field), meaning]
        if past:
            limits.append([*row, past])
        elif name in _SERVERS:
            servers.append(row)
        else:
            others.append(row)
    return f"""# Settings

The service reads these environment variables, and a command's flag takes precedence over them.
Those marked † also apply to the commands that convert or check a model without the service.

## Servers

In a URL's password or secret, write `@`, `/`, `?` and `#` as `%40`, `%2F`, `%3F` and `%23`.

{table(_HEADINGS, servers)}

## Limits

Sizes take units, as in `500MB` or `2GiB`.

{table([*_HEADINGS, "Past the limit"], limits)}

## Other settings

{table(_HEADINGS, others)}
"""


def _default(field: FieldInfo) -> str:
    value = field.default
    if field.annotation is ByteSize:
        return ByteSize(value).human_readable(separator=" ").replace(".0 ", " ")
    if isinstance(value, int):
        return f"{value:,}" if value >= 10_000 else f"{value:d}"
    return f"`{value}`" if value else "none"
