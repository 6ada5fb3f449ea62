"""What the user asks for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    StrictInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from modelkiln.contracts import notation, relations, releases
from modelkiln.contracts.axis_ranges import AxisRange
from modelkiln.contracts.engine_options import EngineOptions, check_against
from modelkiln.contracts.fields import Closed, Name, Number, Switch, Text, field_error, matching
from modelkiln.contracts.inputs import MAX_ELEMENTS, Input
from modelkiln.contracts.targets import QUANTIZED, TARGET_FACTS, Precision, TargetName

BundleName = Literal["device", "triton"]
RepairLevel = Literal["safe", "all", "none"]

POOL_NAME = "[A-Za-z0-9_-]{1,64}"
PoolName = Annotated[
    str, *matching(POOL_NAME, "must be up to 64 letters, digits, dashes and underscores")
]
MAX_NESTING, MAX_AXIS_NAMES = 32, 256
MAX_INPUTS, MAX_OUTPUTS, MAX_LABELS, MAX_CONSTANT_VALUES = 1024, 4096, 64, 100_000
OLDEST_OPSET = 9
NEWEST_OPSET = 24


class Tolerance(Closed):
    """Floats agree where `|got - wanted| <= atol + rtol * |wanted|`."""

    rtol: Number = Field(ge=0)
    atol: Number = Field(ge=0)

    _read_numbers = field_validator("rtol", "atol", mode="before")(notation.number)


class Accuracy(Closed):
    """A budget for `int8` or `fp8`, on held-out samples. Each bound that is given must hold."""

    error: Number | None = Field(
        None, gt=0, description="The most RMS error, over the output's spread."
    )
    cosine: Number | None = Field(None, gt=0, le=1, description="The least cosine similarity.")
    top1: Number | None = Field(None, gt=0, le=1, description="The least share of equal top-1s.")
    boxes: Number | None = Field(
        None, gt=0, le=1, description="For a detector: the least share of its boxes that match."
    )

    _read_numbers = field_validator("error", "cosine", "top1", "boxes", mode="before")(
        notation.number
    )

    @model_validator(mode="after")
    def _check_not_empty(self) -> Self:
        if (self.error, self.cosine, self.top1, self.boxes) == (None, None, None, None):
            raise field_error("cosine", "give at least one of error, cosine, top1 and boxes")
        return self


class Spec(Closed):
    """How to convert a model. Every field is optional where the upload tells enough."""

    inputs: list[Input] | None = Field(
        None, max_length=MAX_INPUTS, description="In argument order."
    )
    axes: dict[Name, AxisRange] = Field(
        default_factory=dict,
        max_length=MAX_AXIS_NAMES,
        description="In place of `inputs`: the sizes of the axes that the upload names.",
    )
    constants: dict[str, JsonValue] = Field(
        default_factory=dict, description="The model's other arguments, fixed in the result."
    )
    method: Name = Field("forward", description="Which method of a TorchScript module to convert.")
    component: Literal["encoder", "decoder"] | None = Field(
        None, description="The part of a Hugging Face encoder-decoder to convert. Default: both."
    )
    state: Literal["refuse", "explicit"] = Field(
        "refuse", description="`explicit` makes state kept between calls into inputs and outputs."
    )
    target: TargetName = "tensorrt"
    precision: Precision = "fp32"
    io_precision: Literal["fp32", "fp16", "bf16"] = Field(
        "fp32", description="The type of the inputs and outputs that are float32 in the model."
    )
    accuracy: Accuracy | None = Field(None, description="What `int8` or `fp8` may lose.")
    engine: EngineOptions = Field(default_factory=EngineOptions, description="For TensorRT.")
    bundles: list[BundleName] = Field(
        default_factory=list, max_length=2, description="Archives to make for deploying the result."
    )
    tensorrt_release: str | None = Field(
        None,
        description="The TensorRT or JetPack that will build the bundle, as 8.6 or JetPack 6.1.",
    )
    repairs: RepairLevel = "safe"
    pad_to: StrictInt | None = Field(
        None,
        ge=1,
        le=MAX_ELEMENTS,
        description="The most rows that are kept where their number depends on the data.",
    )
    max_repair_nodes: StrictInt = Field(
        20_000, ge=1, description="The most nodes that one repair may add."
    )
    max_repair_megabytes: StrictInt = Field(
        4096, ge=1, description="The largest tensor that a repair may add, at the largest shapes."
    )
    cache: Switch = True
    pool: PoolName | None = Field(
        None, description="The workers to run on. Only the service has any."
    )
    callback: None = Field(None, description="Only the service takes one.")
    tolerance: Tolerance | None = None
    require_validation: Switch = Field(False, description="Fail if a check cannot run.")
    opset: StrictInt | None = Field(None, ge=OLDEST_OPSET, le=NEWEST_OPSET)
    output_names: list[Name] | None = None
    name: Text | None = Field(None, description="Free text for finding the job.")
    labels: dict[Name, Text] = Field(default_factory=dict, max_length=MAX_LABELS)

    _read_target = field_validator("target", mode="before")(notation.target)
    _read_precision = field_validator("precision", "io_precision", mode="before")(
        notation.precision
    )
    _read_keywords = field_validator("state", "repairs", "component", mode="before")(
        notation.keyword
    )
    _read_integers = field_validator(
        "opset", "pad_to", "max_repair_nodes", "max_repair_megabytes", mode="before"
    )(notation.integer)

    _read_release = field_validator("tensorrt_release", mode="before")(releases.read_name)

    @model_validator(mode="before")
    @classmethod
    def _leave_building_to_the_release(cls, fields: Any) -> Any:
        """No engine is built for a release that is named, so the job is one for ONNX."""
        if not isinstance(fields, dict) or fields.get("tensorrt_release") is None:
            return fields
        if (target := notation.target(fields.get("target", "tensorrt"))) not in (
            "tensorrt",
            "onnx",
        ):
            return fields
        if target == "tensorrt" and notation.switch(fields.get("require_validation")) is True:
            raise field_error(
                "require_validation",
                "no engine is built or run for a tensorrt_release; remove it, or set the target "
                "to onnx to require only `verify`",
            )
        return fields | {"target": "onnx", "bundles": fields.get("bundles") or ["device"]}

    @field_validator("output_names", "labels", mode="before")
    @classmethod
    def _limit_names(cls, value: Any, info: ValidationInfo) -> Any:
        """Before the items are checked, each of which could add an error."""
        most = MAX_LABELS if info.field_name == "labels" else MAX_OUTPUTS
        if isinstance(value, dict | list | tuple) and len(value) > most and not cls.is_stored:
            raise ValueError(f"has {len(value):,} items, and the limit is {most:,}")
        return value

    @field_validator("engine", mode="before")
    @classmethod
    def _limit_profiles(cls, value: Any) -> Any:
        profiles = value.get("profiles") if isinstance(value, dict) and not cls.is_stored else None
        for number, inputs in enumerate(profiles if isinstance(profiles, list) else ()):
            if isinstance(inputs, list) and len(inputs) > MAX_INPUTS:
                message = f"has {len(inputs):,} items, and the limit is {MAX_INPUTS:,}"
                raise field_error(f"profiles[{number}]", message)
        return value

    @field_validator("inputs", mode="before")
    @classmethod
    def _refuse_unordered_inputs(cls, value: Any) -> Any:
        if isinstance(value, dict):
            raise ValueError(
                'must be a list, since order matters: [{"name": "x", "shape": [1, 3]}]. '
                "In YAML, start each input with a dash"
            )
        return [value] if isinstance(value, str) else value

    @field_validator("axes", "constants", "labels", "engine", mode="before")
    @classmethod
    def _read_empty_section(cls, value: Any) -> Any:
        return {} if value is None else value

    @field_validator("bundles", mode="before")
    @classmethod
    def _read_bundles(cls, value: Any) -> Any:
        names = value.split(",") if isinstance(value, str) else value or []
        return [*map(notation.keyword, names)] if isinstance(names, list) else value

    @field_validator("constants", mode="before")
    @classmethod
    def _limit_constants(cls, value: Any) -> Any:
        level, count = [value], 0
        for _ in range(MAX_NESTING):
            level = [
                part
                for item in level
                if isinstance(item, dict | list)
                for part in (item.values() if isinstance(item, dict) else item)
            ]
            if (count := count + len(level)) > MAX_CONSTANT_VALUES and not cls.is_stored:
                raise ValueError(f"is past the limit of {MAX_CONSTANT_VALUES:,} values")
        if level:
            raise ValueError(f"is nested more than {MAX_NESTING} deep")
        return value

    @field_validator("callback", mode="before")
    @classmethod
    def _refuse_callbacks(cls, value: Any) -> Any:
        if value is not None:
            raise ValueError(
                "needs the service, and is not available in `modelkiln convert` or the library; "
                "remove it, or submit the job to `modelkiln serve`"
            )

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        TARGET_FACTS[self.target].check(self.precision, self.inputs or (), self.bundles)
        check_against(self.engine, self.target, self.precision, self.inputs, self.bundles)
        return self

    @model_validator(mode="after")
    def _check_release(self) -> Self:
        if name := self.tensorrt_release:
            if self.target != "onnx":
                raise field_error("tensorrt_release", f"is not for the target {self.target}")
            releases.check_against(name, self.precision, self.opset, self.engine)
        return self

    @model_validator(mode="after")
    def _check_axes(self) -> Self:
        if self.axes and self.inputs is not None:
            raise field_error("axes", "cannot go with `inputs`, which has its own ranges")
        return self

    @model_validator(mode="after")
    def _check_accuracy(self) -> Self:
        if self.accuracy and not self.is_quantizing:
            message = f"is for int8 and fp8; {self.precision} is held to `tolerance`"
            raise field_error("accuracy", message)
        return self

    @model_validator(mode="after")
    def _check_io_precision(self) -> Self:
        if self.io_precision == "fp32":
            return self
        if self.io_precision != ("fp16" if self.is_quantizing else self.precision):
            fitting = "fp16, int8 or fp8" if self.io_precision == "fp16" else "bf16"
            message = f"{self.io_precision} needs `precision` to be {fitting}, not {self.precision}"
            raise field_error("io_precision", message)
        if self.state == "explicit":
            raise field_error("io_precision", "cannot go with explicit state, which stays float32")
        return self

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        names = [item.name for item in self.inputs or ()]
        if (index := _first_repeat(names)) is not None:
            raise field_error(f"inputs[{index}].name", f"'{names[index]}' names two inputs")
        names += self.output_names or ()
        if (index := _first_repeat(names)) is not None:
            raise field_error("output_names", f"'{names[index]}' names two tensors")
        return self

    @property
    def is_quantizing(self) -> bool:
        return self.precision in QUANTIZED

    @property
    def repaired_for(self) -> TargetName:
        """The target whose rules may rewrite the graph."""
        return "tensorrt" if self.tensorrt_release else self.target

    is_stored: ClassVar[bool] = False

    @model_validator(mode="after")
    def _check_named_axes(self) -> Self:
        relations.check(self.inputs or (), is_stored=self.is_stored)
        return self


class StoredSpec(Spec):
    """A spec that was accepted once, perhaps by an earlier release."""

    is_stored = True

    @classmethod
    def read(cls, value: Any) -> Spec:
        return value if isinstance(value, Spec) else cls.model_validate(value)


def _first_repeat(names: Sequence[str]) -> int | None:
    seen: set[str] = set()
    for index, name in enumerate(names):
        if name in seen:
            return index
        seen.add(name)
    return None
