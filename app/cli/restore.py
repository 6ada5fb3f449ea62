"""`modelkiln restore`: a backup, into empty servers."""

from __future__ import annotations

from argparse import Namespace

from app import settings
from app.cli.arguments import check_readable
from app.cli.backup import reporting
from app.operations.restore import restore
from app.settings import Settings
from app.storage.encryption import SecretKey


def run(options: Namespace) -> int:
    loaded = settings.load(Settings, data_dir=options.data_dir)
    key = None
    if options.secret_key:
        check_readable(options.secret_key)
        key = SecretKey(options.secret_key.read_text(encoding="utf-8-sig", errors="replace"))
    choices = {"skip_lost": options.skip_lost, "forget_secrets": options.forget_secrets}
    return reporting(lambda: restore(loaded, options.folder, key, **choices), options, "Restored")
