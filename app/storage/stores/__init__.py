"""Where the bytes of blobs lie: in a folder, or in an S3 bucket."""

from __future__ import annotations

from pathlib import Path

from app.addresses import Bucket
from app.storage.stores.base import Missing, Store, key_of
from app.storage.stores.folder import FolderStore

__all__ = ["Missing", "Store", "key_of", "open_store"]


def open_store(place: Bucket | Path) -> Store:
    if isinstance(place, Path):
        return FolderStore(place)
    from app.storage.stores.s3 import S3Store  # boto3 takes a while to import

    return S3Store(place)
