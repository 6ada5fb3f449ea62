"""The uploaded model, loaded and runnable: one class for each kind of file."""

from __future__ import annotations

from pathlib import Path

from modelkiln.archive.kind import identify
from modelkiln.diagnose.codes import Code
from modelkiln.diagnose.refusal import Refusal, gist
from modelkiln.sources.base import Source
from modelkiln.sources.exported import ExportedSource
from modelkiln.sources.onnx_file import OnnxSource
from modelkiln.sources.torchscript import TorchScriptSource


def open_source(path: Path, scratch: Path, *, sidecars: bool) -> Source:
    kind = identify(path)
    try:
        if kind == "torchscript":
            return TorchScriptSource(path, scratch)
        if kind == "pt2":
            return ExportedSource(path, scratch)
        return OnnxSource(path, sidecars=sidecars)
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(
            Code.LOAD_FAILED,
            f"The file is of the kind '{kind}', but loading it failed: {gist(error)}",
            "Check that the file is whole, and that it loads where it was made.",
            "A file with custom operators, or one that went through optimize_for_mobile, does not "
            "load here. Save the model as it was before that step.",
            detail=error,
        ) from error
