"""Publishes a verified graph, in the precision that the spec asks for."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import version_converter

from modelkiln.contracts import origin_table
from modelkiln.contracts.codes import Caution, Code
from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.precision import Layer, Lowering
from modelkiln.contracts.recipe import KeptLayer
from modelkiln.contracts.refusal import Refusal, caution, gist
from modelkiln.contracts.report import Check, Finding
from modelkiln.contracts.requests import Request
from modelkiln.contracts.targets import Precision
from modelkiln.graph import graphs, origins, stripping
from modelkiln.graph.feeds import Feed
from modelkiln.pipeline.journal import Journal
from modelkiln.precision import int8_choice, quantizer
from modelkiln.precision.batch_norms import fold_batch_norms
from modelkiln.precision.guesses import Guesses
from modelkiln.precision.halves import Halving
from modelkiln.precision.lowering import Lowerer
from modelkiln.precision.magnitudes import survey
from modelkiln.runners.simulation import BF16_OPSET, Simulation, has_halves
from modelkiln.verify import budget, calibration, evidence
from modelkiln.verify.aimed_inputs import AT_A_THRESHOLD
from modelkiln.verify.checker import Checker
from modelkiln.verify.compare import applied
from modelkiln.verify.excuses import tie_warnings

log = logging.getLogger(__name__)

_TYPES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
_LEAST_OPSETS = {"fp16": 0, "bf16": BF16_OPSET, "int8": quantizer.OPSET}
_MOST_WARNINGS = 10


@dataclass
class Delivery:
    request: Request
    journal: Journal
    calibration: Sequence[Feed] = ()
    checker: Checker | None = None
    """Holds the published graph, and what is built from it, to its precision's bounds."""
    kept_before: Sequence[KeptLayer] = ()
    """What an earlier job kept in float32, which is tried before any search."""
    _lowerer: Lowerer | None = None
    _findings: list[Finding] = field(default_factory=list)

    @property
    def own_scales(self) -> bool:
        """Whether int8 is asked of a model that came quantized."""
        model = self.journal.report.model
        is_asked = self.request.spec.precision == "int8"
        return is_asked and model is not None and calibration.is_quantized(model.operators)

    @property
    def kept(self) -> list[KeptLayer]:
        return self._lowerer.chosen() if self._lowerer else []

    @property
    def is_lowered(self) -> bool:
        return self._lowerer is not None

    @property
    def float32(self) -> Path:
        """The graph that repairs start from, since their rules are about float32."""
        return evidence.before_lowering(self.request.folder)

    def first_checker(self, checker: Checker, graph: ir.Model) -> Checker:
        """For the graph as exported. One that is in the precision already is held to its bounds."""
        if self.own_scales and _is_in("int8", graph) and not self._is_onnx_upload:
            return self._in_precision(checker)
        if self.request.spec.precision in _TYPES and _is_in(self.request.spec.precision, graph):
            return self._in_precision(checker)
        return checker

    def publish(self, files: Sequence[Path], checker: Checker | None) -> None:
        """`files` hold a graph that has passed `checker`. Raises StageFailed."""
        spec, self.checker = self.request.spec, checker
        self._withdraw()
        if spec.precision == "fp32" or self.own_scales:
            if self.own_scales:
                self._leave_quantized(files)
            self._hand_over(files)
            return
        with self.journal.stage("optimize"):
            forget_checks(self.journal)
            self._lower(files)
        self._check_and_publish()

    def keep_what_is_refused(self, builds: Callable[[Path], bool], title: str) -> None:
        """For a target that builds the float32 graph, and not the lowered one."""
        assert self._lowerer is not None
        file = self._folder / "asked.onnx"
        self._withdraw()
        with self.journal.stage("optimize"):
            forget_checks(self.journal)
            self._lowerer.keep_refused(lambda graph: builds(graphs.save(graph, file)[0]), title)
            self._record(self._lowerer)
        self._check_and_publish()

    @property
    def _shapes(self) -> ShapeRange:
        return ShapeRange(self.journal.report.inputs, self.journal.report.domain)

    @property
    def _folder(self) -> Path:
        return evidence.float32_folder(self.request.folder)

    @property
    def _is_onnx_upload(self) -> bool:
        return self.journal.report.model is not None and self.journal.report.model.kind == "onnx"

    def _in_precision(self, checker: Checker) -> Checker:
        spec = self.request.spec
        clear = [each for each in checker.references if each.label != AT_A_THRESHOLD]
        checker = replace(checker, references=clear)
        if spec.precision != "int8":
            return replace(checker, tolerance=applied(spec.tolerance, spec.precision))
        checker = replace(checker, budget=spec.accuracy or budget.DEFAULT)
        if not self.own_scales:
            return checker
        references = [replace(reference, held_out=True) for reference in checker.references]
        return replace(checker, references=references, judges_each=True)

    def _leave_quantized(self, files: Sequence[Path]) -> None:
        self.checker = self.checker and self._in_precision(self.checker)
        size = sum(file.stat().st_size for file in files)
        self.journal.record(
            lowering=Lowering(precision="int8", float32_bytes=size, own_scales=True)
        )
        if not _is_in("int8", ir.load(files[0])):
            summary = (
                "The model's own scales are kept, but the graph applies them in float32. It "
                "has the quantized model's results, and none of its speed."
            )
            self._findings = [caution(Caution.KEPT_IN_FLOAT32, summary)]
            self.journal.warn(self._findings)

    def _hand_over(self, files: Sequence[Path]) -> None:
        """`files` are from `stripping.save`. Their nodes' lines go into a dump."""
        published = self.request.folder / files[0].name
        stripping.move_notes(files[0], published)
        self.journal.publish(files, self.request.folder)
        rows = origins.table_of(stripping.notes(published))
        self.journal.dump(origin_table.NAME, origin_table.as_text(rows, published.stat().st_size))

    def _withdraw(self) -> None:
        report = self.journal.report
        self.journal.record(
            artifacts=[item for item in report.artifacts if not item.name.startswith("model.onnx")],
            warnings=[found for found in report.warnings if found not in self._findings],
        )

    def _lower(self, files: Sequence[Path]) -> None:
        spec = self.request.spec
        if self.checker is None:
            raise Refusal(
                Code.VALIDATION_REQUIRED,
                f"The model cannot be run here, so what {spec.precision} loses cannot be measured.",
                'Set "precision": "fp32".',
            )
        self.checker = self._in_precision(self.checker)
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        for file in files:
            shutil.move(file, self._folder / file.name)
        stripping.move_notes(files[0], self._folder / files[0].name)
        model = self._prepared()
        lower = self._quantized if spec.precision == "int8" else self._halved
        self._lowerer = lower(model, self.checker)
        self._record(self._lowerer)

    def _quantized(self, model: ir.Model, checker: Checker) -> Lowerer:
        int8_choice.check_outputs(checker)
        log.info("Calibrating on %d samples.", len(self.calibration))
        judged = [reference.feed for reference in int8_choice.held_out(checker)]
        method = quantizer.Quantizing(model, self._shapes, self.calibration, self._folder, judged)
        lowerer = Lowerer(model, method, checker, "int8", self._folder)
        int8_choice.choose(lowerer, checker, self.kept_before)
        domain = int8_choice.domain_of([*self.calibration, *judged], self.journal.report.domain)
        self.journal.record(domain=domain)
        return lowerer

    def _halved(self, model: ir.Model, checker: Checker) -> Lowerer:
        spec, shapes, references = self.request.spec, self._shapes, checker.references
        fold_batch_norms(model)
        guesses = Guesses(shapes, [each.feed for each in references if each.is_sample])
        cases = survey(model, shapes, [each.feed for each in references], guesses, self._folder)
        method = Halving(model, _TYPES[spec.precision], *cases, guesses)
        lowerer = Lowerer(model, method, checker, spec.precision, self._folder)
        lowerer.search(replace(checker, keeps_spread=spec.tolerance is None), self.kept_before)
        lowerer.blame(guesses)
        return lowerer

    def _prepared(self) -> ir.Model:
        """With one graph, every constant as a weight of it, unique names, and known types."""
        spec = self.request.spec
        ir.external_data.load_to_model(model := stripping.load(self.float32))
        passes.InlinePass()(model)
        if model.opset_imports[""] < (least := _LEAST_OPSETS[spec.precision]):
            if spec.opset is None:
                _raise_opset(model, least, spec.precision)
            else:
                cause = f"{spec.precision} needs opset {least} or later, not {spec.opset}."
                raise Refusal(Code.OPSET_UNREACHABLE, cause, "Remove `opset` from the spec.")
        ir.passes.Sequential(
            passes.RemoveUnusedNodesPass(),
            passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
            passes.LiftSubgraphInitializersToMainGraphPass(),
            passes.OutputFixPass(),
            passes.NameFixPass(),
            passes.ShapeInferencePass(check_type=False, strict_mode=False),
        )(model)
        graphs.name_uniquely(model)
        return model

    def _record(self, lowerer: Lowerer) -> None:
        size = sum(file.stat().st_size for file in self._folder.glob("model.onnx*"))
        summary = lowerer.summary(size, len(self.calibration))
        self.journal.record(lowering=summary)
        log.info(
            "%d of %d layers stay in float32, after %d runs.",
            *(summary.kept_layers, summary.total_layers, summary.runs),
        )
        if summary.precision == "int8" and not lowerer.lowered_steps:
            reasons = {reason.kept for reason in lowerer.kept.values()}
            is_asked = self.request.spec.accuracy and "accuracy" in reasons
            if is_asked or reasons <= {"untested"} or "target" in reasons:
                raise lowerer.nothing_left()
        graph = lowerer.graph()
        self._findings = [*_findings(summary, has_any=_is_in(summary.precision, graph))]
        self.journal.warn(self._findings)
        self.journal.dump("lowered.txt", graphs.as_text(graph))

    def _check_and_publish(self) -> None:
        assert self._lowerer is not None
        assert self.checker is not None
        with self.journal.stage("verify"):
            shutil.rmtree(folder := self._folder / "lowered", ignore_errors=True)
            folder.mkdir()
            files = stripping.save(self._lowerer.graph(), folder / "model.onnx")
            check = _checked(files[0], self.float32, self.checker)
            self.journal.append("checks", check)
            self.journal.warn(tie_warnings(check))
            self._hand_over(files)


def forget_checks(journal: Journal) -> None:
    """The report lists only the checks of the file that it offers."""
    report = journal.report
    outdated = [found for check in report.checks for found in tie_warnings(check)]
    journal.record(checks=[], warnings=[w for w in report.warnings if w not in outdated])


def _is_in(precision: Precision, graph: ir.Model) -> bool:
    """Whether any of it computes in that precision. Quantized weights alone do not."""
    if precision in _TYPES:
        return has_halves(graph, [_TYPES[precision]])
    operators = {node.op_type for node in graph.graph.all_nodes()}
    return calibration.is_quantized(operators - {"DequantizeLinear"})


def _checked(file: Path, float32: Path, checker: Checker) -> Check:
    """The simulation is made from the very file that is published, and would hide a wrong type."""
    if (fault := _fault_in(file)) and not _fault_in(float32):
        cause = f"The graph is no longer valid ONNX once it is lowered: {fault}"
        raise Refusal(
            Code.INVALID_ONNX, cause, 'Set "precision": "fp32", and report this as a bug.'
        )
    runner = Simulation(ir.load(file), float32.with_name("simulated.onnx"))
    return checker.check(runner, "verify")


def _fault_in(file: Path) -> str | None:
    try:
        onnx.checker.check_model(file, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return gist(error)
    return None


def _raise_opset(model: ir.Model, opset: int, precision: str) -> None:
    reason = "the converter has no rule for an operator."
    try:
        version_converter.convert_version(model, opset, fallback=True)
    except Exception as error:
        reason = gist(error)
    if model.opset_imports[""] != opset:
        cause = f"{precision} needs opset {opset}, to which the graph cannot be taken: {reason}"
        raise Refusal(Code.OPSET_UNREACHABLE, cause, 'Set "precision" to "fp16" or "fp32".')


def _findings(summary: Lowering, *, has_any: bool) -> Iterator[Finding]:
    """One for each line of the user's code that has a kept layer."""
    if not has_any:
        nothing = f"No layer is in {summary.precision}: the graph computes as it did before."
        yield caution(Caution.KEPT_IN_FLOAT32, nothing)
    lines: dict[str, list[Layer]] = {}
    for layer in summary.layers:
        if layer.kept:
            lines.setdefault(str(layer.location), []).append(layer)
    for first, *others in list(lines.values())[:_MOST_WARNINGS]:
        more = f" So do {len(others)} more of this line." if others else ""
        text = f"{first.op} stays in float32. {first.why}{more}"
        yield caution(Caution.KEPT_IN_FLOAT32, text, first.location)
    if (left := len(lines) - _MOST_WARNINGS) > 0:
        text = f"The report's `lowering` lists the kept layers of {left} more lines."
        yield caution(Caution.KEPT_IN_FLOAT32, text)
