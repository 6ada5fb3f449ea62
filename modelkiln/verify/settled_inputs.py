"""Settles the inputs of a conversion, from the spec, the samples or the model's own file."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, get_args

import numpy as np
from pydantic import ValidationError

from modelkiln.contracts import axis_sums
from modelkiln.contracts.codes import Caution, Code
from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.inputs import MAX_ELEMENTS, DType, Input
from modelkiln.contracts.limits import in_force, too_large
from modelkiln.contracts.parsing import field_errors
from modelkiln.contracts.refusal import Refusal, caution
from modelkiln.contracts.report import Finding
from modelkiln.contracts.spec import Spec
from modelkiln.graph.feeds import Feed
from modelkiln.sources import named_axes
from modelkiln.sources.base import DynamicAxis, KnownInput, Source, spec_mismatch
from modelkiln.sources.explicit_state import PREFIX as STATE_PREFIX
from modelkiln.sources.samples import Samples
from modelkiln.sources.torch_source import TorchSource
from modelkiln.verify import trials
from modelkiln.verify.domain import Survey
from modelkiln.verify.state_shapes import Calls

_MOST_SEEN = 32


@dataclass(frozen=True)
class SettledInputs:
    shapes: ShapeRange
    samples: list[Feed]
    findings: list[Finding]
    first_state: Feed = field(default_factory=dict)
    """With explicit state: what the first call is fed."""
    given_state: Collection[str] = ()
    """The state inputs whose range the spec gives."""


def settle(
    source: Source,
    spec: Spec,
    samples: Samples | None,
    before_running: Callable[[list[Input]], None] = lambda _: None,
) -> SettledInputs:
    """Binds the inputs, and runs the model for what the spec leaves open about them."""
    inputs, given_state, findings = bind(source, spec, samples)
    feeds = samples.feeds(ShapeRange(inputs)) if samples else []
    before_running(inputs)
    survey = Survey(source, feeds, only_samples=spec.is_quantizing, findings=findings)
    if spec.state == "explicit" and isinstance(source, TorchSource):
        survey.also_fed = _expose_state(source, ShapeRange(inputs), feeds)
    is_spanned = samples and spec.inputs is None and not (spec.axes or source.knows_ranges)
    from_samples = [item.name for item in inputs] if is_spanned else []
    shapes = survey.with_values(survey.with_relations(inputs, feeds[:_MOST_SEEN]), from_samples)
    if not (survey.also_fed or given_state):
        return SettledInputs(shapes, feeds, findings)
    assert isinstance(source, TorchSource)
    return _with_state(source, survey, shapes, given_state)


def bind(
    source: Source, spec: Spec, samples: Samples | None
) -> tuple[list[Input], dict[str, Input], list[Finding]]:
    """The model's own inputs with their types, the spec's inputs for state, and warnings."""
    findings: list[Finding] = []
    if spec.inputs is not None:
        inputs = spec.inputs
    elif samples is not None and not (spec.axes or source.knows_ranges):
        known = source.known_inputs(spec.constants)
        ranks = [None if item.shape is None else len(item.shape) for item in known]
        inputs = samples.as_inputs([item.name for item in known], ranks)
    else:
        known = named_axes.ranged(source.known_inputs(spec.constants), spec.axes)
        inputs = _from_the_file(known, findings)
    is_explicit = spec.state == "explicit"
    given_state = {i.name: i for i in inputs if is_explicit and i.name.startswith(STATE_PREFIX)}
    inputs = [item for item in inputs if item.name not in given_state]
    known = source.bind(inputs, spec.constants)
    stored = samples.dtypes(inputs) if samples else {}
    inputs = [
        _typed(
            _with_steps(item, own),
            item.dtype or own.dtype or stored.get(item.name, "float32"),
            own.values if (item.low, item.high, item.values) == (None, None, None) else {},
        )
        for item, own in zip(inputs, known, strict=True)
    ]
    source.set_types(inputs)
    if samples is None and (lacking := [i.name for i in inputs if i.values == "samples"]):
        raise Refusal(
            Code.SAMPLES_NEEDED,
            f"The values of '{lacking[0]}' are to come from the samples, and the job has none.",
            "Send real inputs as `samples`, or remove `values` from that input.",
        )
    return inputs, given_state, findings


def _with_steps(item: Input, own: KnownInput) -> Input:
    """With the multiples that the file gives its dynamic axes."""
    if item.multiple_of or own.shape is None or len(own.shape) != len(item.shape):
        return item
    steps = [
        axis.step if isinstance(axis, DynamicAxis) and not math.gcd(*sizes) % axis.step else 1
        for axis, sizes in zip(own.shape, item.ranges(), strict=True)
    ]
    return item.model_copy(update={"multiple_of": steps}) if max(steps, default=1) > 1 else item


def _expose_state(source: TorchSource, shapes: ShapeRange, feeds: list[Feed]) -> Feed:
    """Makes each attribute that the model changes a part of a feed. Gives their saved values."""
    usual = trials.draw(shapes, trials.Trial("usual", {}), np.random.default_rng(0), feeds)
    before = source.state()
    for feed in (*feeds, usual):
        with suppress(Exception):  # computing the references reports it
            source.run(feed)
    after = source.state()
    parts = source.expose_state([name for name in before if before[name] != after[name]])
    return {part.input: part.initial for part in parts}


def _with_state(
    source: TorchSource, survey: Survey, shapes: ShapeRange, given: dict[str, Input]
) -> SettledInputs:
    """Adds an input for each part of the state. Samples get the first state."""
    if unknown := [name for name in given if name not in survey.also_fed]:
        raise spec_mismatch(
            f"The model has no state for the input '{unknown[0]}'.",
            f"Its state is: {', '.join(survey.also_fed) or 'none'}.",
        )
    affordable = trials.affordable(shapes, source.describe().parameters)
    state = Calls(source, shapes, survey.samples, given).state(affordable)
    source.exposed, first = state.parts, {part.input: part.initial for part in state.parts}
    inputs = [
        _typed(given[own["name"]], own["dtype"]) if own["name"] in given else _validated(own)
        for own in state.fields
    ]
    source.set_types(inputs)
    for item in inputs:
        if not item.holds(first[item.name].shape):
            raise spec_mismatch(
                f"The first call's '{item.name}' is {list(first[item.name].shape)}, outside the "
                f"spec's range of {item.smallest} to {item.largest}.",
                "Widen its range with min_shape and max_shape.",
            )
    seen = [f for f in state.feeds if all(item.holds(f[item.name].shape) for item in inputs)]
    samples: list[Feed] = [{**feed, **first} for feed in survey.samples]
    survey = Survey(source, samples + seen, samples_bound_sizes=False, findings=survey.findings)
    related = survey.with_relations([*shapes.inputs, *inputs], seen)
    whole = survey.with_values(related, (), settled=shapes.values)
    return SettledInputs(whole, samples, survey.findings, first, given)


def suggested_spec(source: Source) -> dict[str, Any]:
    """A spec to edit, with null wherever the file does not tell."""
    known = source.known_inputs({})
    if source.knows_ranges:
        axes = (axis for item in known for axis in item.shape or ())
        named = [a for a in axes if isinstance(a, DynamicAxis) and not axis_sums.read(str(a.name))]
        return {"axes": {axis.name: [axis.least, axis.example, axis.most] for axis in named}}
    spec: dict[str, Any] = {"inputs": [_suggestion(item) for item in known]}
    tensors = {item.name.partition(".")[0] for item in known} | {item.name for item in known}
    signature = source.describe().signature
    if missing := {p.name: None for p in signature if p.required and p.name not in tensors}:
        spec["constants"] = missing
    return spec


def of_suggested_spec(source: Source) -> list[Finding]:
    """Gives the warnings that a job would get for leaving its inputs to the file."""
    return [] if source.knows_ranges else list(_fixed_axes(source.known_inputs({})))


def _suggestion(known: KnownInput) -> dict[str, Any]:
    fields: dict[str, Any] = {"name": known.name, "shape": None, "dtype": known.dtype or "float32"}
    if known.shape is None:
        return fields
    ranges = [_range(size, axis) for axis, size in enumerate(known.shape)]
    least, usual, most = ([sizes[end] for sizes in ranges] for end in range(3))
    fields["shape"] = usual
    if least != most:
        names = [size.name if isinstance(size, DynamicAxis) else None for size in known.shape]
        fields |= {"min_shape": least, "max_shape": most, "axes": names}
        steps = [size.step if isinstance(size, DynamicAxis) else 1 for size in known.shape]
        fields |= {"multiple_of": steps} if max(steps) > 1 else {}
    return fields


def _range(size: int | DynamicAxis, axis: int) -> tuple[int | None, int | None, int | None]:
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
            '"shape": [1, 3, 224, 224]}]}, with min_shape and max_shape for a dynamic axis.',
            *_by_name(known),
            "Or send real inputs as `samples`, an .npz file with one array for each input.",
        )
    inputs = [_validated(fields) for fields in suggestions]
    findings += _fixed_axes(known)
    return inputs


def _fixed_axes(known: Sequence[KnownInput]) -> Iterator[Finding]:
    for own in known:
        for axis, size in enumerate(own.shape or ()):
            least, usual, most = _range(size, axis)
            if isinstance(size, DynamicAxis) and usual is not None and least == most != size.most:
                yield caution(
                    Caution.FREE_AXIS_FIXED,
                    f"Axis {axis} of '{own.name}' is dynamic, but the file gives it no range, so "
                    f"it was fixed at {usual}. Give min_shape and max_shape to keep it dynamic.",
                )


def _by_name(known: Sequence[KnownInput]) -> list[str]:
    """Gives the hint to use `axes`, if each open axis has a name."""
    axes = [axis for item in known for axis in item.shape or [DynamicAxis()] * (item.shape is None)]
    names = dict.fromkeys(axis.name for axis in axes if isinstance(axis, DynamicAxis))
    names = {name: None for name in names if not axis_sums.read(name or "")}
    example = json.dumps({"axes": {name: [1, 8] for name in names}})
    return [] if None in names else [f"Or give each named axis its range, as in {example}."]


def _typed(item: Input, dtype: str, values: Mapping[str, Any] | None = None) -> Input:
    return _validated(item.model_dump() | {"dtype": dtype, **(values or {})})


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
