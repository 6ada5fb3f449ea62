"""From a verified ONNX file to what the target builds: `build`, and the rounds of repair."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from modelkiln.contracts.report import Attempt, Failure
from modelkiln.contracts.requests import Request
from modelkiln.diagnose.codes import Code
from modelkiln.diagnose.complaint import Complaint
from modelkiln.diagnose.refusal import Refusal
from modelkiln.journal import Journal, StageFailed
from modelkiln.precision.delivery import Delivery
from modelkiln.repairs import trying
from modelkiln.repairs.context import Context
from modelkiln.repairs.loop import Repairer, is_dangerous
from modelkiln.repairs.proving import Proof, Prover
from modelkiln.repairs.reporting import UNVERIFIABLE
from modelkiln.targets import TARGETS
from modelkiln.targets.base import BuildOrder, Built, Refused, Target
from modelkiln.targets.tensorrt.explaining import KEEPS_ONNX
from modelkiln.targets.tensorrt.gpu import gpu_turn
from modelkiln.verify.checking import Checker, tie_warnings


@dataclass
class EngineMaker:
    request: Request
    journal: Journal
    order: BuildOrder
    checker: Checker | None
    """For the graph in float32."""
    rewrites: bool
    delivery: Delivery

    def __post_init__(self) -> None:
        self._rules = trying.rules_for(self.request.spec)
        self._is_dangerous = False
        folder = self.order.folder / "repaired"
        self._prover = self.checker and Prover(self.checker, folder, self.rewrites)

    def look_for_danger(self, graph: ir.Model) -> None:
        """What would crash the builder, or pass it and fail on the GPU, is repaired unasked."""
        self._is_dangerous = is_dangerous(self._context(graph), self._rules)

    def make(self, gpu: ExitStack) -> tuple[Target, Built]:
        """Returns with the GPU's turn in `gpu`."""
        if self._is_dangerous:
            with self.journal.stage("build"):  # fails here if the target is not installed
                self.journal.skip(f"The graph is repaired before {self._target.title} sees it.")
            self._repair(())
        builds = 0
        while True:
            refused: Refused | None = None
            self.journal.record(failure=None)
            try:
                with self.journal.stage("build"):
                    try:
                        return self._target, self._build(gpu)
                    except Refused as error:
                        refused = error
                        raise
            except StageFailed as lost:
                builds += 1
                self.journal.record(failure=lost.failure)  # it stands if a repair crashes
                if refused and builds < trying.MAX_BUILDS and self._keeps_more_in_float32():
                    gpu.close()
                    continue
                gpu.close()
                complaints = refused.complaints if refused else ()
                may_repair = complaints and builds < trying.MAX_BUILDS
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
        except Refused:
            return False
        return True

    @cached_property
    def _target(self) -> Target:
        return TARGETS[self.request.spec.target]()

    @cached_property
    def _repairer(self) -> Repairer:
        ir.external_data.load_to_model(model := ir.load(self.delivery.float32))
        return trying.repairer_for(
            self._context(model), self._rules, self._target, self.order.folder
        )

    def _context(self, model: ir.Model) -> Context:
        return Context(model, self.request.spec, self.order.shapes, list(self.order.outputs))

    def _build(self, gpu: ExitStack) -> Built:
        if self.journal.report.declined_repairs and (danger := self._repairer.danger):
            raise Refusal(
                Code.DATA_DEPENDENT_SHAPE,
                f"A size here depends on the data, which {self._target.title} cannot build.",
                KEEPS_ONNX,
                location=danger.location,
            )
        if self._target.uses_gpu and self.request.gpu_lock:
            gpu.enter_context(gpu_turn(self.request.gpu_lock))
        built = self._target.build(replace(self.order, checker=self.delivery.checker))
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
        journal, context = self.journal, self._repairer.current
        last = journal.report.attempts[-1]
        why = f"{lost.code}: {lost.cause}" if lost else "The builder cannot be trusted with it."
        report = journal.report.with_last_attempt(lost=why)
        outdated = [found for check in report.checks for found in tie_warnings(check)]
        attempt = Attempt(
            round=journal.round, route=last.route, optimized=last.optimized, repaired=True
        )
        journal.record(
            attempts=[*report.attempts, attempt],
            inputs=list(context.shapes.inputs),
            outputs=context.outputs,
            overflow=context.overflow,
            repairs=[repair for step in self._repairer.steps for repair in step.repairs],
            checks=[proof.check],
            warnings=[found for found in report.warnings if found not in outdated],
        )
        journal.warn(tie_warnings(proof.check))
        self.checker, self.order = proof.checker, trying.order_for(context, self.order)

    def _explained(self, failure: Failure, refused: Refused | None) -> Failure:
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
