"""The operator's settings, from MODELKILN_* environment variables.

Each field's docstring is its row in the docs. "Unset:" describes a default that is no plain value,
and "Past it:" marks a limit.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import ByteSize, Field, SecretStr, ValidationError, ValidationInfo, field_validator
from pydantic_core import PydanticUseDefault
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from app import addresses
from app.outgoing import authorities, urls
from app.outgoing.policy import Policy
from app.outgoing.urls import BaseUrl
from modelkiln.contracts.inputs import MAX_ELEMENTS
from modelkiln.contracts.limits import Limits, default_memory
from modelkiln.contracts.machine import Machine
from modelkiln.contracts.parsing import SpecLimits, field_errors


class SettingsError(ValueError):
    pass


class JobLimits(BaseSettings):
    """The settings that `convert` shares with the service."""

    model_config = SettingsConfigDict(
        env_prefix="MODELKILN_", env_ignore_empty=True, frozen=True, use_attribute_docstrings=True
    )

    data_dir: Path = Path("modelkiln-data")
    """The folder for unfinished files, and by default for the database, the blobs and the queue. It
    must be on a local disk, and no model may read it."""
    plugins: Annotated[tuple[Path, ...], NoDecode] = ()
    """[Libraries](plugins.md) of TensorRT plugins and torch operators, or folders of them, between
    commas."""
    timing_cache: Path | None = None
    """Where TensorRT's [timing cache](engines.md#the-timing-cache) is kept. Unset: for a worker,
    `timing` in the data directory; for `convert`, none."""
    job_seconds: float = Field(Limits.seconds, gt=0)
    """A job's time. Past it: `timed-out`."""
    job_memory: ByteSize = Field(default_factory=lambda: ByteSize(default_memory()), gt=0)
    """A job's resident memory, over all its processes. Unset: 80% of the machine or container. Past
    it: `out-of-memory`."""
    job_processes: int = Field(Limits.processes, gt=0)
    """A job's processes and threads. Past it: `too-large`."""
    diagnosis_seconds: float = Field(Limits.diagnosis_seconds, ge=0)
    """Each [search after a failure](diagnosis.md#limits); 0 switches them off. Past it: what was
    found so far stands."""
    max_file: ByteSize = Field(ByteSize(Limits.file_bytes), gt=0, lt=2**63)
    """Each file that a job writes. Past it: `too-large`."""
    max_unpacked: ByteSize = Field(ByteSize(Limits.unpacked_bytes), gt=0)
    """The unpacked size of an archive, a model's file or samples. Past 1 GiB, or a 32nd of the
    setting if that is more, it is also held to 100 times the packed size. Past it: `too-large`."""
    max_members: int = Field(Limits.members, gt=0)
    """Members of such a file, and the number of samples. Past it: `too-large`."""
    max_elements: int = Field(Limits.input_elements, gt=0, le=MAX_ELEMENTS)
    """Elements of one input; it can only be lowered. Past it: `too-large`; 422 for a spec past the
    default."""
    max_spec: ByteSize = Field(ByteSize(SpecLimits.bytes), gt=0)
    """A spec's size, and that of any body without a file. YAML is also held to 262,144 characters.
    Past it: 413 or 422."""
    max_spec_depth: int = Field(SpecLimits.depth, ge=4, le=200)
    """A spec's nesting. `constants` is also held to 32. Past it: 422."""
    max_log: ByteSize = Field(ByteSize(Limits.log_characters), gt=0)
    """Characters in a stage's log. Past it: cut, with a mark."""
    max_dump: ByteSize = Field(ByteSize(Limits.dump_characters), gt=0)
    """Characters in a dump; a job's dumps together get 32 times that. Past it: cut, with a mark."""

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
    host: str = "127.0.0.1"
    """The address to listen on. The service speaks plain HTTP."""
    port: int = Field(8000, ge=0, le=65535)
    """The port to listen on; 0 takes a free one. The `tcp://…` that Kubernetes sets for a Service
    named `modelkiln` is ignored."""
    public_url: BaseUrl | None = None
    """The address at which users reach the service, which may have a
    [path](production.md#behind-a-reverse-proxy). Links start with it. Unset: where it listens."""
    admin_key: SecretStr | None = None
    """The operator's key. Unset: made at the first start, in `admin.key`."""
    secret_key: SecretStr | None = Field(None, min_length=32)
    """The key that [encrypts secrets](security.md#secrets). Unset: made at the first start, in the
    store."""
    concurrency: int = Field(1, ge=1, le=256)
    """How many jobs each worker runs at a time."""
    lease_seconds: float = Field(20, ge=1)
    """How long a silent worker keeps its job."""
    allow_unconfined: bool = False
    """With 1, a worker that cannot [confine](security.md#confinement) runs any model."""
    retention_days: float | None = Field(None, gt=0, le=36_500)
    """The age at which [ended jobs](production.md#retention) are deleted."""
    allowed_hosts: str = ""
    """The private hosts and networks that [may be reached](webhooks.md#the-guard), between
    commas."""
    ca_file: Path | None = None
    """A PEM file of [private certificate authorities](production.md#proxies-and-certificates), for
    downloads, callbacks and the store."""
    stall_seconds: float = Field(30, gt=0, le=3600)
    """How long another server may stay silent."""
    download_seconds: float = Field(3600, gt=0, le=7 * 24 * 3600)
    """How long one try at downloading a model may take."""
    retry_seconds: float = Field(5, gt=0, le=3600)
    """The first pause before a request to another server is repeated."""
    database_url: SecretStr | None = None
    """Jobs, logs, dumps, keys and hooks. Write `postgresql://USER:PASSWORD@HOST:5432/DATABASE`,
    with libpq's options such as `?sslmode=verify-full`, or `sqlite:////PATH`. Unset: SQLite in the
    data directory."""
    broker_url: SecretStr | None = None
    """Only the ids that wake a worker, so it needs no persistence. Write
    `redis://:PASSWORD@HOST:6379/0`, or `rediss://` for TLS with the certificate checked. Unset: a
    folder in the data directory."""
    storage_url: SecretStr | None = None
    """Uploads and artifacts, named by their SHA-256. Write
    `s3://[KEY_ID:SECRET@]BUCKET[/PREFIX][?endpoint=URL&region=NAME]`, or `file:///PATH`. Unset: a
    folder in the data directory."""
    max_upload: ByteSize = Field(ByteSize(8 * 1024**3), gt=0)
    """A model or samples file, uploaded or downloaded. Past it: 413; `not-downloaded`."""
    max_queued: int = Field(10_000, ge=1)
    """A project's queued jobs and uploads. Past it: 429; a hook's delivery waits."""
    max_storage: ByteSize = Field(ByteSize(1024**4), gt=0, lt=2**62)
    """A project's uploads, samples and artifacts, each distinct file once. Logs and dumps are not
    counted. A job that was accepted keeps its results. Past it: 413; a hook's delivery waits, and
    its download is `too-large`."""
    max_requests: int = Field(6000, ge=1)
    """Requests a minute, of one key or hook, in each API process. Past it: 429."""
    max_failed_sign_ins: int = Field(30, ge=1)
    """Wrong keys in 10 minutes, from one address, in each API process. Past it: 429."""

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

    @property
    def path_prefix(self) -> str:
        """The path of the public URL, percent-encoded. It is empty, or starts with a slash."""
        return urls.parse(self.public_url).raw_path.decode().rstrip("/") if self.public_url else ""

    @field_validator("port", mode="before")
    @classmethod
    def _pass_over_service_link(cls, port: Any) -> Any:
        """Kubernetes sets MODELKILN_PORT=tcp://… in each pod, if a Service is named `modelkiln`."""
        if isinstance(port, str) and port.startswith("tcp://"):
            raise PydanticUseDefault
        return port

    @field_validator("ca_file")
    @classmethod
    def _holds_certificates(cls, file: Path | None) -> Path | None:
        return file and authorities.check(file.expanduser().absolute())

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
