"""Connections that end within a time that no server can stretch."""

from __future__ import annotations

import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import httpcore

_CONNECT_SECONDS = 10


class Clock:
    """A timeout for each read lets a server that drips bytes go on for ever, so there are two."""

    def __init__(self, seconds: float, stall: float) -> None:
        self._seconds, self._stall, self._end = seconds, stall, time.monotonic() + seconds
        self.on_silence: Callable[[], object] | None = None
        """While this is set, a read that stalls calls it and goes on."""

    def patience(self) -> float:
        if (left := self._end - time.monotonic()) <= 0:
            raise httpcore.TimeoutException
        return min(left, self._stall)

    def complaint(self) -> str:
        if time.monotonic() >= self._end:
            return f"did not finish its reply in {self._seconds:g} s"
        return "stalled, and sent nothing more"


@dataclass
class Timed(httpcore.NetworkBackend):
    """The request is addressed to an IP address, and the certificate must be for `name`."""

    connector: httpcore.NetworkBackend
    name: str
    clock: Clock

    def connect_tcp(self, host: str, port: int, *_: Any, **__: Any) -> httpcore.NetworkStream:
        seconds = min(self.clock.patience(), _CONNECT_SECONDS)
        return _Stream(self.connector.connect_tcp(host.strip("[]"), port, seconds), self)


@dataclass
class _Stream(httpcore.NetworkStream):
    stream: httpcore.NetworkStream
    backend: Timed

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        clock = self.backend.clock
        while True:
            try:
                return self.stream.read(max_bytes, clock.patience())
            except httpcore.ReadTimeout:
                if clock.on_silence is None:
                    raise
                clock.on_silence()

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self.stream.write(buffer, self.backend.clock.patience())

    def close(self) -> None:
        self.stream.close()

    def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> httpcore.NetworkStream:
        seconds = min(self.backend.clock.patience(), _CONNECT_SECONDS)
        return _Stream(self.stream.start_tls(ssl_context, self.backend.name, seconds), self.backend)

    def get_extra_info(self, info: str) -> Any:
        return self.stream.get_extra_info(info)
