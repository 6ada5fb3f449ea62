"""Finds the model in an upload, which is that model or a container of it.

A container must hold one model, in any folder. A config.json with safetensors beside it is that
model, even if ONNX files are there too. Other files are passed over, but one with a model's suffix
that is cut short or is a pointer counts as a model.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path

from modelkiln.archive import containers, pretrained, sizes
from modelkiln.archive.kind import ZIP_MAGIC, kind_of
from modelkiln.archive.wrong import refusal_for
from modelkiln.archive.wrong.advice import counted, listed, shell_word, unrecognised, with_code
from modelkiln.archive.wrong.suspect import Suspect
from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal
from modelkiln.contracts.report import ModelKind

log = logging.getLogger(__name__)

MOST_LAYERS = 4
"""Of containers inside each other. A .tar.gz counts as two."""
_MODEL_SUFFIXES = (".onnx", ".pt", ".pt2", ".ptl", ".pth", ".torchscript", ".jit")
_NOT_WHOLE = (Code.DAMAGED_FILE, Code.NOT_DOWNLOADED)
_NEARLY_MODELS = (Code.PICKLED_MODULE, Code.WEIGHTS_ONLY, Code.FOREIGN_MODEL)
_MOST_EXAMINED = 32


@dataclass(frozen=True)
class ModelFile:
    path: Path
    """A file, or the folder of a Hugging Face model."""
    kind: ModelKind
    sidecars: bool
    """Whether external data may be read from beside it."""
    member: str | None = None
    """Its name in the container that it came in."""


def check_could_hold_model(upload: Path) -> None:
    """The refusals that need nothing unpacked."""
    if upload.is_dir():
        pretrained.check(upload)
    elif not _kind_of(suspect := Suspect(upload)) and not containers.form_of(suspect):
        raise refusal_for(suspect)


def open_upload(upload: Path, scratch: Path, *, sidecars: bool) -> ModelFile:
    if upload.is_dir():
        pretrained.check(upload)
        return ModelFile(upload, "huggingface", sidecars=False)
    if kind := _kind_of(suspect := Suspect(upload)):
        return ModelFile(upload, kind, sidecars)
    most_bytes = sizes.allowance(suspect.size)
    for layer in range(MOST_LAYERS):
        if (form := containers.form_of(suspect)) is None:
            raise refusal_for(suspect)
        found = containers.unpack(suspect, form, root := scratch / f"unpacked-{layer}", most_bytes)
        if layer:
            suspect.path.unlink()
        files = [Suspect(path, name) for name, path in found.files.items()]
        has_model = any(kind_of(file.path) for file in files)
        name = pretrained.folder_among(found.files, has_another_model=has_model)
        if name and not any(link.endswith(".safetensors") for link in found.links):
            return open_upload(root / name, scratch, sidecars=False)
        if model := _only_model(files):
            log.info("The model is %r, of %s unpacked.", model.member, counted(len(files), "file"))
            return model
        suspect = _next_layer(files, found.links)
    raise unrecognised(f"The file is an archive in an archive, more than {MOST_LAYERS} deep.")


def _kind_of(file: Suspect) -> ModelKind | None:
    if file.head.startswith(ZIP_MAGIC):
        sizes.check_declared_members(file.path, file.subject)
    if (kind := kind_of(file.path)) and file.head.startswith(ZIP_MAGIC):
        sizes.check_zip(file.path, file.subject)
    return kind


def _only_model(files: list[Suspect]) -> ModelFile | None:
    models = [
        ModelFile(file.path, kind, sidecars=True, member=file.member)
        for file in files
        if (kind := _kind_of(file))
    ]
    if not models:
        return None
    names = [str(model.member) for model in models]
    # The model that was meant may be the one that did not arrive whole.
    others = [file for file in files if _is_named_as_model(file) and file.member not in names]
    broken = [str(f.member) for f in others[:_MOST_EXAMINED] if refusal_for(f).code in _NOT_WHOLE]
    if len(names := names + broken) > 1:
        raise Refusal(
            Code.UNRECOGNISED_FILE,
            f"A job converts one model, and the archive holds {len(names):,}: {listed(names, 10)}.",
            with_code(
                "Upload each by itself. To pack one, add only its external data, if it has any:",
                f"tar -cf one.tar {shell_word(names[0])}",
            ),
        )
    return models[0]


def _next_layer(files: list[Suspect], links: list[str]) -> Suspect:
    """The one container among files that are no models. Else it says what they are."""
    if len(files) == 1 and not links:
        return files[0]
    likeliest = sorted(files, key=lambda file: (not _is_named_as_model(file), -file.size))
    inner = []
    for file in likeliest[:_MOST_EXAMINED]:
        if containers.form_of(file):
            inner.append(file)
            continue
        refusal = refusal_for(file)
        if refusal.code in _NEARLY_MODELS or _is_named_as_model(file):
            raise refusal
    if len(inner) == 1:
        return inner[0]
    names = [file.member for file in inner or likeliest]
    held = f"{len(inner)} more archives" if inner else "no model"
    cause = f"The archive holds {held}: {listed(names, 10)}." if names else "The archive is empty."
    if links:
        cause += f" Links are not followed, and it has {listed(links)}."
        raise unrecognised(
            cause, with_code("Pack the files that the links point to:", "tar -chf model.tar FOLDER")
        )
    raise unrecognised(cause)


def _is_named_as_model(file: Suspect) -> bool:
    return file.path.suffix.lower() in _MODEL_SUFFIXES
