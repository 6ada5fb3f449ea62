"""Chooses the layers that are not lowered.

A graph in half precision needs no search if it is within half of the tolerance on noise and
samples, and within all of it on the harder, structured inputs. Under the default tolerance it must
also meet the default accuracy budget's `error`, since an offset widens a tolerance. Otherwise
layers are ranked by the error that each adds, and kept until every input is within half of the
tolerance.
"""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from modelkiln.contracts.codes import Code
from modelkiln.contracts.precision import Layer, Lowering
from modelkiln.contracts.recipe import KeptLayer
from modelkiln.contracts.refusal import Refusal
from modelkiln.contracts.report import AppliedTolerance, Check
from modelkiln.contracts.targets import Precision
from modelkiln.fusion import attention
from modelkiln.fusion.fusing import Barred, Fused
from modelkiln.graph import origins
from modelkiln.graph.feeds import Feed
from modelkiln.graph.work import Work
from modelkiln.precision.errors import Gauge
from modelkiln.precision.guesses import Guesses
from modelkiln.precision.interface import HalfInterface
from modelkiln.precision.layers import Method, Reason, Step
from modelkiln.precision.search import MOST_SINGLED_OUT, cheap_set, small_set
from modelkiln.runners.simulation import Simulation
from modelkiln.verify.checker import Checker
from modelkiln.verify.mismatches import Disagreement

# Layers are chosen on the very inputs that the result is then checked on. Harder inputs, and a
# GPU's kernels, get the rest of the tolerance.
SHARE_OF_TOLERANCE = 0.5
OF_THE_TARGET = frozenset({"target", "engine"})
_GAUGED_INPUTS = 3
_MOST_LISTED = 1000
_HEAVY = 10**8
"""Past so many operations a run is slow, and the search singles out fewer layers."""


@dataclass(frozen=True)
class Subject:
    """The float32 graph, and what is done to each lowered copy of it."""

    model: ir.Model
    work: Work
    fused: Fused
    interface: HalfInterface | None
    folder: Path


class Lowerer:
    def __init__(
        self,
        subject: Subject,
        method: Method,
        checker: Checker,
        precision: Precision,
        gauged: Sequence[Feed],
    ) -> None:
        """Each layer's error is measured on the first few of `gauged`."""
        self._subject, self._method, self._precision = subject, method, precision
        self._checker = checker
        self._gauge = Gauge(subject.model, method.steps, gauged[:_GAUGED_INPUTS], subject.folder)
        self.kept: dict[Step, Reason] = dict(method.unsafe)
        self.runs = 0
        self.first_miss: Refusal | None = None
        self._ranked: list[Step] = []
        self._errors: Mapping[Step, float] = {}

    def copy(self) -> Lowerer:
        """Gives one that can keep more layers, while this one stays as it is."""
        other = copy.copy(self)
        other.kept = dict(self.kept)
        return other

    @property
    def lowered_steps(self) -> list[Step]:
        return [step for step in self._method.steps if step not in self.kept]

    def graph(self, also_kept: Collection[Step] = (), barred: Barred | None = None) -> ir.Model:
        return self._finished(self._method.lowered({*self.kept, *also_kept}), barred)

    def _finished(self, graph: ir.Model, barred: Barred | None = None) -> ir.Model:
        self._subject.fused.barring(barred or {}).collapse(graph)
        if self._subject.interface:
            self._subject.interface.apply(graph)
        return graph

    def _gauged(self) -> dict[Step, float]:
        """Of the graph with the float32 interface, which the gauge's inputs have."""
        self._subject.fused.collapse(graph := self._method.lowered(self.kept))
        return self._gauge.errors(graph)

    def search(
        self, checker: Checker, before: Sequence[KeptLayer] = (), *, measures: bool = True
    ) -> None:
        """Keeps the layers that the result cannot do without: those of `before`, if enough.

        Without `measures`, the layers' errors are gauged only if the search needs them.
        """
        self._checker = replace(checker, tolerance=_narrowed(checker.tolerance))
        steps, self.kept = self._method.steps, dict(self._method.unsafe)
        again = {
            steps[k.position]: Reason(k.kept, k.why) for k in before if k.position < len(steps)
        }
        self.kept = {step: why for step, why in again.items() if why.kept == "target"} | self.kept
        earlier = [step for step in again if step not in self.kept]
        is_sound = self._needs_no_search(checker)
        if is_sound and not measures:
            return
        if earlier and not is_sound and self._is_enough(earlier):
            why = "It was kept for an earlier checkpoint, and keeping the same layers is enough."
            self.keep(earlier, Reason("accuracy", why))
            return
        self._errors = self._gauged()
        added = self._gauge.added(self._errors)
        self._ranked = sorted(self.lowered_steps, key=lambda step: -added.get(step, 0))
        if is_sound or not self._ranked:
            return
        work = {step: self._subject.work.total(step.nodes) for step in self._ranked}
        # In float32 an attention layer also loses its fused kernel, so those are let go first.
        fused = [step for step in work if attention.LAYER in step.nodes[0].metadata_props]
        work |= dict.fromkeys(fused if self._checker.budget is None else (), max(work.values()) + 1)
        most = 1 if sum(work.values()) > _HEAVY else MOST_SINGLED_OUT
        found = cheap_set(self._ranked, work, lambda step: step.kind, self._is_enough, most)
        if found:
            bound = "the accuracy budget" if self._checker.budget else "half of the tolerance"
            why = f"Its rounding is part of what takes the result's error past {bound}."
            self.keep(found, Reason("accuracy", why))

    def blame(self, guesses: Guesses) -> None:
        """Says so of the layers kept for accuracy, if only guessed values need them."""
        chosen = (step for step in self.kept if step not in self._method.unsafe)
        found = {step: self.kept[step] for step in chosen if self.kept[step].kept == "accuracy"}
        modest = [each for each in self._checker.references if guesses.is_modest(each.feed)]
        if found and 0 < len(modest) < len(self._checker.references):
            runner = self._runner(
                self._finished(self._method.lowered(self.kept.keys() - found.keys()))
            )
            if isinstance(self._tried(runner, replace(self._checker, references=modest)), Check):
                self.kept |= {step: guesses.blamed(why) for step, why in found.items()}

    def keep_refused(self, builds: Callable[[ir.Model], bool], title: str) -> None:
        """Keeps every layer of the kinds that a target has only in float32."""

        def of_kinds(kinds: Collection[str]) -> list[Step]:
            return [s for s in self.lowered_steps if any(n.op_type in kinds for n in s.nodes)]

        every = dict.fromkeys(node.op_type for step in self.lowered_steps for node in step.nodes)
        unfused = {"Attention": "Its kernel is asked about on its own."}
        kinds = small_set(
            [*every], lambda some: bool(some) and builds(self.graph(of_kinds(some), unfused))
        )
        why = f"{title} does not build {' and '.join(sorted(kinds))} here in {self._precision}."
        self.keep(of_kinds(kinds), Reason("target", why))

    def keep(self, steps: Sequence[Step], reason: Reason) -> None:
        self.kept |= dict.fromkeys(steps, reason)
        if self.lowered_steps or not self._checker.budget:  # else the ranking's errors are shown
            self._errors = self._gauged()

    def check(self, checker: Checker) -> Check | Disagreement:
        """Holds the graph, with the layers that are kept now, to any checker."""
        return self._tried(self._runner(self.graph()), checker)

    def check_with_all_kept(self) -> Check | Disagreement:
        return self._tried(self._runner(self.graph(self._method.steps)), self._checker)

    def _needs_no_search(self, checker: Checker) -> bool:
        """Structured inputs are the harder ones that the rest of the tolerance is for."""
        plain = [each for each in checker.references if not each.is_guess]
        hard = [each for each in checker.references if each.is_guess]
        if checker.budget or not (plain and hard):
            return self._is_enough([])
        runner, halved = self._runner(self.graph()), replace(self._checker, references=plain)
        parts = halved, replace(checker, references=hard)
        return all(isinstance(self._tried(runner, part), Check) for part in parts)

    def _is_enough(self, also_kept: list[Step]) -> bool:
        found = self._tried(self._runner(self.graph(also_kept)), self._checker)
        if isinstance(found, Disagreement):  # the next miss then shows at once
            self.first_miss = self.first_miss or found
            self._checker = self._checker.starting_with(found.feed)
        return isinstance(found, Check)

    def _runner(self, graph: ir.Model) -> Simulation:
        self.runs += 1
        return Simulation(graph, self._subject.folder / "tried.onnx")

    def _tried(self, runner: Simulation, checker: Checker) -> Check | Disagreement:
        logging.disable(logging.INFO)  # a line for each try would read as the result's check
        try:
            return checker.check(runner, "optimize")
        except Disagreement as missed:
            return missed
        finally:
            logging.disable(logging.NOTSET)

    def chosen(self) -> list[KeptLayer]:
        """Those kept by a search or for the target. Each checkpoint measures its ranges anew."""
        return [
            KeptLayer(position=position, kept=reason.kept, why=reason.why)
            for position, step in enumerate(self._method.steps)
            if (reason := self.kept.get(step)) and step not in self._method.unsafe
            if reason.kept != "engine"  # a recipe has those among its cures
        ]

    def summary(self, float32_bytes: int) -> Lowering:
        steps = self._method.steps
        listed = set(sorted(steps, key=lambda step: step not in self.kept)[:_MOST_LISTED])
        return Lowering(
            precision=self._precision,
            layers=[self.layer(step) for step in steps if step in listed],
            total_layers=len(steps),
            kept_layers=len(self.kept),
            float32_bytes=float32_bytes,
            runs=self.runs,
        )

    def layer(self, step: Step) -> Layer:
        place, reason = origins.place_of(step.nodes[-1]), self.kept.get(step)
        return Layer(
            op=step.op,
            location=place if reason else place.model_copy(update={"calls": ()}),
            error=self._errors.get(step),
            kept=reason.kept if reason else None,
            why=reason.why if reason else None,
        )

    def nothing_left(self) -> Refusal:
        """Explains why no layer is quantized."""
        if refused := next((r for r in self.kept.values() if r.kept in OF_THE_TARGET), None):
            cause = f"No layer is left that could be {self._precision}. {refused.why}"
            return Refusal(Code.ACCURACY_NOT_MET, cause, 'Set "precision" to "fp16" or "fp32".')
        if not self._ranked or self.first_miss is None:
            return Refusal(
                Code.ACCURACY_NOT_MET,
                "The model has no convolution or linear layer with float32 weights that the "
                "samples reach, so nothing can be quantized.",
                'Set "precision" to "fp16" or "fp32".',
            )
        worst = [self.layer(step) for step in self._ranked[:5]]
        ranking = "; ".join(f"{n}. {_named(layer)}" for n, layer in enumerate(worst, 1))
        return Refusal(
            Code.ACCURACY_NOT_MET,
            f"The search left no layer that could be {self._precision} within the budget. With "
            f"every layer quantized: {self.first_miss.cause} "
            f"These layers add the most error: {ranking}.",
            'Widen `accuracy`, send more typical samples, or set "precision": "fp16".',
            op=worst[0].op,
            location=worst[0].location,
        )


def _named(layer: Layer) -> str:
    place = layer.location
    return f"{layer.op} at {place}" + (f" in {place.module}" if place.file and place.module else "")


def _narrowed(tolerance: AppliedTolerance) -> AppliedTolerance:
    return AppliedTolerance(**{name: SHARE_OF_TOLERANCE * bound for name, bound in tolerance})
