"""Settles which inputs a result is promised for, from the spec and from what the model takes.

The domain has every shape in the spec's range, and finite values. An input with no `low` and `high`
gets these:

- Floats get the defaults of `ValueRange.of`, or the range of the samples in int8 and fp8.
- Integers get the range that the model accepts, which `integer_ranges` finds.
- Integers that decide a size get the range of the samples. Without samples the report warns, since
  an engine takes no values outside the range that it was built for.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from modelkiln.contracts.codes import Caution
from modelkiln.contracts.dimensions import ShapeRange, Sizes, shapes_of
from modelkiln.contracts.domain import ValueRange
from modelkiln.contracts.inputs import Input
from modelkiln.contracts.refusal import caution
from modelkiln.contracts.report import Finding
from modelkiln.graph.feeds import Feed
from modelkiln.sources.base import Source
from modelkiln.verify import axis_relations, ordered_inputs, trials
from modelkiln.verify.integer_ranges import Prober
from modelkiln.verify.patterns import NOISE, Pattern
from modelkiln.verify.trials import Trial
from modelkiln.verify.work import Leash

_PLAIN = (NOISE, Pattern("0 to 1"), Pattern(texture="highest"), Pattern(texture="all zero"))


@dataclass
class Survey:
    source: Source
    samples: Sequence[Feed]
    only_samples: bool = False
    """Whether floats with no bounds are taken to stay within the samples' own."""
    samples_bound_sizes: bool = True
    """Whether an integer that decides a size is taken to stay within the samples' own."""
    also_fed: Feed = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    @cached_property
    def _leash(self) -> Leash:
        return Leash(self.source)

    def with_relations(self, inputs: Sequence[Input], seen: Sequence[Feed]) -> list[Input]:
        """The inputs, with what the model needs of their order and of their axes."""
        shapes = ShapeRange(inputs)
        if not ordered_inputs.OPERATORS.isdisjoint(self.source.operators):
            feed = {**self.also_fed, **self._draw(shapes, {}, NOISE)}
            shapes = ShapeRange(ordered_inputs.with_kinds(self.source, shapes, feed))
        sizes = [shapes.sizes_in(shapes_of(feed)) for feed in seen]
        return axis_relations.related(shapes, lambda at: bool(self.taken(shapes, at)), sizes)

    def with_values(
        self,
        inputs: Sequence[Input],
        from_samples: Collection[str],
        settled: Sequence[ValueRange] = (),
    ) -> ShapeRange:
        """The inputs in `from_samples` have the bounds of their samples, and not of the spec."""
        shapes, found = ShapeRange(inputs, settled), list(settled)
        open_inputs = inputs[len(settled) :]
        unbounded = [
            item
            for item in open_inputs
            if "int" in item.element_type and item.values in (None, "sorted")
            if item.high is None or item.name in from_samples
        ]
        feeds = self._feeds_to_vary(shapes) if unbounded else []
        prober = Prober(self.source, shapes, feeds) if feeds else None
        changed = {item.name: item for item in inputs}
        for item in open_inputs:
            if prober and item in unbounded:
                changed[item.name], within = self._probed(item, prober)
            else:
                within = self._given(item, shapes)
            if changed[item.name].into is not None:  # the repairs bound sizes by these
                bounds = {"low": within.low, "high": within.high}
                changed[item.name] = changed[item.name].model_copy(update=bounds)
            found.append(within)
        inputs = axis_relations.renamed(ShapeRange(list(changed.values())), {})
        return ShapeRange(inputs, found)

    def taken(self, shapes: ShapeRange, sizes: Sizes) -> Feed | None:
        """An input of these sizes that the model takes."""
        is_choosy = any("float" not in item.element_type for item in shapes.inputs)
        for pattern in _PLAIN if is_choosy else _PLAIN[:2]:
            feed = {**self.also_fed, **self._draw(shapes, sizes, pattern)}
            if self._leash.attempt(feed, is_guess=pattern != NOISE) is not None:
                return feed
        return None

    def _draw(self, shapes: ShapeRange, sizes: Sizes, pattern: Pattern) -> Feed:
        trial, rng = Trial("", sizes, pattern), np.random.default_rng(0)
        return trials.draw(shapes, trial, rng, self.samples)

    def _feeds_to_vary(self, shapes: ShapeRange) -> list[Feed]:
        """At two shapes if there are two, with sizes that tell the axes apart."""
        usual = {d: d.usual if d.usual > 1 else d.most for d in shapes.dynamic}
        other = {d: d.most if usual[d] < d.most else d.least for d in shapes.dynamic}
        places = (usual, other) if shapes.dynamic else (usual,)
        found = [*filter(None, (self.taken(shapes, at) for at in places))]
        found = found or [*filter(None, [self.taken(shapes, {})])]
        return found or [{**self.also_fed, **sample} for sample in self.samples[:1]]

    def _probed(self, item: Input, prober: Prober) -> tuple[Input, ValueRange]:
        found = prober.range_of(item)
        low, high = self._ends(item)
        if found.decides_a_size and self.samples_bound_sizes and low <= high:
            return item, ValueRange(input=item.name, low=low, high=high, basis="samples")
        within = _holding(found.values, low, high)
        if found.decides_a_size:
            summary = (
                f"The values of '{item.name}' decide a size, and have no bounds. They were tested "
                f"from {within.low} to {within.high}, and an engine takes no others. Give `low` "
                "and `high`."
            )
            self.findings.append(caution(Caution.WEAK_CHECK, summary))
        changes = dict(zip(("values", "into"), found.into, strict=True)) if found.into else {}
        return item.model_copy(update={"low": None, "high": None, **changes}), within

    def _given(self, item: Input, shapes: ShapeRange) -> ValueRange:
        within, (low, high) = ValueRange.of(item), self._ends(item)
        if item.values == "mask":
            return ValueRange(input=item.name, low=0, high=1, basis="spec")
        if item.into is not None and item.high is None:
            axis = shapes.named[item.into]
            size = axis if isinstance(axis, int) else axis.most
            high = max(size - (item.values == "indices"), 0)
            return ValueRange(input=item.name, low=item.low or 0, high=high, basis="spec")
        is_open = within.basis == "default" and "float" in item.element_type
        if low <= high and (item.values == "samples" or (is_open and self.only_samples)):
            return ValueRange(input=item.name, low=low, high=high, basis="samples")
        return _holding(within, low, high)

    def _ends(self, item: Input) -> tuple[float, float]:
        """The least and the greatest finite value of the samples."""
        low, high = np.inf, -np.inf
        for sample in self.samples:
            if (values := (array := sample[item.name])[np.isfinite(array)]).size:
                low, high = min(low, values.min().item() + 0), max(high, values.max().item() + 0)
        return low, high


def _holding(within: ValueRange, low: float, high: float) -> ValueRange:
    return within.model_copy(update={"low": min(within.low, low), "high": max(within.high, high)})
