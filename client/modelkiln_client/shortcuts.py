"""The client's methods as functions, each with a connection of its own."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from modelkiln_client.client import Client, SaveAs
from modelkiln_client.values import Event, Job, Result, Transfer


def convert(
    module_or_path: object,
    example_inputs: object = None,
    *,
    out: str | os.PathLike[str] = "out",
    spec: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    samples: str | os.PathLike[str] | bool = True,
    save_as: SaveAs = "auto",
    idempotency_key: str | None = None,
    timeout: float | None = None,
    on_event: Callable[[Event], object] | None = None,
    on_transfer: Callable[[Transfer], object] | None = None,
    url: str | None = None,
    key: str | None = None,
) -> Result:
    """Saves, uploads, waits, and downloads into `out`. A failure raises ConversionFailed."""
    with Client(url, key) as client:
        return client.convert(
            module_or_path,
            example_inputs,
            out=out,
            spec=spec,
            samples=samples,
            save_as=save_as,
            idempotency_key=idempotency_key,
            timeout=timeout,
            on_event=on_event,
            on_transfer=on_transfer,
        )


def submit(
    module_or_path: object,
    example_inputs: object = None,
    *,
    spec: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    samples: str | os.PathLike[str] | bool = True,
    save_as: SaveAs = "auto",
    idempotency_key: str | None = None,
    on_transfer: Callable[[Transfer], object] | None = None,
    url: str | None = None,
    key: str | None = None,
) -> Job:
    """Saves a module if need be, uploads it, and gives the queued job."""
    with Client(url, key) as client:
        return client.submit(
            module_or_path,
            example_inputs,
            spec=spec,
            samples=samples,
            save_as=save_as,
            idempotency_key=idempotency_key,
            on_transfer=on_transfer,
        )


def wait(
    job: Job | str,
    *,
    timeout: float | None = None,
    check: bool = True,
    on_event: Callable[[Event], object] | None = None,
    url: str | None = None,
    key: str | None = None,
) -> Job:
    """The job once it has ended. With `check`, one that did not succeed raises."""
    with Client(url, key) as client:
        return client.wait(job, timeout=timeout, check=check, on_event=on_event)


def events(
    job: Job | str,
    *,
    after: int = 0,
    timeout: float | None = None,
    url: str | None = None,
    key: str | None = None,
) -> Iterator[Event]:
    """Each event once and in order, from after the id `after` to the job's end."""
    with Client(url, key) as client:
        yield from client.events(job, after=after, timeout=timeout)


def download(
    job: Job | str,
    out: str | os.PathLike[str] = "out",
    *,
    names: Sequence[str] | None = None,
    on_transfer: Callable[[Transfer], object] | None = None,
    url: str | None = None,
    key: str | None = None,
) -> dict[str, Path]:
    """Saves an ended job's artifacts and report.json, or only the artifacts in `names`."""
    with Client(url, key) as client:
        return client.download(job, out, names=names, on_transfer=on_transfer)
