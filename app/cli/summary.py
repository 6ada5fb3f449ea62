"""A report, as the few lines that a person needs."""

from __future__ import annotations

from pathlib import Path

from modelkiln.contracts.report import Failure, Report


def printable(text: str) -> str:
    """Names and source lines come from the model, and must not steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def summary(report: Report, out: Path) -> str:
    lines = [f"warning[{finding.code}]: {finding.summary}" for finding in report.warnings]
    if report.failure:
        lines += _failure(report.failure, out)
    lines += [
        f"Checked on {check.runner}: it agreed with the model on {len(check.trials)} inputs."
        for check in report.checks
    ]
    lines += [f"{out / artifact.name} ({artifact.bytes:,} bytes)" for artifact in report.artifacts]
    if report.engine:
        lines.append(f"The engine loads in {report.engine.runtime} {report.engine.version}.")
    lines.append(f"The report is {out / 'report.json'}.")
    return "".join(f"{printable(line)}\n" for line in lines)


def _failure(failure: Failure, out: Path) -> list[str]:
    lines = [f"error[{failure.code}]: {failure.cause}"]
    if place := failure.location:
        lines.append(f"  at {place}")
        if place.source:
            lines.append(f"    {place.source}")
    lines += [f"  hint: {hint}" for hint in failure.hints]
    return [*lines, f"  log: {out / 'logs' / failure.stage}.log"]
