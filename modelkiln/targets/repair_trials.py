"""Puts repaired graphs to a target."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from modelkiln.contracts.complaint import Complaint
from modelkiln.contracts.report import Output
from modelkiln.contracts.spec import Spec
from modelkiln.graph import graphs
from modelkiln.repairs import interface, registry
from modelkiln.repairs.repairer import Repairer
from modelkiln.repairs.rule import Context, Rule
from modelkiln.targets import TARGETS
from modelkiln.targets.base import BuildOrder, Target, TargetRefusal

MAX_BUILDS = 8
"""The most builds of one job's repaired graphs. Then it fails with the target's complaint."""
# Found on import, so that the warm parent has loaded them before a job starts.
RULES: dict[str, list[Rule]] = {
    name: registry.rules_of(name, f"modelkiln.targets.{name}.repairs") for name in TARGETS
}


def rules_for(spec: Spec) -> list[Rule]:
    """The rules of the spec's target that its `repairs` allows, in the order of trying."""
    rules = [] if spec.repairs == "none" else RULES.get(spec.repaired_for, [])
    return [rule for rule in rules if spec.repairs == "all" or not rule.changes_interface]


def repairer_for(start: Context, rules: Sequence[Rule], target: Target, folder: Path) -> Repairer:
    return Repairer(start, rules, partial(_ask, target, folder / "asked.onnx"))


def outputs_of(model: ir.Model) -> list[Output]:
    return [
        Output(name=str(value.name), dtype=value.dtype.numpy().name)
        for value in model.graph.outputs
        if value.dtype is not None
    ]


def order_for(context: Context, order: BuildOrder) -> BuildOrder:
    """The same order, for a repaired graph's inputs and outputs."""
    outputs, depends = outputs_of(context.model), graphs.depends_on_sizes(context.model)
    return replace(order, shapes=context.shapes, outputs=outputs, depends_on_sizes=depends)


def until_built(
    start: Context, rules: Sequence[Rule], target: Target, order: BuildOrder
) -> tuple[Repairer, bool]:
    """Repairs and builds, and verifies nothing. Tells whether the last graph built, as asked."""
    repairer = repairer_for(start, rules, target, order.folder)
    repairer.advance(())
    for _ in range(MAX_BUILDS):
        if repairer.danger:
            break
        [file, *_] = graphs.save(repairer.current.model, order.folder / "tried.onnx")
        try:
            target.build(replace(order_for(repairer.current, order), onnx=file))
        except TargetRefusal as refused:
            if not repairer.advance(refused.complaints):
                break
        else:
            return repairer, interface.unpadded(repairer.current) is None
    return repairer, False


def _ask(target: Target, file: Path, model: ir.Model) -> list[Complaint]:
    return target.complaints(graphs.save(model, file)[0])
