"""The uploaded model, loaded and runnable: one class for each kind of file."""

from __future__ import annotations

from pathlib import Path

from modelkiln.archive import checksums
from modelkiln.archive.upload import ModelFile
from modelkiln.archive.wrong.suspect import Suspect
from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal, gist, innermost
from modelkiln.contracts.spec import Spec
from modelkiln.extensions import libraries, missing_library
from modelkiln.sources import file_access
from modelkiln.sources.base import Source, spec_mismatch
from modelkiln.sources.exported import ExportedSource
from modelkiln.sources.onnx_file import OnnxSource
from modelkiln.sources.pretrained.source import PretrainedSource
from modelkiln.sources.torchscript import TorchScriptSource

_ONLY_FOR = {
    "method": ["torchscript"],
    "state": ["torchscript", "pt2"],
    "component": ["huggingface"],
}


def open_source(model: ModelFile, scratch: Path, spec: Spec) -> Source:
    path, kind = model.path, model.kind
    for field, kinds in _ONLY_FOR.items():
        if kind not in kinds and getattr(spec, field) != getattr(Spec(), field):
            raise spec_mismatch(
                f"`{field}` applies only to a model of the kind {' or '.join(map(repr, kinds))}, "
                f"and this one is of the kind '{kind}'.",
                "Remove it from the spec.",
            )
    if kind != "huggingface":
        checksums.check(Suspect(path, model.member))
    libraries.load_all()
    try:
        if kind == "torchscript":
            return TorchScriptSource(path, scratch, spec.method)
        if kind == "huggingface":
            return PretrainedSource(path, spec)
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
            f"The file is of the kind '{kind}', but loading it failed: {gist(innermost(error))}",
            "Check that the file is whole, and that it loads where it was made.",
            detail=error,
        ) from error
