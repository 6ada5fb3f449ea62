"""What the user asks for."""

from __future__ import annotations

import difflib
import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    StrictBool,
    StrictInt,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from modelkiln.contracts import notation

DType = Literal[
    "float32", "float16", "float64", "int64", "int32", "int16", "int8", "uint8", "bool"
]  # fmt: skip
TargetName = Literal["tensorrt", "onnx"]
RepairLevel = Literal["safe", "all", "none"]

MAX_ELEMENTS = 2**31 - 1
POOL_NAME = "[A-Za-z0-9_-]{1,64}"
MAX_NESTING = 32
OLDEST_OPSET = 9
NEWEST_OPSET = 24

_INTEGER_LIMITS = {
    "bool": (0, 1),
    "uint8": (0, 255),
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
}
_FLOAT_LIMITS = {"float16": 65504.0, "float32": 3.4e38, "float64": 1e300}
_SHAPE_FIELDS = ("shape", "min_shape", "max_shape")
_NOT_BUILT = {"target": ("executorch", "dlc"), "precision": ("fp16", "bf16", "int8")}


def _printable(text: str) -> str:
    if any(ord(character) < 32 or ord(character) == 127 for character in text):
        raise ValueError("must not contain control characters")
    return text


Name = Annotated[str, Field(min_length=1, max_length=255), AfterValidator(_printable)]
Text = Annotated[str, Field(max_length=1024), AfterValidator(_printable)]
Shape = Annotated[list[Annotated[StrictInt, Field(ge=0)]], Field(max_length=32)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Switch = Annotated[StrictBool, BeforeValidator(notation.switch)]


def field_error(field: str, message: str) -> PydanticCustomError:
    """An error from a check of several fields, laid at the one that the user should change."""
    return PydanticCustomError("spec", "{message}", {"field": field, "message": message})


class _Closed(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_fields(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                nearest = difflib.get_close_matches(str(key), cls.model_fields, n=1, cutoff=0)
                raise field_error(str(key), f"unknown field; did you mean '{nearest[0]}'?")
        return data


class Input(_Closed):
    """One tensor that the model takes."""

    name: Name = Field(description="The ONNX input's name. `a.0` and `a.key` are parts of `a`.")
    shape: Shape = Field(description="The usual shape, which the engine is tuned for.")
    dtype: DType | None = Field(None, description="Default: what the upload says, else float32.")
    min_shape: Shape | None = None
    max_shape: Shape | None = None
    axes: list[Name | None] | None = Field(None, description="A name or null for each axis.")
    low: StrictInt | Number | None = Field(None, description="The least random test value.")
    high: StrictInt | Number | None = Field(None, description="The greatest random test value.")

    _read_dtype = field_validator("dtype", mode="before")(notation.dtype)
    _read_bounds = field_validator("low", "high", mode="before")(notation.number)

    @model_validator(mode="before")
    @classmethod
    def _read_shapes(cls, data: Any) -> Any:
        if isinstance(data, str):
            data = notation.input_fields(data)
        if not isinstance(data, dict):
            return data
        shapes = {field: _shape(field, data[field]) for field in _SHAPE_FIELDS if field in data}
        if data.keys() <= cls.model_fields.keys():  # else the range may only be misspelt
            _close_free_axes(shapes)
        return data | shapes

    @property
    def smallest(self) -> list[int]:
        return self.shape if self.min_shape is None else self.min_shape

    @property
    def largest(self) -> list[int]:
        return self.shape if self.max_shape is None else self.max_shape

    @property
    def element_type(self) -> DType:
        return self.dtype or "float32"

    @property
    def integer_bounds(self) -> tuple[int, int]:
        return int(self.low or 0), 1 if self.high is None else int(self.high)

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        for field in ("min_shape", "max_shape", "axes"):
            value = getattr(self, field)
            if value is not None and len(value) != len(self.shape):
                raise field_error(field, f"has {len(value)} axes, but shape has {len(self.shape)}")
        for axis, (least, usual, most) in enumerate(self.ranges()):
            if least > usual:
                raise field_error("min_shape", f"axis {axis} is {least}, above shape's {usual}")
            if most < usual:
                raise field_error("max_shape", f"axis {axis} is {most}, below shape's {usual}")
        if max([math.prod(self.largest), *self.largest]) > MAX_ELEMENTS:
            field = "shape" if self.max_shape is None else "max_shape"
            raise field_error(field, f"is past the limit of {MAX_ELEMENTS:,} elements")
        return self

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.low is not None and self.high is not None and self.low > self.high:
            raise field_error("low", f"is {self.low}, above high ({self.high})")
        given = {"low": self.low, "high": self.high}
        if self.dtype in _INTEGER_LIMITS:
            least, most = _INTEGER_LIMITS[self.dtype]
            for field, value in given.items():
                if value is not None and (value != int(value) or not least <= value <= most):
                    raise field_error(field, f"{value} is not a value of type {self.dtype}")
            if self.integer_bounds[0] > self.integer_bounds[1]:
                raise field_error("high" if self.high is None else "low", "give both low and high")
            return self
        # With no dtype the upload may yet make this an integer, for which one bound is enough.
        if (self.low is None) != (self.high is None) and (self.dtype or self.high is None):
            raise field_error("high" if self.high is None else "low", "give both low and high")
        for field, value in given.items():
            if value is not None and abs(value) > _FLOAT_LIMITS[self.element_type]:
                raise field_error(field, f"{value} is not a value of type {self.element_type}")
        return self

    def ranges(self) -> list[tuple[int, int, int]]:
        """The least, usual and greatest size of each axis."""
        return list(zip(self.smallest, self.shape, self.largest, strict=True))


def _shape(field: str, value: Any) -> Any:
    try:
        return notation.shape(value)
    except ValueError as error:
        raise field_error(field, str(error)) from None


def _close_free_axes(shapes: dict[str, Any]) -> None:
    """An axis that `shape` leaves open is tuned for its greatest size."""
    least, most = shapes.get("min_shape"), shapes.get("max_shape")
    for field in reversed(_SHAPE_FIELDS):
        sizes = shapes.get(field)
        for axis, size in enumerate(sizes if isinstance(sizes, list) else ()):
            if size not in (notation.FREE, None):
                continue
            place, shown = f"{field}[{axis}]", "null" if size is None else "-1"
            if field != "shape":
                raise field_error(place, f"{shown} is not a size; a range needs a number here")
            if least is None or not isinstance(most, list):
                raise field_error(
                    place,
                    f"{shown} leaves the axis free but gives no range, which an engine needs; "
                    "give min_shape and max_shape, or a fixed size",
                )
            shapes[field][axis] = most[axis] if axis < len(most) else 0


class Tolerance(_Closed):
    """Floats agree where `|got - wanted| <= atol + rtol * |wanted|`."""

    rtol: Number = Field(ge=0)
    atol: Number = Field(ge=0)

    _read_numbers = field_validator("rtol", "atol", mode="before")(notation.number)


class Spec(_Closed):
    """How to convert a model. Every field is optional where the upload tells enough."""

    inputs: list[Input] | None = Field(None, max_length=1024, description="In argument order.")
    constants: dict[str, JsonValue] = Field(
        default_factory=dict, description="The model's other arguments, fixed in the result."
    )
    method: Name = Field("forward", description="Which method of a TorchScript module to convert.")
    state: Literal["refuse", "explicit"] = Field(
        "refuse", description="`explicit` makes state kept between calls into inputs and outputs."
    )
    target: TargetName = "tensorrt"
    precision: Literal["fp32"] = "fp32"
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
    pool: str | None = Field(
        None,
        pattern=f"^{POOL_NAME}$",
        description="The workers to run on. Only the service has any.",
    )
    callback: None = Field(None, description="Only the service takes one.")
    tolerance: Tolerance | None = None
    require_validation: Switch = Field(False, description="Fail if a check cannot run.")
    opset: StrictInt | None = Field(None, ge=OLDEST_OPSET, le=NEWEST_OPSET)
    output_names: list[Name] | None = None
    name: Text | None = Field(None, description="Free text for finding the job.")
    labels: dict[Name, Text] = Field(default_factory=dict, max_length=64)

    _read_keywords = field_validator("state", "repairs", mode="before")(notation.keyword)
    _read_integers = field_validator(
        "opset", "pad_to", "max_repair_nodes", "max_repair_megabytes", mode="before"
    )(notation.integer)

    @field_validator("inputs", mode="before")
    @classmethod
    def _refuse_unordered_inputs(cls, value: Any) -> Any:
        if isinstance(value, dict):
            raise ValueError(
                'must be a list, since order matters: [{"name": "x", "shape": [1, 3]}]. '
                "In YAML, start each input with a dash"
            )
        return [value] if isinstance(value, str) else value

    @field_validator("constants", "labels", mode="before")
    @classmethod
    def _read_empty_section(cls, value: Any) -> Any:
        return {} if value is None else value

    @field_validator("target", "precision", mode="before")
    @classmethod
    def _refuse_what_is_not_built(cls, value: Any, info: ValidationInfo) -> Any:
        value = notation.target(value) if info.field_name == "target" else notation.precision(value)
        if value in _NOT_BUILT[str(info.field_name)]:
            choices = "'tensorrt' or 'onnx'" if info.field_name == "target" else "'fp32'"
            raise ValueError(f"'{value}' is not available in this release; use {choices}")
        return value

    @field_validator("constants", mode="before")
    @classmethod
    def _limit_nesting(cls, value: Any) -> Any:
        level = [value]
        for _ in range(MAX_NESTING):
            level = [
                part
                for item in level
                if isinstance(item, dict | list)
                for part in (item.values() if isinstance(item, dict) else item)
            ]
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
    def _check_names(self) -> Self:
        names = [item.name for item in self.inputs or ()]
        if (index := _first_repeat(names)) is not None:
            raise field_error(f"inputs[{index}].name", f"'{names[index]}' names two inputs")
        names += self.output_names or ()
        if (index := _first_repeat(names)) is not None:
            raise field_error("output_names", f"'{names[index]}' names two tensors")
        return self

    @model_validator(mode="after")
    def _check_named_axes(self) -> Self:
        seen: dict[str, tuple[int, int, int]] = {}
        for index, item in enumerate(self.inputs or ()):
            for name, sizes in zip(item.axes or (), item.ranges(), strict=False):
                if name and seen.setdefault(name, sizes) != sizes:
                    raise field_error(
                        f"inputs[{index}].axes",
                        f"'{name}' has the range {list(sizes)} here, {list(seen[name])} earlier",
                    )
        return self


def _first_repeat(names: Sequence[str]) -> int | None:
    seen: set[str] = set()
    for index, name in enumerate(names):
        if name in seen:
            return index
        seen.add(name)
    return None
