"""Turns QNN's complaints into one blocker for each operator, with all its lines."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from modelkiln.contracts.codes import Code
from modelkiln.contracts.complaint import Complaint
from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.refusal import Refusal
from modelkiln.contracts.report import Blocker
from modelkiln.graph import origins
from modelkiln.targets.base import KEEPS_ONNX, TargetRefusal
from modelkiln.targets.dlc import probe

_ANOTHER_WAY = (
    "Write the step with other operators or types, or make the model return the step's inputs and "
    "do the step in the calling program."
)
_MOST_PLACES = 200
_MOST_NAMED = 3
_CAUSES = {
    probe.NOT_TAKEN: "QNN does not take {op} on {operands}.",
    probe.NOT_PREPARED: "Qualcomm's x86 back end cannot run {op} on {operands} in full "
    "precision, so a DLC file with it could not be checked.",
    probe.MISCOMPUTED: "QNN takes {op} on {operands}, and computes it wrongly for some values.",
    probe.NOT_FIXED: "The size of the result of {op} here is known only at run time, and a DLC "
    "file has fixed shapes.",
    probe.CONTROL_FLOW: "This step is control flow ({op}), and a DLC file can hold no loops or "
    "branches.",
}
_HINTS = {
    probe.NOT_PREPARED: "The graph can be checked in float16, as a device runs it. For that, set a "
    '`tolerance` that float16 can meet, such as {"rtol": 0.01, "atol": 0.01}.',
    probe.NOT_FIXED: "Keep every row and return a mask or a count with them, or use "
    "torch.where(keep, x, other) in place of x[keep].",
    probe.CONTROL_FLOW: "Give a loop a fixed number of iterations. For a branch, compute both "
    "sides and choose with torch.where.",
}


def refused(model: ir.Model, complaints: Sequence[Complaint]) -> TargetRefusal:
    nodes = {node.name: node for node in model.graph}
    groups: dict[tuple[str, str], list[ir.Node]] = {}
    for complaint in complaints:
        node = nodes[complaint.node]
        groups.setdefault((origins.operator_of(node), complaint.reason), []).append(node)
    blockers = [_blocker(reason, group) for (_, reason), group in groups.items()]
    first, cause = blockers[0], blockers[0].cause
    if len(blockers) > 1:
        cause += f" It also stops at {'; '.join(map(_named, blockers[1:]))}."
    refusal = Refusal(
        Code(first.code),
        cause,
        *first.hints,
        KEEPS_ONNX,
        op=first.op,
        location=first.locations[0],
        detail=complaints[0].detail,
    )
    return TargetRefusal(refusal, complaints, blockers)


def refused_whole(reason: str) -> TargetRefusal:
    refusal = Refusal(
        Code.DLC_UNSUPPORTED,
        f"QNN takes each operator of the graph, but not the graph as a whole: {reason}",
        "Convert parts of the model by themselves, to find the steps that it fails on.",
        KEEPS_ONNX,
    )
    return TargetRefusal(refusal, [Complaint("build", reason)])


def refused_width(wide: Mapping[ir.Node, str], shapes: ShapeRange) -> TargetRefusal:
    """`wide` has each step whose integers may pass 32 bits, and a clause for how far."""
    ranges = (shapes.value_range(item.name) for item in shapes.inputs if item.dtype != "bool")
    unbounded = ", ".join(f"'{each.input}'" for each in ranges if each.basis != "spec")
    hints = [
        f"Give `low` and `high` for {unbounded}, so that the job can tell that they fit."
        if unbounded
        else "Narrow the inputs' `low` and `high`, if they are wider than what the model gets.",
        "Keep the integers of this step within ±2,147,483,647, or do it in the calling program.",
    ]
    blockers = {
        (origins.operator_of(node), str(place := origins.place_of(node))): Blocker(
            code=Code.DLC_UNSUPPORTED,
            stage="build",
            cause=f"QNN keeps 32 bits of an integer, and in this step {extent}.",
            hints=hints,
            op=origins.operator_of(node),
            locations=[place],
        )
        for node, extent in wide.items()
    }
    first, *_ = found = list(blockers.values())
    refusal = Refusal(
        Code.DLC_UNSUPPORTED,
        first.cause,
        *hints,
        KEEPS_ONNX,
        op=first.op,
        location=first.locations[0],
    )
    return TargetRefusal(refusal, (), found)


def refused_output(value: ir.Value) -> TargetRefusal:
    maker, reason = value.producer(), f"QNN leaves the output '{value.name}' out of the file"
    refusal = Refusal(
        Code.DLC_UNSUPPORTED,
        f"{reason}, as it does with one that does not depend on the inputs' values.",
        "Return only what is computed from the inputs. Keep a constant, or a size, in the calling "
        "program.",
        KEEPS_ONNX,
        location=origins.place_of(maker) if maker else None,
    )
    return TargetRefusal(refusal, [Complaint("build", reason)])


def _blocker(reason: str, nodes: Sequence[ir.Node]) -> Blocker:
    operands = ", ".join(
        f"{value.dtype.numpy().name} {probe.fixed_shape(value)}"
        for value in nodes[0].inputs[:_MOST_NAMED]
        if value is not None and value.dtype is not None
    )
    return Blocker(
        code=Code.DATA_DEPENDENT_SHAPE if reason == probe.NOT_FIXED else Code.DLC_UNSUPPORTED,
        stage="build",
        cause=_CAUSES[reason].format(op=nodes[0].op_type, operands=operands or "no input"),
        hints=[_HINTS.get(reason, _ANOTHER_WAY)],
        op=origins.operator_of(nodes[0]),
        locations=origins.places_of(nodes)[:_MOST_PLACES],
    )


def _named(blocker: Blocker) -> str:
    places = list(dict.fromkeys(map(str, blocker.locations)))
    more = f" and {len(places) - _MOST_NAMED} more" if len(places) > _MOST_NAMED else ""
    return f"{blocker.op} ({', '.join(places[:_MOST_NAMED])}{more})"
