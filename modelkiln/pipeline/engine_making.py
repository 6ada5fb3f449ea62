"""From a verified ONNX file to what the target builds: `build`, and the rounds of repair."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from modelkiln.contracts.codes import Code
from modelkiln.contracts.complaint import Complaint
from modelkiln.contracts.recipe import Recipe
from modelkiln.contracts.refusal import Refusal, as_refusal, lacks_memory
from modelkiln.contracts.report import Attempt, Failure
from modelkiln.contracts.requests import Request
from modelkiln.graph import stripping
from modelkiln.pipeline import recipes
from modelkiln.pipeline.building_ahead import Ahead
from modelkiln.pipeline.delivery import Delivery, forget_checks
from modelkiln.pipeline.journal import Journal, StageFailed
from modelkiln.repairs.context import Context
from modelkiln.repairs.proving import Proof, Prover
from modelkiln.repairs.repairer import Repairer, is_dangerous
from modelkiln.repairs.report_entries import UNVERIFIABLE
from modelkiln.runners.gpu import gpu_turn
from modelkiln.targets import TARGETS, repair_trials
from modelkiln.targets.base import KEEPS_ONNX, BuildOrder, Built, Target, TargetRefusal
from modelkiln.verify.checker import Checker
from modelkiln.verify.excuses import tie_warnings

log = logging.getLogger(__name__)


@dataclass
class EngineMaker:
    request: Request
    journal: Journal
    order: BuildOrder
    checker: Checker | None
    """For the graph in float32."""
    rewrites: bool
    delivery: Delivery
    followed: Recipe | None = None

    def __post_init__(self) -> None:
        self._rules = repair_trials.rules_for(self.request.spec)
        self._kind = TARGETS.get(self.request.spec.target)
        self._is_dangerous = False
        self._structure: str | None = None
        self._applied: list[str] = []
        folder = self.order.folder / "repaired"
        self._prover = self.checker and Prover(self.checker, folder, self.rewrites)

    def look_at(self, graph: ir.Model) -> None:
        """What would crash the builder, or pass it and fail on the GPU, is repaired unasked."""
        self._is_dangerous = is_dangerous(self._context(graph), self._rules)
        self._note_structure(graph)

    def guess(self, graph: ir.Model, file: Path) -> BuildOrder | None:
        """Saves what will be built if all goes as expected. Nothing is verified."""
        if self.followed and self.followed.repairs:
            repairer = self._repairer_of(graph)
            if not repairer.replay(self.followed.repairs):
                return None
            graph, self.order = (
                repairer.current.model,
                repair_trials.order_for(repairer.current, self.order),
            )
            self._note_structure(graph)
        elif self._is_dangerous:
            return None
        return self._to_build if len(stripping.save(graph, file)) == 1 else None

    def replay(self, graph: ir.Model, rules: Sequence[str]) -> bool:
        """Makes an earlier job's repairs. Tells whether the result passed, and is published."""
        journal = self.journal
        try:
            with journal.stage("optimize"):
                log.info("Making the repairs of an earlier job.")
                self._repairer = self._repairer_of(graph)
                if not (self._prover and self._repairer.replay(rules)):
                    return False
                for step in self._repairer.steps:
                    journal.dump(*step.dump)
            with journal.stage("verify"):
                if (proof := self._prover.prove_whole(self._repairer)) is None:
                    return False
                self._amend_report(proof)
        except StageFailed:
            return False
        journal.report = journal.report.with_last_attempt(repaired=True)
        self._is_dangerous = is_dangerous(self._repairer.current, self._rules)
        self.delivery.publish(proof.files, proof.checker)
        return True

    def recipe(self, outline: str) -> Recipe:
        last = self.journal.report.attempts[-1]
        return Recipe(
            model=outline,
            route=last.route,
            optimized=last.optimized,
            repairs=self._applied,
            kept=self.delivery.kept,
            structure=self._structure,
        )

    def make(self, gpu: ExitStack, ahead: Ahead) -> tuple[Target, Built] | None:
        """Returns with the GPU's turn in `gpu`. A refusal sends the graph back to be repaired."""
        if self._kind is None:
            with self.journal.stage("build"):
                self.journal.skip(
                    f"The target is {self.request.spec.target}, which needs no engine."
                )
            return None
        if self._is_dangerous:
            with self.journal.stage("build"):  # fails here if the target is not installed
                self.journal.skip(f"The graph is repaired before {self._target.title} sees it.")
            self._repair(())
        builds = 0
        while True:
            refused: TargetRefusal | None = None
            self.journal.record(failure=None)
            try:
                with self.journal.stage("build"):
                    try:
                        return self._target, self._build(gpu, ahead)
                    except TargetRefusal as error:
                        refused = error
                        raise
            except StageFailed as lost:
                builds += 1
                self.journal.record(failure=lost.failure)  # it stands if a repair crashes
                keeps_more = (
                    refused and builds < repair_trials.MAX_BUILDS and self._keeps_more_in_float32()
                )
                gpu.close()
                if keeps_more:
                    continue
                complaints = refused.complaints if refused else ()
                may_repair = complaints and builds < repair_trials.MAX_BUILDS
                if not (may_repair and self._repair(complaints, lost.failure)):
                    raise StageFailed(self._explained(lost.failure, refused)) from None

    def _keeps_more_in_float32(self) -> bool:
        """Tells whether it was only the lower precision that the target refused."""
        if not (self.delivery.is_lowered and self._builds(self.delivery.float32)):
            return False
        self.journal.round += 1
        self.delivery.keep_what_is_refused(self._builds, self._target.title)
        return True

    def _builds(self, onnx: Path) -> bool:
        try:
            self._target.build(replace(self.order, onnx=onnx, dump=lambda *_: None))
        except Exception as error:
            if lacks_memory(error):
                raise StageFailed(as_refusal(error).at("build")) from None
            return False
        return True

    @cached_property
    def _target(self) -> Target:
        return TARGETS[self.request.spec.target]()

    @cached_property
    def _repairer(self) -> Repairer:
        ir.external_data.load_to_model(model := stripping.load(self.delivery.float32))
        return self._repairer_of(model)

    def _repairer_of(self, model: ir.Model) -> Repairer:
        return repair_trials.repairer_for(
            self._context(model), self._rules, self._target, self.order.folder
        )

    def _note_structure(self, graph: ir.Model) -> None:
        is_asked = (
            self._kind is not None and self.order.depends_on_sizes and self.order.shapes.dynamic
        )
        self._structure = recipes.structure_of(graph) if is_asked else None

    @property
    def _to_build(self) -> BuildOrder:
        """Whether a graph builds at the ends of its range does not hang on its weights."""
        is_known = self.followed is not None and self.followed.structure == self._structure
        depends = self.order.depends_on_sizes and not (is_known and self._structure)
        return replace(self.order, depends_on_sizes=depends, checker=self.delivery.checker)

    def _context(self, model: ir.Model) -> Context:
        return Context(model, self.request.spec, self.order.shapes, list(self.order.outputs))

    def _build(self, gpu: ExitStack, ahead: Ahead) -> Built:
        if self.journal.report.declined_repairs and (danger := self._repairer.danger):
            raise Refusal(
                Code.DATA_DEPENDENT_SHAPE,
                f"A size here depends on the data, which {self._target.title} cannot build.",
                KEEPS_ONNX,
                location=danger.location,
            )
        built = ahead.result(self._target, order := self._to_build)
        if order.depends_on_sizes != self.order.depends_on_sizes:
            log.info("An earlier job built this graph, with other weights, at its range's ends.")
        if self._target.uses_gpu and self.request.gpu_lock:
            gpu.enter_context(gpu_turn(self.request.gpu_lock))
        built = built or self._target.build(order)
        self.journal.warn(built.findings)
        dropped = [entry for entry in self.journal.report.declined_repairs if entry.dropped]
        self.journal.record(declined_repairs=dropped)  # the others made no difference
        return built

    def _repair(self, complaints: Sequence[Complaint], lost: Failure | None = None) -> bool:
        """Tells whether there is a new verified graph to build."""
        if not (self._rules and self._prover):
            return False
        journal, before = self.journal, self.journal.report
        journal.round += 1
        while True:  # each turn that does not end it takes one rule away
            with journal.stage("optimize"):
                self._repairer.advance(complaints)
                steps = self._repairer.steps[self._prover.proven :]
                for step in steps:
                    journal.dump(*step.dump)
                journal.record(declined_repairs=self._repairer.declined)
            if not steps:
                journal.round -= 1
                optimize = before.stage("optimize").model_dump(include={"status", "reason"})
                journal.report = journal.report.with_stage("optimize", **optimize)
                return False
            with journal.stage("verify"):
                if proof := self._prover.prove(self._repairer):
                    self._adopt(proof, lost)
            if proof:
                self.delivery.publish(proof.files, proof.checker)
                return True
            complaints = () if len(self._repairer.steps) > self._prover.proven else complaints

    def _adopt(self, proof: Proof, lost: Failure | None) -> None:
        """The report now describes the repaired graph, which takes the other's place."""
        journal, last = self.journal, self.journal.report.attempts[-1]
        why = f"{lost.code}: {lost.cause}" if lost else "The builder cannot be trusted with it."
        journal.report = journal.report.with_last_attempt(lost=why)
        attempt = Attempt(
            round=journal.round, route=last.route, optimized=last.optimized, repaired=True
        )
        journal.append("attempts", attempt)
        self._amend_report(proof)

    def _amend_report(self, proof: Proof) -> None:
        journal, context, steps = self.journal, self._repairer.current, self._repairer.steps
        forget_checks(journal)
        journal.record(
            inputs=list(context.shapes.inputs),
            outputs=context.outputs,
            overflow=context.overflow,
            repairs=[repair for step in steps for repair in step.repairs],
            checks=[proof.check],
        )
        journal.warn(tie_warnings(proof.check))
        self.checker, self.order = proof.checker, repair_trials.order_for(context, self.order)
        self._applied = self._repairer.applied
        self._note_structure(context.model)

    def _explained(self, failure: Failure, refused: TargetRefusal | None) -> Failure:
        """With what the repairs declined, and every blocker that the target listed."""
        hints = [entry.as_hint() for entry in self.journal.report.declined_repairs]
        if refused and refused.complaints and self._rules and not self._prover:
            hints = [UNVERIFIABLE]
        failure = failure.model_copy(update={"hints": [*dict.fromkeys(hints), *failure.hints]})
        if refused and refused.blockers:
            first, *others = refused.blockers
            blockers = [first.model_copy(update={"hints": failure.hints}), *others]
            self.journal.record(blockers=blockers, blockers_complete=True)
        return failure
