"""A body that names a model's URL, as a training script sends it."""

from __future__ import annotations

import base64
import hmac
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any
from urllib.parse import unquote

from pydantic import BaseModel, Field, field_validator

from app.outgoing import urls
from app.outgoing.guard import Guard, Reply
from app.senders import proofs, s3
from app.senders.base import Check, Event, Ignored, Model, quoted
from app.senders.configuration import S3, HookSettings
from app.web import signatures, specs
from app.web.problems import invalid
from app.web.specs import shaped

TYPE = "model.saved"
_HEADERS = ("webhook-id", "webhook-timestamp", "webhook-signature")
_WANDB = "x-wandb-signature"


class _Source(BaseModel):
    url: str = Field(
        max_length=8192,
        description="Where to download the model: `https://…`, which may be a signed URL, or "
        "`s3://BUCKET/KEY`.",
    )
    sha256: str | None = Field(
        None,
        pattern="^[0-9a-fA-F]{64}$",
        description="The file's hash, which the download is checked against.",
    )
    spec: dict[str, Any] = Field(
        {},
        description="Fields of a `JobSpec`, which may also stand beside `url`. They replace those "
        "of the hook's spec, except that `labels` are merged.",
    )

    @field_validator("url")
    @classmethod
    def _check(cls, url: str) -> str:
        if url.startswith("wandb-artifact:"):
            raise ValueError(
                "is a reference of Weights & Biases, which cannot be downloaded. Have the training "
                "script submit the file, or send the URL of a copy"
            )
        if not url.startswith((s3.SCHEME, "https://", "http://")):
            raise ValueError("must start with https:// or s3://")
        (s3.split if url.startswith(s3.SCHEME) else urls.parse)(url)
        return url


class StandardDelivery(_Source):
    """The body that a `standard` hook takes, signed as Standard Webhooks defines.

    A repeated delivery is recognised by its `webhook-id` header.
    """

    type: str = Field(
        TYPE, description="Any other type is ignored. The other fields may also be inside `data`."
    )


class SavedModel(Event):
    OWN_SETTINGS = ("s3",)
    NEEDS_LOOKUP = False

    def __init__(self, settings: HookSettings, body: dict[str, Any]) -> None:
        super().__init__(settings, body)
        if body.get("type", TYPE) != TYPE:
            raise Ignored(f"The type is {quoted(body['type'])}; only {TYPE} is handled.")
        data = body["data"] if isinstance(body.get("data"), dict) else body
        self._source = source = shaped(_Source, data)
        ours = ("type", "timestamp", *_Source.model_fields)
        self._fields = source.spec | {key: value for key, value in data.items() if key not in ours}
        given = specs.validate(self._fields)
        path = source.url if source.url.startswith(s3.SCHEME) else urls.shown(source.url)
        last = unquote(path.removesuffix("?…").rpartition("/")[2])
        self._filename = "".join(filter(str.isprintable, last))[:255] or "model"
        self.name, self.labels = given.name or self._filename, given.labels

    @classmethod
    def check_settings(cls, settings: HookSettings) -> None:
        super().check_settings(settings)
        if settings.token and not settings.endpoint:
            raise invalid("endpoint", "is required with `token`, as the one server that gets it")

    @classmethod
    def check_secret(cls, secret: str) -> None:
        signatures.check_standard(secret)

    @classmethod
    def verify(cls, headers: Mapping[str, str], body: bytes, secrets: Sequence[str]) -> str | None:
        if _WANDB not in headers:
            return proofs.check_signed(headers, _HEADERS, body, map(signatures.key_of, secrets))
        digests = [hmac.digest(secret.encode(), body, "sha256") for secret in secrets]
        # Its documentation has base64, and receivers that others have written expect hex.
        forms = [form for d in digests for form in (d.hex(), base64.b64encode(d).decode())]
        if not proofs.any_equal([headers[_WANDB]], forms):
            raise proofs.unproved("The signature does not match the hook's secret.")
        return None  # it has no id, and two versions of a model can have the same body

    def models(self, guard: Guard) -> list[Model]:
        sha256 = self._source.sha256 and self._source.sha256.lower()
        return [Model(self._filename, self._source.url, self.spec(**self._fields), sha256)]

    def get(
        self, guard: Guard, url: str, seconds: float, check: Check = lambda: None
    ) -> AbstractContextManager[Reply]:
        if not url.startswith(s3.SCHEME):
            return super().get(guard, url, seconds)
        address, headers = s3.request(url, self.settings.s3 or S3())
        return guard.open(address, seconds=seconds, headers=headers)
