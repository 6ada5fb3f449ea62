"""Text in place of a model: what a download left, source code, and descriptions of models."""

from __future__ import annotations

import html
import json
import re

from modelkiln.archive.wrong.advice import (
    FROM_THE_SOURCE,
    OR_TRACE,
    SCRIPT,
    quoted,
    shell_word,
    unrecognised,
    with_code,
)
from modelkiln.archive.wrong.suspect import Suspect
from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal

_BINARY = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_HTML = re.compile(r"<(?:!doctype html|html|head|body|title|meta|script)\b", re.IGNORECASE)
_SERVER_ERROR = re.compile(
    r"\b(?:40[134]|429|50[023])\b|not found|access ?denied|unauthori[sz]ed|forbidden|expired"
    r"|invalid (?:username|credentials)|is restricted|redirecting|<Error>|\"error\"",
    re.IGNORECASE,
)
_MOST_ERROR_BYTES = 1024
_MODULE_CLASS = re.compile(r"^class ([A-Za-z_]\w{0,79})\([\w., ]{0,200}Module\)", re.MULTILINE)
_PYTHON = re.compile(r"^(?:import \w|from [\w.]+ import |def \w+\(|class \w+[(:])", re.MULTILINE)
_FOREIGN = {
    r"7767517\s": "the graph of an ncnn model (.param)",
    r"(?:<\?xml[^>]*>\s*)?<net\s": "the graph of an OpenVINO model (.xml)",
    r"(?:#.*\n|\s)*+\[net\]": "the configuration of a Darknet model (.cfg)",
    r"node \{\s*name: ": "a TensorFlow graph as text (.pbtxt)",
}
_DOWNLOAD = with_code(
    "Download the file itself, so that an error stops it. On Hugging Face its address has "
    "/resolve/ in place of /blob/, on GitHub /raw/; a private one needs a token:",
    'curl --fail --location --output model.pt "$URL"',
)


def recognise(suspect: Suspect) -> Refusal | None:
    text = _text_of(suspect)
    return None if text is None else stand_in(suspect) or _source(suspect, text)


def stand_in(suspect: Suspect) -> Refusal | None:
    """What a clone or a download leaves in place of a file."""
    text = _text_of(suspect)
    return None if text is None else _pointer(suspect, text) or _reply(suspect, text)


def _text_of(suspect: Suspect) -> str | None:
    text = suspect.head.decode(json.detect_encoding(suspect.head), errors="replace").strip()
    is_binary = _BINARY.search(text) or text.count("\N{REPLACEMENT CHARACTER}") > len(text) / 10
    return None if is_binary else text


def _pointer(suspect: Suspect, text: str) -> Refusal | None:
    name = shell_word(suspect.name("model.pt").removesuffix(".dvc"))
    if text.startswith(("version https://git-lfs.", "version https://hawser.")):
        tool, commands = "Git LFS", ["git lfs install", "git lfs pull"]
    elif re.match(r"(?:/|(?:\.\./)*\.git/)annex/objects/", text):
        tool, commands = "git-annex", [f"git annex get {name}"]
    elif re.match(r"outs:\s+- md5: ", text):
        tool, commands = "DVC", [f"dvc pull {name}"]
    else:
        return None
    size = re.search(r"\bsize:? ([0-9]{1,18})\b", text)
    real = f"a file of {int(size[1]):,} bytes" if size else "the real file"
    return Refusal(
        Code.NOT_DOWNLOADED,
        f"{suspect.subject} is a {tool} pointer: {suspect.size:,} bytes of text that stand for "
        f"{real}, which was not downloaded.",
        with_code("In the repository, fetch the real file, and upload that:", *commands),
    )


def _reply(suspect: Suspect, text: str) -> Refusal | None:
    if text.startswith("<") and _HTML.search(text):
        title = re.search(r"<title[^<>]*>([^<]+)<", text, re.IGNORECASE)
        titled = f" titled {quoted(html.unescape(' '.join(title[1].split())))}" if title else ""
        hints = [_DOWNLOAD]
        if "Google Drive" in titled:
            drive = "Google Drive shows a page before a large file. This gets past it:"
            hints = [with_code(drive, "pip install gdown", 'gdown "$FILE_ID" --output model.pt')]
        return Refusal(
            Code.NOT_DOWNLOADED,
            f"{suspect.subject} is an HTML page{titled}. The download saved a web page, not the "
            "model.",
            *hints,
        )
    if suspect.size <= _MOST_ERROR_BYTES and not _PYTHON.search(text) and _is_error(text):
        said = " ".join(re.sub(r"<[^<>]*>", " ", text).split())
        return Refusal(
            Code.NOT_DOWNLOADED,
            f"{suspect.subject} is a server's error message, saved by a download that failed: "
            f"{quoted(said)}.",
            _DOWNLOAD,
        )
    return None


def _is_error(text: str) -> bool:
    """A short file of several plain lines is rather someone's notes."""
    return (text.startswith(("<", "{")) or "\n" not in text) and bool(_SERVER_ERROR.search(text))


def _source(suspect: Suspect, text: str) -> Refusal:
    for pattern, what in _FOREIGN.items():
        if re.match(pattern, text):
            return Refusal(Code.FOREIGN_MODEL, f"{suspect.subject} is {what}.", FROM_THE_SOURCE)
    if re.match(r'\{\s*"cells"\s*:', text):
        return unrecognised(f"{suspect.subject} is a Jupyter notebook, which is not run here.")
    if _PYTHON.search(text):
        return _python(suspect, _MODULE_CLASS.findall(text))
    if re.match(r"(?:<\s*)?ir_version: ", text):
        form = "onnxtxt" if text.startswith("<") else "textproto"
        return Refusal(
            Code.UNRECOGNISED_FILE,
            f"{suspect.subject} is an ONNX model as text. Only the binary form is read.",
            with_code(
                "Save it as binary, and upload model.onnx:",
                "import onnx",
                f'graph = onnx.load({suspect.name("model.txt")!r}, format="{form}")',
                'onnx.save(graph, "model.onnx")',
            ),
        )
    if re.search(r'"(?:architectures|model_type)"\s*:', text):
        return unrecognised(
            f"{suspect.subject} is the config.json of a Hugging Face model.",
            "Give its whole folder, with the safetensors weights, or a zip or a tar of that.",
        )
    if re.search(r'^inputs:|\A\{\s*"inputs"\s*:', text, re.MULTILINE):
        return Refusal(
            Code.UNRECOGNISED_FILE,
            f"{suspect.subject} is a spec, not a model.",
            with_code(
                "Send it as `spec`, besides the model:",
                "modelkiln convert model.pt --spec spec.json --out out",
            ),
        )
    start = quoted(text.partition("\n")[0].strip())
    return unrecognised(f"{suspect.subject} is text, not a model. It starts with {start}.")


def _python(suspect: Suspect, classes: list[str]) -> Refusal:
    """The last class is usually the one that is made of the others."""
    defines = f" that defines {quoted(classes[-1])}" if classes else ""
    return Refusal(
        Code.UNRECOGNISED_FILE,
        f"{suspect.subject} is Python source{defines}. Source is not run here, and has no weights.",
        with_code(
            "Add this to it, run it, and upload scripted.pt:",
            "import torch",
            f"model = {classes[-1] if classes else 'YourModel'}()",
            'model.load_state_dict(torch.load("weights.pt", map_location="cpu"))',
            SCRIPT,
        ),
        OR_TRACE,
    )
