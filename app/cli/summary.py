"""A report, as the few lines that a person needs."""

from __future__ import annotations

from pathlib import Path

from modelkiln.contracts.report import Failure, Finding, Report


def printable(text: str) -> str:
    """Names and source lines come from the model, and must not steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def summary(report: Report, out: Path) -> str:
    lines = warning_lines(report.warnings)
    if failure := report.failure:
        lines += [*failure_lines(failure), f"  log: {out / 'logs' / failure.stage}.log"]
    lines += [
        f"Checked on {check.runner}: it agreed with the model on {len(check.trials)} inputs."
        for check in report.checks
    ]
    lines += [f"{out / artifact.name} ({artifact.bytes:,} bytes)" for artifact in report.artifacts]
    if report.engine:
        lines.append(f"The engine loads in {report.engine.runtime} {report.engine.version}.")
    lines.append(f"The report is {out / 'report.json'}.")
    return "".join(f"{printable(line)}\n" for line in lines)


def warning_lines(warnings: list[Finding]) -> list[str]:
    return [f"warning[{finding.code}]: {finding.summary}" for finding in warnings]


def failure_lines(failure: Failure) -> list[str]:
    lines = [f"error[{failure.code}]: {failure.cause}"]
    if place := failure.location:
        lines.append(f"  at {place}")
        if place.source:
            lines.append(f"    {place.source}")
    return lines + [f"  hint: {hint}" for hint in failure.hints]
