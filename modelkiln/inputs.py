"""Settles the inputs of a conversion, from the spec, the samples or the model's own file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

from pydantic import ValidationError

from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.parsing import field_errors
from modelkiln.contracts.report import Finding
from modelkiln.contracts.spec import MAX_ELEMENTS, DType, Input, Spec
from modelkiln.diagnose.codes import Caution, Code
from modelkiln.diagnose.refusal import Refusal, caution
from modelkiln.samples import Samples
from modelkiln.sources.base import Feed, FreeAxis, KnownInput, Source, spec_mismatch


@dataclass(frozen=True)
class SettledInputs:
    shapes: ShapeRange
    samples: list[Feed]
    findings: list[Finding]


def settle(source: Source, spec: Spec, samples: Samples | None) -> SettledInputs:
    findings: list[Finding] = []
    if spec.inputs is not None:
        inputs = spec.inputs
    elif samples is not None:
        inputs = samples.as_inputs([item.name for item in source.known_inputs(spec.constants)])
    else:
        inputs = _from_the_file(source.known_inputs(spec.constants), findings)
    known = source.bind(inputs, spec.constants)
    stored = samples.dtypes(inputs) if samples else {}
    inputs = [
        _typed(item, item.dtype or own.dtype or stored.get(item.name, "float32"))
        for item, own in zip(inputs, known, strict=True)
    ]
    shapes = ShapeRange(inputs)
    return SettledInputs(shapes, samples.feeds(shapes) if samples else [], findings)


def suggested_spec(source: Source) -> dict[str, Any]:
    """A spec to edit, with null wherever the file does not tell."""
    known = source.known_inputs({})
    spec: dict[str, Any] = {"inputs": [_suggestion(item) for item in known]}
    tensors = {item.name.partition(".")[0] for item in known} | {item.name for item in known}
    signature = source.describe().signature
    if missing := {p.name: None for p in signature if p.required and p.name not in tensors}:
        spec["constants"] = missing
    return spec


def _suggestion(known: KnownInput) -> dict[str, Any]:
    fields: dict[str, Any] = {"name": known.name, "shape": None, "dtype": known.dtype or "float32"}
    if known.shape is None:
        return fields
    ranges = [_range(size, axis) for axis, size in enumerate(known.shape)]
    least, usual, most = ([sizes[end] for sizes in ranges] for end in range(3))
    fields["shape"] = usual
    if least != most:
        names = [size.name if isinstance(size, FreeAxis) else None for size in known.shape]
        fields |= {"min_shape": least, "max_shape": most, "axes": names}
    return fields


def _range(size: int | FreeAxis, axis: int) -> tuple[int | None, int | None, int | None]:
    if isinstance(size, int):
        return size, size, size
    if size.least is not None and size.most is not None and size.most <= MAX_ELEMENTS:
        return size.least, size.example or size.least, size.most
    usual = size.example or (1 if axis == 0 else None)  # a first axis is nearly always the batch
    return usual, usual, usual


def _from_the_file(known: Sequence[KnownInput], findings: list[Finding]) -> list[Input]:
    suggestions = [_suggestion(item) for item in known]
    if unknown := [s["name"] for s in suggestions if s["shape"] is None or None in s["shape"]]:
        raise Refusal(
            Code.INPUT_SHAPES_NEEDED,
            f"The file does not tell the shape of {', '.join(map(repr, unknown))}.",
            f'Give it in the spec, as in {{"inputs": [{{"name": "{unknown[0]}", '
            '"shape": [1, 3, 224, 224]}]}, with min_shape and max_shape for a free axis.',
            "Or send real inputs as `samples`, an .npz file with one array for each input.",
        )
    inputs = [_validated(fields) for fields in suggestions]
    for own, item in zip(known, inputs, strict=True):
        for axis, (size, sizes) in enumerate(zip(own.shape or (), item.ranges(), strict=True)):
            if isinstance(size, FreeAxis) and sizes[0] == sizes[2]:
                summary = (
                    f"The file leaves axis {axis} of '{item.name}' free but gives no range, so it "
                    f"was fixed at {sizes[1]}. Give min_shape and max_shape to keep it free."
                )
                findings.append(caution(Caution.FREE_AXIS_FIXED, summary))
    return inputs


def _typed(item: Input, dtype: str) -> Input:
    return _validated(item.model_dump() | {"dtype": dtype})


def _validated(fields: dict[str, Any]) -> Input:
    if fields["dtype"] not in get_args(DType):
        raise spec_mismatch(
            f"The input '{fields['name']}' is of type {fields['dtype']}, which cannot be tested.",
            f"Make the model take one of {', '.join(get_args(DType))}, and convert it inside.",
        )
    try:
        return Input.model_validate(fields)
    except ValidationError as error:
        fault = field_errors(error.errors())[0]
        raise spec_mismatch(
            f"For the {fields['dtype']} input '{fields['name']}', {fault.field}: {fault.message}.",
            "Give this input in full in the spec.",
        ) from error
