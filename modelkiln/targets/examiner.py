"""What diagnosis needs of a builder that stops at its first fault."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import onnx_ir as ir

from modelkiln.contracts.complaint import Complaint
from modelkiln.contracts.dimensions import Sizes
from modelkiln.contracts.refusal import Refusal
from modelkiln.contracts.report import LimitOf
from modelkiln.targets.input_ranges import Range


class Examiner(Protocol):
    """Gives parts of a graph to the builder, and interprets its complaints.

    Only `parse` is called in a process of its own, so nothing else may compute or touch a GPU.
    """

    @property
    def versions(self) -> dict[str, str]:
        """The builder's entry in the report's `versions`."""

    def parse(self, file: Path) -> Callable[[Mapping[str, Range]], object]:
        """Reads a graph, and returns a function that builds it. Both raise GraphRejected."""

    def blamed(self, complaint: Complaint, node: ir.Node, around: Sequence[ir.Node]) -> ir.Node:
        """Chooses between the node that drew the complaint and the If and Loop nodes around it."""

    def kind_of(self, complaint: Complaint, node: ir.Node, blamed: ir.Node) -> Hashable:
        """Gives equal values for the complaints that make one blocker."""

    def may_be_of_the_cut(self, complaint: Complaint, node: ir.Node) -> bool:
        """Tells whether cutting out other nodes can draw this from a sound model."""

    def explain(self, complaint: Complaint, blamed: ir.Node, end: Sizes) -> tuple[Refusal, LimitOf]:
        """Finds the cause and hints. `end` is empty unless only an end of the range fails."""

    def stage_reproducer(self, folder: Path, ranges: Mapping[str, Range]) -> Path:
        """Writes what its script reads beside model.onnx, and returns that script."""
