"""Puts a job's files into a folder, in place of an earlier job's and of nothing else."""

from __future__ import annotations

import errno
import json
import os
import re
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from modelkiln_client.errors import DiskFull, InTheWay
from modelkiln_client.locks import folder_locked, in_use
from modelkiln_client.ownership import RECORD, REPORT, Earlier, sha256_of

_PART = re.compile(r"\.[\w.-]+\.[0-9a-f]{32}\.part", re.ASCII)


class Destination:
    """The paths among `inputs` are what the job was made from. None is replaced or removed."""

    def __init__(self, folder: Path, inputs: Iterable[object] = ()) -> None:
        self.folder = folder
        self._inputs = [Path(p).stat() for p in inputs if isinstance(p, (str, os.PathLike))]
        self._parts: dict[str, Path] = {}
        self._cleanup = ExitStack()

    def check(self, names: Iterable[str]) -> None:
        """Finds before the job what would otherwise go wrong after it."""
        folder = self.folder
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        if not nearest.is_dir():
            raise NotADirectoryError(errno.ENOTDIR, "Not a directory", str(nearest))
        if not os.access(nearest, os.W_OK):
            raise PermissionError(errno.EACCES, "Permission denied", str(nearest))
        if nearest == folder:
            with self._naming_the_disk(), folder_locked(folder):
                self._check_free(dict.fromkeys(names), Earlier(folder))

    @contextmanager
    def receiving(self, hashes: Mapping[str, str]) -> Iterator[None]:
        """Write each file with `part` in the block. They take their names if it ends well."""
        with self._naming_the_disk(), self._cleanup:
            self.folder.mkdir(parents=True, exist_ok=True)
            with folder_locked(self.folder):
                self._sweep()
                self._check_free(hashes, Earlier(self.folder))
            yield
            with folder_locked(self.folder):
                self._replace(hashes)

    @contextmanager
    def part(self, name: str) -> Iterator[BinaryIO]:
        with folder_locked(self.folder):  # or a sweep could find it before it is in use
            file = self._begin(name)
        with file:
            yield file
            _settle(file)

    def _begin(self, name: str) -> BinaryIO:
        self._parts[name] = part = self.folder / f".{name}.{uuid.uuid4().hex}.part"
        self._cleanup.callback(part.unlink, missing_ok=True)
        part.touch(exist_ok=False)
        self._cleanup.enter_context(in_use(part))
        return part.open("wb")

    def _sweep(self) -> None:
        for path in self.folder.iterdir():
            if _PART.fullmatch(path.name) and path.is_file():
                with suppress(OSError), in_use(path):
                    path.unlink()

    def _replace(self, hashes: Mapping[str, str]) -> None:
        earlier = Earlier(self.folder)
        self._check_free(hashes, earlier)
        others = earlier.listed.keys() - hashes.keys() if REPORT in hashes else ()
        stale = [name for name in others if earlier.unchanged(name) and not self._is_input(name)]
        # Whenever this process is killed, the record tells the next one which files are ours.
        ours = [(name, sha256) for name, known in earlier.listed.items() for sha256 in known]
        record = [{"name": name, "sha256": sha256} for name, sha256 in {*ours, *hashes.items()}]
        with self._begin(RECORD) as file:
            file.write(json.dumps(record).encode())
            _settle(file)
        try:
            self._swap(hashes, stale, earlier)
        except (KeyboardInterrupt, SystemExit):  # half of each result would be neither
            self._swap(hashes, stale, earlier)
            raise

    def _swap(self, new: Collection[str], stale: Collection[str], earlier: Earlier) -> None:
        """May be repeated. A new report comes last, and until then the folder has none."""
        folder, parts = self.folder, self._parts
        if parts[RECORD].exists():
            parts[RECORD].replace(folder / RECORD)
        if REPORT in new and parts[REPORT].exists():
            for name in (REPORT, *stale):
                (folder / name).unlink(missing_ok=True)
        for name in new:
            if parts[name].exists():
                parts[name].replace(folder / name)
        for inner in {(folder / name).parent for name in earlier.listed} - {folder}:
            with suppress(OSError):  # it holds other files
                inner.rmdir()
        if REPORT in new:
            (folder / RECORD).unlink(missing_ok=True)

    def _check_free(self, hashes: Mapping[str, str | None], earlier: Earlier) -> None:
        found = [(name, self._fault(name, sha256, earlier)) for name, sha256 in hashes.items()]
        if faults := [f"{self.folder / name} ({fault})" for name, fault in found if fault]:
            raise InTheWay(
                f"The result would replace {', '.join(faults)}. "
                "Move what is in the way, or name another folder."
            )

    def _fault(self, name: str, sha256: str | None, earlier: Earlier) -> str | None:
        file = self.folder / name
        if not os.path.lexists(file):
            return None
        if file.is_symlink() or not file.is_file():
            return "which is not a plain file"
        if self._is_input(name):
            return "which this job reads"
        if earlier.unchanged(name) or (sha256 and sha256_of(file) == sha256):
            return None
        if name in earlier.listed:
            return "which was changed since its report"
        return "which no earlier report lists"

    def _is_input(self, name: str) -> bool:
        found = (self.folder / name).lstat()
        return any(os.path.samestat(found, given) for given in self._inputs)

    @contextmanager
    def _naming_the_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise DiskFull(error.errno, error.strerror, str(self.folder.absolute())) from None
            raise


def _settle(file: BinaryIO) -> None:
    """Or a power cut could leave the new name on a file with no content."""
    file.flush()
    os.fsync(file.fileno())
