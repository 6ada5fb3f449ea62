"""From a model to a verified ONNX file: `export`, `optimize` and `verify`, route by route."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from modelkiln.contracts.codes import Caution, Code
from modelkiln.contracts.recipe import Recipe
from modelkiln.contracts.refusal import Refusal, gist, lacks_memory
from modelkiln.contracts.report import Attempt, Failure
from modelkiln.contracts.requests import Request
from modelkiln.export import interface, quantized_routes_for, routes_for
from modelkiln.export.route import Route
from modelkiln.extensions import operators
from modelkiln.graph import graphs, stripping
from modelkiln.graph.optimizer import optimized
from modelkiln.numerics import match_torch
from modelkiln.pipeline.delivery import Delivery
from modelkiln.pipeline.engine_making import EngineMaker
from modelkiln.pipeline.inspection import Inspected
from modelkiln.pipeline.journal import Journal, StageFailed
from modelkiln.runners.onnx_runtime import OnnxRuntimeRunner, Runner
from modelkiln.sources.onnx_file import OnnxSource
from modelkiln.targets.base import BuildOrder
from modelkiln.validate.stage import skip_check
from modelkiln.verify import evidence
from modelkiln.verify.checker import Checker
from modelkiln.verify.excuses import tie_warnings
from modelkiln.verify.mismatches import Disagreement
from modelkiln.verify.references import weak_checks
from modelkiln.verify.repeatable import random_output
from modelkiln.verify.rewrites import uses_rewrites

log = logging.getLogger(__name__)


class OnnxMaker:
    def __init__(self, request: Request, journal: Journal, inspected: Inspected) -> None:
        self._request, self._journal, self._inspected = request, journal, inspected
        self._source, self._goal = inspected.source, inspected.goal
        self._delivery = Delivery(request, journal, inspected.calibration)
        self._rewrites = uses_rewrites(journal.report.model, request.spec)
        self._searching_from = 0

    def make(self, recipe: Recipe | None) -> EngineMaker:
        """Publishes model.onnx, and gives what builds from it. Raises StageFailed."""
        routes = self._routes()
        for route in routes:
            if recipe and route.name == recipe.route and (maker := self._follow(route, recipe)):
                return maker
        return self._search(routes)

    def guess(self, recipe: Recipe | None, file: Path) -> BuildOrder | None:
        """Saves the graph that is likeliest to win, for a build to begin with."""
        routes = [r for r in self._routes() if recipe is None or r.name == recipe.route]
        graph = next(self._candidates(routes[0], optimize=not recipe or recipe.optimized), None)
        return None if graph is None else self._maker(graph, None, recipe).guess(graph, file)

    def _routes(self) -> list[Route]:
        return (quantized_routes_for if self._delivery.own_scales else routes_for)(self._source)

    def _follow(self, route: Route, recipe: Recipe) -> EngineMaker | None:
        graph = next(self._candidates(route, optimize=recipe.optimized), None)
        maker = None if graph is None else self._try(graph, recipe)
        self._journal.record(failure=None, followed_recipe=maker is not None)
        self._searching_from = len(self._journal.report.attempts)
        return maker

    def _search(self, routes: list[Route]) -> EngineMaker:
        journal = self._journal
        for route in routes:
            for graph in self._candidates(route):
                if maker := self._try(graph):
                    return maker
            if (first := journal.report.failure) and first.code == Code.STATEFUL_MODEL:
                break  # another route would freeze the state, and pass
        failure = journal.report.failure
        assert failure is not None
        journal.report = journal.report.rewound_to(failure.stage)
        raise StageFailed(failure)

    def _candidates(self, route: Route, *, optimize: bool = True) -> Iterator[ir.Model]:
        """A route's optimized graph, then the same as exported, in case optimizing broke it."""
        self._begin_round(route)
        try:
            with self._journal.stage("export"):
                exported = self._export(route)
            with self._journal.stage("optimize"):
                simpler = self._optimize(exported, optimize)
        except StageFailed as lost:
            self._lose(lost.failure)
            return
        if simpler is not None:
            self._amend_attempt(optimized=True)
            yield simpler
            self._begin_round(route)
            with self._journal.stage("optimize"):
                self._journal.skip("The optimized graph failed verification.")
        yield exported

    def _try(self, graph: ir.Model, recipe: Recipe | None = None) -> EngineMaker | None:
        """None if the graph loses."""
        journal = self._journal
        try:
            checker = self._inspected.checker_for(graph)
        except Refusal:  # of the model itself, on an input that only the graph could suggest
            with journal.stage("verify"):
                raise
        checker = checker and self._delivery.first_checker(checker, graph)
        maker = self._maker(graph, checker, recipe)
        self._delivery.kept_before = recipe.kept if recipe else []
        if recipe and recipe.repairs and not graphs.random_node(graph):
            if not maker.replay(graph, recipe.repairs):
                self._amend_attempt(lost="The repairs of an earlier job no longer hold.")
                return None
        else:
            try:
                with journal.stage("verify"):
                    files = self._verify(graph, checker)
            except StageFailed as lost:
                self._lose(lost.failure)
                return None
            journal.record(failure=None)
            self._delivery.publish(files, checker)
        if checker:
            feeds = [reference.feed for reference in checker.references]
            journal.warn(weak_checks(checker.references, checker.outputs))
            journal.warn([*self._source.untaken_branches(feeds), *operators.cautions(graph)])
        journal.publish(self._source.companion_files(self._goal.scratch), self._request.folder)
        return maker

    def _maker(
        self, graph: ir.Model, checker: Checker | None, recipe: Recipe | None
    ) -> EngineMaker:
        request, goal = self._request, self._goal
        order = BuildOrder(
            request.folder / "model.onnx",
            goal.shapes,
            goal.outputs,
            goal.samples,
            graphs.depends_on_sizes(graph),
            goal.scratch,
            self._journal.dump,
            request.spec.engine,
            timing_cache=request.timing_cache,
        )
        maker = EngineMaker(
            request, self._journal, order, checker, self._rewrites, self._delivery, recipe
        )
        maker.look_at(graph)
        return maker

    def _begin_round(self, route: Route) -> None:
        self._journal.round = len(self._journal.report.attempts) + 1
        attempt = Attempt(round=self._journal.round, route=route.name, optimized=False)
        self._journal.append("attempts", attempt)

    def _amend_attempt(self, **changes: object) -> None:
        self._journal.report = self._journal.report.with_last_attempt(**changes)

    def _lose(self, failure: Failure) -> None:
        """The first route knows the user's code best, and does so before constants are folded."""
        self._amend_attempt(lost=f"{failure.code}: {failure.cause}")
        earlier, attempts = self._journal.report.failure, self._journal.report.attempts
        is_first_route = attempts[self._searching_from].route == attempts[-1].route
        if earlier is None or (earlier.code == failure.code and is_first_route):
            self._journal.record(failure=failure)
            evidence.keep_candidate(self._request.folder)

    def _export(self, route: Route) -> ir.Model:
        log.info("Route: %s.", route.name)
        self._inspected.refresh()
        graph = route.export(self._goal)
        trusted = route.notes_true_shapes or self._source.cannot_run is not None
        is_upload = isinstance(self._source, OnnxSource)
        if not is_upload:  # these are published, and only an upload's are its author's words
            graph.metadata_props.clear()
            graph.doc_string = None
        correct = None if is_upload else match_torch
        interface.conform(graph, self._goal, trust_shapes=trusted, correct=correct)
        self._journal.dump("onnx.txt", graphs.as_text(graph))
        log.info("%d nodes at opset %s.", graph.graph.num_nodes(), graph.opset_imports.get(""))
        return graph

    def _optimize(self, graph: ir.Model, is_wanted: bool) -> ir.Model | None:
        if self._source.cannot_run:
            self._journal.skip("The result could not be verified, so the graph is left as it is.")
            return None
        if not is_wanted:
            self._journal.skip("An earlier job of this model passed only without it.")
            return None
        try:
            simpler = optimized(graph)
        except Exception as error:
            if lacks_memory(error):
                raise
            self._journal.skip(f"The optimizer failed: {gist(error.__cause__ or error)}")
            return None
        self._journal.dump("onnx.txt", graphs.as_text(simpler))
        log.info("%d nodes became %d.", graph.graph.num_nodes(), simpler.graph.num_nodes())
        return simpler

    def _verify(self, graph: ir.Model, checker: Checker | None) -> list[Path]:
        journal, source = self._journal, self._source
        folder = evidence.candidate(self._request.folder)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        files = stripping.save(graph, folder / "model.onnx")
        if source.cannot_run:
            summary = f"Nothing was checked. {source.cannot_run}"
            skip_check(
                journal, self._request.spec, source.cannot_run, Caution.NOT_VERIFIED, summary
            )
            return files
        if node := graphs.random_node(graph):
            raise random_output(source.random_operator() or (node.op_type, None))
        assert checker is not None
        try:
            check = checker.check(_loaded(files[0], self._rewrites), "verify")
        except Disagreement as found:
            if not found.is_of_the_input:
                evidence.leave(folder, found.feed, found.wanted)
            raise
        journal.append("checks", check)
        journal.warn(tie_warnings(check))
        return files


def _loaded(file: Path, rewrites: bool) -> Runner:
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
