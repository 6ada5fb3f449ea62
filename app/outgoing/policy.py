"""Which addresses may be reached."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

import httpx

from app.outgoing import urls
from app.outgoing.failures import RequestFailed

Address = IPv4Address | IPv6Address

_NAT64 = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")
# Python counts these as global, in some releases or in all. The last is Azure's host agent.
_NOT_PUBLIC = [ip_network(n) for n in ("192.0.0.0/24", "2001::/23", "2002::/16", "168.63.129.16")]
_WITH_PORT = re.compile(r"(?:\[(.+)\]|([^:]+))(?::(\d{1,5}))?")
_NAME = re.compile(r"(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*")
_HINT = "To allow it, the operator lists the host in MODELKILN_ALLOWED_HOSTS."


def is_public(address: Address) -> bool:
    address = _unmapped(address)
    if isinstance(address, IPv6Address):
        if address in _NAT64:
            return is_public(IPv4Address(int(address) & 0xFFFFFFFF))
        if address not in _GLOBAL_UNICAST:
            return False
    special = address.is_multicast or any(address in network for network in _NOT_PUBLIC)
    return address.is_global and not special


def _unmapped(address: Address) -> Address:
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def _name_of(url: httpx.URL) -> str:
    return url.raw_host.decode().lower().removesuffix(".")


@dataclass(frozen=True)
class _Entry:
    host: str | IPv4Network | IPv6Network
    port: int | None

    @classmethod
    def read(cls, text: str) -> _Entry:
        parts = _WITH_PORT.fullmatch(text)
        host = (parts[1] or parts[2]) if parts else text
        port = int(parts[3]) if parts and parts[3] else None
        with suppress(ValueError):
            return cls(ip_network(host, strict=False), port)
        if not _NAME.fullmatch(name := host.lower().removesuffix(".")):
            raise ValueError(f"'{text}' is not a host, a host:port or a network such as 10.0.0.0/8")
        return cls(name, port)

    def covers(self, name: str, port: int, address: Address | None) -> bool:
        if self.port not in (None, port):
            return False
        if not isinstance(self.host, str):
            return address is not None and _unmapped(address) in self.host
        return name.endswith(self.host[1:]) if self.host.startswith("*") else name == self.host


class Policy:
    """Public addresses over HTTPS, and whatever the operator lists."""

    def __init__(self, allowed_hosts: str = "") -> None:
        entries = (entry.strip() for entry in allowed_hosts.split(","))
        self._entries = [_Entry.read(entry) for entry in entries if entry]

    def permitted(self, url: httpx.URL, addresses: list[Address]) -> list[Address]:
        """Those of the host's addresses that may be connected to. There is at least one."""
        name, port = _name_of(url), urls.port_of(url)
        permitted = [
            address
            for address in addresses
            if any(entry.covers(name, port, address) for entry in self._entries)
            or (url.scheme == "https" and is_public(address))
        ]
        if permitted:
            return permitted
        if any(map(is_public, addresses)):
            raise RequestFailed(f"{name} is reached only with https://, not http://.", _HINT)
        raise RequestFailed(f"{name} is a loopback, private or link-local address.", _HINT)

    def lists_by_name(self, url: httpx.URL) -> bool:
        """Whether the host is permitted whatever its address is."""
        return any(entry.covers(_name_of(url), urls.port_of(url), None) for entry in self._entries)

    def objection(self, text: str) -> str | None:
        """What can be said against a URL with no look-up. It is checked again when used."""
        url = urls.parse(text)
        try:
            self.permitted(url, [ip_address(url.host)])
        except RequestFailed as refusal:
            return " ".join([refusal.cause, *refusal.hints])
        except ValueError:  # a name
            pass
        return None
