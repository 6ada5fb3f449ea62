"""Converts in the test's own process, which spares each job the import of transformers."""

import tempfile
import textwrap
from pathlib import Path
from unittest import mock

import numpy as np

from modelkiln import Spec
from modelkiln.bundles import device
from modelkiln.contracts.requests import ConvertRequest
from modelkiln.pipeline import loop
from tests.conftest import Conversion


def converted(model, samples=None, **spec):
    """The target is `onnx` unless given. The results go beside the model."""
    out = Path(tempfile.mkdtemp(dir=model.parent))
    if isinstance(samples, dict):
        np.savez(out.with_suffix(".npz"), **samples)
        samples = out.with_suffix(".npz")
    spec = Spec.model_validate({"target": "onnx"} | spec)
    request = ConvertRequest(model=model, folder=out, spec=spec, samples=samples)
    # With less time, a device bundle only excuses fewer differences.
    with mock.patch.object(device, "_SECONDS_FOR_LEEWAYS", 1):
        return Conversion(loop.convert(request, lambda message: None), out, [])


def succeeded(model, samples=None, **spec):
    result = converted(model, samples, **spec)
    assert result.report.status == "succeeded", result.report.failure
    assert result.report.checks
    return result


def follow(hint, **names):
    """Runs the code that a hint shows, and gives the names that it has set."""
    code = [line for line in hint.splitlines() if line.startswith("    ")]
    assert code, hint
    exec(textwrap.dedent("\n".join(code)), names)
    return names
