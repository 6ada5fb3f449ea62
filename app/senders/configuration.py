"""What an admin says about a hook."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, SecretStr, model_validator

from app.outgoing.urls import BaseUrl
from app.storage import tables
from app.web.signatures import Secret
from app.web.specs import JobSpec, StoredJobSpec
from modelkiln.contracts.fields import Closed, Name, Text, field_error, matching

KindName = Literal["standard", "mlflow", "huggingface"]


def _ordered(sizes: list[int]) -> list[int]:
    if sizes != sorted(sizes):
        raise ValueError("must be the minimum, the usual and the maximum size, in that order")
    return sizes


Axis = Annotated[
    str,
    Field(max_length=255),
    *matching("(.+:)?[0-9]{1,2}", "must be an axis's number, or INPUT:NUMBER as in image:2"),
]
Region = Annotated[str, *matching("[a-z0-9-]{1,64}", "must be a region's name, such as us-east-1")]
Size = Annotated[int, Field(ge=0, lt=2**31)]
Range = Annotated[list[Size], Field(min_length=3, max_length=3), AfterValidator(_ordered)]


class _Closed(Closed):
    model_config = ConfigDict(hide_input_in_errors=True)


class S3(_Closed):
    """How a hook reads `s3://` URLs.

    With no keys, its requests are anonymous. The service's own credentials are never used.
    """

    endpoint: BaseUrl | None = Field(
        None, description="The URL of the S3 server. Default: Amazon's."
    )
    region: Region = Field("us-east-1", description="The bucket's region.")
    access_key_id: Secret | None = Field(None, description="The id of the key to read with.")
    secret_access_key: Secret | None = Field(None, description="The secret of that key.")
    session_token: Secret | None = Field(None, description="The token of a temporary key.")

    @model_validator(mode="after")
    def _check_pair(self) -> Self:
        if (self.access_key_id is None) != (self.secret_access_key is None):
            raise field_error("secret_access_key", "give it and access_key_id, or neither")
        return self


class HookSettings(_Closed):
    """The settings of a hook that can be changed."""

    name: Text = Field("", description="A name for the hook.")
    spec: JobSpec = Field(
        default_factory=JobSpec,
        description="The default spec of its jobs, which may have a `callback`.",
    )
    endpoint: BaseUrl | None = Field(
        None,
        description="The sender's server, which is the only one that is sent `token`. It is "
        "required for `mlflow`, and is the Hub by default for `huggingface`.",
    )
    token: Secret | None = Field(
        None, description="A bearer token for `endpoint`, or the password of `username`."
    )
    username: Name | None = Field(
        None, description="A user name for basic authentication at `endpoint`."
    )
    s3: S3 | None = Field(None, description="For `standard`, how to read `s3://` URLs.")
    pattern: Name | None = Field(
        None,
        description="A shell pattern, in which `*` also matches `/`. For `mlflow`, it selects "
        "models by name. For `huggingface`, it selects up to 20 files, and by default the model's "
        "folder is converted.",
    )
    ranges: dict[Axis, Range] | None = Field(
        None,
        max_length=256,
        description="For `mlflow`, the minimum, usual and maximum size of each dynamic axis, as "
        'in `{"0": [1, 4, 16], "image:2": [64, 224, 512]}`. A bare number is that axis of every '
        "input, and an unnamed input is `input`. A dynamic first axis with no range is fixed at "
        "1, and any other fails the job.",
    )
    path: Name | None = Field(
        None,
        description="For `mlflow`, the model's file in a version that has neither the pytorch nor "
        "the onnx flavor.",
    )
    refs: list[Name] | None = Field(
        None,
        min_length=1,
        max_length=32,
        description="For `huggingface`, patterns of the refs to follow. Default: "
        "`refs/heads/main`. Pull requests are ignored unless you add `refs/pr/*`, since anyone "
        "can open one.",
    )

    @classmethod
    def of(cls, hook: tables.Hook) -> HookSettings:
        return cls.model_validate(
            hook.settings | {"spec": StoredJobSpec.read(hook.settings["spec"])}
        )

    def revealed(self) -> dict[str, Any]:
        """With its secrets, for the database alone."""
        fields = self.model_dump(include=set(HookSettings.model_fields), exclude_none=True)
        spec = self.spec.model_dump(mode="json", exclude_unset=True)
        if self.spec.callback:
            spec["callback"] = self.spec.callback.revealed()
        return _unwrapped(fields | {"spec": {}}) | {"spec": spec}


def _unwrapped(fields: dict[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return _unwrapped(value)
        return value.get_secret_value() if isinstance(value, SecretStr) else value

    return {name: plain(value) for name, value in fields.items()}
