"""TensorRT's part in the search for every blocker."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import onnx_ir as ir

from modelkiln.contracts.complaint import Complaint
from modelkiln.contracts.dimensions import ShapeRange, Sizes
from modelkiln.contracts.refusal import Refusal
from modelkiln.contracts.report import LimitOf
from modelkiln.graph import origins
from modelkiln.graph.cuts import STAND_IN
from modelkiln.targets.input_ranges import Range
from modelkiln.targets.tensorrt import graph_faults, plugins, reproduce
from modelkiln.targets.tensorrt.explanations import Explainer, at_an_end, limit_for
from modelkiln.targets.tensorrt.flavour import Flavour
from modelkiln.targets.tensorrt.network import Network

_OF_THE_CUT = re.compile(
    rf"{STAND_IN}|shape constraints|profile|[Dd]imension|volume|broadcast|at least one output"
)


@dataclass(frozen=True)
class TensorRtExaminer:
    flavour: Flavour
    shapes: ShapeRange

    @property
    def versions(self) -> dict[str, str]:
        return {self.flavour.runtime: self.flavour.version}

    def parse(self, file: Path) -> Callable[[Mapping[str, Range]], object]:
        return partial(Network(self.flavour, file).build, tuned=False)

    def blamed(self, complaint: Complaint, node: ir.Node, around: Sequence[ir.Node]) -> ir.Node:
        limit = limit_for(complaint, node.op_type)
        wanted = limit.blames if limit else "If" if limit_for(complaint, "If") else None
        return next((outer for outer in (node, *reversed(around)) if outer.op_type == wanted), node)

    def kind_of(self, complaint: Complaint, node: ir.Node, blamed: ir.Node) -> Hashable:
        if isinstance(complaint, plugins.Explained):
            return complaint.cause
        limit = limit_for(complaint, blamed.op_type)
        return limit.cause.replace("{op}", node.op_type) if limit else complaint.signature

    def may_be_of_the_cut(self, complaint: Complaint, node: ir.Node) -> bool:
        if isinstance(complaint, plugins.Explained):
            return False
        known = limit_for(complaint, node.op_type) and STAND_IN not in complaint.reason
        return not known and bool(_OF_THE_CUT.search(complaint.reason))

    def explain(self, complaint: Complaint, blamed: ir.Node, end: Sizes) -> tuple[Refusal, LimitOf]:
        operator = blamed.metadata_props.get(origins.OPERATOR)
        fault = partial(graph_faults.at, blamed, self.shapes)
        refusal, limit_of = Explainer(self.flavour, self.shapes).explain(
            plugins.aborted(blamed, complaint), blamed.op_type, operator, fault
        )
        if (
            own := blamed.metadata_props.get(origins.REPLACED_OP, blamed.op_type)
        ) != blamed.op_type:
            refusal.op = operator or own
            refusal.cause = (
                f"This step ({own}) had to be rewritten, and the node that the repairs put in its "
                f"place ({blamed.op_type}) is refused too. {refusal.cause}"
            )
        return at_an_end(refusal, self.shapes.shapes_at(end)) if end else refusal, limit_of

    def stage_reproducer(self, folder: Path, ranges: Mapping[str, Range]) -> Path:
        inputs = {name: asdict(each) for name, each in ranges.items()}
        settings = {"module": self.flavour.api.__name__, "inputs": inputs}
        (folder / "profile.json").write_text(json.dumps(settings))
        return Path(reproduce.__file__)
