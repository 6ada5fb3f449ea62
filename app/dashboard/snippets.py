"""Commands and code for the user to copy."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Mapping
from typing import Any

from modelkiln.contracts.report import Engine, Report

_PLAIN_FILE_NAME = re.compile(r"[\w.+-]+")


def curl(service: str, model: str, fields: Mapping[str, Any], samples: str | None) -> str:
    # With -F, curl would take a ";type=" inside the spec as its own.
    spec = f"--form-string {shlex.quote(f'spec={json.dumps(fields, ensure_ascii=False)}')}"
    parts = [
        f"curl --fail-with-body {shlex.quote(f'{service}/v1/jobs')}",
        '-H "Authorization: Bearer $MODELKILN_KEY"',
        spec,
        _file("model", model),
        *([_file("samples", samples)] if samples else []),
    ]
    return " \\\n  ".join(parts)


def _file(field: str, name: str) -> str:
    if not _PLAIN_FILE_NAME.fullmatch(name):
        name = '"' + name.replace("\\", "\\\\").replace('"', '\\"') + '"'
    return f"-F {shlex.quote(f'{field}=@{name}')}"


def loaders(report: Report) -> dict[str, str]:
    """Python that runs each result, by the result's name."""
    found = {"model.engine": _engine(report, report.engine)} if report.engine else {}
    is_lowered_to_bf16 = report.lowering and report.lowering.precision == "bf16"
    runs_on_a_cpu = not (is_lowered_to_bf16 or _exchanges_bfloat16(report))
    if runs_on_a_cpu and any(artifact.name == "model.onnx" for artifact in report.artifacts):
        found["model.onnx"] = _onnx(report)
    return found


def _exchanges_bfloat16(report: Report) -> bool:
    return "bfloat16" in [item.dtype for items in (report.inputs, report.outputs) for item in items]


def _feed(report: Report, library: str = "np") -> str:
    dtype = "dtype=torch.{}" if library == "torch" else '"{}"'
    arrays = "".join(
        f"    {_quoted(item.name)}: "
        f"{library}.full({item.shape}, {item.low or 0}, {dtype.format(item.element_type)}),\n"
        for item in report.inputs
    )
    return f"inputs = {{\n{arrays}}}"


def _onnx(report: Report) -> str:
    return f"""\
import numpy as np
import onnxruntime

{_feed(report)}
session = onnxruntime.InferenceSession("model.onnx")
names = [output.name for output in session.get_outputs()]
outputs = dict(zip(names, session.run(None, inputs)))
{_reading(report)}"""


def _engine(report: Report, engine: Engine) -> str:
    flavour = 'import os\n\nos.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1"\n\n'
    # NumPy has no bfloat16. Polygraphy gives torch's tensors when it is given them.
    imported, library, copy = (
        ("torch", "torch", "value.clone()")
        if _exchanges_bfloat16(report)
        else ("numpy as np", "np", "np.array(value)")
    )
    return f"""\
{flavour if engine.runtime == "tensorrt-rtx" else ""}import {imported}
from polygraphy.backend.common import BytesFromPath
from polygraphy.backend.trt import EngineFromBytes, TrtRunner

{_feed(report, library)}
with TrtRunner(EngineFromBytes(BytesFromPath("model.engine"))) as runner:
    outputs = {{name: {copy} for name, value in runner.infer(inputs).items()}}
{_reading(report)}"""


def _reading(report: Report) -> str:
    """The lines that cut each padded output to its count, and show the results."""
    lines = []
    if report.overflow:
        lines += [
            f"if outputs.pop({_quoted(report.overflow)}):",
            '    raise OverflowError("A size exceeded its bound, so the results are not valid.")',
        ]
    for output in report.outputs:
        if output.count:
            name, front = _quoted(output.name), ":, " * output.count.axis
            count = f"int(outputs.pop({_quoted(output.count.output)}))"
            lines.append(f"outputs[{name}] = outputs[{name}][{front}: {count}]")
    return "\n".join(
        [*lines, "for name, value in outputs.items():", "    print(name, value.shape)"]
    )


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)
