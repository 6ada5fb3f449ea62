"""The ways from TensorFlow's formats to ONNX."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PurePosixPath

from modelkiln.archive.wrong.advice import shell_word, with_code
from modelkiln.archive.wrong.suspect import Suspect
from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal

_CONVERT = "Convert it to ONNX, and upload model.onnx:"


def saved_model(suspect: Suspect) -> Refusal:
    folder = str(PurePosixPath(suspect.member).parent) if suspect.member else "path/to/folder"
    return _by_tf2onnx(
        f"{suspect.subject} is the graph of a TensorFlow SavedModel.",
        f"--saved-model {shell_word(folder)}",
        "Convert its folder, which also has the weights, to ONNX, and upload model.onnx:",
    )


def frozen_graph(suspect: Suspect, inputs: Sequence[str], outputs: Sequence[str]) -> Refusal:
    def tensors(names: Sequence[str], otherwise: str) -> str:
        return shell_word(",".join(f"{name}:0" for name in names or [otherwise]))

    return _by_tf2onnx(
        f"{suspect.subject} is a frozen TensorFlow graph (a GraphDef).",
        f"--graphdef {shell_word(suspect.name('model.pb'))} "
        f"--inputs {tensors(inputs, 'INPUT')} --outputs {tensors(outputs, 'OUTPUT')}",
    )


def lite(suspect: Suspect) -> Refusal:
    return _by_tf2onnx(
        f"{suspect.subject} is a TensorFlow Lite (LiteRT) model.",
        f"--tflite {shell_word(suspect.name('model.tflite'))}",
    )


def keras(suspect: Suspect, what: str, suffix: str) -> Refusal:
    return Refusal(
        Code.FOREIGN_MODEL,
        f"{suspect.subject} is {what}.",
        with_code(
            "With tensorflow and tf2onnx installed, convert it to ONNX, and upload model.onnx:",
            "import keras, numpy",
            f"model = keras.models.load_model({suspect.name(f'model{suffix}')!r}, compile=False)",
            "model(numpy.zeros([size or 1 for size in model.input_shape]))  # export needs a call",
            'model.export("model.onnx", format="onnx")',
        ),
        "If it has only weights, build the model in code and call model.load_weights(path) "
        "in place of load_model.",
    )


def _by_tf2onnx(cause: str, source: str, prose: str = _CONVERT) -> Refusal:
    return Refusal(
        Code.FOREIGN_MODEL,
        cause,
        with_code(
            prose,
            "pip install tensorflow tf2onnx",
            f"python -m tf2onnx.convert {source} --output model.onnx",
        ),
    )
