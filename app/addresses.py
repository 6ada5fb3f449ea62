"""The URLs of the three servers. No message here quotes one, since it may hold a password."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

_ESCAPE = "percent-encode the signs in a password, such as @ / ? # as %40 %2F %3F %23"
BUCKET_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{1,61}[a-z0-9]")


@dataclass(frozen=True)
class Bucket:
    name: str
    prefix: str
    """Empty, or ends in a slash."""
    endpoint: str | None
    region: str | None
    key_id: str | None
    secret: str | None = field(repr=False)


def database(text: str) -> URL:
    form = "postgresql://USER:PASSWORD@HOST:5432/DATABASE"
    if text.startswith("sqlite:////"):
        return URL.create("sqlite", database=text.removeprefix("sqlite:///"))
    _split(text, form, "postgresql", "postgres", "postgresql+psycopg")
    try:
        url = make_url(text).set(drivername="postgresql+psycopg")
    except (ArgumentError, ValueError):
        raise _malformed(form) from None
    if "@" in (url.host or ""):
        raise _malformed(form)
    if not str(url.query.get("port", 0)).isdecimal():
        raise ValueError(f"must look like {form}")
    return url


def broker(text: str) -> str:
    form = "redis://:PASSWORD@HOST:6379/0"
    parts = _split(text, form, "redis", "rediss")
    if not (parts.hostname and re.fullmatch(r"/?\d*", parts.path)):
        raise _malformed(form)
    return text


def storage(text: str) -> Bucket | Path:
    form = "s3://BUCKET/PREFIX?endpoint=https://HOST"
    if text.startswith("file:///"):
        return Path(unquote(text.removeprefix("file://")))
    parts = _split(text, form, "s3")
    options = dict(parse_qsl(parts.query))
    if parts.port or not BUCKET_NAME.fullmatch(parts.hostname or ""):
        raise ValueError(f"must name a bucket, and the server apart from it: {form}")
    if options.keys() - {"endpoint", "region"}:
        raise ValueError("takes only the options endpoint and region")
    endpoint = options.get("endpoint")
    if endpoint and ("@" in endpoint or not _split(endpoint, form, "http", "https").hostname):
        raise _malformed(form)
    if bool(parts.username) != bool(parts.password):
        raise ValueError("needs both parts of a key, or neither: s3://KEY_ID:SECRET@BUCKET")
    if not re.fullmatch(r"[!-~]*", unquote(parts.username or "")):
        raise ValueError("has a key id that is not plain ASCII")
    prefix = unquote(parts.path).strip("/")
    return Bucket(
        name=str(parts.hostname),
        prefix=prefix and f"{prefix}/",
        endpoint=endpoint,
        region=options.get("region"),
        key_id=parts.username and unquote(parts.username),
        secret=parts.password and unquote(parts.password),
    )


def shown(text: str) -> str:
    """Where a URL that has been accepted leads, without its user, password and options."""
    parts = urlsplit(text)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _split(text: str, form: str, *schemes: str) -> SplitResult:
    if text.partition("://")[0] not in schemes:
        raise ValueError(f"must look like {form}")
    try:
        parts = urlsplit(text)
        _ = parts.port
    except ValueError:
        raise _malformed(form) from None
    # A password with such a character in it ends early, and its rest would be shown as the path.
    if "@" in parts.path + parts.query or parts.fragment or re.search(r"\s|%00", text):
        raise _malformed(form)
    return parts


def _malformed(form: str) -> ValueError:
    return ValueError(f"must look like {form}; {_ESCAPE}")
