"""One rule for each ONNX operator. A rule gives the exact result's interval, before rounding."""

from modelkiln.bounds.rules import (  # noqa: F401  (importing a module registers its rules)
    arithmetic,
    control,
    functions,
    layers,
    logic,
    movement,
    positions,
    reductions,
)
from modelkiln.bounds.rules.call import RULES, Call
from modelkiln.bounds.rules.element_types import element_type

__all__ = ["RULES", "Call", "element_type"]
