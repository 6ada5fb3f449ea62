"""What a report has established, and how far."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from modelkiln.contracts.dimensions import describe_shapes
from modelkiln.contracts.fusion import Fusion
from modelkiln.contracts.measurements import Measurements
from modelkiln.contracts.precision import Lowering, OutputAccuracy
from modelkiln.contracts.report import AGAINST_ONNX, Check, Report
from modelkiln.render import domain
from modelkiln.render.lines import counted

_MOST_REASONS = 3


def of_results(report: Report) -> Iterator[str]:
    if report.cached_from:
        yield f"Nothing ran: this is the result of job {report.cached_from}, from the cache."
    elif report.followed_recipe:
        yield "It followed an earlier job's route and repairs, and was verified in full."
    if report.lowering and report.artifacts:
        yield _lowering(report.lowering)
    if report.fusion and report.artifacts:
        yield from _fusion(report.fusion)
    yield from map(_check, report.checks)
    yield from domain.sentences(report)
    if engine := report.engine:
        libraries = " and ".join(sorted({p.library for p in engine.plugins if p.library}))
        after = f", after {libraries}" if libraries else ""
        yield f"The engine is for {engine.runtime} {engine.version}{after}."
    if report.measurements:
        yield from _speeds(report.measurements)
    if pte := report.pte:
        yield (
            f"model.pte loads in ExecuTorch {pte.runtime_version}. XNNPACK runs {pte.delegated:,} "
            f"of its {counted(pte.operators, 'operator')}."
        )
        if left := [f"{item.op} ({item.count})" for item in pte.not_delegated]:
            yield f"Not delegated: {', '.join(left)}."
    if report.dlc:
        yield f"model.dlc was written by QNN {report.dlc.sdk}, and has not run on a device."


def _speeds(measured: Measurements) -> Iterator[str]:
    yield f"On {measured.gpu} it took {measured.gpu_bytes / 1e6:,.0f} MB."
    for index, profile in enumerate(measured.profiles):
        for timing in profile.timings:
            yield (
                f"Profile {index} at {describe_shapes(timing.shapes)}: {timing.p50_ms:.3g} ms, "
                f"{timing.p99_ms:.3g} ms at the 99th percentile, "
                f"{timing.runs_per_second:,.0f} runs a second"
                f"{' as a CUDA graph' if timing.cuda_graph else ', with no CUDA graph'}."
            )


def _lowering(lowering: Lowering) -> str:
    if lowering.own_scales:
        return "The model came quantized, and keeps its scales."
    lowered = f"{lowering.total_layers - lowering.kept_layers:,}"
    samples = counted(lowering.calibration_samples, "sample")
    calibrated = f", calibrated on {samples}" if lowering.calibration_samples else ""
    layers = counted(lowering.total_layers, "layer")
    share = lowering.multiply_adds.get(lowering.precision)
    work = f" They do {share:.1%} of the multiply-adds." if share else ""
    return f"In {lowering.precision}: {lowered} of {layers}{calibrated}.{work}"


def _fusion(fusion: Fusion) -> Iterator[str]:
    if fusion.operators:
        yield f"Fused: {', '.join(f'{count:,} {op}' for op, count in fusion.operators.items())}."
    reasons = Counter(layer.why for layer in fusion.attention if layer.why)
    for why, count in reasons.most_common(_MOST_REASONS):
        layers = counted(len(fusion.attention), "attention layer")
        yield f"Not fused: {count:,} of {layers}. {why}"


def _check(check: Check) -> str:
    inputs = counted(len(check.trials), "input")
    if check.accuracy is None:
        other = "that file" if check.runner.endswith(AGAINST_ONNX) else "the model"
        return f"Checked on {check.runner}: it agreed with {other} on {inputs}."
    outputs = " ".join(map(_accuracy, check.accuracy.outputs))
    return f"Checked on {check.runner}: it met the budget over {inputs}. {outputs}"


def _accuracy(found: OutputAccuracy) -> str:
    figures = {"error": found.error, "cosine": found.cosine, "top-1 agreement": found.top1}
    figures["matching boxes"] = found.boxes
    known = [f"{name} {value:.4g}" for name, value in figures.items() if value is not None]
    if found.worst_channel:
        known.append(f"error {found.worst_channel.error:.4g} in its worst channel")
    if found.clear_decisions:
        known.append(
            f"{found.clear_changed:,} of {counted(found.clear_decisions, 'clear decision')} changed"
        )
    return f"'{found.name}' has {', '.join(known) or 'no values'}."
