"""Makes a request, to an address that was checked, within a time that no server can stretch."""

from __future__ import annotations

import re
import socket
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from ipaddress import ip_address
from typing import Any

import httpcore
import httpx

from app.outgoing import urls
from app.outgoing.failures import RequestFailed
from app.outgoing.policy import Address, Policy

Resolver = Callable[[str], list[Address]]

MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_CONNECT_SECONDS = 10
_ERROR_BYTES = 4096
# Only the name of the error, since S3's replies quote the request's signature.
_ERROR_NAME = re.compile(rb'(?:<Code>|"error_code": ?")([A-Za-z_]{1,64})["<]')
_HEADERS = {"User-Agent": f"modelkiln/{version('modelkiln')}", "Accept-Encoding": "identity"}


def resolve(host: str) -> list[Address]:
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(ip_address(entry[4][0]) for entry in found))


@dataclass(frozen=True)
class Reply:
    host: str
    status: int
    headers: httpx.Headers
    chunks: Iterator[bytes]

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def retry_after(self) -> float:
        asked = self.headers.get("retry-after", "")
        return int(asked) if re.fullmatch("[0-9]{1,9}", asked) else 0

    @property
    def length(self) -> int:
        """As announced, or 0."""
        stated = self.headers.get("content-length", "")
        return int(stated) if stated.isdecimal() else 0

    def start(self, size: int) -> bytes:
        data = bytearray()
        for chunk in self.chunks:
            data += chunk
            if len(data) >= size:
                break
        return bytes(data[:size])

    def whole(self, most: int) -> bytes:
        if len(data := self.start(most + 1)) > most:
            raise RequestFailed(f"The reply of {self.host} is past the limit of {most:,} bytes.")
        return data

    def require_success(self) -> None:
        if self.ok:
            return
        named = _ERROR_NAME.search(self.start(_ERROR_BYTES))
        phrase = named[1].decode() if named else httpx.codes.get_reason_phrase(self.status)
        denied = "Check the hook's credentials, and that a signed URL has not expired."
        raise RequestFailed(
            f"{self.host} answered {self.status} {phrase}".rstrip() + ".",
            *([denied] if self.status in (401, 403) else []),
            transient=self.status in (408, 425, 429) or self.status >= 500,
            retry_after=self.retry_after,
        )


class Guard:
    def __init__(
        self,
        policy: Policy,
        stall_seconds: float,
        resolver: Resolver = resolve,
        connector: httpcore.NetworkBackend | None = None,
    ) -> None:
        self.policy, self._stall = policy, stall_seconds
        self._resolver, self._connector = resolver, connector or httpcore.SyncBackend()

    @contextmanager
    def open(
        self,
        address: str,
        *,
        seconds: float,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
    ) -> Iterator[Reply]:
        """A GET, which follows redirects, or with `body` a POST, which does not.

        `headers` count as credentials: a redirect to another origin drops them for good.
        """
        url, clock = _parsed(address), _Clock(seconds, self._stall)
        for _ in range(MAX_REDIRECTS + 1):
            with self._exchange(url, headers or {}, body, clock) as reply:
                location = reply.headers.get("location")
                if body is not None or reply.status not in _REDIRECTS or location is None:
                    yield reply
                    return
            target = _parsed(location, url)
            url, headers = target, headers if urls.origin(target) == urls.origin(url) else None
        raise RequestFailed(f"There were more than {MAX_REDIRECTS} redirects.")

    @contextmanager
    def _exchange(
        self, url: httpx.URL, headers: Mapping[str, str], body: bytes | None, clock: _Clock
    ) -> Iterator[Reply]:
        addresses = self.policy.permitted(url, self._addresses(url))
        backend = _Pinned(self._connector, addresses, clock)
        target = httpcore.URL(
            scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path
        )
        sent = list({"Host": url.netloc.decode(), **_HEADERS, **headers}.items())
        method, tls = "GET" if body is None else "POST", _tls() if url.scheme == "https" else None
        try:
            with (
                httpcore.ConnectionPool(tls, network_backend=backend) as pool,
                pool.stream(method, target, headers=sent, content=body) as response,
            ):
                received = httpx.Headers(response.headers)
                yield Reply(url.host, response.status, received, response.iter_stream())
        except httpcore.TimeoutException:
            raise RequestFailed(f"{url.host} {clock.complaint()}.", transient=True) from None
        except httpcore.ConnectError as error:
            raise _not_connected(url.host, error) from None
        except (httpcore.NetworkError, httpcore.ProtocolError):
            cause = f"{url.host} closed the connection before its reply was whole."
            raise RequestFailed(cause, transient=True) from None

    def _addresses(self, url: httpx.URL) -> list[Address]:
        try:
            return [ip_address(url.host)]
        except ValueError:
            pass
        try:
            return self._resolver(url.raw_host.decode())
        except (OSError, UnicodeError):
            raise RequestFailed(f"The name {url.host} does not resolve.", transient=True) from None


def _parsed(text: str, base: httpx.URL | None = None) -> httpx.URL:
    try:
        return urls.parse(str(base.join(text)) if base else text)
    except (ValueError, httpx.InvalidURL):
        what = f"{base.host} redirected to something that" if base else "The address"
        raise RequestFailed(f"{what} is not a plain HTTP or HTTPS URL.") from None


def _not_connected(host: str, error: httpcore.ConnectError) -> RequestFailed:
    origin = error.args[0] if error.args else None
    if isinstance(origin, ssl.SSLCertVerificationError):
        return RequestFailed(
            f"The certificate of {host} is not trusted: {origin.verify_message}",
            "For a private authority, the operator sets SSL_CERT_FILE.",
        )
    reason = getattr(origin, "strerror", None) or "the connection failed"
    return RequestFailed(f"Could not connect to {host}: {reason}.", transient=True)


@cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()


class _Clock:
    """A timeout for each read lets a server that drips bytes go on for ever, so there are two."""

    def __init__(self, seconds: float, stall: float) -> None:
        self._seconds, self._stall, self._end = seconds, stall, time.monotonic() + seconds

    def patience(self) -> float:
        if (left := self._end - time.monotonic()) <= 0:
            raise httpcore.TimeoutException
        return min(left, self._stall)

    def complaint(self) -> str:
        if time.monotonic() >= self._end:
            return f"did not finish its reply in {self._seconds:g} s"
        return "stalled, and sent nothing more"


@dataclass
class _Pinned(httpcore.NetworkBackend):
    """Connects to the checked addresses, so a second answer of the DNS changes nothing."""

    connector: httpcore.NetworkBackend
    addresses: list[Address]
    clock: _Clock

    def connect_tcp(self, host: str, port: int, *_: Any, **__: Any) -> httpcore.NetworkStream:
        for address in self.addresses[:-1]:
            try:
                return self._connect(address, port)
            except (httpcore.ConnectError, httpcore.ConnectTimeout):
                continue
        return self._connect(self.addresses[-1], port)

    def _connect(self, address: Address, port: int) -> httpcore.NetworkStream:
        seconds = min(self.clock.patience(), _CONNECT_SECONDS)
        return _Timed(self.connector.connect_tcp(str(address), port, seconds), self.clock)


@dataclass
class _Timed(httpcore.NetworkStream):
    stream: httpcore.NetworkStream
    clock: _Clock

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        return self.stream.read(max_bytes, self.clock.patience())

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self.stream.write(buffer, self.clock.patience())

    def close(self) -> None:
        self.stream.close()

    def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> httpcore.NetworkStream:
        secured = self.stream.start_tls(ssl_context, server_hostname, self.clock.patience())
        return _Timed(secured, self.clock)

    def get_extra_info(self, info: str) -> Any:
        return self.stream.get_extra_info(info)
