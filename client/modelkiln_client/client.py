"""The client's methods."""

from __future__ import annotations

import os
import ssl
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from modelkiln_client import downloading, following, specs, submitting, text
from modelkiln_client.connection import Connection, job_path, json_of
from modelkiln_client.destination import Destination
from modelkiln_client.errors import ApiError, BadDownload, ConversionFailed, Unavailable
from modelkiln_client.retrying import Deadline, log
from modelkiln_client.values import Event, Job, Result, Transfer

SaveAs = Literal["auto", "script", "trace", "export"]

# Shorter than the time for which proxies usually keep a silent request.
_HOLD_SECONDS = 20


class Client:
    """A connection to one service, for making several calls. Use it in a `with` block.

    It has `convert`, `submit`, `wait`, `events` and `download` as methods, without their `url` and
    `key` arguments.

    Args:
        url: The service's address. The default is `MODELKILN_URL`.
        key: The key. The default is `MODELKILN_KEY`, or else `MODELKILN_ADMIN_KEY`.
        retries: How many times in a row a failed request is tried again.
        request_timeout: The seconds of silence after which a connection counts as lost. After an
            upload, the client waits one more second for each megabyte, while the service copies the
            file to its store.
        verify: An `ssl.SSLContext` to check the service's certificate with.

    A request is tried again after a lost connection, or after 408, 429, 500, 502, 503 or 504. The
    default 8 retries take about a minute, and `Retry-After` is honoured up to 5 minutes. Events and
    downloads resume where they stopped, and any progress resets the count. Each retry is logged as
    a warning to the logger `modelkiln_client`.

    Redirects are not followed. The environment's proxy and certificate settings apply, except to a
    loopback address.
    """

    def __init__(
        self,
        url: str | None = None,
        key: str | None = None,
        *,
        retries: int = 8,
        request_timeout: float = 60,
        verify: ssl.SSLContext | None = None,
    ) -> None:
        if retries < 0 or not request_timeout > 0:
            raise ValueError("retries must be 0 or more, and request_timeout more than 0.")
        self._connection = Connection(url, key, retries, request_timeout, verify)

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connection, as the end of a `with` block does."""
        self._connection.close()

    @property
    def url(self) -> str:
        """The service's address."""
        return self._connection.url

    def convert(
        self,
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
    ) -> Result:
        """Does what the function `convert` does, over this client's connection."""
        destination = Destination(Path(out), (module_or_path, spec, samples))
        destination.check(specs.results_of(spec))
        job = self.submit(
            module_or_path,
            example_inputs,
            spec=spec,
            samples=samples,
            save_as=save_as,
            idempotency_key=idempotency_key,
            on_transfer=on_transfer,
        )
        job = self.wait(job, timeout=timeout, on_event=on_event)
        files = self._download(job, destination, None, on_transfer)
        result = Result(job, files, self.report(job))
        if result.engine and not result.engine_executed:
            summary = job.warnings.get("engine-not-run", "The engine was built and not run.")
            log.warning("%s", text.line(f"{result.engine}: {summary}"))
        return result

    def submit(
        self,
        module_or_path: object,
        example_inputs: object = None,
        *,
        spec: Mapping[str, Any] | str | os.PathLike[str] | None = None,
        samples: str | os.PathLike[str] | bool = True,
        save_as: SaveAs = "auto",
        idempotency_key: str | None = None,
        on_transfer: Callable[[Transfer], object] | None = None,
    ) -> Job:
        """Does what the function `submit` does, over this client's connection."""
        return submitting.submit(
            self._connection,
            module_or_path,
            example_inputs,
            spec,
            samples,
            save_as,
            idempotency_key,
            on_transfer or _ignore,
        )

    def job(self, job: Job | str) -> Job:
        """Returns the job as it is now."""
        return Job.of(json_of(self._connection.request("GET", job_path(_id(job)))))

    def wait(
        self,
        job: Job | str,
        *,
        timeout: float | None = None,
        check: bool = True,
        on_event: Callable[[Event], object] | None = None,
    ) -> Job:
        """Does what the function `wait` does, over this client's connection."""
        job_id = _id(job)
        deadline = Deadline(job_id, timeout)
        if on_event is not None:
            for event in following.follow(self._connection, job_id, 0, deadline):
                on_event(event)
        while True:
            hold = min(_HOLD_SECONDS, deadline.left)
            patience = hold + min(self._connection.timeout, deadline.left - hold + 10)
            reply = self._connection.request(
                "GET", job_path(job_id), deadline, params={"wait": f"{hold:.3f}"}, timeout=patience
            )
            if (found := Job.of(json_of(reply))).ended:
                break
            deadline.check()
        if check and found.status != "succeeded":
            raise ConversionFailed(found, self.report(found))
        return found

    def events(
        self, job: Job | str, *, after: int = 0, timeout: float | None = None
    ) -> Iterator[Event]:
        """Does what the function `events` does, over this client's connection."""
        return following.follow(self._connection, _id(job), after, Deadline(_id(job), timeout))

    def download(
        self,
        job: Job | str,
        out: str | os.PathLike[str] = "out",
        *,
        names: Sequence[str] | None = None,
        on_transfer: Callable[[Transfer], object] | None = None,
    ) -> dict[str, Path]:
        """Does what the function `download` does, over this client's connection."""
        names = [names] if isinstance(names, str) else names
        return self._download(job, Destination(Path(out)), names, on_transfer)

    def _download(
        self,
        job: Job | str,
        destination: Destination,
        names: Sequence[str] | None,
        on_transfer: Callable[[Transfer], object] | None,
    ) -> dict[str, Path]:
        found = job if isinstance(job, Job) and job.ended else self.job(job)
        if not found.ended:
            raise BadDownload(f"Job {found.id} is {found.status}. Wait for its end first.")
        return downloading.download(
            self._connection, found, destination, names, on_transfer or _ignore
        )

    def report(self, job: Job | str) -> str:
        """Returns the report of a job that has ended, as text that is safe to print."""
        try:
            path = f"{job_path(_id(job))}/report"
            return text.lines(self._connection.request("GET", path, params={"format": "text"}).text)
        except (ApiError, Unavailable):
            if isinstance(job, str) or job.report is None:
                raise
            return _gist(job)  # the outcome is known, and must not be lost to a later error

    def cancel(self, job: Job | str) -> Job:
        """Asks a job to stop unless it has ended, and returns the job."""
        try:
            return Job.of(json_of(self._connection.request("POST", f"{job_path(_id(job))}/cancel")))
        except ApiError as error:
            if error.status != 409:
                raise
            return self.job(job)


def _id(job: Job | str) -> str:
    return job.id if isinstance(job, Job) else job


def _ignore(_: Transfer) -> None:
    pass


def _gist(job: Job) -> str:
    lines = [f"warning[{code}]: {summary}" for code, summary in job.warnings.items()]
    if failure := (job.report or {}).get("failure"):
        lines.append(f"error[{failure['code']}]: {failure['cause']}")
        lines += [f"  = help: {hint}" for hint in failure["hints"]]
    return text.lines("\n".join([*lines, f"Status: {job.status}.\n"]))
