"""A verified float32 graph, taken to fp16, bf16 or int8."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from modelkiln.contracts.codes import Caution, Code
from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.domain import ValueRange
from modelkiln.contracts.precision import Layer, Lowering
from modelkiln.contracts.recipe import KeptLayer
from modelkiln.contracts.refusal import Refusal, caution, gist
from modelkiln.contracts.report import Check, Finding
from modelkiln.contracts.spec import Spec
from modelkiln.graph import graphs, normal_form, stripping
from modelkiln.graph.feeds import Feed
from modelkiln.precision import int8_choice, quantizer, tolerances
from modelkiln.precision.batch_norms import fold_batch_norms
from modelkiln.precision.guesses import Guesses
from modelkiln.precision.halves import Halving
from modelkiln.precision.layers import Reason
from modelkiln.precision.lowering import OF_THE_TARGET, Lowerer
from modelkiln.precision.magnitudes import survey
from modelkiln.runners.simulation import BF16_OPSET, Simulation
from modelkiln.verify.checker import Checker

log = logging.getLogger(__name__)

_LEAST_OPSETS = {"fp16": 0, "bf16": BF16_OPSET, "int8": quantizer.OPSET}
_MOST_WARNINGS = 10


@dataclass(frozen=True)
class Lowered:
    """One choice of the layers that stay in float32."""

    float32: Path
    """The graph that it was made from."""
    spec: Spec
    lowerer: Lowerer
    checker: Checker
    """Holds the graph, and what is built from it, to its precision's bounds."""
    domain: list[ValueRange]
    calibration_samples: int
    summary: Lowering | None = None
    warnings: Sequence[Finding] = ()

    @property
    def kept(self) -> list[KeptLayer]:
        return self.lowerer.chosen()

    def keeping_refused(
        self, builds: Callable[[ir.Model], bool], title: str
    ) -> tuple[Lowered, ir.Model]:
        """Also keeps the kinds of layer that a target builds only in float32."""
        (lowerer := self.lowerer.copy()).keep_refused(builds, title)
        return _summarized(replace(self, lowerer=lowerer))

    @property
    def layers_by_node(self) -> dict[str, str]:
        """For each node in the lower precision, the name of the first node of its layer."""
        steps = self.lowerer.lowered_steps
        return {str(node.name): str(step.nodes[0].name) for step in steps for node in step.nodes}

    def keeping_miscompiled(self, layers: Collection[str]) -> tuple[Lowered, ir.Model]:
        """Also keeps layers, each named by its first node, with which an engine was wrong."""
        lowerer = self.lowerer.copy()
        steps = [step for step in lowerer.lowered_steps if step.nodes[0].name in layers]
        why = f"With it in {self.spec.precision}, the engine's results were wrong."
        lowerer.keep(steps, Reason("engine", why))
        return _summarized(replace(self, lowerer=lowerer))

    def check(self, file: Path) -> Check:
        """Simulates the very file that is to be published. That would hide a wrong type in it."""
        if (fault := _fault_in(file)) and not _fault_in(self.float32):
            cause = f"The graph is no longer valid ONNX once it is lowered: {fault}"
            hint = 'Set "precision": "fp32", and report this as a bug.'
            raise Refusal(Code.INVALID_ONNX, cause, hint)
        runner = Simulation(ir.load(file), self.float32.with_name("simulated.onnx"))
        return self.checker.check(runner, "verify")


class NothingLowered(Refusal):
    """No layer could be int8. The report still shows each layer's error."""

    def __init__(self, lowered: Lowered) -> None:
        why = lowered.lowerer.nothing_left()
        super().__init__(why.code, why.cause, *why.hints, op=why.op, location=why.location)
        self.lowered = lowered


def in_lower_precision(
    float32: Path,
    spec: Spec,
    shapes: ShapeRange,
    checker: Checker,
    calibration: Sequence[Feed],
    kept_before: Sequence[KeptLayer],
) -> tuple[Lowered, ir.Model]:
    """Lowers every layer that the result can bear. `kept_before` is tried before any search."""
    checker, folder = tolerances.in_precision(checker, spec), float32.parent
    model, domain, references = _prepared(float32, spec), list(shapes.values), checker.references
    if spec.precision == "int8":
        int8_choice.check_outputs(checker)
        log.info("Calibrating on %d samples.", len(calibration))
        judged = [reference.feed for reference in int8_choice.held_out(checker)]
        quantizing = quantizer.Quantizing(model, shapes, calibration, folder, judged)
        lowerer = Lowerer(model, quantizing, checker, "int8", folder)
        int8_choice.choose(lowerer, checker, kept_before)
        domain = int8_choice.domain_of([*calibration, *judged], domain)
    else:
        fold_batch_norms(model)
        guesses = Guesses(shapes, [each.feed for each in references if each.is_sample])
        cases = survey(model, shapes, [each.feed for each in references], guesses, folder)
        halving = Halving(model, tolerances.TYPES[spec.precision], *cases, guesses)
        lowerer = Lowerer(model, halving, checker, spec.precision, folder)
        lowerer.search(replace(checker, keeps_spread=spec.tolerance is None), kept_before)
        lowerer.blame(guesses)
    return _summarized(Lowered(float32, spec, lowerer, checker, domain, len(calibration)))


def _prepared(file: Path, spec: Spec) -> ir.Model:
    """Loads it with one graph, every constant as a weight, unique names and known types."""
    ir.external_data.load_to_model(model := stripping.load(file))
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


def _summarized(lowered: Lowered) -> tuple[Lowered, ir.Model]:
    """Adds the report's summary and warnings, and gives the graph too. Raises NothingLowered."""
    lowerer = lowered.lowerer
    size = sum(file.stat().st_size for file in lowered.float32.parent.glob("model.onnx*"))
    summary = lowerer.summary(size, lowered.calibration_samples)
    log.info(
        "%d of %d layers stay in float32, after %d runs.",
        *(summary.kept_layers, summary.total_layers, summary.runs),
    )
    if summary.precision == "int8" and not lowerer.lowered_steps:
        reasons = {reason.kept for reason in lowerer.kept.values()}
        is_asked = lowered.spec.accuracy and "accuracy" in reasons
        if is_asked or reasons <= {"untested"} or reasons & OF_THE_TARGET:
            raise NothingLowered(replace(lowered, summary=summary, warnings=()))
    graph = lowerer.graph()
    warnings = [*_findings(summary, has_any=tolerances.is_in(summary.precision, graph))]
    return replace(lowered, summary=summary, warnings=warnings), graph


def _fault_in(file: Path) -> str | None:
    try:
        onnx.checker.check_model(file, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return gist(error)
    return None


def _raise_opset(model: ir.Model, opset: int, precision: str) -> None:
    try:
        normal_form.raise_opset(model, opset)
    except Exception as error:
        cause = (
            f"{precision} needs opset {opset}, to which the graph cannot be taken: {gist(error)}"
        )
        hint = 'Set "precision" to "fp16" or "fp32".'
        raise Refusal(Code.OPSET_UNREACHABLE, cause, hint) from error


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
