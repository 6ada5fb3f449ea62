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
        raise ValueError("must be the least, the usual and the greatest size, in that order")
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
    """How to read `s3://` URLs. With no keys, requests are anonymous."""

    endpoint: BaseUrl | None = Field(None, description="Default: Amazon's.")
    region: Region = "us-east-1"
    access_key_id: Secret | None = None
    secret_access_key: Secret | None = None
    session_token: Secret | None = None

    @model_validator(mode="after")
    def _check_pair(self) -> Self:
        if (self.access_key_id is None) != (self.secret_access_key is None):
            raise field_error("secret_access_key", "give it and access_key_id, or neither")
        return self


class HookSettings(_Closed):
    """All of a hook that can be changed."""

    name: Text = ""
    spec: JobSpec = Field(default_factory=JobSpec, description="The default spec of its jobs.")
    endpoint: BaseUrl | None = Field(None, description="The only server that is sent `token`.")
    token: Secret | None = Field(None, description="A bearer token, or `username`'s password.")
    username: Name | None = None
    s3: S3 | None = Field(None, description="standard: how to read `s3://` URLs.")
    pattern: Name | None = Field(None, description="mlflow: models' names. huggingface: files.")
    ranges: dict[Axis, Range] | None = Field(
        None, max_length=256, description="mlflow: least, usual and greatest, by `[INPUT:]AXIS`."
    )
    path: Name | None = Field(None, description="mlflow: the model's file within a version.")
    refs: list[Name] | None = Field(
        None, min_length=1, max_length=32, description="huggingface: default `refs/heads/main`."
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
