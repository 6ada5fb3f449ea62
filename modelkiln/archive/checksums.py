"""torch does not check a member's checksum, so it would load damaged weights without a word."""

from __future__ import annotations

import zipfile

from modelkiln.archive.kind import ZIP_DAMAGE, ZIP_MAGIC
from modelkiln.archive.wrong.advice import damaged, quoted
from modelkiln.archive.wrong.suspect import Suspect

_CHUNK_BYTES = 1024**2


def check(suspect: Suspect) -> None:
    if not suspect.head.startswith(ZIP_MAGIC):
        return
    with zipfile.ZipFile(suspect.path) as archive:
        for info in archive.infolist():
            if not info.CRC:  # torch can be told to write none
                continue
            try:
                with archive.open(info) as member:
                    while member.read(_CHUNK_BYTES):
                        pass
            except ZIP_DAMAGE as error:
                what = f"is damaged: its part {quoted(info.filename)} is not as it was saved."
                raise damaged(suspect, what, detail=error) from error
