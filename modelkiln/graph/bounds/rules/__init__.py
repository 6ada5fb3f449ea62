"""One rule for each ONNX operator. A rule gives the exact result's interval, before rounding."""

from modelkiln.graph.bounds.rules import (  # noqa: F401  (importing registers their rules)
    arithmetic,
    control,
    functions,
    layers,
    logic,
    movement,
    positions,
    reductions,
)
from modelkiln.graph.bounds.rules.call import RULES, Call
from modelkiln.graph.bounds.rules.element_types import element_type

__all__ = ["RULES", "Call", "element_type"]
