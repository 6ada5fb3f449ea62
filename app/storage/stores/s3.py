"""A store in a bucket of Amazon S3, or of any server that speaks its protocol."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import boto3
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
from urllib3.exceptions import HTTPError

from app.addresses import Bucket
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
_PROBE = "probe"


class S3Store:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        try:
            with _outages():
                session = boto3.Session(bucket.key_id, bucket.secret, region_name=bucket.region)
                self._client: Any = session.client("s3", **self._options(_CONFIG))
                self._patient: Any = session.client("s3", **self._options(_PATIENT))
        except ValueError as error:  # of the endpoint
            raise StoreUnavailable(reason(error)) from None

    def _options(self, config: Config) -> dict[str, Any]:
        return {"endpoint_url": self._bucket.endpoint, "config": config}

    def _at(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket.name, "Key": self._bucket.prefix + key}

    def put(self, key: str, file: Path) -> None:
        with _outages():
            if file.stat().st_size < _PARTS.multipart_threshold:
                self.write(key, file.read_bytes())
            else:
                self.check()  # so that a server which hangs is not waited for with patience
                self._patient.upload_file(str(file), **self._at(key), Config=_PARTS)

    def write(self, key: str, content: bytes) -> None:
        with _outages():
            self._client.put_object(Body=content, **self._at(key))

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
        self.write(_PROBE, b"modelkiln can write here.\n")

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
    except ClientError as error:
        fault = error.response.get("Error", {})
        if unless_absent and fault.get("Code") in _ABSENT:
            raise Missing from None
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        is_refusal = status in (401, 403) or fault.get("Code") in _ENDED_TOKEN
        kind = StoreRefuses if is_refusal else StoreUnavailable
        raise kind(f"{fault.get('Code')}: {fault.get('Message')}") from None
    except NoCredentialsError as error:
        raise StoreRefuses(reason(error)) from None
    except (BotoCoreError, Boto3Error, HTTPError) as error:
        raise StoreUnavailable(reason(error)) from None


def _chunks(body: Any) -> Iterator[bytes]:
    with closing(body), _outages():
        yield from body.iter_chunks(CHUNK_BYTES)
