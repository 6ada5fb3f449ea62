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


def _setting(default: Any, description: str, unset: str = "", past: str = "", **bounds: Any) -> Any:
    """A field with its row in the docs.

    `unset` describes a default that is no plain value. A limit says what happens `past` it.
    """
    row: dict[str, Any] = {"unset": unset, "past": past}
    return Field(default, description=description, json_schema_extra=row, **bounds)


class JobLimits(BaseSettings):
    """The settings that `convert` shares with the service."""

    model_config = SettingsConfigDict(env_prefix="MODELKILN_", env_ignore_empty=True, frozen=True)

    data_dir: Path = _setting(
        Path("modelkiln-data"),
        "The folder for unfinished files, and by default for the database, the blobs and the "
        "queue. It must be on a local disk, and no model may read it.",
    )
    plugins: Annotated[tuple[Path, ...], NoDecode] = _setting(
        (),
        "[Libraries](plugins.md) of TensorRT plugins and torch operators, or folders of them, "
        "between commas",
    )
    timing_cache: Path | None = _setting(
        None,
        "Where TensorRT's [timing cache](engines.md#the-timing-cache) is kept",
        unset="for a worker, `timing` in the data directory; for `convert`, none",
    )
    job_seconds: float = _setting(DEFAULT_SECONDS, "A job's time", past="`timed-out`", gt=0)
    job_memory: ByteSize = _setting(
        ...,
        "A job's resident memory, over all its processes",
        default_factory=default_memory,
        unset="80% of the machine or container",
        past="`out-of-memory`",
        gt=0,
    )
    job_processes: int = _setting(
        Limits.processes, "A job's processes and threads", past="`too-large`", gt=0
    )
    diagnosis_seconds: float = _setting(
        DEFAULT_DIAGNOSIS_SECONDS,
        "Each [search after a failure](diagnosis.md#limits); 0 switches them off",
        past="what was found so far stands",
        ge=0,
    )
    max_file: ByteSize = _setting(
        Limits.file_bytes, "Each file that a job writes", past="`too-large`", gt=0, lt=2**63
    )
    max_unpacked: ByteSize = _setting(
        Limits.unpacked_bytes,
        "The unpacked size of an archive, a model's file or samples. Past 1 GiB, or a 32nd of the "
        "setting if that is more, it is also held to 100 times the packed size.",
        past="`too-large`",
        gt=0,
    )
    max_members: int = _setting(
        Limits.members,
        "Members of such a file, and the number of samples",
        past="`too-large`",
        gt=0,
    )
    max_elements: int = _setting(
        Limits.input_elements,
        "Elements of one input; it can only be lowered",
        past="`too-large`; 422 for a spec past the default",
        gt=0,
        le=MAX_ELEMENTS,
    )
    max_spec: ByteSize = _setting(
        SpecLimits.bytes,
        "A spec's size, and that of any body without a file. YAML is also held to 262,144 "
        "characters.",
        past="413 or 422",
        gt=0,
    )
    max_spec_depth: int = _setting(
        SpecLimits.depth,
        "A spec's nesting. `constants` is also held to 32.",
        past="422",
        ge=4,
        le=200,
    )
    max_log: ByteSize = _setting(
        Limits.log_characters, "Characters in a stage's log", past="cut, with a mark", gt=0
    )
    max_dump: ByteSize = _setting(
        Limits.dump_characters,
        "Characters in a dump; a job's dumps together get 32 times that",
        past="cut, with a mark",
        gt=0,
    )

    @field_validator("plugins", mode="before")
    @classmethod
    def _split(cls, value: Any) -> Any:
        parts = re.split("[,:]", value) if isinstance(value, str) else map(str, value)
        return [Path(part.strip()).expanduser().absolute() for part in parts if part.strip()]

    @field_validator("data_dir", "timing_cache")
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
    host: str = _setting("127.0.0.1", "The address to listen on. The service speaks plain HTTP.")
    port: int = _setting(8000, "The port to listen on; 0 takes a free one", ge=0, le=65535)
    public_url: BaseUrl | None = _setting(
        None, "The start of the links that [webhooks](webhooks.md) carry", unset="where it listens"
    )
    admin_key: SecretStr | None = _setting(
        None, "The operator's key", unset="made at the first start, in `admin.key`"
    )
    secret_key: SecretStr | None = _setting(
        None,
        "The key that [encrypts secrets](security.md#secrets)",
        unset="made at the first start, in the store",
        min_length=32,
    )
    concurrency: int = _setting(1, "How many jobs each worker runs at a time", ge=1, le=256)
    lease_seconds: float = _setting(20, "How long a silent worker keeps its job", ge=1)
    allow_unconfined: bool = _setting(
        False, "With 1, a worker that cannot [confine](security.md#confinement) runs any model."
    )
    retention_days: float | None = _setting(
        None, "The age at which [ended jobs](production.md#retention) are deleted", gt=0, le=36_500
    )
    allowed_hosts: str = _setting(
        "",
        "The private hosts and networks that [may be reached](webhooks.md#the-guard), "
        "between commas",
    )
    stall_seconds: float = _setting(30, "How long another server may stay silent", gt=0, le=3600)
    download_seconds: float = _setting(
        3600, "How long one try at downloading a model may take", gt=0, le=7 * 24 * 3600
    )
    retry_seconds: float = _setting(
        5, "The first pause before a request to another server is repeated", gt=0, le=3600
    )
    database_url: SecretStr | None = _setting(
        None,
        "Jobs, logs, dumps, keys and hooks. Write `postgresql://USER:PASSWORD@HOST:5432/DATABASE`, "
        "with libpq's options such as `?sslmode=verify-full`, or `sqlite:////PATH`.",
        unset="SQLite in the data directory",
    )
    broker_url: SecretStr | None = _setting(
        None,
        "Only the ids that wake a worker, so it needs no persistence. Write "
        "`redis://:PASSWORD@HOST:6379/0`, or `rediss://` for TLS with the certificate checked.",
        unset="a folder in the data directory",
    )
    storage_url: SecretStr | None = _setting(
        None,
        "Uploads and artifacts, named by their SHA-256. Write "
        "`s3://[KEY_ID:SECRET@]BUCKET[/PREFIX][?endpoint=URL&region=NAME]`, or `file:///PATH`.",
        unset="a folder in the data directory",
    )
    max_upload: ByteSize = _setting(
        2**33, "A model or samples file, uploaded or downloaded", past="413; `not-downloaded`", gt=0
    )
    max_queued: int = _setting(
        10_000, "A project's queued jobs and uploads", past="429; a hook's delivery waits", ge=1
    )
    max_storage: ByteSize = _setting(
        1024**4,
        "A project's uploads, samples and artifacts, each distinct file once. Logs and dumps are "
        "not counted. A job that was accepted keeps its results.",
        past="413; a hook's delivery waits, and its download is `too-large`",
        gt=0,
        lt=2**62,
    )
    max_requests: int = _setting(
        6000, "Requests a minute, of one key or hook, in each API process", past="429", ge=1
    )
    max_failed_sign_ins: int = _setting(
        30, "Wrong keys in 10 minutes, from one address, in each API process", past="429", ge=1
    )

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
    """Reads the settings. A flag that was given wins over the environment."""
    try:
        return kind(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        fault = field_errors(error.errors())[0]
        given_as_flag = flags.get(fault.field) is not None
        name = f"--{fault.field}" if given_as_flag else f"MODELKILN_{fault.field.upper()}"
        raise SettingsError(f"{name}: {fault.message}") from None
