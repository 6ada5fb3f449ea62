"""One input of a spec."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import Field, StrictInt, field_validator, model_validator

from modelkiln.contracts import notation
from modelkiln.contracts.fields import Closed, Name, Number, Shape, field_error

DType = Literal[
    "float32", "float16", "bfloat16", "float64", "int64", "int32", "int16", "int8", "uint8", "bool"
]  # fmt: skip

ValueKind = Literal["mask", "sorted", "offsets", "splits", "indices", "lengths", "samples"]

MAX_ELEMENTS = 2**31 - 1

INTEGER_LIMITS = {
    "bool": (0, 1),
    "uint8": (0, 255),
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
}
_FLOAT_LIMITS = {"float16": 65504.0, "float32": 3.4e38, "float64": 1e300}
_POSITIONS = ("offsets", "splits", "indices", "lengths")
_SHAPE_FIELDS = ("shape", "min_shape", "max_shape")


def array_type(dtype: str) -> str:
    """Gives the type of the arrays that hold such values. NumPy has no bfloat16."""
    return "float32" if dtype == "bfloat16" else dtype


class Input(Closed):
    """One tensor that the model takes, with its shape range and its values.

    An axis is dynamic where `min_shape` and `max_shape` differ, and the model must accept all three
    shapes. A report lists its inputs in the same form, with what the job found filled in.
    """

    name: Name = Field(
        description="The input's name in the ONNX file and the engine. If it is the name of one "
        "of the model's arguments, it binds to that argument, and otherwise it binds by position. "
        "The parts of a list, tuple or dict are named as in `images.0` or `batch.ids`."
    )
    shape: Shape = Field(
        description="The usual shape, which the engine is tuned for. A spec may also give a shape "
        "as text, such as `1x3x224x224`."
    )
    dtype: DType | None = Field(
        None,
        description="The type of its elements. By default it is what the upload or the samples "
        "say, or else `float32`.",
    )
    min_shape: Shape | None = Field(None, description="The minimum shape. The default is `shape`.")
    max_shape: Shape | None = Field(
        None,
        description=f"The maximum shape, of up to {MAX_ELEMENTS:,} elements. The default is "
        "`shape`.",
    )
    axes: list[Name | None] | None = Field(
        None,
        max_length=notation.MAX_AXES,
        fail_fast=True,
        description="How its axes relate to others, with an entry or null for each axis.\n"
        "- A name, such as `batch`: all axes with that name have the same size.\n"
        "- A sum, such as `past + new` or `2*frames + 1`: it must hold at all three shapes.\n"
        "- `a broadcast with b`: this axis, `a`, equals the axis `b` unless either is 1.\n"
        "- `a at least b`: this axis is never smaller than `b`. Here and in a broadcast, both "
        "axes need the same range.",
    )
    multiple_of: Shape | None = Field(
        None,
        description="For each axis, a positive number that its size is always a multiple of. 1 "
        "allows any size.",
    )
    low: StrictInt | Number | None = Field(
        None,
        description="The lowest value that it holds. Give it together with `high`, though for "
        "integers it defaults to 0. With no bounds, the job chooses them, and the report's "
        "`domain` has its choice.",
    )
    high: StrictInt | Number | None = Field(
        None,
        description="The highest value that it holds, inclusive. If the values decide a size, "
        "`low` and `high` also bound them in the engine's profile.",
    )
    values: ValueKind | None = Field(
        None,
        description="The kind of values that it holds, where random numbers would not be a valid "
        "input. The job finds some kinds by itself.\n"
        "- `mask`: a padding mask, in which each row has ones and then zeros, or the reverse.\n"
        "- `sorted`: values that rise along the last axis.\n"
        "- `offsets`: sorted positions that start at 0.\n"
        "- `splits`: offsets that end at the size itself, as in `cu_seqlens` or a CSR matrix.\n"
        "- `indices`: positions below the size.\n"
        "- `lengths`: counts up to the size.\n"
        "- `samples`: only what your samples hold, cut or repeated to fit other shapes.",
    )
    into: Name | None = Field(
        None,
        description="The name of the axis whose size bounds its offsets, splits, indices or "
        "lengths. Those four kinds need either `into` or `high`.",
    )

    _read_dtype = field_validator("dtype", mode="before")(notation.dtype)
    _read_kind = field_validator("values", mode="before")(notation.keyword)
    _read_bounds = field_validator("low", "high", mode="before")(notation.number)

    @model_validator(mode="before")
    @classmethod
    def _read_shapes(cls, data: Any) -> Any:
        if isinstance(data, str):
            data = notation.input_fields(data)
        if not isinstance(data, dict):
            return data
        shapes = {field: _shape(field, data[field]) for field in _SHAPE_FIELDS if field in data}
        if "multiple_of" in data:
            data = data | {"multiple_of": _shape("multiple_of", data["multiple_of"])}
        if data.keys() <= cls.model_fields.keys():  # else the range may only be misspelt
            _close_dynamic_axes(shapes)
        return data | shapes

    @property
    def smallest(self) -> list[int]:
        return self.shape if self.min_shape is None else self.min_shape

    @property
    def largest(self) -> list[int]:
        return self.shape if self.max_shape is None else self.max_shape

    @property
    def steps(self) -> list[int]:
        return self.multiple_of or [1] * len(self.shape)

    @property
    def element_type(self) -> DType:
        return self.dtype or "float32"

    @property
    def array_type(self) -> str:
        return array_type(self.element_type)

    @property
    def integer_bounds(self) -> tuple[int, int]:
        return int(self.low or 0), 1 if self.high is None else int(self.high)

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        for field in ("min_shape", "max_shape", "axes", "multiple_of"):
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
    def _check_multiples(self) -> Self:
        for axis, (step, sizes) in enumerate(zip(self.steps, self.ranges(), strict=True)):
            if not step:
                raise field_error("multiple_of", f"axis {axis} is 0; 1 allows any size")
            for field, size in zip(("min_shape", "shape", "max_shape"), sizes, strict=True):
                if size % step:
                    field = "shape" if getattr(self, field) is None else field
                    raise field_error(field, f"axis {axis} is {size}, but multiple_of has {step}")
        return self

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if self.into is not None and self.values not in _POSITIONS:
            raise field_error("into", f"needs `values` to be one of {', '.join(_POSITIONS)}")
        if self.values in _POSITIONS and self.into is None and self.high is None:
            raise field_error("values", f"{self.values} need a bound: give `into` or `high`")
        if self.values in _POSITIONS and self.dtype == "bool":
            raise field_error("values", f"{self.values} cannot be of dtype bool")
        return self

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.low is not None and self.high is not None and self.low > self.high:
            raise field_error("low", f"is {self.low}, above high ({self.high})")
        given = {"low": self.low, "high": self.high}
        if self.dtype in INTEGER_LIMITS:
            least, most = INTEGER_LIMITS[self.dtype]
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
            if value is not None and abs(value) > _FLOAT_LIMITS[self.array_type]:
                raise field_error(field, f"{value} is not a value of type {self.element_type}")
        return self

    def holds(self, shape: Sequence[int]) -> bool:
        """Whether a shape is within its range."""
        return len(shape) == len(self.shape) and all(
            least <= size <= most and not size % step
            for size, (least, _, most), step in zip(shape, self.ranges(), self.steps, strict=True)
        )

    def ranges(self) -> list[tuple[int, int, int]]:
        """The minimum, usual and maximum size of each axis."""
        return list(zip(self.smallest, self.shape, self.largest, strict=True))


def _shape(field: str, value: Any) -> Any:
    try:
        return notation.shape(value)
    except ValueError as error:
        raise field_error(field, str(error)) from None


def _close_dynamic_axes(shapes: dict[str, Any]) -> None:
    """Gives an axis that `shape` leaves open its maximum size as the usual one."""
    least, most = shapes.get("min_shape"), shapes.get("max_shape")
    for field in reversed(_SHAPE_FIELDS):
        sizes = shapes.get(field)
        for axis, size in enumerate(sizes if isinstance(sizes, list) else ()):
            if size not in (notation.DYNAMIC, None):
                continue
            place, shown = f"{field}[{axis}]", "null" if size is None else "-1"
            if field != "shape":
                raise field_error(place, f"{shown} is not a size; a range needs a number here")
            if least is None or not isinstance(most, list):
                raise field_error(
                    place,
                    f"{shown} makes the axis dynamic but gives no range, which an engine needs; "
                    "give min_shape and max_shape, or a fixed size",
                )
            shapes[field][axis] = most[axis] if axis < len(most) else 0
