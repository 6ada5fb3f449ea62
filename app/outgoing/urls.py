"""Reading a URL, and showing one without its secrets."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated
from urllib.parse import unquote

import httpx
from pydantic import AfterValidator, Field

_SHORTEST_SECRET = 6


def parse(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text)
        host = url.host
    except (httpx.InvalidURL, ValueError):
        raise ValueError("is not a valid URL") from None
    if url.scheme not in ("http", "https") or not host:
        raise ValueError("must start with https:// and name a host")
    if url.userinfo:
        raise ValueError("must not hold a user name or password")
    if not 0 < port_of(url) < 2**16:
        raise ValueError("has a port that does not exist")
    return url


def port_of(url: httpx.URL) -> int:
    return (443 if url.scheme == "https" else 80) if url.port is None else url.port


def origin(url: httpx.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def shown(text: str) -> str:
    """The query of a signed URL is a credential."""
    address, has_query, _ = text.partition("#")[0].partition("?")
    return address + ("?…" if has_query else "")


def without_secrets(text: str, url: str, secrets: Iterable[str]) -> str:
    """For a reply, which may quote the request."""
    query = parse(url).query.decode()
    values = [query, *(pair.partition("=")[2] for pair in query.split("&"))]
    known = {*secrets, *values, *map(unquote, values)}
    for secret in sorted(known, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "[hidden]")
    return text


def _checked(text: str) -> str:
    parse(text)
    return text


def _base(text: str) -> str:
    if "?" in text or "#" in text:
        raise ValueError("must not have a query or a fragment")
    return text.rstrip("/")


Url = Annotated[str, Field(max_length=8192), AfterValidator(_checked)]
BaseUrl = Annotated[Url, AfterValidator(_base)]
ShownUrl = Annotated[str, AfterValidator(shown), Field(description="The URL, without its query.")]
