"""The uploaded model, loaded and runnable: one class for each kind of file."""

from __future__ import annotations

from pathlib import Path

from modelkiln.archive import checksums
from modelkiln.archive.upload import ModelFile
from modelkiln.archive.wrong.suspect import Suspect
from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal, gist
from modelkiln.contracts.spec import Spec
from modelkiln.extensions import libraries, missing_library
from modelkiln.sources import file_access
from modelkiln.sources.base import Source, spec_mismatch
from modelkiln.sources.exported import ExportedSource
from modelkiln.sources.onnx_file import OnnxSource
from modelkiln.sources.torchscript import TorchScriptSource


def open_source(model: ModelFile, scratch: Path, spec: Spec) -> Source:
    path, kind = model.path, model.kind
    if kind != "torchscript" and (spec.method != "forward" or spec.state == "explicit"):
        raise spec_mismatch(
            f"`method` and `state` apply only to TorchScript, and the file is a '{kind}' one.",
            "Remove them from the spec, or upload the scripted module.",
        )
    checksums.check(Suspect(path, model.member))
    libraries.load_all()
    try:
        if kind == "torchscript":
            return TorchScriptSource(path, scratch, spec.method)
        if kind == "pt2":
            return ExportedSource(path, scratch)
        return OnnxSource(path, scratch, sidecars=model.sidecars)
    except Refusal:
        raise
    except Exception as error:
        if file_access.was_denied(error):
            raise file_access.denied(error) from error
        if refusal := missing_library.refusal_for(model, error):
            raise refusal from error
        raise Refusal(
            Code.LOAD_FAILED,
            f"The file is of the kind '{kind}', but loading it failed: {gist(error)}",
            "Check that the file is whole, and that it loads where it was made.",
            detail=error,
        ) from error
