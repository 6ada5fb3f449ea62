"""A folder of one process's unfinished files, which others remove if that process is killed."""

from __future__ import annotations

import os
from contextlib import ExitStack
from pathlib import Path

from app.storage.reserve import LEAST_FREE
from modelkiln.sandbox import folders
from modelkiln.sandbox.disk import free_bytes


class Scratch:
    def __init__(self, root: Path) -> None:
        root.mkdir(mode=0o700, exist_ok=True)
        self._root, self._held = root, ExitStack()
        self.path = self._held.enter_context(folders.work_folder(root))

    def has_space(self) -> bool:
        return os.access(self.path, os.W_OK) and free_bytes(self.path) > LEAST_FREE

    def remove_abandoned(self) -> None:
        folders.sweep(self._root)

    def close(self) -> None:
        self._held.close()
