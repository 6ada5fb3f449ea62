"""Requests to one service, with each failure sorted into passing or final."""

from __future__ import annotations

import ipaddress
import os
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from modelkiln_client import text
from modelkiln_client.errors import ApiError, Unavailable
from modelkiln_client.retrying import Backoff, Deadline, Setback

_PASSING = (408, 429, 500, 502, 503, 504)


class Connection:
    def __init__(
        self,
        url: str | None,
        key: str | None,
        retries: int,
        timeout: float,
        verify: ssl.SSLContext | None,
    ) -> None:
        address = _address(url)
        self.url, self.retries, self.timeout = str(address).rstrip("/"), retries, timeout
        self._http = httpx.Client(
            base_url=address,
            headers={"Authorization": f"Bearer {_key(key)}", "User-Agent": "modelkiln-client"},
            timeout=timeout,
            verify=verify or True,
            # A cluster's proxy cannot reach this machine's loopback, and must not get the key.
            trust_env=not _is_loopback(address.host),
        )

    def close(self) -> None:
        self._http.close()

    @contextmanager
    def attempt(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        """One try, with the body unread. Raises Setback, also while the body is being read."""
        try:
            with self._http.stream(method, path, **options) as reply:
                if not reply.is_success:
                    reply.read()
                    raise _refusal(reply)
                yield reply
        except httpx.RequestError as error:
            cause = f"The request to {self.url} failed: {str(error) or type(error).__name__}"
            cause = cause.rstrip(".") + "."
            if isinstance(error, httpx.LocalProtocolError) or "CERTIFICATE_VERIFY" in cause:
                raise Unavailable(cause) from None
            raise Setback(cause) from None

    def request(
        self, method: str, path: str, deadline: Deadline | None = None, **options: Any
    ) -> httpx.Response:
        """Only for what is safe to repeat."""
        backoff = Backoff(self.retries, deadline)
        while True:
            try:
                with self.attempt(method, path, **options) as reply:
                    reply.read()
                    return reply
            except Setback as setback:
                backoff.pause(setback)


def job_path(job_id: str) -> str:
    if not re.fullmatch(r"[\w-]{1,200}", job_id, re.ASCII):
        raise ValueError(f"{job_id[:200]!r} is not the id of a job.")
    return f"/v1/jobs/{job_id}"


def json_of(reply: httpx.Response) -> Any:
    try:
        return reply.json()
    except ValueError:
        return None


def _address(url: str | None) -> httpx.URL:
    url = (url or os.environ.get("MODELKILN_URL", "")).strip()
    if not url:
        raise ValueError("Give the service's URL, or set MODELKILN_URL.")
    try:
        address = httpx.URL(url)
    except httpx.InvalidURL:
        address = httpx.URL()
    # The URL is not quoted back, since it may be the sign-in link or hold a password.
    if address.scheme not in ("http", "https") or not address.host:
        raise ValueError("The service's URL must be http://HOST[:PORT] or https://HOST[:PORT].")
    if address.userinfo or address.query or address.fragment:
        raise ValueError("The service's URL must have no user, password, query or fragment.")
    return address


def _key(key: str | None) -> str:
    key = key or os.environ.get("MODELKILN_KEY") or os.environ.get("MODELKILN_ADMIN_KEY") or ""
    key = key.strip()
    if not key:
        raise ValueError("Give the service's key, or set MODELKILN_KEY.")
    if not (key.isascii() and key.isprintable()):
        raise ValueError("The key holds a character that a header cannot.")
    return key


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _refusal(reply: httpx.Response) -> Exception:
    problem = json_of(reply)
    problem = problem if isinstance(problem, dict) else {}
    message = f"The service answered {reply.status_code} {reply.reason_phrase}".rstrip()
    if 300 <= reply.status_code < 400:
        target = reply.headers.get("location", "nowhere")
        message += f", which points to {target}. Redirects are not followed: correct the URL."
    else:
        message += f": {problem['detail']}" if "detail" in problem else "."
    if reply.status_code in _PASSING:
        asked = reply.headers.get("retry-after", "")
        return Setback(message, float(asked) if asked.isdecimal() else 0)
    errors = problem.get("errors")
    fields = {
        text.line(item.get("field")): text.line(item.get("message"))
        for item in (errors if isinstance(errors, list) else ())
        if isinstance(item, dict)
    }
    return ApiError(message, reply.status_code, fields)
