"""Takes a job's files from its folder, and removes the rest, whatever the child has left there."""

from __future__ import annotations

import os
import stat
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from modelkiln.contracts.report import Artifact
from modelkiln.contracts.targets import TARGET_FACTS
from modelkiln.diagnose.codes import Code
from modelkiln.diagnose.refusal import Refusal
from modelkiln.sandbox.limits import file_too_large

ARTIFACT_NAMES = (
    *dict.fromkeys(["model.onnx", "model.onnx.data", *(t.artifact for t in TARGET_FACTS.values())]),
    *("state.npz", "checks.npz", "device.zip", "triton.zip", "reproducer.zip"),
)


def take(names: Sequence[str], folder: Path, out: Path, most_bytes: int) -> list[Artifact]:
    """All or none. Sizes and hashes are our own. The job's processes must have ended."""
    for name in names:
        found = (folder / name).lstat() if os.path.lexists(folder / name) else None
        if not (found and stat.S_ISREG(found.st_mode) and found.st_nlink == 1):
            raise Refusal(
                Code.FILE_ACCESS,
                f"The job's {name} is missing, or is a link or other file that is not plain.",
                "No conversion does this by itself. Check where the model came from.",
            )
        if found.st_size > most_bytes:
            raise file_too_large(most_bytes)
        (folder / name).chmod(found.st_mode & 0o666 | 0o600)
    with ThreadPoolExecutor() as threads:
        return list(
            threads.map(Artifact.of, [(folder / name).rename(out / name) for name in names])
        )


@contextmanager
def job_folder(prefix: str, inside: Path | None = None) -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=inside))
    try:
        yield folder
    finally:
        _remove(folder)


def _remove(top: Path) -> None:
    """shutil.rmtree fails on deep nesting, so each inner folder is first moved to the top."""
    free_names = (path for n in count() if not os.path.lexists(path := top / str(n)))
    waiting = [top]
    while waiting and top.exists():
        (folder := waiting.pop()).chmod(0o700)
        for entry in list(folder.iterdir()):
            if stat.S_ISDIR(entry.lstat().st_mode):
                entry.chmod(0o700)
                waiting.append(entry.rename(next(free_names)))
            else:
                entry.unlink()
        if folder != top:
            folder.rmdir()
    if top.exists():
        top.rmdir()
