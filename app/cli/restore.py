"""`modelkiln restore`: a backup, into empty servers."""

from __future__ import annotations

from argparse import Namespace

from app import settings
from app.cli.backup import reporting
from app.operations.restoring import restore
from app.settings import Settings


def run(options: Namespace) -> int:
    loaded = settings.load(Settings, data_dir=options.data_dir)
    return reporting(
        lambda: restore(loaded, options.folder, skip_lost=options.skip_lost), options, "Restored"
    )
