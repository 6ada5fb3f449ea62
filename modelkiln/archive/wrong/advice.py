"""The hints that several kinds of wrong file share.

Text from a file goes into a hint's code only as a quoted literal or a checked identifier, since
people paste that code.
"""

from __future__ import annotations

import shlex
from collections.abc import Collection
from itertools import islice

from modelkiln.archive.wrong.suspect import Suspect
from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal

BUILD = "model = YourModel()  # the class and arguments that you trained"
SCRIPT = 'torch.jit.script(model.eval()).save("scripted.pt")'
RUNS_CODE = "# Loading this file can run code in it, so do it only if you trust it."
_MOST_CHARACTERS = 80


def with_code(prose: str, *lines: str) -> str:
    return "\n".join([prose, *(f"    {line}" for line in lines)])


OR_TRACE = with_code(
    "If it does not script, trace it on an input of the right shape, or export it:",
    "example = (torch.randn(1, 3, 224, 224),)",
    'torch.jit.trace(model.eval(), example).save("traced.pt")',
    'torch.export.save(torch.export.export(model, example), "exported.pt2")',
)
FROM_THE_MODULE = with_code(
    "Upload TorchScript, an exported program (.pt2) or an ONNX file. From a PyTorch module:",
    "import torch",
    SCRIPT,
)
FROM_THE_SOURCE = with_code(
    "Upload the model that it was made from: its ONNX file, or the module saved like this:",
    "import torch",
    SCRIPT,
)


def unrecognised(cause: str, *hints: str) -> Refusal:
    return Refusal(Code.UNRECOGNISED_FILE, cause, *hints, FROM_THE_MODULE, OR_TRACE)


def damaged(suspect: Suspect, what: str, detail: object = None) -> Refusal:
    name = shell_word(suspect.name("FILE"))
    return Refusal(
        Code.DAMAGED_FILE,
        f"{suspect.subject} {what}",
        with_code(
            "Copy or download it again, as binary. The size and hash must be the original's:",
            f"wc -c {name}  # {suspect.size:,} bytes arrived",
            f"sha256sum {name}",
        ),
        with_code(
            "If the original is the same, saving was interrupted or the disk was full. Save it "
            "again, and upload it once that has ended:",
            "import torch",
            SCRIPT,
        ),
        detail=detail,
    )


def shell_word(text: str) -> str:
    text = "".join(filter(str.isprintable, text))
    return shlex.quote(f"./{text}" if text.startswith("-") else text)


def quoted(text: object) -> str:
    text = str(text)
    return repr(text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…")


def listed(names: Collection[object], most: int = 3) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(quoted, islice(names, most))) + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
