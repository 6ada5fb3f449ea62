"""The operator's settings, from MODELKILN_* environment variables.

Each field's docstring is its row in docs/reference/settings.md, so its links are relative to that
page. "Default:" describes a default that is not a plain value, and "Past the limit:" marks a limit.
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
    """This folder holds unfinished files and, unless their URLs are set, the database, the store
    and the queue. It must be on a local disk. Models cannot read it."""
    plugins: Annotated[tuple[Path, ...], NoDecode] = ()
    """These libraries of TensorRT plugins and custom torch operators are loaded for every job. List
    files or folders, separated by commas or colons. See [TensorRT](tensorrt.md)."""
    timing_cache: Path | None = None
    """TensorRT's timing cache, which makes later builds faster, is kept in this folder. Default:
    `timing` in the data directory for a worker, and none for `convert`."""
    job_seconds: float = Field(Limits.seconds, gt=0)
    """A job may run for this many seconds. Past the limit: It fails with `timed-out`."""
    job_memory: ByteSize = Field(default_factory=lambda: ByteSize(default_memory()), gt=0)
    """A job's processes together may have this much resident memory. Default: 80% of the machine's
    or the container's. Past the limit: The job fails with `out-of-memory`."""
    job_processes: int = Field(Limits.processes, gt=0)
    """A job may have this many processes and threads. Past the limit: It fails with `too-large`."""
    diagnosis_seconds: float = Field(Limits.diagnosis_seconds, ge=0)
    """After a failure, each search for blockers or for a reproducer may take this many seconds.
    With 0, there is no search. Past the limit: The report has what was found so far."""
    max_file: ByteSize = Field(ByteSize(Limits.file_bytes), gt=0, lt=2**63)
    """Each file that a job writes may be this large. Past the limit: The job fails with
    `too-large`."""
    max_unpacked: ByteSize = Field(ByteSize(Limits.unpacked_bytes), gt=0)
    """An archive, a model's file or a file of samples may unpack to this size. One that unpacks to
    more than 1 GiB, or a 32nd of this setting if that is more, is also limited to 100 times its
    packed size. Past the limit: The job fails with `too-large`."""
    max_members: int = Field(Limits.members, gt=0)
    """An archive or a model's file may have this many members, and a job this many samples. Past
    the limit: The job fails with `too-large`."""
    max_elements: int = Field(Limits.input_elements, gt=0, le=MAX_ELEMENTS)
    """One input may have this many elements. You can only lower this limit. Past the limit: The job
    fails with `too-large`. A spec that is past the default gets 422."""
    max_spec: ByteSize = Field(ByteSize(SpecLimits.bytes), gt=0)
    """A spec, and any request body that has no file, may be this large. A spec in YAML is also
    limited to 262,144 characters. Past the limit: The request gets 413 or 422."""
    max_spec_depth: int = Field(SpecLimits.depth, ge=4, le=200)
    """A spec may be nested this many levels deep. Its `constants` have a lower limit.
    Past the limit: The request gets 422."""
    max_log: ByteSize = Field(ByteSize(Limits.log_characters), gt=0)
    """Each stage's log may have this many characters. Past the limit: The log is cut, with a
    note."""
    max_dump: ByteSize = Field(ByteSize(Limits.dump_characters), gt=0)
    """Each IR dump may have this many characters, and all of a job's dumps 32 times as many. Past
    the limit: The dump is cut, with a note."""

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
    """The API listens on this address. It speaks plain HTTP."""
    port: int = Field(8000, ge=0, le=65535)
    """The API listens on this port, and 0 takes a free one. The value `tcp://…`, which Kubernetes
    sets for a Service named `modelkiln`, is ignored."""
    public_url: BaseUrl | None = None
    """Users reach the service at this address, and the links in callbacks start with it. Behind a
    [reverse proxy](operations.md) it may have a path, as in `https://ml.example.com/kiln`. Default:
    the address that the API listens on."""
    admin_key: SecretStr | None = None
    """This is the operator's key, which spans all projects. Give every API the same one. Default:
    made at the first start, and kept in `admin.key` in the data directory."""
    secret_key: SecretStr | None = Field(None, min_length=32)
    """This key [encrypts the secrets](security.md) of hooks and callbacks. Set it to keep the key
    out of the store. It needs 32 characters or more, and must be the same for every API and worker.
    Default: made at the first start, and kept in the store."""
    concurrency: int = Field(1, ge=1, le=256)
    """Each worker runs this many jobs at a time."""
    lease_seconds: float = Field(20, ge=1)
    """If a worker is silent for this many seconds, its jobs are queued again."""
    allow_unconfined: bool = False
    """With 1, a worker that cannot [confine models](security.md) runs anyone's. Set it only if you
    trust everyone who can submit."""
    retention_days: float | None = Field(None, gt=0, le=36_500)
    """The API deletes the jobs that ended more than this many days ago, with their logs and
    artifacts, and the uploads and deliveries of that age that no job uses. Default: jobs are kept
    until you delete them."""
    allowed_hosts: str = ""
    """[Hooks and callbacks](webhooks.md) reach only public addresses over HTTPS, and the hosts and
    networks that are listed here, as in `mlflow.internal:5000,*.ci.internal,10.2.0.0/16`."""
    ca_file: Path | None = None
    """Downloads, callbacks and the store trust the certificate authorities in this PEM file, as
    well as the usual ones."""
    stall_seconds: float = Field(30, gt=0, le=3600)
    """A try at a download or a callback fails if the server is silent for this many seconds."""
    download_seconds: float = Field(3600, gt=0, le=7 * 24 * 3600)
    """One try at downloading a hook's model may take this many seconds."""
    retry_seconds: float = Field(5, gt=0, le=3600)
    """A download or a callback that failed is first tried again after this many seconds. Each later
    pause is three times as long, up to 2 hours."""
    database_url: SecretStr | None = None
    """The database holds jobs, logs, dumps, keys and hooks. Write
    `postgresql://USER:PASSWORD@HOST:5432/DATABASE`, with any of libpq's options such as
    `?sslmode=verify-full`, or `sqlite:////PATH`. Default: SQLite in the data directory."""
    broker_url: SecretStr | None = None
    """The broker only wakes the workers, so it needs no persistence. Write
    `redis://:PASSWORD@HOST:6379/0`, or `rediss://` for TLS with the certificate checked. Default: a
    folder in the data directory."""
    storage_url: SecretStr | None = None
    """The store holds uploads and artifacts, named by their SHA-256. Write
    `s3://[KEY_ID:SECRET@]BUCKET[/PREFIX][?endpoint=URL&region=NAME]` or `file:///PATH`. With no key
    in the URL, boto3 finds one as usual. The key must be able to list, read, write and delete.
    Default: a folder in the data directory."""
    max_upload: ByteSize = Field(ByteSize(8 * 1024**3), gt=0)
    """A model or a file of samples may be this large, whether it is uploaded or downloaded. Past
    the limit: An upload gets 413, and a hook's job fails with `not-downloaded`."""
    max_queued: int = Field(10_000, ge=1)
    """A project may have this many queued jobs and uploads. Past the limit: The request gets 429,
    and a hook's delivery waits."""
    max_storage: ByteSize = Field(ByteSize(1024**4), gt=0, lt=2**62)
    """A project's uploads, samples and artifacts may take this much space. Each distinct file
    counts once, and logs and dumps do not count. A job that was accepted always keeps its results.
    Past the limit: The request gets 413. A hook's delivery waits, and a download that does not fit
    fails with `too-large`."""
    max_requests: int = Field(6000, ge=1)
    """Each key or hook may make this many requests a minute to each API process. Past the limit:
    The request gets 429."""
    max_failed_sign_ins: int = Field(30, ge=1)
    """Each address may send this many wrong keys in 10 minutes to each API process. Past the limit:
    Wrong keys get 429. A project's key still works from that address, and so does the operator's if
    it has worked there before."""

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
