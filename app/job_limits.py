"""The limits on one job, as settings."""

from __future__ import annotations

from pydantic import ByteSize, Field
from pydantic_settings import BaseSettings, SettingsConfigDict

from modelkiln.sandbox.limits import (
    DEFAULT_DIAGNOSIS_SECONDS,
    DEFAULT_SECONDS,
    Limits,
    default_memory,
)


class JobLimits(BaseSettings):
    """The settings that `convert` shares with the service."""

    model_config = SettingsConfigDict(env_prefix="MODELKILN_", env_ignore_empty=True, frozen=True)

    job_seconds: float = Field(DEFAULT_SECONDS, gt=0)
    job_memory: ByteSize = Field(default_factory=lambda: ByteSize(default_memory()), gt=0)
    diagnosis_seconds: float = Field(DEFAULT_DIAGNOSIS_SECONDS, ge=0)

    @property
    def limits(self) -> Limits:
        return Limits(self.job_seconds, int(self.job_memory), self.diagnosis_seconds)
