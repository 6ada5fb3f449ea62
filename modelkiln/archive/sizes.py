"""The limits on what an upload unpacks to."""

from __future__ import annotations

import zipfile
from contextlib import suppress
from pathlib import Path

from modelkiln.contracts.limits import Limits, in_force, too_large
from modelkiln.contracts.refusal import Refusal

MOST_GROWTH = 100
ALWAYS_ALLOWED_BYTES = 1024**3
_ENTRIES, _DIRECTORY_BYTES, _SMALLEST_ENTRY = 4, 5, 46
_GREATEST_GROWTH = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
_UNPACK_IT = "Upload only what the model needs, and without compression."


def allowance(upload_bytes: int) -> int:
    """A setting above the default raises what is always allowed in step, so that it does help."""
    most = in_force().unpacked_bytes
    raised = ALWAYS_ALLOWED_BYTES * most // Limits.unpacked_bytes
    return min(most, max(ALWAYS_ALLOWED_BYTES, raised, MOST_GROWTH * upload_bytes))


def too_many_bytes(subject: str, most: int) -> Refusal:
    cause = f"{subject} unpacks to more than {most:,} bytes, the limit for one of its size."
    return too_large(cause, "MAX_UNPACKED", _UNPACK_IT)


def check_members(subject: str, count: int) -> None:
    if count > (most := in_force().members):
        cause = f"{subject} has more than {most:,} files in it, which is the limit."
        raise too_large(cause, "MAX_MEMBERS")


def check_declared_members(path: Path, subject: str) -> None:
    """From a zip's last record, since zipfile reads every entry before it gives one."""
    with suppress(zipfile.BadZipFile, OSError), path.open("rb") as file:
        if end := zipfile._EndRecData(file):  # type: ignore[attr-defined]
            check_members(subject, min(end[_ENTRIES], end[_DIRECTORY_BYTES] // _SMALLEST_ENTRY))


def check_zip(path: Path, subject: str) -> None:
    """For one that a library will read: a model of torch's, or an .npz."""
    check_declared_members(path, subject)
    with zipfile.ZipFile(path) as archive:
        check_members(subject, len(entries := archive.infolist()))
    size = path.stat().st_size
    if sum(_unpacked(entry, size) for entry in entries) > (most := allowance(size)):
        raise too_many_bytes(subject, most)


def _unpacked(entry: zipfile.ZipInfo, archive_bytes: int) -> int:
    """A size that its method cannot reach is damage, which reading it will show."""
    growth = _GREATEST_GROWTH.get(entry.compress_type)
    return min(entry.file_size, growth * archive_bytes) if growth else entry.file_size
