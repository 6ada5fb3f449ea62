"""Loads a model with the installed transformers' own classes, from safetensors alone."""

from __future__ import annotations

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from modelkiln.archive import pretrained
from modelkiln.archive.wrong.advice import counted, listed, quoted, with_code
from modelkiln.contracts.codes import Code
from modelkiln.contracts.pretrained import CONFIG, WEIGHTS, shards_in
from modelkiln.contracts.refusal import Refusal

_EXPORT_IT = with_code(
    "Load it where you trust its code, and upload the .pt2:",
    'model = AutoModel.from_pretrained("model", trust_remote_code=True).eval()',
    'torch.export.save(torch.export.export(model, (), example_inputs), "model.pt2")',
)
# With these, a config could make the library fetch a kernel, or read another file.
_IGNORED = ("attn_implementation", "experts_implementation", "transformers_weights", "auto_map")


def load(folder: Path, *, in_float32: bool) -> Any:
    """Gives the model in eval mode, in the type of its checkpoint unless `in_float32`."""
    transformers = _library()
    stated = pretrained.read(folder / CONFIG)
    _check_can_be_loaded(stated, transformers)
    config = transformers.CONFIG_MAPPING[stated["model_type"]].from_dict(_without_choices(stated))
    model, found = _class_of(config, transformers).from_pretrained(
        None,
        config=config,
        state_dict=_weights_in(folder),
        dtype=torch.float32 if in_float32 else "auto",
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    unfit = {name for name, *_ in found["mismatched_keys"]}
    if lacking := sorted({*found["missing_keys"], *unfit}):
        raise Refusal(
            Code.LOAD_FAILED,
            f"{type(model).__name__} needs {counted(len(lacking), 'weight')} that the checkpoint "
            f"{'has in another shape' if unfit else 'lacks'}, and would fill with random numbers: "
            f"{listed(lacking)}.",
            f"Check that the {CONFIG} belongs to these weights, and that its `architectures` "
            "names the class that was trained. To accept random values for those weights, load "
            "the model with from_pretrained, and save it again with save_pretrained.",
        )
    return model.eval()


def _library() -> Any:
    """It takes seconds to import, so only a job that needs it does."""
    if not find_spec("transformers"):
        raise Refusal(
            Code.TRANSFORMERS_MISSING,
            "The upload is a Hugging Face model, and transformers is not installed here.",
            with_code(
                "Install the extra where the job runs:", 'pip install "modelkiln[huggingface]"'
            ),
        )
    os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0")
    import transformers

    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    return transformers


def _weights_in(folder: Path) -> dict[str, torch.Tensor]:
    """The library is given these and never the folder, so that it reads no other file."""
    from safetensors.torch import load_file

    files = (folder / name for name in shards_in(folder) or [WEIGHTS])
    return {name: weight for file in files for name, weight in load_file(file).items()}


def _without_choices(stated: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_choices(value) if isinstance(value, dict) else value
        for key, value in stated.items()
        if not key.lstrip("_").startswith(_IGNORED)
    }


def _check_can_be_loaded(stated: dict[str, Any], transformers: Any) -> None:
    kind, version = stated["model_type"], f"transformers {transformers.__version__}"
    mapped = stated.get("auto_map") if isinstance(stated.get("auto_map"), dict) else {}
    named = [str(name) for key, name in (mapped or {}).items() if key.startswith("AutoModel")]
    # Many models brought their code until the library took it in, under the same names.
    own = [name for name in named if not hasattr(transformers, name.rpartition(".")[2])]
    if own or (mapped and kind not in transformers.CONFIG_MAPPING):
        raise Refusal(
            Code.OWN_CODE_NEEDED,
            f"The model needs its own code ({quoted((own or [kind])[0])}), which {version} does "
            "not have. Code from an upload is not run.",
            _EXPORT_IT,
        )
    if kind not in transformers.CONFIG_MAPPING:
        raise Refusal(
            Code.OWN_CODE_NEEDED,
            f"The model is of the type {quoted(kind)}, which {version} does not have.",
            "If a later release has it, install that where the job runs.",
            _EXPORT_IT,
        )
    if quantized := stated.get("quantization_config"):
        method = quantized.get("quant_method", "") if isinstance(quantized, dict) else ""
        raise Refusal(
            Code.OWN_CODE_NEEDED,
            f"The checkpoint is quantized ({quoted(str(method))}), for another library's kernels.",
            'Convert the checkpoint that it was made from, with "precision": "fp16" or "int8".',
        )


def _class_of(config: Any, transformers: Any) -> Any:
    if not config.architectures:
        return transformers.AutoModel
    found = getattr(transformers, name := str(config.architectures[0]), None)
    if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
        return found
    stem = type(config).__name__.removesuffix("Config")
    alike = [each for each in dir(transformers) if each.startswith((f"{stem}For", f"{stem}Model"))]
    raise Refusal(
        Code.OWN_CODE_NEEDED,
        f"The {CONFIG} names the class {quoted(name)}, which transformers "
        f"{transformers.__version__} does not have.",
        f"If it has only been renamed, correct `architectures` there. This type has "
        f"{listed(alike, 12)}.",
        _EXPORT_IT,
    )
