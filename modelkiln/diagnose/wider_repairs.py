"""Finds out, for each blocker of `build`, whether a wider `repairs` setting gets past it.

The repair loop is run with each wider setting, and its result is built. That result is not
verified, since the reference outputs are gone by then.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import onnx_ir as ir

from modelkiln.contracts.codes import Caution
from modelkiln.contracts.engine_options import EngineOptions
from modelkiln.contracts.report import Blocker, DeclinedRepair, Location, Repair
from modelkiln.contracts.spec import RepairLevel
from modelkiln.diagnose.case import Case
from modelkiln.diagnose.experiments import BudgetSpent, ExperimentAborted, ExperimentFailed
from modelkiln.graph import graphs, origins, stripping
from modelkiln.render import diagnostics
from modelkiln.repairs.context import Context
from modelkiln.repairs.emitter import FRESH
from modelkiln.repairs.repairer import Repairer
from modelkiln.runners.gpu import holding_the_gpu
from modelkiln.targets import repair_trials, target_for
from modelkiln.targets.base import BuildOrder
from modelkiln.verify import evidence

Level = Literal["safe", "all"]
_WIDER: dict[str, tuple[Level, ...]] = {"none": ("safe", "all"), "safe": ("all",), "all": ()}


@dataclass(frozen=True)
class _Trial:
    level: Level
    built: bool
    repairs: list[Repair]
    declined: list[DeclinedRepair]
    left: set[str | None]
    """The nodes that no repair touched."""
    interface: list[str]

    def passes(self, blocker: Blocker) -> bool:
        nodes = {place.node for place in blocker.locations}
        lines = {str(repair.location) for repair in self.repairs}
        is_rewritten = lines.issuperset(map(str, blocker.locations)) and nodes.isdisjoint(self.left)
        return self.built or (bool(nodes) and is_rewritten and not _about(blocker, self.declined))

    def hint(self) -> str:
        setting = f'Set "repairs": "{self.level}"'
        if not self.built:
            return f"{setting} to have this step rewritten. Other blockers would remain."
        codes = ", ".join(dict.fromkeys(repair.code for repair in self.repairs))
        changes = " ".join(self.interface) or "The inputs and outputs stay as they are."
        builds = f"the model then builds, repaired by {codes}, and is verified as usual"
        return f"{setting}: {builds}. {changes}"


def examine(case: Case) -> None:
    if not repair_trials.rules_for(case.request.spec.model_copy(update={"repairs": "all"})):
        return
    trials: list[_Trial] = []
    is_complete = False
    is_verifiable = all(found.code != Caution.NOT_VERIFIED for found in case.report.warnings)
    with suppress(BudgetSpent):
        for level in _WIDER[case.request.spec.repairs] if is_verifiable else ():
            with suppress(ExperimentAborted):
                trials.append(case.budget.renewed().run(partial(_try, case, level)))
            if trials and trials[-1].built:
                break
        is_complete = True
    declined = trials[-1].declined if trials else []
    blockers = [
        _answered(blocker, trials, [*case.report.declined_repairs, *declined], is_complete)
        for blocker in case.report.blockers
    ]
    case.record(
        blockers=blockers, failure=case.failure.model_copy(update={"hints": blockers[0].hints})
    )


def _answered(
    blocker: Blocker, trials: list[_Trial], declined: list[DeclinedRepair], is_complete: bool
) -> Blocker:
    """Adds the setting that gets past the blocker, preferring one that builds the whole model."""
    told = {entry.as_hint() for entry in declined}
    hints = [hint for hint in blocker.hints if hint not in told]
    for trial in sorted(trials, key=lambda trial: not trial.built):
        if trial.passes(blocker):
            changes = {"wider_repairs": trial.level, "hints": [trial.hint(), *hints]}
            return blocker.model_copy(update=changes)
    reasons = {entry.reason: entry.as_hint() for entry in _about(blocker, declined)}
    answer = "no" if is_complete else None
    return blocker.model_copy(
        update={"wider_repairs": answer, "hints": [*reasons.values(), *hints]}
    )


def _about(blocker: Blocker, declined: list[DeclinedRepair]) -> list[DeclinedRepair]:
    """Selects the declined repairs at the blocker's lines, or all if it has no line."""
    places = {str(place) for place in blocker.locations if place != Location()}
    return [
        entry
        for entry in declined
        if entry.setting != "repairs" and (not places or str(entry.location) in places)
    ]


def as_repaired(case: Case, file: Path) -> ir.Model:
    """Loads a graph with the job's own repairs made, since what they rewrite is no blocker."""

    def save() -> Path:
        repairer, _ = _repair(case, file, case.request.spec.repairs)
        return graphs.save(repairer.current.model, case.folder / "repaired.onnx")[0]

    if case.request.spec.repairs != "none":
        with suppress(ExperimentAborted, ExperimentFailed):
            file = case.budget.run(save)
    return stripping.load(file)


def _repair(case: Case, file: Path, level: RepairLevel) -> tuple[Repairer, bool]:
    folder = case.empty_folder("wider")
    ir.external_data.load_to_model(model := stripping.load(file))
    spec = case.request.spec.model_copy(update={"repairs": level})
    dropped = {entry.code for entry in case.report.declined_repairs if entry.dropped}
    rules = [rule for rule in repair_trials.rules_for(spec) if rule.code not in dropped]
    options = EngineOptions(profiles=spec.engine.profiles)
    order = BuildOrder(file, case.shapes, [], case.samples, True, folder, lambda *_: None, options)
    start = Context(model, spec, case.shapes, repair_trials.outputs_of(model))
    with holding_the_gpu(case.request.gpu_lock):
        target = target_for(spec, case.shapes)
        assert target is not None
        return repair_trials.until_built(start, rules, target, order)


def _try(case: Case, level: Level) -> _Trial:
    report = case.report
    repairer, built = _repair(case, evidence.primitives(case.request.folder), level)
    result, repairs = repairer.current, [r for step in repairer.steps for r in step.repairs]
    becomes = report.model_copy(update={"outputs": result.outputs, "overflow": result.overflow})
    types = [r.summary for r in repairs if r.code == "wider-interface"]
    left = {
        origins.place_of(node).node
        for node in result.model.graph.all_nodes()
        if not (node.name or "").startswith(FRESH)
    }
    interface = [*types, *diagnostics.interface(becomes)]
    return _Trial(level, built, repairs, repairer.declined, left, interface)
