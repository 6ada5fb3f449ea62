"""Runs what was built through its checks, and says where it goes wrong."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from modelkiln.contracts.codes import Code
from modelkiln.contracts.limits import in_force
from modelkiln.contracts.measurements import Measurements
from modelkiln.contracts.origin_table import Row
from modelkiln.contracts.refusal import Refusal, gist
from modelkiln.contracts.report import AGAINST_ONNX, Check, Failure, Finding
from modelkiln.graph import origins
from modelkiln.graph.feeds import Array, Feed
from modelkiln.runners.engines import EngineRunner
from modelkiln.runners.onnx_runtime import Runner
from modelkiln.targets.base import BuildOrder, Built, Target
from modelkiln.validate import layers, timings
from modelkiln.validate.rounds import Round, untested_ends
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
            hint = f"Check that the driver suits {target.title}, and that the GPU has memory free."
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


@dataclass
class Validation:
    target: Target
    built: Built
    order: BuildOrder
    before_search: Callable[[Failure], None]
    """Is told of a disagreement at once, since the search for its layer may crash the builder."""
    table: Sequence[Row] = ()
    """The origins of a downloaded job's nodes."""

    def run(self, rounds: Sequence[Round]) -> Passed:
        """Checks each round, and times an engine. Raises a Refusal."""
        try:
            with ExitStack() as running:
                runner = self._load(running)
                checks = [self._check(runner, each, rounds[-1].profile > 0) for each in rounds]
                warnings = [found for check in checks for found in tie_warnings(check)]
                if not isinstance(runner, EngineRunner):
                    return Passed(checks, warnings)
                warnings += untested_ends(rounds, self.order)
                return Passed(checks, warnings, timings.measure(runner, rounds, self.order))
        except Disagreement as found:  # the search needs the GPU's memory, which is free by now
            self._locate(found)
            raise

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

    def _locate(self, found: Disagreement) -> None:
        limits = in_force()
        seconds = min(
            _SEARCH_TIMES_DIAGNOSIS * limits.diagnosis_seconds,
            _SEARCH_SHARE_OF_JOB * limits.seconds,
        )
        if not seconds or found.divergence is None:
            return
        self.before_search(found.at("validate"))
        each = self._round
        search = layers.Search(
            self.target, self.order, each.checker, found.feed, each.profile, seconds, self.table
        )
        try:
            layer = search.first()
        except Exception as error:
            log.info("The search for the first layer that differs failed: %s", gist(error))
            return
        if layer:
            node = layer.node
            about = {"node": node.name, "op": node.op_type, "difference": layer.difference}
            found.divergence = found.divergence.model_copy(update=about)
            found.op = node.metadata_props.get(origins.OPERATOR) or node.op_type
            found.location = origins.place_of(node)
