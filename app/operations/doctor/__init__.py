"""The checks of `modelkiln doctor`. They change no row and no schema."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from app import settings
from app.operations.doctor import machine, servers, setup
from app.operations.doctor.findings import Finding
from app.settings import Settings, SettingsError


def examine(data_dir: Path | None, *, with_machine: bool) -> Iterator[Finding]:
    try:
        loaded = settings.load(Settings, data_dir=data_dir)
    except SettingsError as error:
        yield Finding("settings", "fault", str(error), "Correct it. Nothing else was checked.")
        return
    yield from setup.of_settings(loaded)
    yield setup.of_disk(loaded)
    yield from servers.examine(loaded)
    if with_machine:
        yield from machine.examine(loaded)
    else:
        yield Finding("machine", "skipped", "As --skip-machine asks.")
