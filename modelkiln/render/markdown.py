"""A report as Markdown, to paste into a bug tracker."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterator, Sequence

from modelkiln.contracts.inputs import Input
from modelkiln.contracts.report import ModelInfo, Report, Stage
from modelkiln.render import diagnostics, domain
from modelkiln.render.diagnostics import Diagnostic
from modelkiln.render.excerpts import excerpts
from modelkiln.render.lines import counted, joined
from modelkiln.render.quoting import block, code, prose


def render(report: Report) -> str:
    found = [*diagnostics.errors(report), *diagnostics.findings(report)]
    blocks = [f"## modelkiln: {diagnostics.verdict(report).removesuffix('.').lower()}"]
    blocks += map(prose, diagnostics.assurances(report))
    for diagnostic in found:
        blocks += _diagnostic(diagnostic)
    if pointer := diagnostics.pointer(found):
        blocks.append(prose(pointer))
    blocks += ["<details>\n<summary>Details</summary>", *_details(report), "</details>"]
    return "\n\n".join(blocks) + "\n"


def _diagnostic(diagnostic: Diagnostic) -> Iterator[str]:
    yield f"### {diagnostic.severity.title()} {code(diagnostic.code)}"
    label = "Cause" if diagnostic.severity == "error" else "Summary"
    yield f"**{label}:** {prose(diagnostic.message)}"
    if diagnostic.places:
        yield block(joined(excerpts(diagnostic)))
    for note in diagnostic.notes:
        yield f"**Note:** {prose(note)}"
    for hint in diagnostic.hints:
        yield from _hint(hint)


def _hint(hint: str) -> Iterator[str]:
    """Lines that are indented by four spaces are code."""
    paragraphs = itertools.groupby(hint.split("\n"), lambda line: not line[:4].strip(" "))
    for is_code, lines in paragraphs:
        if not is_code:
            yield f"**Help:** {prose(' '.join(lines))}"
        elif text := textwrap.dedent("\n".join(lines)).strip("\n"):
            yield block(text, "python")


def _details(report: Report) -> Iterator[str]:
    """Lists and not tables, in which a pipe would end a cell even inside code."""
    versions = dict(report.versions)
    if report.engine:
        versions[report.engine.runtime] = report.engine.version
    lists = {
        "Versions": [code(f"{name} {version}") for name, version in versions.items()],
        "Model": list(_model(report.model)) if report.model else [],
        "Inputs": [_input(item, report) for item in report.inputs],
        "Outputs": [_tensor(item.name, item.dtype, item.returned_shape) for item in report.outputs],
        "Stages": [_stage(stage) for stage in report.stages],
        "Routes": [
            f"{code(attempt.route)}, {'optimized' if attempt.optimized else 'as exported'}"
            + (", repaired" if attempt.repaired else "")
            + (f", with {prose('; '.join(attempt.cures))}" if attempt.cures else "")
            + (f": {prose(attempt.lost)}" if attempt.lost else "")
            for attempt in report.attempts
        ],
        "Artifacts": [
            f"{code(item.name)}: {counted(item.bytes, 'byte')}" for item in report.artifacts
        ],
    }
    if report.archive:
        lists["Model"].append(f"Written by {prose(str(report.archive.written_by))}")
    for title, items in lists.items():
        if items:
            yield f"**{title}**"
            yield "\n".join(f"- {item}" for item in items)
    if report.failure and report.failure.detail:
        yield "**Original text**"
        yield block(report.failure.detail)


def _model(model: ModelInfo) -> Iterator[str]:
    traits = [
        code(model.kind),
        model.traced and "traced",
        model.opset and f"opset {model.opset}",
        model.producer and f"made by {code(model.producer)}",
        counted(model.parameters, "parameter"),
    ]
    yield ", ".join(str(trait) for trait in traits if trait)
    arguments = ", ".join(f"{item.name}: {item.type}" for item in model.signature)
    yield code(f"({arguments}) -> {model.returns}")


def _tensor(name: str, dtype: str, shape: Sequence[int | None] | None) -> str:
    return f"{code(name)}: {code(dtype if shape is None else f'{dtype} {shape}')}"


def _input(item: Input, report: Report) -> str:
    text = _tensor(item.name, item.element_type, item.shape)
    if item.smallest != item.largest:
        text += f", from {code(str(item.smallest))} to {code(str(item.largest))}"
    facts = [*domain.of_axes(item), ", ".join(domain.of_values(item, report))]
    return text + "".join(f"; {prose(fact)}" for fact in facts if fact)


def _stage(stage: Stage) -> str:
    if stage.status == "skipped":
        return f"{code(stage.name)} was skipped. {prose(stage.reason or '')}".rstrip()
    return f"{code(stage.name)} {stage.status} in {stage.seconds:.1f} s"
