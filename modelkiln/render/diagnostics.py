"""What there is to say of a report, in the words that the terminal and Markdown share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from modelkiln.contracts.dimensions import describe_shapes
from modelkiln.contracts.report import (
    Blocker,
    Divergence,
    Failure,
    Finding,
    LimitOf,
    Location,
    Repair,
    Report,
    Reproducer,
)
from modelkiln.render.assurances import of_results
from modelkiln.render.lines import counted

Severity = Literal["error", "warning", "repair"]

_LIMITS: dict[LimitOf, str] = {
    "every-tensorrt": "This is a limit of every TensorRT.",
    "installed-tensorrt": "This is a limit of the installed TensorRT. Another may take it.",
    "unknown": "Whether another TensorRT would take this is not known.",
}


@dataclass(frozen=True)
class Diagnostic:
    severity: Severity
    code: str
    message: str
    places: Sequence[Location] = ()
    op: str | None = None
    notes: Sequence[str] = ()
    hints: Sequence[str] = ()


def errors(report: Report) -> list[Diagnostic]:
    if report.failure is None:
        return []
    # A report from before blockers were listed has only its failure.
    first, *others = report.blockers or [report.failure.as_blocker()]
    return [of_failure(report.failure, first, report.reproducer), *map(_of_blocker, others)]


def findings(report: Report) -> list[Diagnostic]:
    repairs = [
        replace(of_finding(repair, "repair"), notes=[cost(repair)]) for repair in report.repairs
    ]
    return [*repairs, *map(of_finding, report.warnings)]


def cost(repair: Repair) -> str:
    sentences = ["It is exact." if repair.exact else "Its floats may be rounded in another way."]
    if repair.changes_interface:
        sentences.append("It changes the inputs or the outputs.")
    if repair.cures_engine:
        return " ".join([*sentences, latency(repair)])
    places = f" in {repair.count:,} places" if repair.count > 1 else ""
    nodes = f"It {'adds' if repair.nodes >= 0 else 'saves'} {counted(abs(repair.nodes), 'node')}"
    memory = f", and its largest tensor is {_size(repair.bytes)}" if repair.bytes else ""
    return " ".join([*sentences, f"{nodes}{places}{memory}."])


def latency(repair: Repair) -> str:
    """What a cure for a wrong engine costs."""
    if (timed := repair.latency) is None:
        return "Its cost in latency is not known, since there is no comparable timing without it."
    change = f" ({timed.with_ms / timed.without_ms - 1:+.0%})" if timed.without_ms else ""
    return (
        f"At {describe_shapes(timed.shapes)}, a run takes {timed.with_ms:.3g} ms with it{change}, "
        f"and took {timed.without_ms:.3g} ms without."
    )


def _size(number: int) -> str:
    for unit, size in (("GB", 1024**3), ("MB", 1024**2), ("KB", 1024)):
        if number >= size:
            return f"{number / size:,.1f} {unit}"
    return counted(number, "byte")


def interface(report: Report) -> list[str]:
    """How to read the outputs that a repair added."""
    sentences = [
        f"'{output.name}' is padded along axis {output.count.axis}: '{output.count.output}' says "
        "how much of it is valid."
        for output in report.outputs
        if output.count
    ]
    if report.overflow:
        sentences.append(
            f"If '{report.overflow}' is true, a size went past its bound: discard the results."
        )
    return sentences


def of_finding(finding: Finding, severity: Severity = "warning") -> Diagnostic:
    return Diagnostic(severity, finding.code, finding.summary, _known([finding.location]))


def of_failure(
    failure: Failure, blocker: Blocker | None = None, reproducer: Reproducer | None = None
) -> Diagnostic:
    """`blocker` is the same cause, with its other places."""
    found = blocker.model_dump(include={"limit_of", "wider_repairs"}) if blocker else {}
    plain = _of_blocker(failure.as_blocker().model_copy(update=found))
    notes = [*(_divergence(failure.divergence) if failure.divergence else ()), *plain.notes]
    if failure.reproducer:
        notes.append(_reproducer(failure.reproducer, reproducer))
    places = _known([*plain.places, *(blocker.locations if blocker else ())])
    return replace(plain, places=places, notes=notes)


def _of_blocker(blocker: Blocker) -> Diagnostic:
    notes = [_LIMITS[blocker.limit_of]] if blocker.limit_of else []
    if blocker.limit_of == "every-tensorrt" and blocker.stage != "build":
        notes = ["This leaves no ONNX graph, so it stops every TensorRT."]
    if blocker.wider_repairs == "no":
        notes.append("No `repairs` setting gets past it.")
    places = _known(blocker.locations)
    return Diagnostic(
        "error", blocker.code, blocker.cause, places, blocker.op, notes, blocker.hints
    )


def _known(places: Sequence[Location]) -> list[Location]:
    return [place for place in dict.fromkeys(places) if place != Location()]


def _divergence(found: Divergence) -> Iterator[str]:
    shapes = ", ".join(f"{name} {shape}" for name, shape in found.shapes.items())
    if found.output is None:  # the graph gave no result to compare
        yield f"It happens with {shapes or 'no inputs'}."
    else:
        size = f" by up to {found.max_error:.3g}" if found.max_error else ""
        yield f"With {shapes or 'no inputs'}, the output '{found.output}' differs{size}."
    if found.node or found.op:
        node = " ".join(filter(None, (found.op, "node", found.node and f"'{found.node}'")))
        how = f" {found.difference.removesuffix('.')}." if found.difference else ""
        yield f"The first to go wrong is the {node}.{how}"


def _reproducer(name: str, held: Reproducer | None) -> str:
    if held is None:
        return f"{name} shows the same failure. It may hold the model's own weights."
    sentences = [
        f"{name} shows the same failure in {counted(held.nodes, 'node')}.",
        "It holds some of the model's own weights."
        if held.real_weights
        else "It holds none of the model's weights.",
    ]
    if held.real_inputs:
        sentences.append("Its inputs come from your samples or your model.")
    if not held.exhaustive:
        sentences.append("The search for a smaller graph ran out of time.")
    return " ".join(sentences)


def verdict(report: Report) -> str:
    if report.status == "succeeded":
        return "The conversion succeeded."
    if report.status == "cancelled":
        return "The conversion was cancelled."
    stage = f" at {report.failure.stage}" if report.failure else ""
    several = f", with {len(report.blockers)} blockers" if len(report.blockers) > 1 else ""
    return f"The conversion failed{stage}{several}."


def assurances(report: Report) -> list[str]:
    """What was established besides, and how far."""
    sentences = []
    if report.failure and report.blockers_complete:
        sentences.append("A search of the whole model found no other blocker.")
    elif any(blocker.limit_of for blocker in report.blockers):
        sentences.append("There may be other blockers: the search did not cover the whole model.")
    return [*sentences, *of_results(report), *interface(report)]


def pointer(diagnostics: Sequence[Diagnostic]) -> str | None:
    """To the pages of the errors, or with none, to those of the warnings."""
    for severity in ("error", "warning"):
        if codes := list(dict.fromkeys(d.code for d in diagnostics if d.severity == severity)):
            first, *others = codes
            also = f" There are pages for {', '.join(others)} too." if others else ""
            return f"For more, run `modelkiln explain {first}`.{also}"
    return None
