"""Puts a whole result into a folder, in place of an earlier one and of nothing else.

It replaces or removes only an earlier report.json, and the files that this lists and that still
have their hashes. Any other file stays, and the job is refused if one is where a result must go.
The job's own inputs count as the user's, even if an earlier report lists them.

The folder is checked before the work and again after it. If a file is in the way only at the end,
nothing is replaced, and the new result is kept in a subfolder `result-XXXXXXXX`.

The result is made in a hidden folder inside it, so the disk needs space for both results. An
interrupt during the swap lets that finish. SIGKILL at that moment can leave files of both results
and no report, and the record then lists them for the next run. Of two runs into one folder, the one
that ends last leaves its result.
"""

from __future__ import annotations

import fcntl
import json
import os
import secrets
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from modelkiln.archive.sidecars import named_beside
from modelkiln.contracts.engine_options import EngineOptions
from modelkiln.contracts.pretrained import files_of
from modelkiln.contracts.report import Artifact, Report
from modelkiln.contracts.spec import Spec
from modelkiln.contracts.targets import TARGET_FACTS
from modelkiln.results.ownership import RECORD, REPORT, Earlier
from modelkiln.sandbox import disk
from modelkiln.sandbox.folders import sweep, work_folder

_LOCK = ".modelkiln-lock"
_MOST_IN_ONE_FILE = 2**31
_MOST_NAMED = 5


class InTheWay(ValueError):
    """A result would take the place of a file that is the user's, or that the job reads."""


class Destination:
    """`spec_file`, like the model, its weights and the samples, is never replaced or removed."""

    def __init__(
        self,
        folder: Path,
        model: Path,
        spec: Spec,
        samples: Path | None = None,
        spec_file: Path | None = None,
        *,
        sidecars: bool = True,
    ) -> None:
        self._folder = folder
        weights = [*files_of(model), *(named_beside(model) if sidecars else ())]
        self._inputs = [file.stat() for file in (*weights, samples, spec_file) if file]
        size = sum(file.stat().st_size for file in weights)
        self._expected = _expected(spec, has_samples=samples is not None, model_bytes=size)

    @contextmanager
    def staging(self, attachments: Iterable[str] = ()) -> Iterator[Path]:
        """An empty folder to make the result in. Raises InTheWay or DiskFull if that is in vain."""
        with disk.naming_the_disk(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            sweep(self._folder)  # what a killed run left may be what fills the disk
            if disk.is_full(self._folder):
                raise disk.DiskFull(self._folder)
            with self._locked():
                faults = self._faults([*self._expected, *attachments], Earlier(self._folder))
            if faults:
                raise InTheWay(f"{faults}; move what is in the way, or choose another folder")
            with work_folder(self._folder) as staged:
                yield staged

    def has_report(self) -> bool:
        return REPORT in Earlier(self._folder).listed

    def deliver(self, staged: Path, report: Report) -> None:
        """Moves the files that `report` lists out of `staged`, and adds the report itself."""
        (staged / REPORT).write_text(report.model_dump_json(indent=2) + "\n", encoding="utf-8")
        files = (*report.artifacts, *report.attachments, Artifact.of(staged / REPORT))
        new = {file.name: file.sha256 for file in files}
        with self._locked():
            earlier = Earlier(self._folder)
            if faults := self._faults(new, earlier):
                aside = staged.rename(self._folder / f"result-{secrets.token_hex(4)}")
                aside.chmod(self._folder.stat().st_mode & 0o755 | 0o700)
                raise InTheWay(f"{faults}; nothing was replaced, and the new result is in {aside}")
            stale = [
                name
                for name in earlier.listed.keys() - new.keys()
                if earlier.unchanged(name) and not self._is_input(name)
            ]
            # Whenever this process is killed, the record tells the next one which files are ours.
            ours = [(name, sha256) for name, hashes in earlier.listed.items() for sha256 in hashes]
            record = [{"name": name, "sha256": sha256} for name, sha256 in (*ours, *new.items())]
            (staged / RECORD).write_text(json.dumps(record), encoding="utf-8")
            try:
                self._swap(staged, new, stale, earlier)
            except (KeyboardInterrupt, SystemExit):  # half of each result would be neither
                self._swap(staged, new, stale, earlier)
                raise

    def _swap(
        self, staged: Path, new: Collection[str], stale: Collection[str], earlier: Earlier
    ) -> None:
        """May be repeated. The folder has no report until the last of the new files is there."""
        folder = self._folder
        if (staged / RECORD).exists():
            for name in new:
                (folder / name).parent.mkdir(exist_ok=True)
            (staged / RECORD).replace(folder / RECORD)
        if (staged / REPORT).exists():
            for name in (REPORT, *stale):
                (folder / name).unlink(missing_ok=True)
        for name in new:
            if (staged / name).exists():
                (staged / name).replace(folder / name)
        for inner in {(folder / name).parent for name in earlier.listed} - {folder}:
            with suppress(OSError):  # it holds other files
                inner.rmdir()
        (folder / RECORD).unlink(missing_ok=True)

    def _faults(self, names: Iterable[str], earlier: Earlier) -> str:
        faults = list(dict.fromkeys(filter(None, (self._fault(name, earlier) for name in names))))
        more = [f"{len(faults) - _MOST_NAMED} more files"] if len(faults) > _MOST_NAMED else []
        named = ", ".join(faults[:_MOST_NAMED] + more)
        return named and f"the results would overwrite {named}"

    def _fault(self, name: str, earlier: Earlier) -> str | None:
        file, inner = self._folder / name, (self._folder / name).parent
        if inner != self._folder and (inner.is_symlink() or inner.is_file()):
            return f"{inner} (which is not a plain folder)"
        if inner.is_dir() and not os.access(inner, os.W_OK):
            return f"{inner} (which cannot be written to)"
        if not os.path.lexists(file):
            return None
        if self._is_input(name):
            return f"{file} (which this job reads)"
        if file.is_symlink() or not file.is_file():
            return f"{file} (which is not a plain file)"
        if name not in earlier.listed:
            return f"{file} (which no earlier report lists)"
        return None if earlier.unchanged(name) else f"{file} (which was changed since its report)"

    def _is_input(self, name: str) -> bool:
        found = (self._folder / name).lstat()
        return any(os.path.samestat(found, given) for given in self._inputs)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """On a file of our own, since the caller may have locked the folder, as flock(1) does."""
        path = self._folder / _LOCK
        while True:
            with path.open("ab") as file:
                with suppress(OSError):  # this file system has no locks
                    fcntl.flock(file, fcntl.LOCK_EX)
                if os.fstat(file.fileno()).st_nlink:  # else the one before us has removed it
                    try:
                        yield
                    finally:
                        path.unlink(missing_ok=True)
                    return


def _expected(spec: Spec, *, has_samples: bool, model_bytes: int) -> list[str]:
    """The files that the job leaves if it succeeds."""
    is_plain = spec.precision == "fp32" and not has_samples and spec.engine == EngineOptions()
    possible = {
        "model.onnx.data": model_bytes > _MOST_IN_ONE_FILE,
        "state.npz": spec.state == "explicit",
        "checks.npz": spec.target == "tensorrt" and not is_plain,
    }
    return [
        *(REPORT, "model.onnx", TARGET_FACTS[spec.target].artifact),
        *(name for name, is_due in possible.items() if is_due),
        *(f"{bundle}.zip" for bundle in spec.bundles),
    ]
