"""The limits on one job, as settings."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import ByteSize, Field, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from modelkiln.contracts.limits import (
    DEFAULT_DIAGNOSIS_SECONDS,
    DEFAULT_SECONDS,
    Limits,
    default_memory,
)
from modelkiln.contracts.parsing import SpecLimits
from modelkiln.contracts.spec import MAX_ELEMENTS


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
