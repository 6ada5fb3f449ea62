"""What a report has established, and how far."""

from __future__ import annotations

from collections.abc import Iterator

from modelkiln.contracts.precision import Lowering, OutputAccuracy
from modelkiln.contracts.report import Check, Report
from modelkiln.render.lines import counted


def of_results(report: Report) -> Iterator[str]:
    if report.cached_from:
        yield f"Nothing ran: this is the result of job {report.cached_from}, which was the same."
    elif report.followed_recipe:
        yield "It followed an earlier job's route and repairs, and was verified in full."
    if report.lowering and report.artifacts:
        yield _lowering(report.lowering)
    yield from map(_check, report.checks)
    if engine := report.engine:
        yield f"The engine loads in {engine.runtime} {engine.version}."


def _lowering(lowering: Lowering) -> str:
    if lowering.own_scales:
        return "The model came quantized, and keeps its scales."
    lowered = f"{lowering.total_layers - lowering.kept_layers:,}"
    samples = counted(lowering.calibration_samples, "sample")
    calibrated = f", calibrated on {samples}" if lowering.calibration_samples else ""
    layers = counted(lowering.total_layers, "layer")
    return f"In {lowering.precision}: {lowered} of {layers}{calibrated}."


def _check(check: Check) -> str:
    inputs = counted(len(check.trials), "input")
    if check.accuracy is None:
        return f"Checked on {check.runner}: it agreed with the model on {inputs}."
    outputs = " ".join(map(_accuracy, check.accuracy.outputs))
    return f"Checked on {check.runner}: it met the budget over {inputs}. {outputs}"


def _accuracy(found: OutputAccuracy) -> str:
    figures = {"error": found.error, "cosine": found.cosine, "top-1 agreement": found.top1}
    known = [f"{name} {value:.4g}" for name, value in figures.items() if value is not None]
    return f"'{found.name}' has {', '.join(known) or 'no values'}."
