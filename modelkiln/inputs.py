"""Settles the inputs of a conversion, from the spec, the samples or the model's own file."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
from pydantic import ValidationError

from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.parsing import field_errors
from modelkiln.contracts.report import Finding
from modelkiln.contracts.spec import MAX_ELEMENTS, DType, Input, Spec
from modelkiln.diagnose.codes import Caution, Code
from modelkiln.diagnose.refusal import Refusal, caution
from modelkiln.samples import Samples
from modelkiln.sandbox.limits import in_force, too_large
from modelkiln.sources.base import Feed, FreeAxis, KnownInput, Source, spec_mismatch
from modelkiln.sources.explicit_state import PREFIX as STATE_PREFIX
from modelkiln.sources.torchscript import TorchScriptSource
from modelkiln.verify import trials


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
        known = source.known_inputs(spec.constants)
        ranks = [None if item.shape is None else len(item.shape) for item in known]
        inputs = samples.as_inputs([item.name for item in known], ranks)
    else:
        inputs = _from_the_file(source.known_inputs(spec.constants), findings)
    given_state = [
        i for i in inputs if spec.state == "explicit" and i.name.startswith(STATE_PREFIX)
    ]
    inputs = [item for item in inputs if item not in given_state]
    known = source.bind(inputs, spec.constants)
    stored = samples.dtypes(inputs) if samples else {}
    inputs = [
        _typed(item, item.dtype or own.dtype or stored.get(item.name, "float32"))
        for item, own in zip(inputs, known, strict=True)
    ]
    if samples is None:
        findings += [
            _barely_tested(i) for i in inputs if "int" in i.element_type and i.high is None
        ]
    shapes = ShapeRange(inputs)
    feeds = samples.feeds(shapes) if samples else []
    if spec.state == "explicit" and isinstance(source, TorchScriptSource):
        shapes, feeds = _with_state(source, shapes, feeds, given_state)
    return SettledInputs(shapes, feeds, findings)


def _with_state(
    source: TorchScriptSource, shapes: ShapeRange, feeds: list[Feed], given: list[Input]
) -> tuple[ShapeRange, list[Feed]]:
    """Adds an input for each attribute that the model changes. Samples get its saved value."""
    usual = trials.draw(shapes, trials.Trial("usual", {}), np.random.default_rng(0))
    before = source.state()
    for feed in (*feeds, usual):
        with suppress(Exception):  # computing the references reports it
            source.run(feed)
    after = source.state()
    parts = source.expose_state([name for name in before if before[name] != after[name]])
    specified = {item.name: item for item in given}
    state = [
        _typed(specified.pop(part.input, part.default_input()), part.initial.dtype.name)
        for part in parts
    ]
    if specified:
        raise spec_mismatch(
            f"The model has no state for the input '{next(iter(specified))}'.",
            f"Its state is: {', '.join(part.input for part in parts) or 'none'}.",
        )
    initial = {part.input: part.initial for part in parts}
    return ShapeRange([*shapes.inputs, *state]), [{**f, **initial} for f in feeds or [usual]]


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


def _barely_tested(item: Input) -> Finding:
    summary = (
        f"The integers in '{item.name}' were tested only up to 1. Give the `low` and `high` of "
        "their real values, or send samples."
    )
    return caution(Caution.WEAK_CHECK, summary)


def _typed(item: Input, dtype: str) -> Input:
    return _validated(item.model_dump() | {"dtype": dtype})


def _validated(fields: dict[str, Any]) -> Input:
    if fields["dtype"] not in get_args(DType):
        raise spec_mismatch(
            f"The input '{fields['name']}' is of type {fields['dtype']}, which cannot be tested.",
            f"Make the model take one of {', '.join(get_args(DType))}, and convert it inside.",
        )
    elements = math.prod(fields.get("max_shape") or fields["shape"])
    if elements > (most := in_force().input_elements):
        raise too_large(
            f"The input '{fields['name']}' can have {elements:,} elements; the limit is {most:,}.",
            "MAX_ELEMENTS",
            "Give it a smaller shape or max_shape in the spec.",
        )
    try:
        return Input.model_validate(fields)
    except ValidationError as error:
        fault = field_errors(error.errors())[0]
        raise spec_mismatch(
            f"For the {fields['dtype']} input '{fields['name']}', {fault.field}: {fault.message}.",
            "Give this input in full in the spec.",
        ) from error
