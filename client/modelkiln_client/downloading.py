"""Fetches a job's files, each checked against the report."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from modelkiln_client.connection import Connection, job_path
from modelkiln_client.destination import Destination
from modelkiln_client.errors import BadDownload
from modelkiln_client.ownership import REPORT
from modelkiln_client.retrying import Backoff, Setback, log
from modelkiln_client.values import Artifact, Job, Transfer

_PLAIN_NAME = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
_TRIES_AT_THE_HASH = 3


def download(
    connection: Connection,
    job: Job,
    destination: Destination,
    names: Sequence[str] | None,
    on_transfer: Callable[[Transfer], object],
) -> dict[str, Path]:
    artifacts, report = _chosen(job, names), json.dumps(job.report, indent=2).encode() + b"\n"
    hashes = {artifact.name: artifact.sha256 for artifact in artifacts}
    if names is None:
        hashes[REPORT] = hashlib.sha256(report).hexdigest()
    with destination.receiving(hashes):
        for artifact in artifacts:
            with destination.part(artifact.name) as file:
                _fetch(connection, job, artifact, file, on_transfer)
        if names is None:
            with destination.part(REPORT) as file:
                file.write(report)
    return {name: destination.folder / name for name in hashes}


def _chosen(job: Job, names: Sequence[str] | None) -> list[Artifact]:
    has = {artifact.name: artifact for artifact in job.artifacts}
    for name in has if names is None else names:
        if name not in has:
            raise BadDownload(f"Job {job.id} has no {name!r}. It has: {', '.join(has) or 'none'}.")
        if not _PLAIN_NAME.fullmatch(name) or name.lower() == REPORT:
            raise BadDownload(f"{name[:200]!r} cannot be an artifact's name. Nothing was saved.")
    return [item for name, item in has.items() if names is None or name in names]


def _fetch(
    connection: Connection,
    job: Job,
    artifact: Artifact,
    file: BinaryIO,
    on_transfer: Callable[[Transfer], object],
) -> None:
    path = f"{job_path(job.id)}/artifacts/{artifact.name}"
    for tries_left in reversed(range(min(_TRIES_AT_THE_HASH, connection.retries + 1))):
        file.seek(0)
        file.truncate()
        digest = hashlib.sha256()
        for chunk in _chunks(connection, path, artifact.bytes):
            file.write(chunk)
            digest.update(chunk)
            on_transfer(Transfer("download", artifact.name, file.tell(), artifact.bytes))
        if digest.hexdigest() == artifact.sha256:
            return
        if tries_left:
            log.warning("%s arrived with the wrong SHA-256. Fetching it again.", artifact.name)
    raise BadDownload(
        f"{artifact.name} arrived with the SHA-256 {digest.hexdigest()}, and the report gives "
        f"{artifact.sha256}. Nothing was saved."
    )


def _chunks(connection: Connection, path: str, size: int) -> Iterator[bytes]:
    """The file's first `size` bytes, taken up where a dropped connection left off."""
    done, backoff = 0, Backoff(connection.retries)
    while done < size:
        headers = {"Accept-Encoding": "identity", **({"Range": f"bytes={done}-"} if done else {})}
        try:
            with connection.attempt("GET", path, headers=headers) as reply:
                position = done if reply.status_code == 206 else 0  # a proxy may ignore the range
                for chunk in reply.iter_bytes():
                    new = chunk[done - position : size - position]
                    position += len(chunk)
                    if new:
                        done += len(new)
                        backoff.reset()
                        yield new
                    if position > size:
                        break
            if done < size:
                raise Setback(f"The download stopped at {done:,} of {size:,} bytes.")
        except Setback as setback:
            backoff.pause(setback)
