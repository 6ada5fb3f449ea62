"""What the client raises. A wrong call raises ValueError, TypeError or OSError instead."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from modelkiln_client import text

if TYPE_CHECKING:
    from modelkiln_client.values import Job


class ModelkilnError(Exception):
    """The base class of the client's errors. Control characters in a message are escaped."""

    def __init__(self, message: str) -> None:
        super().__init__(text.lines(message))

    def __reduce__(self) -> tuple[Any, ...]:
        # Training jobs pass errors between processes, and the default would call __init__ wrongly.
        return _restored, (type(self), self.args), self.__dict__


def _restored(kind: type[ModelkilnError], arguments: tuple[Any, ...]) -> ModelkilnError:
    error = kind.__new__(kind)
    error.args = arguments
    return error


class ApiError(ModelkilnError):
    """The service refused the request.

    `status` is the HTTP status, and `fields` says what is wrong with each field at fault.
    """

    def __init__(self, message: str, status: int, fields: Mapping[str, str]) -> None:
        super().__init__(message)
        self.status, self.fields = status, dict(fields)


class Unavailable(ModelkilnError):
    """The retries ran out, or the reply did not come from a modelkiln service."""


class ConversionFailed(ModelkilnError):
    """The job failed or was cancelled.

    The message is its report. `job` is the job, and `code` is the failure's code.
    """

    def __init__(self, job: Job, report: str) -> None:
        ending = "was cancelled" if job.status == "cancelled" else "failed"
        super().__init__(f"Job {job.id} {ending}.\n\n{report.rstrip()}")
        self.job, self.code = job, job.failure_code


class WaitTimedOut(ModelkilnError, TimeoutError):
    """The job has not ended within `timeout`. It goes on, and `job_id` is its id."""

    def __init__(self, job_id: str, seconds: float) -> None:
        super().__init__(f"Job {job_id} has not ended after {seconds:g} s. It was not cancelled.")
        self.job_id = job_id


class BadDownload(ModelkilnError):
    """An artifact is missing or has the wrong hash, or the job has not ended.

    An artifact whose name contains a path is refused in the same way.
    """


class InTheWay(ModelkilnError, ValueError):
    """A result would replace a file of yours, which the message names. Nothing was replaced."""


class DiskFull(OSError):
    """The disk or the quota ran out. An earlier result is left as it was.

    `filename` is the folder that was being written to.
    """

    def __str__(self) -> str:
        return text.line(f"The disk that holds {self.filename} is full ({self.strerror}).")


class SaveFailed(ModelkilnError):
    """No saved form of the module computes what the module does. Nothing was sent.

    The message gives the cause for each form.
    """
