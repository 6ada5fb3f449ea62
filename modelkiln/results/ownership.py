"""Tells which files of a folder an earlier run wrote. Every other file is the user's."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from modelkiln.contracts.report import Artifact
from modelkiln.sandbox.messages import MOST_REPORT_BYTES

REPORT, MARKDOWN = "report.json", "report.md"
RECORD = ".modelkiln-files.json"
"""Lists our files while no report does: during a swap, or after a download of some artifacts."""

_NAME = re.compile(r"(?:logs/|dumps/)?\w[\w.-]{0,127}", re.ASCII)
_HEADING = b"## modelkiln: "
_SECONDS_TO_WRITE = 0.05
_NOT_A_LIST_OF_OURS = (OSError, ValueError, LookupError, TypeError, RecursionError)


class Earlier:
    """What the folder's report and record list, as they are when this is made."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.listed: dict[str, set[str]] = {}
        """For each name, the hashes with which that file is ours."""
        with suppress(*_NOT_A_LIST_OF_OURS):
            self._add(self._read(RECORD))
        with suppress(*_NOT_A_LIST_OF_OURS):
            report = self._read(REPORT)
            if report["version"] == 1 and report["stages"][0]["name"] == "inspect":
                self._add([*report["artifacts"], *report.get("attachments", ())])
                unhashed = [] if "attachments" in report else self._unhashed(report)
                self._add([{"name": n, "sha256": self._hash(n)} for n in (REPORT, *unhashed)])

    def unchanged(self, name: str) -> bool:
        """Whether the file is listed, and still has that content."""
        if name in self.listed and self._is_plain(name):
            with suppress(OSError):
                return self._hash(name) in self.listed[name]
        return False

    def _add(self, items: list[Mapping[str, str]]) -> None:
        for item in items:
            if _NAME.fullmatch(item["name"]):
                self.listed.setdefault(item["name"], set()).add(item["sha256"])

    def _unhashed(self, report: Mapping[str, Any]) -> list[str]:
        """Without `attachments`, a report only names its logs and dumps, and is written last."""
        folder, stages = self._folder, report["stages"]
        named = {(stage["name"], dump) for stage in stages for dump in stage.get("dumps", ())}
        files = (folder / "dumps").glob("*-[0-9]*-*")
        names = [f"dumps/{f.name}" for f in files if tuple(f.name.split("-", 2)[::2]) in named]
        if self._is_plain(MARKDOWN) and (folder / MARKDOWN).read_bytes().startswith(_HEADING):
            names.append(MARKDOWN)
        if not (names and (folder / "dumps").is_dir()):  # then the command did not write this one
            return []
        names += [f"logs/{stage['name']}.log" for stage in stages]
        ended = (folder / REPORT).stat().st_mtime + _SECONDS_TO_WRITE
        return [n for n in names if self._is_plain(n) and (folder / n).stat().st_mtime <= ended]

    def _read(self, name: str) -> Any:
        file = self._folder / name
        is_readable = self._is_plain(name) and file.stat().st_size <= 4 * MOST_REPORT_BYTES
        return json.loads(file.read_bytes()) if is_readable else None

    def _is_plain(self, name: str) -> bool:
        parts = (Path(name), *Path(name).parents[:-1])
        is_linked = any((self._folder / part).is_symlink() for part in parts)
        return not is_linked and (self._folder / name).is_file()

    def _hash(self, name: str) -> str:
        return Artifact.of(self._folder / name).sha256
