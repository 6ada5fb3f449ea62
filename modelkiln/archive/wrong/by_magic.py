"""Files that their first bytes give away."""

from __future__ import annotations

import re

from modelkiln.archive.kind import is_first_torch_format
from modelkiln.archive.wrong import tensorflow, weights
from modelkiln.archive.wrong.advice import (
    FROM_THE_SOURCE,
    RUNS_CODE,
    damaged,
    shell_word,
    unrecognised,
    with_code,
)
from modelkiln.archive.wrong.suspect import Suspect
from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal

_COMPILED = {
    # Ultralytics puts a length and JSON in front of an engine.
    rb"(?:..\0\0\{.*?\})?[fpv]trt[\0-\x1f]": "a TensorRT engine, which is the result of a "
    "conversion. It holds compiled kernels, and cannot be built again for another GPU or version",
    rb"....ET\d\d": "an ExecuTorch program (.pte), which is already compiled for its runtime",
    rb"....ORTM": "in ONNX Runtime's own format (.ort), which no other tool reads",
    rb"GGUF[\0-\x1f]": "in the GGUF format of llama.cpp. It has weights and the name of an "
    "architecture, but no graph",
}
_NO_MODELS = {
    rb"\x89PNG": "a PNG image",
    rb"\xff\xd8\xff": "a JPEG image",
    rb"%PDF-": "a PDF document",
    rb"\x7fELF": "a compiled program or library",
}
_OTHER_CONTAINERS = {
    rb"7z\xbc\xaf\x27\x1c": ("a 7z archive", "7z x"),
    rb"Rar!\x1a\x07": ("a RAR archive", "unrar x"),
    rb"\x28\xb5\x2f\xfd": ("compressed with Zstandard", "zstd -d"),
}
AS_SAMPLES = "If it holds real inputs, send it as `samples`, in an .npz file, besides the model."


def recognise(suspect: Suspect) -> Refusal | None:
    def starts(pattern: bytes) -> bool:
        return bool(re.match(pattern, suspect.head, re.DOTALL))

    if not suspect.size:
        return damaged(suspect, "is empty.")
    if not any(suspect.head):
        return damaged(suspect, "starts with nothing but zeros, as an unfinished download does.")
    if starts(rb"....TFL3"):
        return tensorflow.lite(suspect)
    if starts(rb"\x89HDF\r\n\x1a\n"):
        what = "an HDF5 file (.h5), the format in which TensorFlow's Keras saves a model"
        return tensorflow.keras(suspect, what, ".h5")
    if starts(rb"\x93NUMPY"):
        return unrecognised(f"{suspect.subject} is one NumPy array (.npy).", AS_SAMPLES)
    if is_first_torch_format(suspect.head):
        return _first_format(suspect)
    for pattern, what in _COMPILED.items():
        if starts(pattern):
            return Refusal(Code.FOREIGN_MODEL, f"{suspect.subject} is {what}.", FROM_THE_SOURCE)
    for pattern, what in _NO_MODELS.items():
        if starts(pattern):
            return unrecognised(f"{suspect.subject} is {what}, not a model.")
    for pattern, (what, command) in _OTHER_CONTAINERS.items():
        if starts(pattern):
            return Refusal(
                Code.UNRECOGNISED_FILE,
                f"{suspect.subject} is {what}. Only zip, tar, gzip, bzip2 and xz are unpacked.",
                with_code(
                    "Unpack it, and upload the model that is inside:",
                    f"{command} {shell_word(suspect.name('FILE'))}",
                ),
            )
    return None


def _first_format(suspect: Suspect) -> Refusal:
    path = suspect.name("model.pth")
    return weights.refusal(
        f"{suspect.subject} has weights in the tar format of the first torch.save.",
        (),
        [
            RUNS_CODE,
            f'weights = torch.load({path!r}, map_location="cpu", weights_only=False)',
        ],
    )
