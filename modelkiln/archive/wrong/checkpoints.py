"""What torch.save and pickle write: weights, checkpoints and whole modules."""

from __future__ import annotations

import io
from collections import deque
from collections.abc import Iterator
from typing import Any

from modelkiln.archive.pickles import Instance, Outline, outline
from modelkiln.archive.wrong import modules, weights
from modelkiln.archive.wrong.advice import (
    RUNS_CODE,
    damaged,
    listed,
    quoted,
    unrecognised,
    with_code,
)
from modelkiln.archive.wrong.suspect import Suspect
from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal

MOST_PICKLE_BYTES = 64 * 1024**2
_PROTOCOLS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MOST_PLACES = 10_000
_MOST_DEPTH = 3
_LIKELY_KEYS = ("state_dict", "model_state_dict", "model", "net")
_LIGHTNING = "pytorch-lightning_version"
_OTHER_LIBRARIES = {
    "sklearn": ("scikit-learn", "from skl2onnx import to_onnx", "to_onnx(model, X[:1])"),
    "xgboost": ("XGBoost", "import onnxmltools", "onnxmltools.convert_xgboost(model, {})"),
    "lightgbm": ("LightGBM", "import onnxmltools", "onnxmltools.convert_lightgbm(model, {})"),
}

_Place = tuple[str | int, ...]


def recognise(suspect: Suspect) -> Refusal | None:
    """A bare pickle, or the three and more that torch.save wrote in a row before torch 1.6."""
    if not suspect.head.startswith(_PROTOCOLS):
        return None
    with suspect.path.open("rb") as file:
        data = io.BytesIO(file.read(MOST_PICKLE_BYTES))
    if (first := outline(data)).root != _LEGACY_MAGIC:
        return explain(suspect, first, by_torch=False)
    *_, saved = (outline(data) for _ in range(3))  # after the protocol and the system's sizes
    return explain(suspect, saved, by_torch=True)


def explain(suspect: Suspect, found: Outline, *, by_torch: bool) -> Refusal:
    writer = "torch.save" if by_torch else "pickle"
    if found.names and found.names[0].module.startswith("__torch__"):
        return unrecognised(
            f"{suspect.subject} is one part of a TorchScript file that was unzipped or lost parts.",
            "Upload the file as torch saved it. It is a zip archive, and must not be unpacked.",
        )
    if foreign := _of_another_library(suspect, found):
        return foreign
    places = list(_places(found.root))
    for place, value in sorted(places, key=lambda pair: not _is_likely(pair[0])):
        if modules.is_module(value):
            loading = _loading(suspect, "model", place, by_torch=by_torch, is_plain=False)
            return modules.refusal(suspect, value, writer, _subscript(place), loading)
    candidates = [(place, shapes) for place, value in places if (shapes := _shapes(value))]
    if candidates:
        place, shapes = max(candidates, key=lambda pair: (_is_likely(pair[0]), len(pair[1])))
        return _weights(suspect, found, place, shapes, by_torch=by_torch)
    if not found.is_whole and suspect.size <= MOST_PICKLE_BYTES:
        return damaged(suspect, f"starts as one that {writer} wrote, but is cut short or damaged.")
    return unrecognised(
        f"{suspect.subject} was written by {writer}, and holds {_described(found)}, not a model."
    )


def _weights(
    suspect: Suspect, found: Outline, place: _Place, shapes: dict[str, Any], *, by_torch: bool
) -> Refusal:
    top, held = _items(found.root), weights.summary(shapes)
    if isinstance(top.get(_LIGHTNING), str):
        return Refusal(
            Code.WEIGHTS_ONLY,
            f"{suspect.subject} is a checkpoint of Lightning {quoted(top[_LIGHTNING])}, which "
            f"holds {held}. {weights.NO_CODE}",
            with_code(
                "Load it with your LightningModule's class, and upload scripted.pt:",
                f"path = {suspect.name('model.ckpt')!r}",
                'model = YourLightningModule.load_from_checkpoint(path, map_location="cpu")',
                'model.eval().to_torchscript("scripted.pt")',
            ),
            with_code(
                "If it does not script, trace it on an input of the right shape:",
                "import torch",
                "example = torch.randn(1, 3, 224, 224)",
                'model.to_torchscript("traced.pt", method="trace", example_inputs=example)',
            ),
        )
    if place:
        keys = f" with the keys {listed(top, 6)}" if top else ""
        what = f"a training checkpoint{keys}. At {_subscript(place)} it has a state_dict of {held}"
    else:
        what = f"a state_dict, written by {'torch.save' if by_torch else 'pickle'}: {held}"
    is_plain = all(name.module.split(".")[0] in ("torch", "collections") for name in found.names)
    loading = _loading(suspect, "weights", place, by_torch=by_torch, is_plain=is_plain)
    return weights.refusal(f"{suspect.subject} is {what}.", shapes, loading)


def _loading(
    suspect: Suspect, variable: str, place: _Place, *, by_torch: bool, is_plain: bool
) -> list[str]:
    path, part = repr(suspect.name("model.pt" if by_torch else "model.pkl")), _subscript(place)
    if not by_torch:
        return ["import pickle", RUNS_CODE, f'{variable} = pickle.load(open({path}, "rb")){part}']
    line = f'{variable} = torch.load({path}, map_location="cpu", weights_only={is_plain}){part}'
    return [line] if is_plain else [RUNS_CODE, line]


def _of_another_library(suspect: Suspect, found: Outline) -> Refusal | None:
    maker = found.root.maker if isinstance(found.root, Instance) else None
    if maker is None or (library := _OTHER_LIBRARIES.get(maker.module.split(".")[0])) is None:
        return None
    title, imports, call = library
    return Refusal(
        Code.FOREIGN_MODEL,
        f"{suspect.subject} is a pickled {title} model, of the class {quoted(maker.name)}.",
        with_code(
            "Convert it to ONNX, and upload model.onnx with the target `onnx`:",
            imports,
            f"graph = {call.format('initial_types=input_types')}",
            'open("model.onnx", "wb").write(graph.SerializeToString())',
        ),
    )


def _places(root: Any) -> Iterator[tuple[_Place, Any]]:
    """Breadth first, and bounded, since a pickle may contain itself."""
    queue: deque[tuple[_Place, Any]] = deque([((), root)])
    left = _MOST_PLACES
    seen = set()
    while queue:
        place, value = queue.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield place, value
        parts = enumerate(value) if isinstance(value, list) else _items(value).items()
        for key, part in parts if len(place) < _MOST_DEPTH else ():
            if left and isinstance(part, dict | list | Instance) and not _is_tensor(part):
                left -= 1
                queue.append(((*place, key), part))


def _is_likely(place: _Place) -> bool:
    return bool(place) and place[-1] in _LIKELY_KEYS


def _subscript(place: _Place) -> str:
    return "".join(f"[{quoted(key) if isinstance(key, str) else key}]" for key in place)


def _items(value: Any) -> dict[Any, Any]:
    value = value.items if isinstance(value, Instance) else value
    return value if isinstance(value, dict) else {}


def _is_tensor(value: Any) -> bool:
    maker = value.maker if isinstance(value, Instance) else None
    return bool(maker and maker.module.startswith("torch") and maker.name.startswith("_rebuild"))


def _shapes(value: Any) -> dict[str, Any]:
    """Empty for an optimizer's moments, which are tensors by name too."""
    items = _items(value)
    if items.keys() & {"exp_avg", "momentum_buffer", "square_avg"}:
        return {}
    return {k: _shape(v) for k, v in items.items() if isinstance(k, str) and _is_tensor(v)}


def _shape(tensor: Instance) -> Any:
    arguments = tensor.arguments
    if arguments and _is_tensor(arguments[0]):  # a Parameter
        arguments = arguments[0].arguments
    return arguments[2] if len(arguments) > 2 else None


def _described(found: Outline) -> str:
    root = found.root
    if _is_tensor(root):
        return "one tensor"
    if items := _items(root):
        return f"a dict with the keys {listed(items, 6)}"
    if isinstance(root, Instance) and root.maker:
        return f"an object made by {quoted(root.maker)}"
    return "a list" if isinstance(root, list) else "plain data"
