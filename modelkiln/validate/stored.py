"""checks.npz: test inputs and the results that they must give, for a check elsewhere.

Its `plan` is JSON, which the device bundle's script reads too. Arrays go by number, since a name
may hold any character.

It always holds each profile's three shapes. Empty results and the user's samples are added up to
`MOST_BYTES_WITH_SAMPLES` in all, and other inputs while it is under `MOST_BYTES_WITH_DRAWS`. An
accuracy budget is then judged on the held-out samples that fit.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ConfigDict, Field

from modelkiln.contracts.engine_options import EngineOptions
from modelkiln.contracts.places import Frozen
from modelkiln.contracts.profiles import profiles_of
from modelkiln.contracts.report import AppliedTolerance, Count
from modelkiln.contracts.spec import Accuracy
from modelkiln.graph.feeds import Array
from modelkiln.sources.base import ResultPath, Results
from modelkiln.targets.base import BuildOrder
from modelkiln.validate.rounds import Round, ends_of, references_in
from modelkiln.validate.size_inputs import ValueRanges, small_integers
from modelkiln.verify.channels import Scales
from modelkiln.verify.checker import Checker
from modelkiln.verify.padded_outputs import Padding
from modelkiln.verify.references import Reference
from modelkiln.verify.rejections import EMPTY
from modelkiln.verify.tally import Detections

NAME = "checks.npz"
MOST_BYTES_WITH_SAMPLES = 256 * 1024**2
MOST_BYTES_WITH_DRAWS = 32 * 1024**2
_MOST_DRAWS = 32

_Sparse = tuple[Array, Array]
"""Flat places, and how far past the tolerance each may be."""


@dataclass
class Leeway:
    """What the referee would allow in one output on one input, for a check that has no referee."""

    own: _Sparse | None = None
    """By the model's rounding, and by what torch leaves open."""
    ties: _Sparse | None = None
    """By decisions that are within the tolerance. Their number is capped."""
    elements: int = 0
    """How many it may gain or lose."""


Leeways = Mapping[tuple[int, str], Leeway]
"""By a reference's id and an output."""


class _Case(Frozen):
    label: str
    held_out: bool
    is_guess: bool = False
    call: tuple[int, int] | None = None
    inputs: dict[str, str]
    outputs: dict[str, str]
    scales: dict[str, tuple[float, list[str]]] = Field(default_factory=dict)
    own: dict[str, tuple[str, str]] = Field(default_factory=dict)
    ties: dict[str, tuple[str, str]]
    elements: dict[str, int] = Field(default_factory=dict)


class _Round(Frozen):
    profile: int
    against_onnx: bool
    tolerance: AppliedTolerance
    budget: Accuracy | None
    judges_each: bool
    most_ties: dict[str, float]
    detections: list[Detections] = Field(default_factory=list)
    cases: list[_Case]


class Plan(Frozen):
    model_config = ConfigDict(extra="forbid")

    options: EngineOptions
    values: ValueRanges
    counts: dict[str, Count]
    overflow: str | None
    rounds: list[_Round]


def bounded(rounds: Sequence[Round], order: BuildOrder) -> list[Round]:
    """Each profile's three shapes always stay. Then samples and empty results, then the rest."""
    needed = [each.checker.references[0] for each in rounds]
    for index, profile in enumerate(profiles_of(order.shapes, order.options)):
        for at in ends_of(profile, order.shapes).values():
            needed += [r for r in references_in(rounds, index) if r.shapes == at][:1]
    kept = {id(reference): _bytes(reference) for reference in needed}
    every = [reference for each in rounds for reference in each.checker.references]
    empty = [reference for reference in every if reference.label == EMPTY]
    samples = [reference for reference in every if reference.is_sample]
    for references, most_bytes, most in (
        ([*empty, *samples], MOST_BYTES_WITH_SAMPLES, len(every)),
        (every, MOST_BYTES_WITH_DRAWS, _MOST_DRAWS),
    ):
        total, room = sum(kept.values()), most
        for reference in references:
            if room and id(reference) not in kept and total + _bytes(reference) <= most_bytes:
                kept[id(reference)] = _bytes(reference)
                total, room = total + _bytes(reference), room - 1
    return [
        replace(each, checker=replace(each.checker, references=references))
        for each in rounds
        for references in [[r for r in each.checker.references if id(r) in kept]]
    ]


def _bytes(reference: Reference) -> int:
    return sum(array.nbytes for array in (*reference.feed.values(), *reference.results.values()))


def save(
    file: Path, rounds: Sequence[Round], order: BuildOrder, leeways: Leeways | None = None
) -> Path:
    arrays: dict[str, Any] = {}
    cases: dict[int, _Case] = {}

    def key(array: Array) -> str:
        arrays[name := f"array_{len(arrays)}"] = array
        return name

    def case(reference: Reference, names: Sequence[str]) -> _Case:
        if id(reference) not in cases:  # profiles share them
            cases[id(reference)] = new_case(reference, names)
        return cases[id(reference)]

    def new_case(reference: Reference, names: Sequence[str]) -> _Case:
        paths = dict(zip(names, reference.results, strict=True))
        found = {n: each for n in names if (each := (leeways or {}).get((id(reference), n)))}
        scales = {
            n: reference.scales[path] for n, path in paths.items() if path in reference.scales
        }
        return _Case(
            label=reference.label,
            held_out=reference.held_out,
            is_guess=reference.is_guess,
            call=reference.call,
            inputs={name: key(array) for name, array in reference.feed.items()},
            outputs={name: key(reference.results[path]) for name, path in paths.items()},
            scales={n: (each.overall, [*map(key, each.by_axis)]) for n, each in scales.items()},
            own={n: (key(x.own[0]), key(x.own[1])) for n, x in found.items() if x.own},
            ties={n: (key(x.ties[0]), key(x.ties[1])) for n, x in found.items() if x.ties},
            elements={name: each.elements for name, each in found.items() if each.elements},
        )

    padding = rounds[0].checker.padding
    plan = Plan(
        options=order.options,
        values=small_integers(order),
        counts=dict(padding.counts),
        overflow=padding.overflow,
        rounds=[
            _Round(
                profile=each.profile,
                against_onnx=each.against_onnx,
                tolerance=each.checker.tolerance,
                budget=each.checker.budget,
                judges_each=each.checker.judges_each,
                most_ties=dict(each.checker.most_ties),
                detections=list(each.checker.detections),
                cases=[case(r, each.checker.outputs) for r in each.checker.references],
            )
            for each in rounds
        ],
    )
    text = json.dumps(plan.model_dump(mode="json")).encode()
    np.savez(file, plan=np.frombuffer(text, np.uint8), **arrays)
    return file


def load(file: Path) -> tuple[Plan, list[Round]]:
    with np.load(file) as stored:
        arrays = dict(stored)
    plan = Plan.model_validate_json(arrays["plan"].tobytes())

    def reference(case: _Case) -> Reference:
        feed = {name: arrays[key] for name, key in case.inputs.items()}
        results: Results = {(name,): arrays[key] for name, key in case.outputs.items()}
        scales: dict[ResultPath, Scales] = {
            (name,): Scales(overall, tuple(arrays[key] for key in keys))
            for name, (overall, keys) in case.scales.items()
        }
        return Reference(case.label, feed, results, case.held_out, case.is_guess, case.call, scales)

    def checker(each: _Round) -> Checker:
        return Checker(
            [*map(reference, each.cases)],
            list(each.cases[0].outputs),
            each.tolerance,
            Padding(plan.counts, plan.overflow),
            each.budget,
            each.judges_each,
            each.most_ties,
            each.detections,
        )

    return plan, [Round(each.profile, checker(each), each.against_onnx) for each in plan.rounds]
