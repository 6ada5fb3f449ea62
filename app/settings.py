"""The operator's settings, from MODELKILN_* environment variables."""

from __future__ import annotations

from pathlib import Path
from typing import Any, TypeVar

from pydantic import ByteSize, Field, SecretStr, ValidationError, ValidationInfo, field_validator

from app import addresses
from app.job_limits import JobLimits as JobLimits
from app.outgoing.policy import Policy
from app.outgoing.urls import BaseUrl
from modelkiln.contracts.parsing import field_errors


class SettingsError(ValueError):
    pass


class Settings(JobLimits):
    data_dir: Path = Field(Path("modelkiln-data"), validate_default=True)
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    admin_key: SecretStr | None = None
    secret_key: SecretStr | None = Field(None, min_length=32)
    max_upload: ByteSize = Field(ByteSize(8 * 1024**3), gt=0)
    concurrency: int = Field(1, ge=1, le=256)
    lease_seconds: float = Field(20, ge=1)
    public_url: BaseUrl | None = None
    allowed_hosts: str = ""
    stall_seconds: float = Field(30, gt=0, le=3600)
    download_seconds: float = Field(3600, gt=0, le=7 * 24 * 3600)
    retry_seconds: float = Field(5, gt=0, le=3600)
    database_url: SecretStr | None = None
    broker_url: SecretStr | None = None
    storage_url: SecretStr | None = None
    retention_days: float | None = Field(None, gt=0, le=36_500)
    max_queued: int = Field(10_000, ge=1)
    max_storage: ByteSize = Field(ByteSize(1024**4), gt=0, lt=2**62)
    max_requests: int = Field(6000, ge=1)
    max_failed_sign_ins: int = Field(30, ge=1)
    allow_unconfined: bool = False

    def is_own_store(self, url: str) -> bool:
        place = self.storage_url and addresses.storage(self.storage_url.get_secret_value())
        if not isinstance(place, addresses.Bucket):
            return False
        return url.startswith(f"s3://{place.name}/{place.prefix}")

    @field_validator("data_dir")
    @classmethod
    def _absolute(cls, path: Path) -> Path:
        return path.expanduser().absolute()

    @field_validator("allowed_hosts")
    @classmethod
    def _readable(cls, hosts: str) -> str:
        Policy(hosts)
        return hosts

    @field_validator("database_url", "broker_url", "storage_url")
    @classmethod
    def _well_formed(cls, url: SecretStr | None, info: ValidationInfo) -> SecretStr | None:
        if url is None:
            return None
        text = url.get_secret_value().strip()
        getattr(addresses, str(info.field_name).removesuffix("_url"))(text)
        return SecretStr(text)


_Kind = TypeVar("_Kind", bound=JobLimits)


def load(kind: type[_Kind], **flags: Any) -> _Kind:
    """A flag that was given wins over the environment."""
    try:
        return kind(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        fault = field_errors(error.errors())[0]
        given_as_flag = flags.get(fault.field) is not None
        name = f"--{fault.field}" if given_as_flag else f"MODELKILN_{fault.field.upper()}"
        raise SettingsError(f"{name}: {fault.message}") from None
