"""What a child process is asked to do: one type for each task."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationInfo,
)

from modelkiln.contracts.limits import Limits
from modelkiln.contracts.machine import Machine
from modelkiln.contracts.plugins import Library
from modelkiln.contracts.recipe import Recipe
from modelkiln.contracts.report import Frozen, Inspection, Report
from modelkiln.contracts.spec import Spec, StoredSpec


def _from_hex(value: Any, info: ValidationInfo) -> Path:
    return Path(os.fsdecode(bytes.fromhex(value))) if info.mode == "json" else Path(value)


AnyPath = Annotated[
    Path,
    PlainValidator(_from_hex),
    PlainSerializer(lambda path: os.fsencode(path).hex(), when_used="json"),
]
"""Travels as its bytes, since a name need not be UTF-8 and JSON must be."""


Result = TypeVar("Result", Report, Inspection, Machine, Library)


class Request(Frozen, Generic[Result]):
    """The terms on which any child works. The converter sets all of them but the folder."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    gives: ClassVar[type[Frozen]]
    """The type of the child's answer."""
    folder: AnyPath
    """The only place where the child may write. Artifacts are left at its top."""
    limits: Limits = Field(default_factory=Limits)
    libraries: dict[AnyPath, Library] = {}
    gpu_lock: AnyPath | None = None
    landlock: int | None = None
    """The version of Landlock with which the child confines itself. With None it does not."""
    private: tuple[AnyPath, ...] = ()
    """Folders that stay closed even where they lie among what a child may read."""


class Upload(Frozen):
    model: AnyPath
    spec: Annotated[Spec, BeforeValidator(StoredSpec.read)] = Spec()
    samples: AnyPath | None = None
    sidecars: bool = False
    """Whether an ONNX file may read external data from beside it."""


class ConvertRequest(Request[Report], Upload):
    """Runs the stages."""

    gives = Report
    task: Literal["convert"] = "convert"
    recipes: tuple[Recipe, ...] = ()
    """Of earlier jobs. The first that fits the model is followed."""
    timing_cache: AnyPath | None = None
    """A folder inside `folder`, with copies of the pool's timing caches."""


class ExamineRequest(Request[Report], Upload):
    """Looks into a failed conversion, in the folder as that left it."""

    gives = Report
    task: Literal["examine"] = "examine"
    report: Report


class InspectRequest(Request[Inspection], Upload):
    """Loads the model and describes it, without running it."""

    gives = Inspection
    task: Literal["inspect"] = "inspect"


class ValidateRequest(Request[Report]):
    """Checks a downloaded job's engine on this machine."""

    gives = Report
    task: Literal["validate"] = "validate"
    downloaded: AnyPath
    rebuild: bool = False
    """Whether to check a new engine instead, built from that job's ONNX file."""


class MachineRequest(Request[Machine]):
    """Describes the machine."""

    gives = Machine
    task: Literal["machine"] = "machine"


class LibraryRequest(Request[Library]):
    """Loads one more of the worker's plugin libraries, and lists what it registers."""

    gives = Library
    task: Literal["library"] = "library"
    library: AnyPath


AnyRequest = Annotated[
    ConvertRequest
    | ExamineRequest
    | InspectRequest
    | ValidateRequest
    | MachineRequest
    | LibraryRequest,
    Field(discriminator="task"),
]
