"""The interface of a way to ONNX."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import onnx_ir as ir

from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.report import Output
from modelkiln.graph.feeds import Feed

# The first with scatter reductions and Col2Im; every TensorRT from 10 on parses it.
DEFAULT_OPSET = 18


@dataclass(frozen=True)
class Goal:
    """The graph that is wanted."""

    shapes: ShapeRange
    outputs: Sequence[Output]
    example: Feed
    opset: int | None
    scratch: Path
    samples: Sequence[Feed] = ()


class Route(Protocol):
    name: str
    notes_true_shapes: bool
    """Whether the shapes noted in its graph hold for every input, and not only for the example."""
    aimed: Sequence[tuple[str, Feed]]
    """Once it has exported: more inputs that its graph must be checked on, each with a label."""

    def export(self, goal: Goal) -> ir.Model:
        """A graph whose inputs have the spec's names, and whose outputs are in the model's order.

        Raises a Refusal that says why there is none.
        """
        ...
