"""A spec as the service takes it: the converter's, and a callback that the converter never sees."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from app.outgoing.urls import Url
from app.storage.tables import Job
from app.web.signatures import StandardSecret
from modelkiln.contracts.parsing import SpecError, field_errors
from modelkiln.contracts.spec import Spec, StoredSpec

_Shape = TypeVar("_Shape", bound=BaseModel)


class Receiver(BaseModel):
    """The server that is sent a callback when a job ends."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    url: Url = Field(
        repr=False,
        description="The URL that callbacks are posted to. It must be a public HTTPS address, "
        "unless `MODELKILN_ALLOWED_HOSTS` lists its host.",
    )
    secret: StandardSecret = Field(
        description="The secret that signs each callback: `whsec_`, then at least 16 bytes in "
        "base64."
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_fields(cls, data: Any) -> Any:
        """Without naming them: in YAML, a missing space makes the secret part of a name."""
        if isinstance(data, dict) and data.keys() - cls.model_fields.keys():
            raise ValueError(f"has an unknown field; the fields are {', '.join(cls.model_fields)}")
        return data

    def revealed(self) -> dict[str, Any]:
        return {"url": self.url, "secret": self.secret.get_secret_value()}


class JobSpec(Spec):
    """How to convert a model. Every field is optional where the upload tells enough."""

    # Excluded from every dump, so no reply, page or stored spec can hold it.
    callback: Receiver | None = Field(  # type: ignore[assignment]
        None, exclude=True, description="The server to call when the job ends. No reply shows it."
    )

    @field_validator("callback", mode="before")
    @classmethod
    def _refuse_callbacks(cls, value: Any) -> Any:
        if isinstance(value, str):
            raise ValueError('must be an object: {"url": "https://…", "secret": "whsec_…"}')
        return value


class StoredJobSpec(JobSpec, StoredSpec):
    pass


ShownSpec = Annotated[JobSpec, BeforeValidator(StoredJobSpec.read)]


def shaped(shape: type[_Shape], fields: Any) -> _Shape:
    """Validates the fields, and raises a SpecError that names those at fault."""
    try:
        return shape.model_validate(fields)
    except ValidationError as error:
        raise SpecError(field_errors(error.errors())) from None


def validate(fields: Mapping[str, Any]) -> JobSpec:
    return shaped(JobSpec, fields)


def callback_in(spec: Spec) -> dict[str, Any] | None:
    return spec.callback.revealed() if isinstance(spec, JobSpec) and spec.callback else None


def with_callback_of(job: Job, fields: Mapping[str, Any]) -> JobSpec:
    return validate({**fields, "callback": job.callback})
