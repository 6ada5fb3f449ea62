"""The six stages, in order. Runs only inside a child of the warm parent."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime
import torch

from modelkiln import bundles, graphs
from modelkiln.contracts.events import Message
from modelkiln.contracts.report import Attempt, Failure, Report
from modelkiln.contracts.requests import Request
from modelkiln.contracts.spec import Spec
from modelkiln.diagnose import evidence
from modelkiln.diagnose.codes import Caution, Code
from modelkiln.diagnose.refusal import Refusal, gist, lacks_memory
from modelkiln.engine_making import EngineMaker
from modelkiln.export import interface, routes_for
from modelkiln.export.route import Route
from modelkiln.extensions import operators
from modelkiln.inspection import inspect_model
from modelkiln.journal import Journal, StageFailed
from modelkiln.optimize import optimized
from modelkiln.precision.delivery import Delivery
from modelkiln.sources.base import Source
from modelkiln.sources.onnx_file import OnnxSource
from modelkiln.targets import TARGETS
from modelkiln.targets.base import BuildOrder, Built, Target
from modelkiln.validation.stage import Outcome, skip_check, validate
from modelkiln.verify.checking import Disagreement, tie_warnings
from modelkiln.verify.repeatable import random_output
from modelkiln.verify.runners import OnnxRuntimeRunner, Runner
from modelkiln.verify.ties import TieProbe

log = logging.getLogger(__name__)

_VERSIONS = {library.__name__: str(library.__version__) for library in (torch, onnx, onnxruntime)}
_VERSIONS["modelkiln"] = version("modelkiln")


def convert(request: Request, emit: Callable[[Message], None]) -> Report:
    journal = Journal(emit)
    journal.record(versions=_VERSIONS)
    try:
        _Conversion(request, request.spec, journal).run()
    except StageFailed as stopped:
        return journal.report.failed(stopped.failure)
    return journal.report.model_copy(update={"status": "succeeded"})


@dataclass
class _Conversion:
    request: Request
    spec: Spec
    journal: Journal

    def run(self) -> None:
        self._scratch = self.request.folder / "scratch"
        self._scratch.mkdir()
        self._onnx = self.request.folder / "model.onnx"
        self._make_onnx()
        with ExitStack() as gpu:
            made = self._build(gpu)
            with self.journal.stage("validate"):
                outcome = Outcome(
                    self.request, self.journal, self._maker.order, self._delivery.checker, made
                )
                validate(outcome)
                bundles.make(outcome)

    def _make_onnx(self) -> None:
        """The first four stages. The model and its graphs are freed when this returns."""
        with self.journal.stage("inspect"):
            found = inspect_model(self.request, self.spec, self._scratch, self.journal)
        source, self._goal = found.source, found.goal
        self._delivery = Delivery(self.request, self.journal, found.calibration)
        routes = routes_for(source)
        if self._delivery.own_scales:
            routes.reverse()  # the deprecated exporter writes Q/DQ nodes, and the lifter arithmetic
        for route in routes:
            for graph in self._candidates(source, route):
                self._checker = found.checker and self._delivery.first_checker(found.checker, graph)
                try:
                    with self.journal.stage("verify"):
                        files = self._verify(source, graph)
                except StageFailed as lost:
                    self._lose(lost.failure)
                else:
                    self.journal.record(failure=None)
                    self._delivery.publish(files, self._checker)
                    self.journal.publish(
                        source.companion_files(files[0].parent), self.request.folder
                    )
                    self._plan_build(source, graph)
                    return
            if (first := self.journal.report.failure) and first.code == Code.STATEFUL_MODEL:
                break  # another route would freeze the state, and pass
        failure = self.journal.report.failure
        assert failure is not None
        self.journal.report = self.journal.report.rewound_to(failure.stage)
        raise StageFailed(failure)

    def _candidates(self, source: Source, route: Route) -> Iterator[ir.Model]:
        """A route's optimized graph, then the same as exported, in case optimizing broke it."""
        self._begin_round(route)
        try:
            with self.journal.stage("export"):
                exported = self._export(source, route)
            with self.journal.stage("optimize"):
                simpler = self._optimize(source, exported)
        except StageFailed as lost:
            self._lose(lost.failure)
            return
        if simpler is not None:
            self._amend_attempt(optimized=True)
            yield simpler
            self._begin_round(route)
            with self.journal.stage("optimize"):
                self.journal.skip("The optimized graph failed verification.")
        yield exported

    def _begin_round(self, route: Route) -> None:
        self.journal.round = len(self.journal.report.attempts) + 1
        attempt = Attempt(round=self.journal.round, route=route.name, optimized=False)
        self.journal.append("attempts", attempt)

    def _amend_attempt(self, **changes: object) -> None:
        self.journal.report = self.journal.report.with_last_attempt(**changes)

    def _lose(self, failure: Failure) -> None:
        """The first route knows the user's code best, and does so before constants are folded."""
        self._amend_attempt(lost=f"{failure.code}: {failure.cause}")
        earlier, attempts = self.journal.report.failure, self.journal.report.attempts
        if earlier is None or (
            earlier.code == failure.code and attempts[0].route == attempts[-1].route
        ):
            self.journal.record(failure=failure)
            evidence.keep_candidate(self.request.folder)

    def _export(self, source: Source, route: Route) -> ir.Model:
        log.info("Route: %s.", route.name)
        graph = route.export(self._goal)
        trusted = route.notes_true_shapes or source.cannot_run is not None
        interface.conform(graph, self._goal, trust_shapes=trusted)
        self.journal.dump("onnx.txt", graphs.as_text(graph))
        log.info("%d nodes at opset %s.", graph.graph.num_nodes(), graph.opset_imports.get(""))
        return graph

    def _optimize(self, source: Source, graph: ir.Model) -> ir.Model | None:
        if source.cannot_run:
            self.journal.skip("The result could not be verified, so the graph is left as it is.")
            return None
        try:
            simpler = optimized(graph)
        except Exception as error:
            if lacks_memory(error):
                raise
            self.journal.skip(f"The optimizer failed: {gist(error.__cause__ or error)}")
            return None
        self.journal.dump("onnx.txt", graphs.as_text(simpler))
        log.info("%d nodes became %d.", graph.graph.num_nodes(), simpler.graph.num_nodes())
        return simpler

    def _verify(self, source: Source, graph: ir.Model) -> list[Path]:
        folder = evidence.candidate(self.request.folder)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        files = graphs.save(graph, folder / self._onnx.name)
        if source.cannot_run:
            summary = f"Nothing was checked. {source.cannot_run}"
            skip_check(self.journal, self.spec, source.cannot_run, Caution.NOT_VERIFIED, summary)
        elif node := graphs.random_node(graph):
            raise random_output(source.random_operator() or (node.op_type, None))
        else:
            try:
                self._check(_load_onnx(files[0], self._rewrites(source)), files[0])
            except Disagreement as found:
                evidence.leave(folder, found.feed, found.wanted)
                raise
            self.journal.warn(operators.cautions(graph))
        return files

    def _plan_build(self, source: Source, graph: ir.Model) -> None:
        goal = self._goal
        order = BuildOrder(
            self._onnx,
            goal.shapes,
            goal.outputs,
            goal.samples,
            graphs.depends_on_sizes(graph),
            self._scratch,
            self.journal.dump,
            self.spec.engine,
            timing_cache=self.request.timing_cache,
        )
        self._maker = EngineMaker(
            self.request, self.journal, order, self._checker, self._rewrites(source), self._delivery
        )
        if self.spec.target in TARGETS:
            self._maker.look_for_danger(graph)

    def _build(self, gpu: ExitStack) -> tuple[Target, Built] | None:
        """A refusal sends the graph back through `optimize` and `verify`, to be repaired."""
        if self.spec.target not in TARGETS:
            with self.journal.stage("build"):
                self.journal.skip(f"The target is {self.spec.target}, which needs no engine.")
            return None
        return self._maker.make(gpu)

    def _check(self, runner: Runner, onnx_file: Path) -> None:
        assert self._checker is not None
        probe = TieProbe(onnx_file, self._scratch, self._checker.tolerance)
        check = self._checker.check(runner, probe, self.journal.running)
        self.journal.append("checks", check)
        self.journal.warn(tie_warnings(check))

    def _rewrites(self, source: Source) -> bool:
        """As an upload's reference ran: the runtime's rewrites alter quantized results."""
        return not isinstance(source, OnnxSource) and not self._delivery.own_scales


def _load_onnx(file: Path, rewrites: bool) -> Runner:
    try:
        return OnnxRuntimeRunner(file, rewrites=rewrites)
    except Exception as error:
        reason = gist(error).replace(str(file), file.name)
        raise Refusal(
            Code.INVALID_ONNX,
            f"ONNX Runtime cannot load the exported graph, so it cannot be checked: {reason}",
            "Write that step with other operators or types. ONNX Runtime lacks many operators for "
            "float64, float16 and small integers, so .float() before it often helps.",
            detail=error,
        ) from error
