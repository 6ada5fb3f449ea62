"""Makes a request to an address that was checked, directly or through a proxy."""

from __future__ import annotations

import re
import socket
import ssl
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from ipaddress import ip_address
from pathlib import Path

import httpcore
import httpx

from app.outgoing import authorities, urls
from app.outgoing.connections import Clock, Timed
from app.outgoing.failures import RequestFailed
from app.outgoing.policy import Address, Policy
from app.outgoing.proxies import proxy_for

Resolver = Callable[[str], list[Address]]

MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_NOT_CONNECTED = (httpcore.ConnectError, httpcore.ConnectTimeout, httpcore.ProxyError)
_BY_NAME = (
    "To have the proxy asked for it by name, the operator lists it in MODELKILN_ALLOWED_HOSTS."
)
_ERROR_BYTES = 4096
_WINDOW_LEFT = re.compile(r";\s*t=([0-9]{1,9})\b")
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
        """The seconds that the server asks for. The Hugging Face Hub says them in `RateLimit`."""
        asked = re.findall(r"^[0-9]{1,9}$", self.headers.get("retry-after", ""))
        if self.status == 429:
            asked += _WINDOW_LEFT.findall(self.headers.get("ratelimit", ""))
        return max(map(int, asked), default=0)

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
        if self.status == 407:
            raise _turned_away(self.host, self.status)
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
        *,
        proxies: Mapping[str, str] | None = None,
        ca_file: Path | None = None,
    ) -> None:
        self.policy, self._stall = policy, stall_seconds
        self._resolver, self._connector = resolver, connector or httpcore.SyncBackend()
        self._proxies, self._ca_file = proxies or {}, ca_file

    @contextmanager
    def open(
        self,
        address: str,
        *,
        seconds: float,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
        while_waiting: Callable[[], object] | None = None,
    ) -> Iterator[Reply]:
        """A GET, which follows redirects, or with `body` a POST, which does not.

        `headers` count as credentials: a redirect to another origin drops them for good. With
        `while_waiting`, silence before the reply begins is no stall: it is called instead.
        """
        url, clock = _parsed(address), Clock(seconds, self._stall)
        for _ in range(MAX_REDIRECTS + 1):
            clock.on_silence = while_waiting
            with self._exchange(url, headers or {}, body, clock) as reply:
                clock.on_silence, location = None, reply.headers.get("location")
                if body is not None or reply.status not in _REDIRECTS or location is None:
                    yield reply
                    return
            target = _parsed(location, url)
            url, headers = target, headers if urls.origin(target) == urls.origin(url) else None
        raise RequestFailed(f"There were more than {MAX_REDIRECTS} redirects.")

    @contextmanager
    def _exchange(
        self, url: httpx.URL, headers: Mapping[str, str], body: bytes | None, clock: Clock
    ) -> Iterator[Reply]:
        proxy, hosts = self._route(url)
        sent = list({"Host": url.netloc.decode(), **_HEADERS, **headers}.items())
        tls = authorities.context(self._ca_file) if url.scheme == "https" else None
        backend = Timed(self._connector, url.raw_host.decode(), clock)
        try:
            with ExitStack() as stack:
                pool = httpcore.ConnectionPool(tls, proxy, network_backend=backend)
                stack.enter_context(pool)
                for host in hosts:
                    target = httpcore.URL(
                        scheme=url.raw_scheme, host=host, port=url.port, target=url.raw_path
                    )
                    method = "GET" if body is None else "POST"
                    request = pool.stream(method, target, headers=sent, content=body)
                    try:
                        response = stack.enter_context(request)
                        break
                    except _NOT_CONNECTED as error:
                        if host == hosts[-1] or _distrust_in(error):
                            raise
                received = httpx.Headers(response.headers)
                yield Reply(url.host, response.status, received, response.iter_stream())
        except httpcore.ProxyError as error:
            raise _turned_away(url.host, int(str(error).split()[0])) from None
        except (httpcore.ConnectError, httpcore.ConnectTimeout) as error:
            raise _not_connected(url.host, error, by_proxy=proxy is not None) from None
        except httpcore.TimeoutException:
            raise RequestFailed(f"{url.host} {clock.complaint()}.", transient=True) from None
        except (httpcore.NetworkError, httpcore.ProtocolError):
            cause = f"{url.host} closed the connection before its reply was whole."
            raise RequestFailed(cause, transient=True) from None

    def _route(self, url: httpx.URL) -> tuple[httpcore.Proxy | None, list[str]]:
        """Gives the proxy, and the hosts to ask for in turn.

        Those are the addresses that were checked, so that a second answer of the DNS, to us or to
        the proxy, changes nothing. Only a name that may have any address is left to the proxy.
        A proxy gives a plain HTTP server the address that it was asked for as `Host`, so such a
        server must be listed by name, or be in NO_PROXY.
        """
        is_named = self.policy.lists_by_name(url)
        try:
            addresses = self.policy.permitted(url, self._addresses(url))
        except _Unresolved:
            if proxy_for(url, [], self._proxies) is None:
                raise
            if not is_named:
                raise _Unresolved(url.host, _BY_NAME) from None
            addresses = []
        if (proxy := proxy_for(url, addresses, self._proxies)) and is_named:
            return proxy, [url.raw_host.decode()]
        return proxy, [f"[{one}]" if one.version == 6 else str(one) for one in addresses]

    def _addresses(self, url: httpx.URL) -> list[Address]:
        try:
            return [ip_address(url.host)]
        except ValueError:
            pass
        try:
            return self._resolver(url.raw_host.decode())
        except (OSError, UnicodeError):
            raise _Unresolved(url.host) from None


class _Unresolved(RequestFailed):
    def __init__(self, host: str, *hints: str) -> None:
        super().__init__(f"The name {host} does not resolve.", *hints, transient=True)


def _parsed(text: str, base: httpx.URL | None = None) -> httpx.URL:
    try:
        return urls.parse(str(base.join(text)) if base else text)
    except (ValueError, httpx.InvalidURL):
        what = f"{base.host} redirected to something that" if base else "The address"
        raise RequestFailed(f"{what} is not a plain HTTP or HTTPS URL.") from None


def _distrust_in(error: Exception) -> ssl.SSLCertVerificationError | None:
    return next((a for a in error.args if isinstance(a, ssl.SSLCertVerificationError)), None)


def _not_connected(host: str, error: Exception, *, by_proxy: bool) -> RequestFailed:
    origin = error.args[0] if error.args else None
    if distrust := _distrust_in(error):
        return RequestFailed(
            f"The certificate of {host} is not trusted: {distrust.verify_message}",
            "For a private authority, the operator sets MODELKILN_CA_FILE.",
        )
    usual = (
        "it timed out" if isinstance(error, httpcore.ConnectTimeout) else "the connection failed"
    )
    way, reason = " through the proxy" if by_proxy else "", getattr(origin, "strerror", None)
    return RequestFailed(f"Could not connect to {host}{way}: {reason or usual}.", transient=True)


def _turned_away(host: str, status: int) -> RequestFailed:
    """The failure is transient, since the operator can fix a proxy while the request waits."""
    password = "The operator checks the proxy's password."
    hint = {403: _BY_NAME, 401: password, 407: password}.get(status)
    answer = f"{status} {httpx.codes.get_reason_phrase(status)}".rstrip()
    cause = f"The proxy answered {answer} when it was asked for {host}."
    return RequestFailed(cause, *filter(None, [hint]), transient=True)
