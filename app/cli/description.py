"""An inspection, as text for a person."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator, Mapping

from pydantic import JsonValue

from modelkiln.contracts.report import ArchiveInfo, Inspection, ModelInfo
from modelkiln.render import diagnostics, terminal
from modelkiln.render.lines import joined, takes_colour

_KINDS = {
    "torchscript": "TorchScript",
    "onnx": "ONNX",
    "pt2": "exported program",
    "huggingface": "Hugging Face model",
}
_CONTAINERS = {"zip": "zip", "legacy-zip": "zip with model.json", "flatbuffer": "flatbuffer"}
_ANSWERS = {True: "yes", False: "no", None: "unknown"}
_MOST_OPERATORS = 12


def description(found: Inspection, method: str) -> str:
    said = [diagnostics.of_finding(finding) for finding in found.warnings]
    if found.failure:
        said.append(diagnostics.of_failure(found.failure))
    sections = [
        _plain(_model(found.model, method)) if found.model else "",
        _plain(_archive(found.archive)) if found.archive else "",
        _plain(_rejections(found.archive)) if found.archive else "",
        *(joined(terminal.lines_of(item), takes_colour(sys.stdout)) for item in said),
        _plain([pointer]) if (pointer := diagnostics.pointer(said)) else "",
        _plain(_spec(found.suggested_spec)) if found.suggested_spec else "",
    ]
    return "\n".join(filter(None, sections))


def _plain(lines: Iterable[str]) -> str:
    return joined([line] for line in lines)


def _row(label: str, text: str) -> str:
    return f"{label:18}{text}"


def _model(model: ModelInfo, method: str) -> Iterator[str]:
    details = [
        _KINDS[model.kind],
        model.architecture,
        "traced" if model.traced else None,
        model.opset and f"opset {model.opset}",
        model.producer and f"{'loaded' if model.architecture else 'made'} by {model.producer}",
    ]
    yield _row("Kind", ", ".join(str(detail) for detail in details if detail))
    arguments = (f"{p.name}: {p.type}{'' if p.required else ' = ...'}" for p in model.signature)
    name = method if model.kind == "torchscript" else ""
    yield _row("Signature", f"{name}({', '.join(arguments)}) -> {model.returns}")
    yield _row("Parameters", f"{model.parameters:,}")
    operators = [f"{kind} ({count})" for kind, count in model.operators.items()]
    if len(operators) > _MOST_OPERATORS:
        operators[_MOST_OPERATORS:] = [f"and {len(operators) - _MOST_OPERATORS} more"]
    yield _row("Operators", ", ".join(operators) or "none")


def _archive(archive: ArchiveInfo) -> Iterator[str]:
    form, lite = _CONTAINERS[archive.container], _ANSWERS[archive.lite_interpreter]
    if archive.format_version is not None:
        form += f", format version {archive.format_version}"
    if archive.bytecode_version is not None:
        lite += f", bytecode version {archive.bytecode_version}"
    yield _row("Archive", form)
    yield _row("Frozen", _ANSWERS[archive.frozen])
    yield _row("Mobile-optimised", _ANSWERS[archive.mobile_optimized])
    yield _row("Lite interpreter", lite)
    yield _row("Written by", str(archive.written_by))
    for item in archive.evidence:
        yield f"  {item.sign.removesuffix('.')}: {item.torch}."


def _rejections(archive: ArchiveInfo) -> Iterator[str]:
    for item in archive.rejected_by:
        verb = "Rejected" if item.certain else "May be rejected"
        message = f', with "{item.error}"' if item.error else ""
        yield f"{verb} by {item.torch} ({item.loader}){message}"
        yield f"  {item.reason}"
    yield "Other releases may reject it too: whether they have its operators is not checked."


def _spec(spec: Mapping[str, JsonValue]) -> Iterator[str]:
    """One input to a line, since a shape is unreadable with a line to each size."""
    yield "A spec to edit, for `modelkiln convert --spec`. A null is what the file does not tell."
    fields = []
    for name, value in spec.items():
        text = json.dumps(value)
        if isinstance(value, list) and value:
            text = "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in value) + "\n  ]"
        fields.append(f"  {json.dumps(name)}: {text}")
    yield from ["{", *",\n".join(fields).split("\n"), "}"]
