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
        f"curl --fail-with-body {shlex.quote(f'{service}v1/jobs')}",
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
    if any(artifact.name == "model.onnx" for artifact in report.artifacts):
        found["model.onnx"] = _onnx(report)
    return found


def _feed(report: Report) -> str:
    arrays = "".join(
        f"    {json.dumps(item.name, ensure_ascii=False)}: "
        f'np.full({item.shape}, {item.low or 0}, "{item.element_type}"),\n'
        for item in report.inputs
    )
    return f"inputs = {{\n{arrays}}}"


def _onnx(report: Report) -> str:
    return f"""\
import numpy as np
import onnxruntime

{_feed(report)}
session = onnxruntime.InferenceSession("model.onnx")
for output, value in zip(session.get_outputs(), session.run(None, inputs)):
    print(output.name, value.shape)"""


def _engine(report: Report, engine: Engine) -> str:
    flavour = 'import os\n\nos.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1"\n\n'
    return f"""\
{flavour if engine.runtime == "tensorrt-rtx" else ""}import numpy as np
from polygraphy.backend.trt import EngineFromPath, TrtRunner

{_feed(report)}
with TrtRunner(EngineFromPath("model.engine")) as runner:
    for name, value in runner.infer(inputs).items():
        print(name, value.shape)"""
