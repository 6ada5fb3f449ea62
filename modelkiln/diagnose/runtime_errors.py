"""Finds the node that ONNX Runtime cannot load or run."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from modelkiln.contracts.complaint import Complaint
from modelkiln.contracts.refusal import gist
from modelkiln.diagnose import graph_values, reduction, reproducer
from modelkiln.diagnose.case import Case
from modelkiln.diagnose.reduction import Bench
from modelkiln.diagnose.scripts import run
from modelkiln.graph import cuts, origins
from modelkiln.graph.cuts import Seen
from modelkiln.graph.feeds import Feed
from modelkiln.runners.choice import Running
from modelkiln.verify.running import running_for

_NODE = re.compile(r"(?:Name:|with name )'([^']+)'|Node \(([^)]+)\)")


@dataclass(frozen=True)
class _Runtime:
    running: Running

    def complaints(
        self, file: Path, inputs: Mapping[str, Seen], like: Complaint
    ) -> list[Complaint]:
        runner = None
        try:
            runner = self.running.open(file)
            if like.phase != "load":
                runner.run({name: seen.arrays[1] for name, seen in inputs.items() if seen.arrays})
        except Exception as error:
            # Inside an If or a Loop it names each container first.
            names = ["".join(groups) for groups in _NODE.findall(str(error))]
            reason = gist(str(error).rpartition("Status Message: ")[2] if runner else error)
            reason = reason.replace(str(file), "model.onnx")
            node = names[-1] if names else None
            return [Complaint("run" if runner else "load", reason, node=node)]
        return []


def examine(case: Case, model: ir.Model, feeds: list[Feed], *, is_sample: bool) -> None:
    everything, tool = (
        cuts.names(model.graph),
        _Runtime(running_for(case.report.model)),
    )
    for feed in feeds:
        bench = Bench(tool, model, graph_values.seen_of(feed), case.folder, case.budget)
        if complaints := bench.attempt(everything, Complaint("run", "")):
            break
    else:
        return
    if (node := reduction.culprit(bench, everything, complaints[0])) is None:
        return
    operator = origins.operator_of(node)
    changes: dict[str, object] = {"op": operator, "location": origins.place_of(node)}
    if divergence := case.failure.divergence:
        found = {"node": node.name, "op": node.op_type, "difference": complaints[0].reason}
        changes["divergence"] = divergence.model_copy(update=found)
    case.restate(case.failure.model_copy(update=changes), None)

    top, budget = [*cuts.containers(model, node), node][0], case.budget.renewed()
    before = cuts.ancestors(cuts.reads(top))
    arrays = budget.run(lambda: graph_values.values(model, before, feed, case.folder))
    bench = replace(bench, seen=graph_values.seen_of(arrays), budget=budget)
    if reduced := reproducer.reduced(bench, top, complaints[0]):
        model, inputs, about = reduced
        reproducer.stage_graph(model, inputs, staged := case.empty_folder("zip"))
        (staged / "settings.json").write_text(json.dumps({"rewrites": tool.running.rewrites}))
        is_real = is_sample or not set(feed).issuperset(inputs)  # or from earlier layers
        about = about.model_copy(update={"real_inputs": is_real})
        case.publish(staged, Path(run.__file__), complaints[0].reason, about)
