"""Runs what was built through its checks, and says where it goes wrong."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from time import monotonic

from modelkiln.contracts.codes import Code
from modelkiln.contracts.limits import in_force
from modelkiln.contracts.measurements import Measurements, Timing
from modelkiln.contracts.origin_table import Row
from modelkiln.contracts.profiles import profiles_of
from modelkiln.contracts.refusal import GpuOutOfMemory, Refusal, as_refusal, gist
from modelkiln.contracts.report import AGAINST_ONNX, Check, Failure, Finding
from modelkiln.graph.feeds import Array, Feed
from modelkiln.runners.engines import EngineRunner
from modelkiln.runners.onnx_runtime import Runner
from modelkiln.targets.base import BuildOrder, Built, Target
from modelkiln.validate import layers, parts, timings
from modelkiln.validate.rounds import Round, references_in, untested_ends
from modelkiln.verify import onnx_reference
from modelkiln.verify.excuses import tie_warnings
from modelkiln.verify.mismatches import Disagreement

log = logging.getLogger(__name__)

# The search builds again and again, so it needs far more than other diagnoses.
_SEARCH_TIMES_DIAGNOSIS = 60
_SEARCH_SHARE_OF_JOB = 0.25


class NotLoaded(Refusal):
    def __init__(self, target: Target, built: Built, error: Exception) -> None:
        hint = f"Check that {target.title} is installed whole."
        if target.uses_gpu:
            hint = f"Check that the driver suits {target.title}."
        cause = f"{built.file.name} does not load in {target.title} here: {gist(error)}"
        super().__init__(Code.RUN_FAILED, cause, hint, detail=error)


@dataclass
class _Named:
    """A runner, under the name that a check is to give it."""

    name: str
    runner: Runner

    def run(self, feed: Feed) -> dict[str, Array]:
        return self.runner.run(feed)


@dataclass(frozen=True)
class Passed:
    checks: list[Check]
    warnings: list[Finding]
    measurements: Measurements | None = None


@dataclass(frozen=True)
class Pursuit:
    """What to find out about results that are wrong."""

    until: float = math.inf
    """When the search for their first layer must have ended, by the monotonic clock."""
    suspect: str | None = None
    """The first layer that differed in an earlier engine."""
    times: bool = False
    """Whether to time the engine, for the cost of what cures it."""


@dataclass(frozen=True)
class Fault:
    """What is known of results that are wrong."""

    probe: parts.Probe
    feed: Feed
    timing: Timing | None = None
    is_searched: bool = False
    """Whether the search for the first layer that differs came to its end."""
    layer: layers.Layer | None = None


class WrongResults(Refusal):
    """What was built loads, and disagrees with the model."""

    def __init__(self, found: Disagreement, fault: Fault) -> None:
        super().__init__(found.code, found.cause, *found.hints, detail=found.detail)
        self.fault, self.divergence = fault, found.divergence
        if (layer := fault.layer) and found.divergence:
            about = {
                "node": layer.node,
                "op": layer.op_type,
                "difference": layer.difference.sentence,
            }
            self.divergence = found.divergence.model_copy(update=about)
            self.op, self.location = layer.operator, layer.location


def search_seconds() -> float:
    """The time for one search that builds parts of a graph."""
    limits = in_force()
    return min(
        _SEARCH_TIMES_DIAGNOSIS * limits.diagnosis_seconds, _SEARCH_SHARE_OF_JOB * limits.seconds
    )


@dataclass
class Validation:
    target: Target
    built: Built
    order: BuildOrder
    before_search: Callable[[Failure], None]
    """Is told of a disagreement at once, since what follows may crash or run out of time."""
    table: Sequence[Row] = ()
    """The origins of a downloaded job's nodes."""
    pursuit: Pursuit = field(default_factory=Pursuit)

    def run(self, rounds: Sequence[Round]) -> Passed:
        """Checks each round, and times an engine. Raises WrongResults, or another Refusal."""
        self._timing: Timing | None = None
        try:
            return self._passed(rounds)
        except Disagreement as found:
            if _is_of_memory(found):
                raise
            raise WrongResults(found, self._fault(found)) from None

    def _passed(self, rounds: Sequence[Round]) -> Passed:
        with ExitStack() as running:
            runner = self._load(running)
            if isinstance(runner, EngineRunner):
                for name, text in runner.dumps().items():
                    self.order.dump(name, text)
            try:
                checks = [self._check(runner, each, rounds[-1].profile > 0) for each in rounds]
            except Disagreement as found:
                if not _is_of_memory(found):
                    self.before_search(found.at("validate"))
                    self._time_wrong_engine(runner, rounds)
                raise
            warnings = [found for check in checks for found in tie_warnings(check)]
            if not isinstance(runner, EngineRunner):
                return Passed(checks, warnings)
            warnings += untested_ends(rounds, self.order)
            return Passed(checks, warnings, timings.measure(runner, rounds, self.order))

    def _load(self, running: ExitStack) -> Runner:
        try:
            return running.enter_context(self.target.runner(self.built))
        except Refusal:
            raise
        except Exception as error:
            raise NotLoaded(self.target, self.built, error) from error

    def _check(self, runner: Runner, each: Round, several: bool) -> Check:
        self._round = each
        profile, checker, name = each.profile, each.checker, runner.name
        if isinstance(runner, EngineRunner):
            runner.select(profile)
        name += f", profile {profile}" if several else ""
        name += AGAINST_ONNX if each.against_onnx else ""
        checker = onnx_reference.standing_in(checker, self.order.onnx)
        return checker.check(_Named(name, runner), "validate")

    def _time_wrong_engine(self, runner: Runner, rounds: Sequence[Round]) -> None:
        """Only at the first profile's usual shape."""
        if not (self.pursuit.times and isinstance(runner, EngineRunner)):
            return
        shapes = self.order.shapes
        at = shapes.shapes_at(profiles_of(shapes, self.order.options)[0].usual)
        usual = [reference for reference in references_in(rounds, 0) if reference.shapes == at]
        log.info("The engine is wrong. It is timed, to tell what a cure costs.")
        with suppress(Exception):
            only = Round(0, replace(rounds[0].checker, references=usual[:1]))
            self._timing = timings.measure(runner, [only], self.order).profiles[0].timings[0]

    def _fault(self, found: Disagreement) -> Fault:
        probe = parts.Probe(self.target, self.order, self._round.checker, self._round.profile)
        fault, now = Fault(probe, found.feed, self._timing), monotonic()
        if (deadline := min(now + search_seconds(), self.pursuit.until)) <= now:
            return fault
        search = layers.Search(probe, found.feed, deadline, self.table)
        try:
            layer = search.first(self.pursuit.suspect)
        except GpuOutOfMemory as full:
            cause = f"{found.cause} The search for the layer at fault then stopped. {full.cause}"
            raise GpuOutOfMemory(cause, detail=full.detail) from None
        except layers.SearchStopped:
            log.info("The search for the first layer that differs stopped at its limit.")
        except Exception as error:
            log.info("The search for the first layer that differs failed: %s", gist(error))
        else:
            return replace(fault, is_searched=True, layer=layer)
        return fault


def _is_of_memory(found: Disagreement) -> bool:
    return as_refusal(found) is not found
