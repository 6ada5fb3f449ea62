"""Why a request came to nothing."""

from __future__ import annotations


class RequestFailed(Exception):
    """Its text is for users, so it never holds a query, a header or a library's own message."""

    def __init__(
        self, cause: str, *hints: str, transient: bool = False, retry_after: float = 0
    ) -> None:
        super().__init__(cause)
        self.cause, self.hints = cause, hints
        self.transient, self.retry_after = transient, retry_after
