"""What a child process is asked to do."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationInfo,
)

from modelkiln.contracts.limits import Limits
from modelkiln.contracts.plugins import Library
from modelkiln.contracts.recipe import Recipe
from modelkiln.contracts.report import Frozen, Report
from modelkiln.contracts.spec import Spec, StoredSpec


def _from_hex(value: Any, info: ValidationInfo) -> Path:
    return Path(os.fsdecode(bytes.fromhex(value))) if info.mode == "json" else Path(value)


AnyPath = Annotated[
    Path,
    PlainValidator(_from_hex),
    PlainSerializer(lambda path: os.fsencode(path).hex(), when_used="json"),
]
"""Travels as its bytes, since a name need not be UTF-8 and JSON must be."""


class Examination(Frozen):
    """The report of a failed conversion, and the bounds of each search for more about it."""

    report: Report
    seconds: float
    memory: int


class Request(Frozen):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    model: AnyPath
    folder: AnyPath
    """Empty at the start. Artifacts are left at its top."""
    spec: Annotated[Spec, BeforeValidator(StoredSpec.read)] = Spec()
    inspect_only: bool = False
    machine_only: bool = False
    """Asks about the machine, and touches no model."""
    survey: AnyPath | None = None
    """Asks what this library registers, and touches no model."""
    downloaded: AnyPath | None = None
    """A finished job's folder, whose engine is to be checked on this machine."""
    rebuild: bool = False
    """Whether to check a new engine instead, built from that job's ONNX file."""
    libraries: dict[AnyPath, Library] = {}
    timing_cache: AnyPath | None = None
    """A folder inside `folder`, with copies of the pool's timing caches."""
    samples: AnyPath | None = None
    recipes: tuple[Recipe, ...] = ()
    """Of earlier jobs. The first that fits the model is followed."""
    sidecars: bool = False
    """Whether an ONNX file may read external data from beside it."""
    gpu_lock: AnyPath | None = None
    examination: Examination | None = None
    """If given, the folder is as the failed conversion left it."""
    limits: Limits = Field(default_factory=Limits)
    landlock: int | None = None
    """The version of Landlock with which the child confines itself. With None it does not."""
    private: tuple[AnyPath, ...] = ()
    """Folders that stay closed even where they lie among what a child may read."""
