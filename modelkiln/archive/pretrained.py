"""Tells whether a folder holds a whole Hugging Face model, and if not, what it lacks."""

from __future__ import annotations

import json
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

from modelkiln.archive.wrong import refusal_for
from modelkiln.archive.wrong.advice import counted, listed, quoted, unrecognised, with_code
from modelkiln.archive.wrong.suspect import Suspect
from modelkiln.contracts import pretrained
from modelkiln.contracts.codes import Code
from modelkiln.contracts.pretrained import ADAPTER, CONFIG, INDEX, SHARD, WEIGHTS
from modelkiln.contracts.refusal import Refusal

_AGAIN = with_code(
    "Download the model again, and check that it loads with from_pretrained:",
    'hf download "$MODEL_ID" --local-dir model',
)
_AS_SAFETENSORS = with_code(
    "Load it where you trust it, and save it again, which writes safetensors:",
    "import transformers",
    'config = transformers.AutoConfig.from_pretrained("model")',
    'model = getattr(transformers, config.architectures[0]).from_pretrained("model")',
    'model.save_pretrained("saved")',
)


def folder_among(names: Collection[str], *, has_another_model: bool) -> str | None:
    """Gives the outermost folder of an archive that is meant as such a model, if there is one.

    A config beside an ONNX file is only that file's description, unless safetensors are there too.
    """
    paths = [PurePosixPath(name) for name in names]
    weights = {path.parent for path in paths if path.name in (WEIGHTS, INDEX)}
    folders = {path.parent for path in paths if path.name in (CONFIG, ADAPTER)}
    folders = (folders & weights) or (set() if has_another_model else folders)
    least = min((len(folder.parts) for folder in folders), default=0)
    outermost = sorted(str(folder) for folder in folders if len(folder.parts) == least)
    if len(outermost) > 1:
        raise unrecognised(
            f"A job converts one model, and the archive holds {len(outermost):,} Hugging Face "
            f"folders: {listed(outermost, 10)}.",
            "Upload each by itself.",
        )
    return outermost[0] if outermost else None


def check(folder: Path) -> None:
    """Raises a Refusal unless it has a config, and all of its weights as safetensors."""
    if (folder / ADAPTER).is_file():
        raise _adapter(read(folder / ADAPTER))
    if not (folder / CONFIG).is_file():
        raise unrecognised(
            f"The folder has no {CONFIG}, so it is not a Hugging Face model.",
            "Name the folder that save_pretrained wrote, or a model's own file.",
        )
    if not isinstance(read(folder / CONFIG).get("model_type"), str):
        raise unrecognised(
            f"The {CONFIG} names no model_type, so it is not of a transformers model.",
            "Load the model with its own library, and send it through modelkiln_client, or save it "
            "with torch.export.",
        )
    names = _shards(folder) or [WEIGHTS]
    if missing := [name for name in names if not (folder / name).is_file()]:
        if names == [WEIGHTS]:
            raise Refusal(
                Code.UNRECOGNISED_FILE,
                f"The folder has a {CONFIG} and no {WEIGHTS}. Weights in other formats, such as "
                "pytorch_model.bin, are not loaded, since a pickle can run any code.",
                _AS_SAFETENSORS,
            )
        raise Refusal(
            Code.EXTERNAL_DATA_MISSING,
            f"The weights are in {counted(len(names), 'shard')}, and the folder lacks "
            f"{len(missing)}: {listed(missing, 10)}.",
            _AGAIN,
        )
    for name in names:
        if (refusal := refusal_for(Suspect(folder / name, name))).code != Code.WEIGHTS_ONLY:
            raise refusal


def read(file: Path) -> dict[str, Any]:
    """Gives the object in one of the model's JSON files, or an empty one if it has no such file."""
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (ValueError, TypeError, RecursionError) as error:
        cause = f"The model's {file.name} is not a JSON object: {error}"
        raise Refusal(Code.DAMAGED_FILE, cause, _AGAIN) from error


def _shards(folder: Path) -> list[str]:
    try:
        names = pretrained.shards_in(folder)
        odd = [name for name in names if not SHARD.fullmatch(name)]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Refusal(Code.DAMAGED_FILE, f"{INDEX} lists no shards.", _AGAIN) from error
    if odd:
        cause = f"{INDEX} names {quoted(odd[0])}, which is not a safetensors file in its folder."
        raise unrecognised(cause, _AS_SAFETENSORS)
    return names


def _adapter(config: dict[str, Any]) -> Refusal:
    base = quoted(str(config.get("base_model_name_or_path") or "another model"))
    return Refusal(
        Code.WEIGHTS_ONLY,
        f"The folder holds an adapter, such as LoRA: only the changes to {base}.",
        with_code(
            "Merge it into that model, and convert the folder `merged`:",
            "from peft import AutoPeftModelForCausalLM  # or the class for your task",
            'model = AutoPeftModelForCausalLM.from_pretrained("adapter")',
            'model.merge_and_unload().save_pretrained("merged")',
        ),
    )
