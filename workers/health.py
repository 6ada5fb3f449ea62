"""Whether this worker could do a job now. One that could not takes none, and says why."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from sqlalchemy import exists, select

from app.settings import SettingsError
from app.storage.backend import Backend
from app.storage.clock import now
from app.storage.outages import OF_THE_DATABASE, StoreRefuses, StoreUnavailable, T, outlast, reason
from app.storage.tables import Worker
from modelkiln import Converter
from modelkiln.sandbox.launcher import WarmParentError

log = logging.getLogger(__name__)

_LOOK_SECONDS = 1
_LEASES_TO_WAIT = 3
_DISK_FULL = "Its disk is full."


class Health:
    """A store may take long to fail, so a thread of its own looks."""

    def __init__(
        self, backend: Backend, converter: Converter, worker: str, stop: threading.Event
    ) -> None:
        self._worker = worker
        self._backend, self._converter, self._stop = backend, converter, stop
        self._store_due_at = 0.0
        self._of_the_store: str | None = None
        self._of_the_converter: str | None = None

    def start(self) -> None:
        threading.Thread(target=self._watch, daemon=True).start()

    def trouble(self) -> str | None:
        if not self._backend.has_space():
            return _DISK_FULL
        return self._of_the_store or self._of_the_converter

    def wait_until_well(self) -> bool:
        """False if the worker is stopping."""
        while self.trouble() and not self._stop.wait(_LOOK_SECONDS / 4):
            pass
        return not self._stop.is_set()

    def note(self, error: BaseException) -> None:
        """Work has met this error. Its cause is then looked at until it has gone."""
        if isinstance(error, StoreUnavailable):
            self._of_the_store = f"It cannot use the store: {reason(error)}"
        elif isinstance(error, WarmParentError):
            self._of_the_converter = str(error)

    def outlast(self, step: Callable[[], T], give_up: threading.Event) -> T:
        """Waits for the store to take finished work, unless it fails for this worker alone."""

        def is_futile(error: Exception, seconds: float) -> bool:
            self.note(error)
            if isinstance(error, StoreRefuses):
                return True
            is_long = seconds > _LEASES_TO_WAIT * self._backend.lease.total_seconds()
            return isinstance(error, StoreUnavailable) and is_long and self._another_is_well()

        return outlast(step, give_up, is_futile)

    def _another_is_well(self) -> bool:
        others = exists().where(Worker.id != self._worker, Worker.live_until > now())
        with suppress(*OF_THE_DATABASE), self._backend.database.reading() as session:
            return bool(session.scalar(select(others)))
        return False

    def _watch(self) -> None:
        told = None
        while not self._stop.is_set():
            try:
                self._look()
            except OF_THE_DATABASE:  # the sweeper says so
                pass
            except (StoreUnavailable, WarmParentError) as error:
                self.note(error)
            except SettingsError as error:
                self._of_the_store = f"It cannot read secrets: {error}"
            except Exception:
                log.exception("The worker could not check itself; it will try again.")
            if (trouble := self.trouble()) and not told:
                log.warning("This worker takes no work for now. %s", trouble)
            elif told and not trouble:
                log.info("This worker takes work again.")
            told = trouble
            self._stop.wait(_LOOK_SECONDS)

    def _look(self) -> None:
        backend = self._backend
        if (was_troubled := bool(self._of_the_store)) or time.monotonic() > self._store_due_at:
            self._store_due_at = time.monotonic() + backend.lease.total_seconds() / 4
            if not backend.shares_the_store():
                raise StoreUnavailable("The API's mark is not in it")
            backend.check_secret_key()
            if was_troubled:  # a write is paid for, and some stores allow only one a second
                backend.blobs.store.check()
                self._of_the_store = None
        if self._of_the_converter:
            self._converter.wait_until_warm()
            self._of_the_converter = None
