"""The grammar of `modelkiln keys`."""

from __future__ import annotations

import argparse
from pathlib import Path


def add_to(keys: argparse.ArgumentParser) -> None:
    actions = keys.add_subparsers(dest="action", required=True, metavar="ACTION")
    create = actions.add_parser("create", help="make a key, and its project if that is new")
    create.add_argument("--project", required=True)
    create.add_argument("--role", required=True, choices=["read", "submit", "admin"])
    create.add_argument("--name", help="what it is for")
    create.add_argument("--days", type=float, help="until it expires (default: never)")
    listing = actions.add_parser("list", help="show the keys, without their secrets")
    revoke = actions.add_parser("revoke", help="end a key and its dashboard sign-ins")
    revoke.add_argument("id", metavar="ID")
    audit = actions.add_parser("audit", help="show the newest entries of the audit log")
    audit.add_argument("--limit", type=int, default=50, help="(default: %(default)s)")
    for reading in (listing, audit):
        reading.add_argument("--project", help="(default: all)")
    for action in (create, listing, revoke, audit):
        action.add_argument("--data-dir", type=Path, help="(default: ./modelkiln-data)")
        action.add_argument("--json", action="store_true", help="print JSON")
