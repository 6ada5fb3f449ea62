"""A whole nn.Module in a pickle, which names its classes and holds none of their code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from modelkiln.archive.pickles import Instance, Name
from modelkiln.archive.wrong.advice import OR_TRACE, SCRIPT, quoted, with_code
from modelkiln.archive.wrong.suspect import Suspect
from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal

_WRAPPERS = {
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "OptimizedModule": "_orig_mod",
}
_GRAPH_MODULE = Name("torch.fx", "GraphModule")


def is_module(value: Any) -> bool:
    return {"_modules", "_parameters"} <= _attributes(value).keys()


def refusal(
    suspect: Suspect, module: Instance, writer: str, place: str, loading: Sequence[str]
) -> Refusal:
    lines = list(loading)
    for _ in _WRAPPERS:
        attribute = _WRAPPERS.get(_class_of(module).name)
        children = _attributes(module)["_modules"]
        children = children.items if isinstance(children, Instance) else children
        if attribute and isinstance(children, dict) and is_module(children.get(attribute)):
            module = children[attribute]
            lines.append(f"model = model.{attribute}")
    name = _class_of(module)
    if place:  # trainers often halve the weights in a checkpoint
        lines.append("model = model.float()")
    where = "where its classes can be imported"
    if name.module == "__main__":
        where = f"in the script that defines {quoted(name.name)}"
    hints = [
        with_code(f"Run this {where}, and upload scripted.pt:", "import torch", *lines, SCRIPT),
        OR_TRACE,
    ]
    if own_way := _exporter(name, suspect.name("model.pt")):
        hints = [own_way, *hints]
    what = f"is a checkpoint that has, at {place}," if place else "is"
    return Refusal(
        Code.PICKLED_MODULE,
        f"{suspect.subject} {what} a pickled nn.Module of the class {quoted(name)}, written by "
        f"{writer}. A pickle names the class and does not hold its code, so it is not loaded here.",
        *hints,
    )


def _exporter(name: Name, path: str) -> str | None:
    if not name.module.startswith("ultralytics."):
        return None
    return with_code(
        "Ultralytics has an exporter of its own. Upload the file that this writes:",
        "from ultralytics import YOLO",
        f'YOLO({path!r}).export(format="torchscript")',
    )


def _attributes(value: Any) -> dict[Any, Any]:
    if not isinstance(value, Instance):
        return {}
    state = value.arguments[0] if _is_graph_module(value) and value.arguments else value.state
    return state if isinstance(state, dict) else {}


def _is_graph_module(value: Instance) -> bool:
    return value.maker is not None and value.maker.name == "reduce_graph_module"


def _class_of(module: Instance) -> Name:
    if _is_graph_module(module):
        return _GRAPH_MODULE
    return module.maker or Name("torch.nn", "Module")
