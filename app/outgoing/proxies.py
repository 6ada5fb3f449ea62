"""The HTTP proxy that the environment names for a request."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from ipaddress import ip_network
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import httpcore
import httpx

from app.outgoing import urls
from app.outgoing.failures import RequestFailed
from app.outgoing.policy import Address


def proxy_for(
    url: httpx.URL, addresses: Sequence[Address], variables: Mapping[str, str]
) -> httpcore.Proxy | None:
    """Gives None for a direct request. `variables` are those of `urllib.request.getproxies`."""
    text = variables.get(url.scheme, "").strip()
    if not text or _is_exempt(url, addresses, variables):
        return None
    with suppress(httpx.InvalidURL, ValueError):
        proxy = httpx.Proxy(text if "://" in text else f"http://{text}")
        if proxy.url.scheme == "http" and proxy.url.host:
            return httpcore.Proxy(str(proxy.url), proxy.raw_auth)
    raise RequestFailed(
        f"{url.scheme.upper()}_PROXY does not name an HTTP proxy.",
        "The operator writes it as http://HOST:PORT or http://USER:PASSWORD@HOST:PORT.",
        transient=True,
    )


def _is_exempt(url: httpx.URL, addresses: Sequence[Address], variables: Mapping[str, str]) -> bool:
    """Clusters also list networks in NO_PROXY, which the standard library passes over."""
    for entry in variables.get("no", "").split(","):
        with suppress(ValueError):
            if any(address in ip_network(entry.strip(), strict=False) for address in addresses):
                return True
    return bool(proxy_bypass_environment(f"{url.host}:{urls.port_of(url)}", variables))
