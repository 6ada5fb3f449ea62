"""The operator's settings, from MODELKILN_* environment variables."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import ByteSize, Field, SecretStr, ValidationError, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from app import addresses
from app.outgoing.policy import Policy
from app.outgoing.urls import BaseUrl
from modelkiln.contracts.limits import (
    DEFAULT_DIAGNOSIS_SECONDS,
    DEFAULT_SECONDS,
    Limits,
    default_memory,
)
from modelkiln.contracts.machine import Machine
from modelkiln.contracts.parsing import SpecLimits, field_errors
from modelkiln.contracts.spec import MAX_ELEMENTS


class SettingsError(ValueError):
    pass


class JobLimits(BaseSettings):
    """The settings that `convert` shares with the service."""

    model_config = SettingsConfigDict(env_prefix="MODELKILN_", env_ignore_empty=True, frozen=True)

    data_dir: Path = Path("modelkiln-data")
    """No model may read it."""
    job_seconds: float = Field(DEFAULT_SECONDS, gt=0)
    job_memory: ByteSize = Field(default_factory=lambda: ByteSize(default_memory()), gt=0)
    diagnosis_seconds: float = Field(DEFAULT_DIAGNOSIS_SECONDS, ge=0)
    job_processes: int = Field(Limits.processes, gt=0)
    max_file: ByteSize = Field(ByteSize(Limits.file_bytes), gt=0, lt=2**63)
    max_unpacked: ByteSize = Field(ByteSize(Limits.unpacked_bytes), gt=0)
    max_members: int = Field(Limits.members, gt=0)
    max_elements: int = Field(Limits.input_elements, gt=0, le=MAX_ELEMENTS)
    max_log: ByteSize = Field(ByteSize(Limits.log_characters), gt=0)
    max_dump: ByteSize = Field(ByteSize(Limits.dump_characters), gt=0)
    max_spec: ByteSize = Field(ByteSize(SpecLimits.bytes), gt=0)
    max_spec_depth: int = Field(SpecLimits.depth, ge=4, le=200)
    plugins: Annotated[tuple[Path, ...], NoDecode] = ()
    """Libraries of TensorRT plugins and of torch's custom operators, or folders of them."""
    timing_cache: Path | None = None

    @field_validator("plugins", mode="before")
    @classmethod
    def _split(cls, value: Any) -> Any:
        parts = re.split("[,:]", value) if isinstance(value, str) else map(str, value)
        return [Path(part.strip()).expanduser().absolute() for part in parts if part.strip()]

    @field_validator("timing_cache")
    @classmethod
    def _expand(cls, path: Path | None) -> Path | None:
        return path and path.expanduser().absolute()

    @property
    def limits(self) -> Limits:
        return Limits(
            seconds=self.job_seconds,
            memory=int(self.job_memory),
            diagnosis_seconds=self.diagnosis_seconds,
            processes=self.job_processes,
            file_bytes=int(self.max_file),
            unpacked_bytes=int(self.max_unpacked),
            members=self.max_members,
            input_elements=self.max_elements,
            log_characters=int(self.max_log),
            dump_characters=int(self.max_dump),
        )

    @property
    def spec_limits(self) -> SpecLimits:
        return SpecLimits(int(self.max_spec), self.max_spec_depth)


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

    def whose_models(self, machine: Machine) -> Literal["anyone", "operator", "nobody"]:
        """Whose models a worker may run there. Unconfined, one could read a broker's password."""
        if machine.confined or self.allow_unconfined:
            return "anyone"
        return "nobody" if self.broker_url else "operator"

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
