"""Finds each node that a builder refuses: the first, then the next with that one cut out.

The results of a node that is cut out become inputs. An error that the cut itself can have caused is
not reported. `blockers_complete` is false if time ran out, or if a part of the graph could not be
tried, such as the other side of a branch that holds a blocker, or what follows a list.

Only TensorRT stops at its first fault. The other targets list what they refuse as they build.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from modelkiln.contracts.codes import Code
from modelkiln.contracts.complaint import Complaint, GraphRejected
from modelkiln.contracts.dimensions import Sizes
from modelkiln.contracts.report import Failure, LimitOf
from modelkiln.diagnose import graph_values, reduction, reproducer
from modelkiln.diagnose.case import Case
from modelkiln.diagnose.experiments import BudgetSpent, ExperimentAborted, ExperimentFailed
from modelkiln.diagnose.reduction import Bench
from modelkiln.extensions.plugin_nodes import is_for_a_plugin
from modelkiln.graph import cuts, origins, stripping
from modelkiln.graph.cuts import Seen
from modelkiln.repairs.report_entries import UNVERIFIABLE
from modelkiln.runners.gpu import find_gpu
from modelkiln.sandbox import stopwatch
from modelkiln.targets import smallest_build
from modelkiln.targets.base import KEEPS_ONNX
from modelkiln.targets.examiner import Examiner
from modelkiln.targets.input_ranges import Range, ranges_of
from modelkiln.verify import evidence

_ANY = Complaint("build", "")


@dataclass(frozen=True)
class _Builder:
    """The builder as a tool of a bench, with a range for each input that a cut makes."""

    examiner: Examiner
    given: Mapping[str, Range]
    point: int
    """Which of a stand-in's three shapes takes the place of the usual one."""

    def ranges(self, inputs: Mapping[str, Seen]) -> dict[str, Range]:
        return {name: self.given.get(name) or self._range(seen) for name, seen in inputs.items()}

    def _range(self, seen: Seen) -> Range:
        shapes, values = [seen.shapes[index] for index in (0, self.point, 2)], None
        if seen.arrays and seen.dtype.kind != "f":
            rows = np.stack([array.reshape(-1) for array in seen.arrays]).astype(np.int64)
            values = [row.tolist() for row in (rows.min(0), rows[self.point], rows.max(0))]
        return Range(shapes, values)

    def complaints(
        self, file: Path, inputs: Mapping[str, Seen], like: Complaint
    ) -> list[Complaint]:
        builds = like.phase != "parse"
        # On a GPU, a builder takes seconds to load its kernels, and may do so only as it builds.
        with stopwatch.stopped(), suppress(GraphRejected):
            _kept = builds and find_gpu() and smallest_build.make(self.examiner, file.parent)
        try:
            build = self.examiner.parse(file)
            if builds:
                build(self.ranges(inputs))
        except GraphRejected as rejected:
            return rejected.complaints
        return []


@dataclass(frozen=True)
class _Finding:
    bench: Bench
    node: ir.Node
    complaint: Complaint


def examine(case: Case, examiner: Examiner) -> None:
    """Locates a failure of `build`, adds the other blockers, and makes a reproducer."""
    model = stripping.load(evidence.primitives(case.request.folder))
    dynamic, is_at_an_end = case.shapes.dynamic, case.failure.code == Code.RANGE_NOT_BUILDABLE
    ends: dict[int, Sizes] = {0: {d: d.least for d in dynamic}, 2: {d: d.most for d in dynamic}}
    for point, sizes in ends.items() if is_at_an_end else [(1, {})]:
        search = Search(case, examiner, model, point, sizes)
        case.record(versions=case.report.versions | examiner.versions)
        if not (complaints := search.bench.attempt(search.keep, _ANY)):
            continue
        if (node := reduction.culprit(search.bench, search.keep, complaints[0])) is None:
            return
        failure, limit_of = search.explained(first := _Finding(search.bench, node, complaints[0]))
        unverifiable = [hint for hint in case.failure.hints if hint == UNVERIFIABLE]
        hints, detail = [*failure.hints, *unverifiable, KEEPS_ONNX], case.failure.detail
        case.restate(failure.model_copy(update={"hints": hints, "detail": detail}), limit_of)
        search.groups[search.kind_of(first)] = 0
        with suppress(BudgetSpent):
            case.record(blockers_complete=search.rest(complaints))
        if not is_for_a_plugin(node):  # no reproducer could bring the worker's libraries
            search.reproduce(first)
        return


class Search:
    """Cuts a graph down, blocker by blocker. `keep` has the nodes that are still in it."""

    def __init__(
        self,
        case: Case,
        examiner: Examiner,
        model: ir.Model,
        point: int = 1,
        sizes: Sizes | None = None,
    ) -> None:
        self._case, self._examiner, self._sizes = case, examiner, sizes or {}
        given = ranges_of(case.shapes, self._sizes, case.samples)
        self._builder = _Builder(examiner, given, point)
        self._inputs = {
            name: Seen(array.dtype, [list(feed[name].shape) for feed in case.feeds])
            for name, array in case.feeds[1].items()
        }
        self.bench = Bench(self._builder, model, self._inputs, case.folder, case.budget)
        self.keep = cuts.names(model.graph)
        self.groups: dict[Hashable, int] = {}
        """For each kind of complaint, the index of its blocker in the report."""
        self._whole, self._observed = True, False

    def rest(self, complaints: list[Complaint] | None = None) -> bool:
        """Adds every blocker, and tells whether the whole graph was tried."""
        is_cut = complaints is None
        while complaints := complaints or self.bench.attempt(self.keep, _ANY):
            found = [(reduction.named(self.bench.model, c), c) for c in complaints]
            if not any(node for node, _ in found):
                found = [(reduction.culprit(self.bench, self.keep, complaints[0]), complaints[0])]
            findings = [_Finding(self.bench, node, c) for node, c in found if node]
            for finding in findings:
                if is_cut and self._may_be_of_the_cut(finding):
                    self._whole = False
                else:
                    key = self.kind_of(finding)
                    self.groups[key] = self._case.add(
                        *self.explained(finding), self.groups.get(key)
                    )
            before = self.keep.copy()
            for finding in findings:
                self._cut_out(self._blamed(finding))
            if self.keep == before:
                return False
            complaints, is_cut = None, True
        left = cuts.names(cuts.surviving(self.bench.model, self.keep, self.bench.seen))
        return self._whole and left >= self.keep

    def _may_be_of_the_cut(self, finding: _Finding) -> bool:
        complaint = finding.complaint
        if complaint.phase == "abort":
            makers = cuts.names(filter(None, (v.producer() for v in cuts.reads(finding.node))))
            return not makers <= self.keep
        return self._examiner.may_be_of_the_cut(complaint, finding.node)

    def kind_of(self, finding: _Finding) -> Hashable:
        return self._examiner.kind_of(finding.complaint, finding.node, self._blamed(finding))

    def _blamed(self, finding: _Finding) -> ir.Node:
        around = cuts.containers(finding.bench.model, finding.node)
        return self._examiner.blamed(finding.complaint, finding.node, around)

    def explained(self, finding: _Finding) -> tuple[Failure, LimitOf]:
        node = self._blamed(finding)
        refusal, limit_of = self._examiner.explain(finding.complaint, node, self._sizes)
        refusal.location = origins.place_of(node)
        return refusal.at("build"), limit_of

    def _cut_out(self, node: ir.Node) -> None:
        """Removes a node. One inside an If or a Loop is first brought to the top, with its body."""
        if (own := cuts.find(self.bench.model, node.name)) is None:
            return
        self._observe(once=True)
        self._whole &= not (
            own.op_type in ("If", "Loop") or own.graph is not self.bench.model.graph
        )
        if own.graph is not self.bench.model.graph:
            gone = cuts.names(self.bench.model.graph) - self.keep
            model, own = cuts.exposed(self.bench.model, str(node.name))
            self.bench = replace(self.bench, model=model)
            self.keep = cuts.names(model.graph) - gone
            self._observe()
        self.keep.discard(str(own.name))

    def _observe(self, *, once: bool = False) -> None:
        if not (once and self._observed):
            self.bench, self._observed = _observed(self.bench, self._case), True

    def reproduce(self, finding: _Finding) -> None:
        case, name, budget = self._case, str(finding.node.name), self._case.budget.renewed()
        top = [*cuts.containers(finding.bench.model, finding.node), finding.node][0]
        ways = [(finding.bench.model, top)]
        if top is not finding.node and self._blamed(finding) is finding.node:
            ways.insert(0, cuts.exposed(finding.bench.model, name))
        for model, node in ways:
            bench = Bench(self._builder, model, self.bench.seen, case.folder, budget)
            if model is not finding.bench.model or not self._observed:
                bench = _observed(bench, case)
            if reduced := reproducer.reduced(bench, node, finding.complaint):
                model, inputs, about = reduced
                reproducer.stage_graph(model, inputs, staged := case.empty_folder("zip"))
                script = self._examiner.stage_reproducer(staged, self._builder.ranges(inputs))
                said = finding.complaint.detail or finding.complaint.reason
                case.publish(staged, script, said, about)
                return


def _observed(bench: Bench, case: Case) -> Bench:
    """Adds the types and shapes of the values: as declared, or as seen where the graph runs."""
    model, seen = bench.model, dict(bench.seen)
    sizes = {
        size: [feed[str(value.name)].shape[axis] for feed in case.feeds]
        for value in model.graph.inputs
        for axis, size in enumerate(value.shape or ())
        if not isinstance(size, int)
    }
    for value in (value for node in model.graph for value in node.outputs):
        if isinstance(value.type, ir.TensorType) and value.shape is not None:
            columns = [[s] * 3 if isinstance(s, int) else sizes.get(s) for s in value.shape]
            if all(columns):
                shapes = [[column[index] for column in columns if column] for index in range(3)]
                seen.setdefault(str(value.name), Seen(value.type.dtype.numpy(), shapes))
    standard = cuts.names(node for node in model.graph if node.domain in ("", "ai.onnx.ml"))
    with suppress(ExperimentFailed, ExperimentAborted):
        seen |= bench.budget.run(
            lambda: graph_values.outlines(model, standard, case.feeds, case.folder)
        )
    return replace(bench, seen=seen)
