"""Gives the axes that an upload names the ranges of the spec's `axes`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from modelkiln.contracts import axis_sums
from modelkiln.contracts.axis_ranges import ends_of
from modelkiln.sources.base import DynamicAxis, KnownInput, spec_mismatch


def ranged(known: Sequence[KnownInput], asked: Mapping[str, list[int]]) -> list[KnownInput]:
    """An axis that is named as a sum of others follows them."""
    every = (axis for item in known for axis in item.shape or ())
    axes = {axis.name: axis for axis in every if isinstance(axis, DynamicAxis) and axis.name}
    plain = {name: axis for name, axis in axes.items() if _terms(name, axes) is None}
    for name, sizes in asked.items():
        if name not in plain:
            raise spec_mismatch(
                f"The model has no axis named '{name}', which `axes` gives a range.",
                f"Its axes are {', '.join(plain)}."
                if plain
                else "It names no axes, so give the ranges in `inputs`.",
            )
        least, usual, most = ends_of(sizes, plain[name].example)
        plain[name] = replace(plain[name], least=least, example=usual, most=most)

    def settled(axis: int | DynamicAxis) -> int | DynamicAxis:
        if not (isinstance(axis, DynamicAxis) and axis.name):
            return axis
        return plain.get(axis.name) or _summed(axis, plain)

    return [replace(item, shape=item.shape and (*map(settled, item.shape),)) for item in known]


def _terms(name: str, axes: Mapping[str, DynamicAxis]) -> axis_sums.Sum | None:
    total = axis_sums.read(name)
    return total if total and all(term in axes for _, term in total.terms) else None


def _summed(axis: DynamicAxis, plain: Mapping[str, DynamicAxis]) -> DynamicAxis:
    """A term that is fixed becomes a number, since an input that is all fixed names no axis."""
    total = _terms(str(axis.name), plain)
    if total is None or any(plain[name].most is None for _, name in total.terms):
        return axis
    terms = [(factor, plain[name]) for factor, name in total.terms]
    least, usual, most = (
        total.offset + sum(factor * (getattr(own, end) or 0) for factor, own in terms)
        for end in ("least", "example", "most")
    )
    free = [(factor, own) for factor, own in terms if own.least != own.most]
    offset = least - sum(factor * (own.least or 0) for factor, own in free)
    text = " + ".join(f"{factor}*{own.name}".removeprefix("1*") for factor, own in free)
    text += f" {'+-'[offset < 0]} {abs(offset)}" * bool(offset)
    return DynamicAxis(text if free else None, usual, least, most)
