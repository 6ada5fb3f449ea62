"""The grammar of `modelkiln keys`."""

from __future__ import annotations

import argparse
from pathlib import Path

from app.cli import help_texts


def add_to(keys: argparse.ArgumentParser) -> None:
    actions = keys.add_subparsers(dest="action", required=True, metavar="ACTION")
    create = help_texts.CREATE_KEY.add_to(actions)
    create.add_argument("--project", required=True, help="the project that the key belongs to")
    create.add_argument(
        "--role",
        required=True,
        choices=["read", "submit", "admin"],
        metavar="ROLE",
        help="`read` sees the project's jobs and webhooks, `submit` also submits, cancels and "
        "deletes jobs, and `admin` also manages webhooks and keys",
    )
    create.add_argument("--name", metavar="TEXT", help="a note on what the key is for")
    create.add_argument(
        "--days", type=float, metavar="N", help="the days until the key expires (default: never)"
    )
    listing = help_texts.LIST_KEYS.add_to(actions)
    revoke = help_texts.REVOKE_KEY.add_to(actions)
    revoke.add_argument("id", metavar="ID", help="the key's id, as `modelkiln keys list` shows it")
    audit = help_texts.AUDIT.add_to(actions)
    audit.add_argument(
        "--limit",
        type=int,
        default=50,
        metavar="N",
        help="how many entries to print, up to 500 (default: %(default)s)",
    )
    for reading in (listing, audit):
        reading.add_argument("--project", help="show only this project (default: all)")
    for action in (create, listing, revoke, audit):
        action.add_argument("--data-dir", type=Path, metavar="DIR", help=help_texts.DATA_DIR)
        action.add_argument("--json", action="store_true", help="print the result as JSON")
