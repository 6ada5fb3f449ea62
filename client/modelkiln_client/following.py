"""A job's server-sent events, each given once however often the connection drops."""

from __future__ import annotations

import json
from collections.abc import Iterator

from modelkiln_client.connection import Connection, job_path
from modelkiln_client.errors import Unavailable
from modelkiln_client.retrying import Backoff, Deadline, Setback
from modelkiln_client.values import ENDINGS, Event

# The service speaks every 15 s, so only a longer silence means that the connection is dead.
_QUIET_SECONDS = 20


def follow(connection: Connection, job_id: str, after: int, deadline: Deadline) -> Iterator[Event]:
    path, backoff = f"{job_path(job_id)}/events", Backoff(connection.retries, deadline)
    while True:
        patience = min(connection.timeout + _QUIET_SECONDS, max(deadline.left, 1))
        headers = {"Last-Event-ID": str(after), "Accept-Encoding": "identity"}
        try:
            with connection.attempt("GET", path, headers=headers, timeout=patience) as reply:
                if reply.status_code == 204:
                    return
                if not reply.headers.get("content-type", "").startswith("text/event-stream"):
                    raise Unavailable(f"{connection.url} does not answer with a job's events.")
                parser = _Parser()
                for chunk in reply.iter_bytes():
                    for event in parser.feed(chunk):
                        backoff.reset()
                        if event is not None and event.id > after:
                            after = event.id
                            yield event
                            if event.type == "status" and event.data.get("status") in ENDINGS:
                                return
                    deadline.check()
                    # A read's limit is fixed with the request, and this one would overrun.
                    if deadline.left < min(patience - 1, _QUIET_SECONDS):
                        break
                else:
                    raise Setback("The events stopped before the job's end.")
        except Setback as setback:
            backoff.pause(setback)


class _Parser:
    def __init__(self) -> None:
        self._rest = b""
        self._fields: dict[bytes, bytes] = {}

    def feed(self, chunk: bytes) -> Iterator[Event | None]:
        """Each event that the chunk completes, and None for each keep-alive."""
        *lines, self._rest = (self._rest + chunk).split(b"\n")
        for line in lines:
            name, colon, value = line.rstrip(b"\r").partition(b":")
            if name == b"data":
                self._fields[name] = self._fields.get(name, b"") + value + b"\n"
            elif name:
                self._fields[name] = value.strip()
            elif not colon:
                fields, self._fields = self._fields, {}
                yield _event(fields) if b"data" in fields else None


def _event(fields: dict[bytes, bytes]) -> Event:
    try:
        data = dict(json.loads(fields[b"data"]))
        return Event(int(fields[b"id"]), fields[b"event"].decode(), data)
    except (KeyError, TypeError, ValueError):
        raise Setback("An event arrived damaged.") from None
