"""A store in a bucket of Amazon S3, or of any server that speaks its protocol."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import boto3
from boto3.exceptions import Boto3Error, S3UploadFailedError
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
from urllib3.exceptions import HTTPError

from app.addresses import Bucket
from app.outgoing import authorities
from app.storage.outages import StoreRefuses, StoreUnavailable, reason
from app.storage.stores import CHUNK_BYTES, Missing

_CONFIG = Config(
    connect_timeout=3,
    read_timeout=8,
    retries={"mode": "standard", "total_max_attempts": 2},
    max_pool_connections=64,
    # Many servers refuse Amazon's newer checksums. Each blob is checked by its name instead.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)
# To join the parts of a large file can take a server minutes.
_PATIENT = _CONFIG.merge(Config(read_timeout=120, retries={"mode": "standard"}))
_PARTS = TransferConfig(max_concurrency=4)
_ABSENT = {"404", "NoSuchKey", "InvalidRange"}
_ENDED_TOKEN = {"ExpiredToken", "InvalidToken", "TokenRefreshRequired"}
_THROTTLED = {"SlowDown", "TooManyRequests"}
_THROTTLED_TRIES = 3
_PROBE = "probe"


class _Throttled(StoreUnavailable):
    """The store asks for fewer requests."""


class S3Store:
    def __init__(self, bucket: Bucket, ca_file: Path | None = None) -> None:
        self._bucket, self._trusted = bucket, ca_file and authorities.bundle(ca_file)
        try:
            with _outages():
                session = boto3.Session(bucket.key_id, bucket.secret, region_name=bucket.region)
                self._client: Any = session.client("s3", **self._options(_CONFIG))
                self._patient: Any = session.client("s3", **self._options(_PATIENT))
        except ValueError as error:  # of the endpoint
            raise StoreUnavailable(reason(error)) from None

    def _options(self, config: Config) -> dict[str, Any]:
        return {"endpoint_url": self._bucket.endpoint, "config": config, "verify": self._trusted}

    def _at(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket.name, "Key": self._bucket.prefix + key}

    def put(self, key: str, file: Path) -> None:
        if file.stat().st_size < _PARTS.multipart_threshold:
            self.write(key, file.read_bytes())
            return
        self.names(_PROBE)  # so that a server which hangs is not waited for with patience
        self._send(key, partial(self._patient.upload_file, str(file), Config=_PARTS))

    def write(self, key: str, content: bytes) -> None:
        self._send(key, partial(self._client.put_object, Body=content))

    def _send(self, key: str, upload: Callable[..., object]) -> None:
        """R2 and GCS take one write a second to a key. Any other writer has the same bytes."""
        for tries_left in reversed(range(_THROTTLED_TRIES)):
            try:
                with _outages():
                    upload(**self._at(key))
                return
            except _Throttled:
                time.sleep(1)
                if self.has(key):
                    return
                if not tries_left:
                    raise

    def names(self, prefix: str) -> list[str]:
        with _outages():
            found = self._client.list_objects_v2(
                Bucket=self._bucket.name, Prefix=self._at(prefix)["Key"], MaxKeys=100
            )
        return [item["Key"].removeprefix(self._bucket.prefix) for item in found.get("Contents", [])]

    def has(self, key: str) -> bool:
        try:
            with _outages(unless_absent=True):
                self._client.head_object(**self._at(key))
        except Missing:
            return False
        return True

    def read(self, key: str, start: int, end: int) -> Iterator[bytes]:
        wanted = {"Range": f"bytes={start}-{end - 1}"} if end else {}
        with _outages(unless_absent=True):
            reply = self._client.get_object(**self._at(key), **wanted)
        if reply["ContentLength"] != end - start:
            reply["Body"].close()
            raise Missing(key)
        return _chunks(reply["Body"])

    def local(self, key: str) -> Path | None:
        return None

    def remove(self, key: str) -> None:
        with _outages():
            self._client.delete_object(**self._at(key))

    def check(self) -> None:
        # Some servers would make the bucket for whoever puts a file, and so hide a typo.
        self.names(_PROBE)
        # One of 256 keys, since R2 and GCS take only one write a second to a key.
        self.write(f"{_PROBE}s/{secrets.token_hex(1)}", b"modelkiln can write here.\n")

    def create(self) -> None:
        region, name = self._client.meta.region_name, self._bucket.name
        anywhere = self._bucket.endpoint or region in (None, "us-east-1", "aws-global")
        where = {} if anywhere else {"CreateBucketConfiguration": {"LocationConstraint": region}}
        try:
            with _outages(unless_absent=True):
                self._client.head_bucket(Bucket=name)
        except Missing:
            with _outages():
                self._client.create_bucket(Bucket=name, **where)


@contextmanager
def _outages(*, unless_absent: bool = False) -> Iterator[None]:
    try:
        yield
    except (ClientError, S3UploadFailedError) as error:
        response = getattr(error, "response", None) or getattr(error.__context__, "response", {})
        code, message = (response.get("Error", {}).get(name) for name in ("Code", "Message"))
        if unless_absent and code in _ABSENT:
            raise Missing from None
        status, text = (
            response.get("ResponseMetadata", {}).get("HTTPStatusCode"),
            f"{code}: {message}",
        )
        if status in (401, 403) or code in _ENDED_TOKEN:
            raise StoreRefuses(text) from None
        raise (_Throttled if status == 429 or code in _THROTTLED else StoreUnavailable)(
            text
        ) from None
    except NoCredentialsError as error:
        raise StoreRefuses(reason(error)) from None
    except (BotoCoreError, Boto3Error, HTTPError) as error:
        raise StoreUnavailable(reason(error)) from None


def _chunks(body: Any) -> Iterator[bytes]:
    with closing(body), _outages():
        yield from body.iter_chunks(CHUNK_BYTES)
