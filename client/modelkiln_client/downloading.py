"""Puts a job's files into a folder, once all of them have arrived whole."""

from __future__ import annotations

import errno
import hashlib
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from modelkiln_client.connection import Connection, job_path
from modelkiln_client.errors import BadDownload
from modelkiln_client.retrying import Backoff, Setback, log
from modelkiln_client.values import Artifact, Job, Transfer

REPORT = "report.json"
_PLAIN_NAME = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
_TRIES_AT_THE_HASH = 3


def check_folder(folder: Path, model: object) -> None:
    """Finds before the job what would otherwise go wrong after it."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "Not a directory", str(nearest))
    if not os.access(nearest, os.W_OK):
        raise PermissionError(errno.EACCES, "Permission denied", str(nearest))
    result = folder.resolve() / "model.onnx"
    if isinstance(model, (str, os.PathLike)) and Path(model).resolve() == result:
        raise ValueError(f"The result would replace {model}. Name another folder.")


def download(
    connection: Connection,
    job: Job,
    folder: Path,
    names: Sequence[str] | None,
    on_transfer: Callable[[Transfer], object],
) -> dict[str, Path]:
    artifacts = _chosen(job, names)
    folder.mkdir(parents=True, exist_ok=True)
    parts: dict[str, Path] = {}
    with ExitStack() as cleanup:

        def begin(name: str) -> BinaryIO:
            if (folder / name).is_dir() and not (folder / name).is_symlink():
                raise IsADirectoryError(errno.EISDIR, "Is a directory", str(folder / name))
            parts[name] = folder / f".{name}.{uuid.uuid4().hex}.part"
            cleanup.callback(parts[name].unlink, missing_ok=True)
            return parts[name].open("xb")

        for artifact in artifacts:
            with begin(artifact.name) as file:
                _fetch(connection, job, artifact, file, on_transfer)
                _settle(file)
        if names is None:
            with begin(REPORT) as file:
                file.write(json.dumps(job.report, indent=2).encode() + b"\n")
                _settle(file)
            for path in list(_left_by_an_earlier_job(folder, job)):
                path.unlink()
        for name, part in parts.items():
            part.replace(folder / name)  # replaces a link, where writing would follow it
    return {name: folder / name for name in parts}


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


def _settle(file: BinaryIO) -> None:
    """Or a power cut could leave the new name on a file with no content."""
    file.flush()
    os.fsync(file.fileno())


def _left_by_an_earlier_job(folder: Path, job: Job) -> Iterator[Path]:
    """An old engine beside a new report would pass for that job's. A changed file is the user's."""
    replaced = {artifact.name for artifact in job.artifacts}
    with suppress(OSError, ValueError, KeyError, TypeError):
        for item in json.loads((folder / REPORT).read_bytes())["artifacts"]:
            if item["name"] in replaced or not _PLAIN_NAME.fullmatch(item["name"]):
                continue
            path = folder / item["name"]
            if path.is_file() and _sha256(path) == item["sha256"]:
                yield path


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1024**2):
            digest.update(chunk)
    return digest.hexdigest()
