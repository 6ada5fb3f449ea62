"""Finds the node behind a complaint, and the smallest graph that still draws it."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import onnx_ir as ir

from modelkiln.contracts.complaint import Complaint
from modelkiln.diagnose.experiments import Budget, BudgetSpent, ExperimentAborted, ExperimentFailed
from modelkiln.graph import cuts, graphs, stripping
from modelkiln.graph.cuts import Seen


class Tool(Protocol):
    """A builder or a runtime."""

    def complaints(
        self, file: Path, inputs: Mapping[str, Seen], like: Complaint
    ) -> list[Complaint]:
        """It may stop once it is past the phase that `like` came from."""
        ...


@dataclass
class Bench:
    """A graph, what is known of its values, and the tool that objects to it."""

    tool: Tool
    model: ir.Model
    seen: Mapping[str, Seen]
    folder: Path
    budget: Budget
    _tried: dict[frozenset[str], bool] = field(default_factory=dict, init=False)

    def attempt(self, keep: Collection[str], like: Complaint) -> list[Complaint]:
        def experiment() -> list[Complaint]:
            inputs = cuts.cut(self.model, keep, self.seen)
            if not self.model.graph.num_nodes():
                return []
            # A tool may quote a node whole, and what it says goes into the reproducer.
            file = graphs.save(self.model, self.folder / "attempt.onnx", stripping.strip)[0]
            return self.tool.complaints(file, inputs, like)

        try:
            return self.budget.run(experiment)
        except ExperimentAborted as aborted:
            return [Complaint("abort", str(aborted))]

    def fails(self, keep: Collection[str], like: Complaint) -> bool:
        key = frozenset([*keep, like.signature])
        if key not in self._tried:
            self._tried[key] = False
            with suppress(ExperimentFailed):  # not every cut is a graph that the tool can be given
                self._tried[key] = like.signature in {c.signature for c in self.attempt(keep, like)}
        return self._tried[key]


def named(model: ir.Model, complaint: Complaint) -> ir.Node | None:
    """The node that the text names, by its own name or that of a result."""
    if complaint.node and (node := cuts.find(model, complaint.node)):
        return node
    if "ForeignNode" in complaint.reason:  # many fused nodes, of which it names the two ends
        return None
    found = [
        (match.start(), -len(name), index)
        for index, node in enumerate(model.graph.all_nodes())
        for name in (node.name, *(value.name for value in node.outputs))
        # A name such as `1` or `input` is in many a message by chance.
        if name and name in complaint.reason and not name.isalpha() and not name.isdigit()
        if (match := re.search(rf"(?<![\w/.]){re.escape(name)}(?![^\W_])", complaint.reason))
    ]
    return list(model.graph.all_nodes())[min(found)[2]] if found else None


def culprit(bench: Bench, keep: Collection[str], complaint: Complaint) -> ir.Node | None:
    """Finds the node that the complaint names, or else the one whose addition brings it."""
    if node := named(bench.model, complaint):
        return node
    order = [str(node.name) for node in cuts.surviving(bench.model, keep, bench.seen)]
    if not order:
        return None
    last = bisect_left(
        range(len(order) - 1), True, key=lambda i: bench.fails(order[: i + 1], complaint)
    )
    node = cuts.find(bench.model, order[last])
    assert node is not None
    for body in graphs.subgraphs(node) if cuts.can_open(node) and not _is_bare(node) else ():
        model, _ = cuts.exposed(bench.model, str(body[0].name))
        inner = Bench(bench.tool, model, bench.seen, bench.folder, bench.budget)
        if inner.fails(wider := {*order[:last], *cuts.names(body)}, complaint):
            found = culprit(inner, wider, complaint)
            return cuts.find(bench.model, found.name if found else None) or node
    return node


def _is_bare(node: ir.Node) -> bool:
    return not all(len(body) for body in graphs.subgraphs(node))


def smallest(bench: Bench, node: ir.Node, complaint: Complaint) -> tuple[set[str] | None, bool]:
    """The fewest nodes found that draw the complaint, and whether the search ran to its end."""
    best = None
    try:
        widths = (cuts.ancestors(node.outputs, steps) for steps in (1, 2, 4, 16, float("inf")))
        wider = (*widths, cuts.names(bench.model.graph))
        if (best := next((keep for keep in wider if bench.fails(keep, complaint)), None)) is None:
            return None, True
        size = len(best) // 2
        while size:
            order = [str(other.name) for other in bench.model.graph if other.name in best]
            for start in range(0, len(order), size):
                fewer = best - {*order[start : start + size]} | {str(node.name)}
                if fewer != best and bench.fails(fewer, complaint):
                    best = cuts.names(cuts.surviving(bench.model, fewer, bench.seen)) & fewer
            size //= 2
    except BudgetSpent:
        return best, False
    return best, True
