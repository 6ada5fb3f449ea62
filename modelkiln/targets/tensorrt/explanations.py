"""Turns one of TensorRT's complaints into a cause and hints."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from modelkiln.contracts.codes import Code
from modelkiln.contracts.complaint import Complaint
from modelkiln.contracts.dimensions import ShapeRange, describe_shapes
from modelkiln.contracts.refusal import Refusal
from modelkiln.contracts.report import LimitOf
from modelkiln.graph import origins
from modelkiln.repairs.fault import Fault
from modelkiln.targets.base import ANOTHER_WAY
from modelkiln.targets.tensorrt.flavour import Flavour
from modelkiln.targets.tensorrt.limits import INSTALLED, LIMITS, SCATTER_HINTS, Limit, limit_of
from modelkiln.targets.tensorrt.plugins import Explained

_TRY_CLASSIC = (
    "NVIDIA lists this operator as supported in classic TensorRT 10. Convert on a worker that has "
    "an NVIDIA GPU and the extra modelkiln[tensorrt]."
)
_WITHOUT_A_BRANCH = (
    "Remove the branch: always take one side, or compute both and choose with torch.where. If the "
    "branch is in a library, call what it calls, such as F.interpolate in place of resize."
)
_UNKNOWN = {
    "parse": "{tensorrt} does not take %s: {reason}",
    "build": "{tensorrt} cannot build %s: {reason}",
    "abort": "{tensorrt} crashes ({reason}) on %s. That is a fault of TensorRT.",
}
_CODES = {"parse": Code.TENSORRT_UNSUPPORTED, "build": Code.BUILD_FAILED, "abort": Code.CRASHED}


def limit_for(complaint: Complaint, op: str | None) -> Limit | None:
    if complaint.phase == "abort":
        return None
    return next((limit for limit in LIMITS if limit.fits(op, complaint.reason)), None)


def at_an_end(refusal: Refusal, shapes: Mapping[str, Sequence[int]]) -> Refusal:
    return Refusal(
        Code.RANGE_NOT_BUILDABLE,
        "The engine builds for the usual shape, but would not be valid for "
        f"{describe_shapes(shapes)}. {refusal.cause}",
        "Narrow the range so that it leaves that shape out.",
        *refusal.hints,
        op=refusal.op,
        detail=refusal.detail,
    )


@dataclass(frozen=True)
class Explainer:
    flavour: Flavour
    shapes: ShapeRange

    def explain(
        self,
        complaint: Complaint,
        op: str | None,
        operator: str | None = None,
        fault: Callable[[], Fault | None] = lambda: None,
    ) -> tuple[Refusal, LimitOf]:
        """`op` is the ONNX operator at fault, and `operator` the one of torch that it came from.

        `fault` searches the graph, and is called only if no limit knows the complaint's words.
        """
        if isinstance(complaint, Explained):
            return complaint.refusal(operator or op), "unknown"
        what = "this step ({op})" if op else "the graph"
        limit = limit_for(complaint, op)
        if limit is None and complaint.phase != "abort" and (found := fault()):
            op, limit = op or found.node.op_type, limit_of(found.kind)
            operator = operator or found.node.metadata_props.get(origins.OPERATOR)
            limit = replace(limit, cause=limit.cause + " The builder says: {reason}")
        limit = limit or Limit(
            _UNKNOWN[complaint.phase] % what,
            _WITHOUT_A_BRANCH if op == "If" else ANOTHER_WAY,
            "unknown",
            by_operator=SCATTER_HINTS,
            follows_dynamic_axes=complaint.phase != "parse",
        )
        match = re.search(limit.reason, complaint.reason)
        named = match.groupdict() if match else {}
        name = (operator or "").partition("::")[2].removesuffix("_")
        hints = [limit.by_operator.get(name, limit.hint)]
        if limit.follows_dynamic_axes and (dynamic := self._dynamic_axes()):
            hints.append(
                "If it depends on a dynamic size, fix that size and convert once for each: "
                f"{dynamic}."
            )
        is_rtx = self.flavour.is_rtx
        if limit.of == INSTALLED and is_rtx:
            hints.append(_TRY_CLASSIC)
        refusal = Refusal(
            limit.code or _CODES[complaint.phase],
            limit.cause.format(
                tensorrt=self.flavour.title, op=op, reason=complaint.reason, **named
            ),
            *hints,
            op=operator or op,
            detail=complaint.detail,
        )
        return refusal, "unknown" if limit.of == INSTALLED and not is_rtx else limit.of

    def _dynamic_axes(self) -> str:
        return "; ".join(
            f"axis {axis} of '{name}' is {size.least} to {size.most}"
            for name, sizes in self.shapes.axes.items()
            for axis, size in enumerate(sizes)
            if not isinstance(size, int)
        )
