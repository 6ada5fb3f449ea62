"""Turns what stops the translation, the lowering or the runtime into a cause and hints."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from modelkiln.contracts.codes import Caution, Code
from modelkiln.contracts.complaint import Complaint
from modelkiln.contracts.pte import Pte
from modelkiln.contracts.refusal import Refusal, caution
from modelkiln.contracts.report import Blocker, Finding
from modelkiln.graph import origins
from modelkiln.targets.base import ANOTHER_WAY, KEEPS_ONNX, TargetRefusal

GIVE_A_BOUND = (
    "ExecuTorch sets memory aside for the largest size of each tensor. Clamp the number that "
    "decides this one, or set `low` and `high` on the input that it comes from."
)
_HEAVY = {"aten::convolution", "aten::addmm", "aten::mm", "aten::bmm", "aten::linear"}


def cannot_take(
    node: ir.Node | None, why: str, *, lacks_bound: bool = False, detail: object = None
) -> Refusal:
    what = f"this step ({origins.operator_of(node)})" if node else "the graph"
    return Refusal(
        Code.DATA_DEPENDENT_SHAPE if lacks_bound else Code.EXECUTORCH_UNSUPPORTED,
        f"ExecuTorch cannot take {what}: {why.rstrip('.')}.",
        GIVE_A_BOUND if lacks_bound else ANOTHER_WAY,
        detail=detail,
    )


def refused(faults: Sequence[tuple[Refusal, ir.Node | None]]) -> TargetRefusal:
    """Each is a complaint for the repairs. The first is the failure, if they have no answer."""
    complaints = []
    blockers: dict[str, Blocker] = {}
    for refusal, node in faults:
        if node is not None:
            refusal.op, refusal.location = origins.operator_of(node), origins.place_of(node)
        refusal.hints += (KEEPS_ONNX,)
        complaints.append(
            Complaint("parse", refusal.cause, None, *((node.op_type, node.name) if node else ()))
        )
        new = refusal.at("build").as_blocker(None)
        places = [*blockers[new.cause].locations] if new.cause in blockers else []
        blockers[new.cause] = new.model_copy(update={"locations": [*places, *new.locations]})
    return TargetRefusal(
        faults[0][0], complaints, list(blockers.values()) if len(faults) > 1 else ()
    )


def slow_parts(pte: Pte, held_back: str | None) -> list[Finding]:
    """Most of what is not delegated only moves data, which is not worth a warning."""
    if held_back:
        return [caution(Caution.NOT_DELEGATED, held_back)]
    return [
        caution(
            Caution.NOT_DELEGATED,
            f"XNNPACK does not take {entry.op} in {entry.count} of its places, so it runs on "
            "ExecuTorch's own kernel there, which is slower.",
            next(iter(entry.locations), None),
        )
        for entry in pte.not_delegated
        if entry.op in _HEAVY
    ]
