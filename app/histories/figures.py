"""The few figures by which one job is set beside others."""

from __future__ import annotations

from modelkiln.contracts.report import Report


def size(report: Report, artifact: str) -> int | None:
    """Gives the bytes of an artifact with its external data."""
    names = (artifact, f"{artifact}.data")
    return sum(file.bytes for file in report.artifacts if file.name in names) or None


def latency_ms(report: Report) -> float | None:
    """Gives the median on a GPU, at the first profile's usual shape."""
    profiles = report.measurements.profiles if report.measurements else []
    return next((t.p50_ms for p in profiles for t in p.timings if "usual" in t.label), None)


def error(report: Report) -> float | None:
    """Gives the largest difference from the model, also of the check that the job failed."""
    divergence = report.failure.divergence if report.failure else None
    if divergence and divergence.max_error is not None:
        return divergence.max_error
    return max((t.max_error for check in report.checks for t in check.trials), default=None)
