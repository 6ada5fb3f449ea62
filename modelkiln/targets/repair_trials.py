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
from modelkiln.repairs import registry
from modelkiln.repairs.repairer import Repairer
from modelkiln.repairs.rule import Context, Rule
from modelkiln.targets.base import BuildOrder, Target, TargetRefusal
from modelkiln.targets.dlc.repairs import RULES as DLC_RULES
from modelkiln.targets.executorch.repairs import RULES as EXECUTORCH_RULES

MAX_BUILDS = 8


def rules_for(spec: Spec) -> list[Rule]:
    """Those of its target that it allows."""
    rules = {"tensorrt": registry.RULES, "dlc": DLC_RULES, "executorch": EXECUTORCH_RULES}
    return registry.allowed(spec.repairs, rules.get(spec.target, ()))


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
    """Repairs and builds, and verifies nothing. Tells whether the last graph built."""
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
            return repairer, True
    return repairer, False


def _ask(target: Target, file: Path, model: ir.Model) -> list[Complaint]:
    return target.complaints(graphs.save(model, file)[0])
