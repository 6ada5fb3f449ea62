"""A verified float32 graph, taken to fp16, bf16, int8 or fp8."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from modelkiln.contracts.codes import Caution, Code
from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.domain import ValueRange
from modelkiln.contracts.fusion import Fusion
from modelkiln.contracts.precision import Calibration, Layer, Lowering
from modelkiln.contracts.recipe import KeptLayer
from modelkiln.contracts.refusal import Refusal, caution, gist
from modelkiln.contracts.releases import release_of
from modelkiln.contracts.report import Check, Finding
from modelkiln.contracts.spec import NEWEST_OPSET, Spec
from modelkiln.contracts.targets import QUANTIZED
from modelkiln.fusion.fusing import Fused
from modelkiln.graph import graphs, normal_form, origins, stripping
from modelkiln.graph.batch_norms import fold_batch_norms
from modelkiln.graph.feeds import Feed
from modelkiln.graph.work import Work
from modelkiln.precision import placement, quantized_choice, tolerances
from modelkiln.precision.formats import FORMATS, HALF_SCALES_OPSET
from modelkiln.precision.guesses import Guesses
from modelkiln.precision.halves import Halving
from modelkiln.precision.interface import KEEP_FLOAT32, HalfInterface
from modelkiln.precision.layers import Reason
from modelkiln.precision.lowering import OF_THE_TARGET, Lowerer, Subject
from modelkiln.precision.magnitudes import survey
from modelkiln.precision.placement import Site
from modelkiln.precision.quantizer import Quantizing
from modelkiln.runners.simulation import BF16_OPSET, Simulation
from modelkiln.verify.checker import Checker
from modelkiln.verify.mismatches import Disagreement
from modelkiln.verify.references import Reference

log = logging.getLogger(__name__)

_MOST_WARNINGS = 10
_SURVEYED_SAMPLES = 8


@dataclass(frozen=True)
class Lowered:
    """One choice of the layers that are not lowered."""

    float32: Path
    """The graph that it was made from."""
    spec: Spec
    shapes: ShapeRange
    subject: Subject
    lowerer: Lowerer
    checker: Checker
    """Holds the graph, and what is built from it, to its precision's bounds."""
    domain: list[ValueRange]
    calibration_samples: int = 0
    calibration: Calibration | None = None
    no_gain: Site | None = None
    """The first layer of a model in which none is faster for being quantized."""
    summary: Lowering | None = None
    fusion: Fusion | None = None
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
        """For each node in the lower precision, the name of its layer."""
        steps = self.lowerer.lowered_steps
        return {str(node.name): step.name for step in steps for node in step.nodes}

    def keeping_miscompiled(self, layers: Collection[str]) -> tuple[Lowered, ir.Model]:
        """Also keeps the named layers, with which an engine was wrong."""
        lowerer = self.lowerer.copy()
        steps = [step for step in lowerer.lowered_steps if step.name in layers]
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
    """No layer could be quantized. The report still shows each layer's error."""

    def __init__(self, lowered: Lowered) -> None:
        why = lowered.lowerer.nothing_left()
        super().__init__(why.code, why.cause, *why.hints, op=why.op, location=why.location)
        self.lowered = lowered


def in_lower_precision(
    float32: Path,
    fused: Fused,
    spec: Spec,
    shapes: ShapeRange,
    checker: Checker,
    calibration: Sequence[Feed],
    kept_before: Sequence[KeptLayer],
) -> tuple[Lowered, ir.Model]:
    """Lowers every layer that the result can bear. `kept_before` is tried before any search."""
    model = _prepared(float32, spec)
    checker = tolerances.in_precision(checker, spec, model)
    half = tolerances.TYPES.get(spec.io_precision)
    subject = Subject(
        model, Work(model, shapes), fused, HalfInterface(half) if half else None, float32.parent
    )
    start = partial(Lowered, float32, spec, shapes, subject)
    if spec.is_quantizing:
        return _summarized(
            _quantized(start, subject, spec, shapes, checker, calibration, kept_before)
        )
    halving, guesses = _halving(
        subject, tolerances.TYPES[spec.precision], shapes, checker.references
    )
    checker, gauged = _at_the_interface(subject, checker)
    lowerer = Lowerer(subject, halving, checker, spec.precision, gauged)
    _check_interface(subject, lowerer)
    lowerer.search(replace(checker, keeps_spread=spec.tolerance is None), kept_before)
    lowerer.blame(guesses)
    return _summarized(start(lowerer, checker, list(shapes.values)))


def _quantized(
    start: Callable[..., Lowered],
    subject: Subject,
    spec: Spec,
    shapes: ShapeRange,
    checker: Checker,
    calibration: Sequence[Feed],
    kept_before: Sequence[KeptLayer],
) -> Lowered:
    """First finds what can be in float16, then the calibration, and then what can be quantized."""
    model, folder = subject.model, subject.folder
    quantized_choice.check_outputs(checker)
    judged = [reference.feed for reference in quantized_choice.held_out(checker)]
    domain = quantized_choice.domain_of([*calibration, *judged], shapes.values)
    others = quantized_choice.for_choosing(checker).references
    samples = [each for each in others if each.is_sample]
    surveyed = [
        *samples[:: -(-len(samples) // _SURVEYED_SAMPLES)],
        *(r for r in others if not r.is_sample),
    ]
    halving, _ = _halving(subject, ir.DataType.FLOAT16, ShapeRange(shapes.inputs, domain), surveyed)
    checker, gauged = _at_the_interface(subject, checker)
    choosing, around = quantized_choice.for_choosing(checker), model.clone
    if model.opset_imports[""] >= HALF_SCALES_OPSET:
        rest = Lowerer(subject, halving, choosing, "fp16", gauged)
        rest.search(quantized_choice.for_the_rest(choosing), measures=False)
        around = partial(halving.lowered, rest.kept)
    log.info("Calibrating on %d samples.", len(calibration))
    sites = placement.sites_of(model, spec.precision, subject.work, subject.fused.layers)
    no_gain = next((site for site in sites if site.weight is not None), None)
    if no_gain and all(site.slower for site in sites):  # then at least the file gets smaller
        sites = [replace(site, slower=None) if site.weight is not None else site for site in sites]
    else:
        no_gain = None
    quantizing = Quantizing(
        model, sites, FORMATS[spec.precision], around, shapes, calibration, judged, folder
    )
    lowerer = Lowerer(subject, quantizing, checker, spec.precision, gauged)
    _check_interface(subject, lowerer)
    if lowerer.lowered_steps:
        outlying = [calibration[index] for index in quantizing.seen.outlying_samples()]
        exact = Simulation(model, folder / "exact.onnx")
        choosing = quantized_choice.with_samples(choosing, outlying, exact)
        del exact
        quantized_choice.calibrate(quantizing, lowerer, choosing)
        quantized_choice.choose(lowerer, checker, choosing, kept_before)
    return start(lowerer, checker, domain, len(calibration), quantizing.calibration, no_gain)


def _halving(
    subject: Subject, half: ir.DataType, shapes: ShapeRange, references: Sequence[Reference]
) -> tuple[Halving, Guesses]:
    model, feeds = subject.model, [each.feed for each in references]
    guesses = Guesses(shapes, [each.feed for each in references if each.is_sample])
    whole, modest = survey(model, half, shapes, feeds, guesses, subject.folder)
    if subject.interface:
        subject.interface.check_ranges(model, whole)
    return Halving(model, half, whole, modest, guesses), guesses


def _at_the_interface(subject: Subject, checker: Checker) -> tuple[Checker, list[Feed]]:
    """Gives the checker for the lowered graph's types, and float32 inputs to gauge layers on."""
    references = sorted(checker.references, key=lambda r: (r.held_out, not r.is_sample))
    feeds = [reference.feed for reference in references]
    return subject.interface.checking(checker) if subject.interface else checker, feeds


def _check_interface(subject: Subject, lowerer: Lowerer) -> None:
    if subject.interface and isinstance(missed := lowerer.check_with_all_kept(), Disagreement):
        cause = f"Rounding the inputs and outputs alone changes the result too much. {missed.cause}"
        raise Refusal(Code.SPEC_MISMATCH, cause, KEEP_FLOAT32)


def _prepared(file: Path, spec: Spec) -> ir.Model:
    """Loads it with one graph, every constant as a weight, unique names and known types."""
    ir.external_data.load_to_model(model := stripping.load(file))
    passes.InlinePass()(model)
    form = FORMATS.get(spec.precision)
    least = form.opset if form else BF16_OPSET * (spec.precision == "bf16")
    if spec.opset is None:
        newest = release_of(spec.tensorrt_release).opset if spec.tensorrt_release else NEWEST_OPSET
        wanted = HALF_SCALES_OPSET if form and newest >= HALF_SCALES_OPSET else least
        if model.opset_imports[""] < wanted:
            _raise_opset(model, wanted, spec.precision)
    elif model.opset_imports[""] < least:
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
    fold_batch_norms(model)
    return model


def _summarized(lowered: Lowered) -> tuple[Lowered, ir.Model]:
    """Adds the report's summary and warnings, and gives the graph too. Raises NothingLowered."""
    lowerer = lowered.lowerer
    size = sum(file.stat().st_size for file in lowered.float32.parent.glob("model.onnx*"))
    calibrated = {"calibration_samples": lowered.calibration_samples}
    summary = lowerer.summary(size).model_copy(update=calibrated)
    log.info(
        "%d of %d layers are not in %s, after %d runs.",
        *(summary.kept_layers, summary.total_layers, summary.precision, summary.runs),
    )
    if lowered.spec.is_quantizing and not lowerer.lowered_steps:
        reasons = {reason.kept for reason in lowerer.kept.values()}
        is_asked = lowered.spec.accuracy and "accuracy" in reasons
        if is_asked or reasons <= {"untested"} or reasons & OF_THE_TARGET:
            raise NothingLowered(replace(lowered, summary=summary, warnings=()))
    graph = lowerer.graph()
    summary = summary.model_copy(
        update={
            "multiply_adds": Work(graph, lowered.shapes).shares(),
            "calibration": lowered.calibration if lowerer.lowered_steps else None,
        }
    )
    kept = {step.name: reason.why for step, reason in lowerer.kept.items()}
    fusion = lowered.subject.fused.summary(graph, kept)
    warnings = [*_findings(summary, has_any=tolerances.is_in(summary.precision, graph))]
    if (site := lowered.no_gain) and lowerer.lowered_steps:
        text = (
            f"The file is smaller in {summary.precision}, but an engine in fp16 would be faster. "
            f"No layer is faster in 8 bits. The first one is {site.step.op}. {site.slower}"
        )
        warnings.append(caution(Caution.NOT_FASTER, text, origins.place_of(site.step.nodes[0])))
    return replace(lowered, summary=summary, fusion=fusion, warnings=warnings), graph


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
        if summary.precision in QUANTIZED:
            nothing += ' "precision": "fp16" would be faster.'
        yield caution(Caution.KEPT_IN_FLOAT32, nothing)
    lines: dict[str, list[Layer]] = {}
    for layer in summary.layers:
        if layer.kept and layer.kept != "speed":
            lines.setdefault(str(layer.location), []).append(layer)
    for first, *others in list(lines.values())[:_MOST_WARNINGS]:
        more = f" The same holds for {len(others)} more from this line." if others else ""
        state = "is not quantized" if summary.precision in QUANTIZED else "stays in float32"
        text = f"{first.op} {state}. {first.why}{more}"
        yield caution(Caution.KEPT_IN_FLOAT32, text, first.location)
    if (left := len(lines) - _MOST_WARNINGS) > 0:
        text = f"The report's `lowering` lists the kept layers of {left} more lines."
        yield caution(Caution.KEPT_IN_FLOAT32, text)
