"""An `s3://` URL as an HTTP request.

botocore only signs. Its client would bypass the guard, and would take the service's own credentials
from the environment, which no hook may use.
"""

from __future__ import annotations

from urllib.parse import quote

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from app.addresses import BUCKET_NAME
from app.senders.configuration import S3

SCHEME = "s3://"


def split(url: str) -> tuple[str, str]:
    bucket, _, key = url.removeprefix(SCHEME).partition("/")
    if not (BUCKET_NAME.fullmatch(bucket) and key) or {".", ".."} & set(key.split("/")):
        raise ValueError("must be s3://BUCKET/KEY, with no . or .. in the key")
    return bucket, key


def request(url: str, settings: S3) -> tuple[str, dict[str, str]]:
    bucket, key = split(url)
    amazon = f"s3.{settings.region}.amazonaws.com"
    if settings.endpoint or "." in bucket:  # Amazon's certificate covers no name with a dot
        address = f"{settings.endpoint or f'https://{amazon}'}/{bucket}/{quote(key)}"
    else:
        address = f"https://{bucket}.{amazon}/{quote(key)}"
    if not (settings.access_key_id and settings.secret_access_key):
        return address, {}
    keys = Credentials(
        settings.access_key_id.get_secret_value(),
        settings.secret_access_key.get_secret_value(),
        settings.session_token.get_secret_value() if settings.session_token else None,
    )
    signed = AWSRequest("GET", address)
    S3SigV4Auth(keys, "s3", settings.region).add_auth(signed)
    return address, dict(signed.headers.items())
