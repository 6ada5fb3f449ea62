"""The operator's settings, from MODELKILN_* environment variables."""

from __future__ import annotations

from pathlib import Path
from typing import Any, TypeVar

from pydantic import ByteSize, Field, SecretStr, ValidationError, field_validator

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
    max_upload: ByteSize = Field(ByteSize(8 * 1024**3), gt=0)
    concurrency: int = Field(1, ge=1, le=256)
    lease_seconds: float = Field(20, ge=1)
    public_url: BaseUrl | None = None
    allowed_hosts: str = ""
    stall_seconds: float = Field(30, gt=0, le=3600)
    download_seconds: float = Field(3600, gt=0, le=7 * 24 * 3600)
    retry_seconds: float = Field(5, gt=0, le=3600)
    database_url: None = None
    broker_url: None = None
    storage_url: None = None

    @field_validator("data_dir")
    @classmethod
    def _absolute(cls, path: Path) -> Path:
        return path.expanduser().absolute()

    @field_validator("allowed_hosts")
    @classmethod
    def _readable(cls, hosts: str) -> str:
        Policy(hosts)
        return hosts

    @field_validator("database_url", "broker_url", "storage_url", mode="before")
    @classmethod
    def _refuse_other_servers(cls, url: Any) -> None:
        if url is not None:
            raise ValueError("this release keeps everything in the data directory; unset it")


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
