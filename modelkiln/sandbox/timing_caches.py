"""Keeps a timing cache where no job can reach it. Each job gets a copy, and leaves a file.

A file is named by its hash and never changes. A job's own replaces those that it was given, so two
jobs that overlap leave two, which the next one merges. That needs no lock, and loses nothing.
"""

from __future__ import annotations

import hashlib
import logging
import os
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from modelkiln.contracts.codes import Code
from modelkiln.contracts.report import Report
from modelkiln.sandbox.folders import work_folder

log = logging.getLogger(__name__)

GIVEN, LEFT = ".cache", "merged"
MOST_BYTES = 256 * 1024**2
_MOST_FILES = 16


@dataclass(frozen=True)
class Loan:
    """No fault of the cache may fail a job, so each is only logged."""

    store: Path
    folder: Path
    given: tuple[Path, ...]

    @classmethod
    def of(cls, store: Path, job: Path) -> Loan:
        (folder := job / "timing").mkdir()
        given = []
        for file in sorted(store.glob(f"{'[0-9a-f]' * 64}{GIVEN}"))[:_MOST_FILES]:
            with suppress(OSError):  # another job may just have replaced it
                if (data := _read(file)) is None or _name(data) != file.name:
                    log.warning("The timing cache %s is damaged, and is dropped.", file)
                    file.unlink()
                else:
                    (folder / file.name).write_bytes(data)
                    given.append(file)
        return cls(store, folder, tuple(given))

    def settle(self, report: Report) -> None:
        """The job's processes must have ended."""
        failure = report.failure
        if failure and (failure.code, failure.stage) == (Code.CRASHED, "build"):
            self._drop()  # or one that crashes the builder would do so for every job
        elif report.status == "succeeded":
            self._take_back()

    def _take_back(self) -> None:
        try:
            if self.folder.is_symlink() or not os.path.lexists(self.folder / LEFT):
                return
            if data := _read(self.folder / LEFT):
                self.store.mkdir(parents=True, exist_ok=True)
                with work_folder(self.store, shared=True) as staging:
                    (staged := staging / LEFT).write_bytes(data)
                    kept = staged.replace(self.store / _name(data))
                self._drop(but=kept)
            else:
                self._drop()  # it has outgrown its limit, and starts again
        except OSError as error:
            log.warning("The timing cache in %s was not saved: %s", self.store, error)

    def _drop(self, but: Path | None = None) -> None:
        for file in self.given:
            if file != but:
                with suppress(OSError):
                    file.unlink()


def _read(file: Path) -> bytes | None:
    """None unless it is a plain file within the limit."""
    found = file.lstat()
    is_plain = stat.S_ISREG(found.st_mode) and found.st_nlink == 1
    return file.read_bytes() if is_plain and found.st_size <= MOST_BYTES else None


def _name(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest() + GIVEN
