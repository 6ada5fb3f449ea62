"""Loads a .pt2 file without any class that only its author has, and without unpickling one."""

from __future__ import annotations

import io
import json
import zipfile
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.ao.quantization.fx._decomposed  # registers the operators that PT2E writes
from torch._export.serde.serialize import GraphModuleDeserializer
from torch.export.pt2_archive._package import load_pt2
from torch.utils import _pytree as pytree

from modelkiln.archive.kind import members
from modelkiln.sources import file_access

_NAMED_TUPLE = "collections.namedtuple"
_deserialize = GraphModuleDeserializer.deserialize

# torch.export.load has no map_location, so its pickled tensors are kept on the CPU this way.
torch.serialization.register_package(0, lambda _: None, lambda storage, _location: storage)


def load(path: Path) -> Any:
    with (
        path.open("rb") as file,
        zipfile.ZipFile(path) as archive,
        file_access.tensors_only(),
        mock.patch.object(GraphModuleDeserializer, "deserialize", _plainly),
    ):
        if "archive_format" not in members(archive):  # as torch 2.7 and before saved
            return torch.export.load(file)
        return load_pt2(file).exported_programs["model"]  # `load` would only log why this fails


def _plainly(
    self: Any, module: Any, weights: Any, constants: Any, examples: Any, *rest: Any
) -> Any:
    fields = {name: own.field_names for name, own in module.treespec_namedtuple_fields.items()}
    for index, entry in enumerate(module.module_call_graph):
        for side in ("in_spec", "out_spec") if entry.signature else ():
            protocol, tree = json.loads(getattr(entry.signature, side))
            plain = _plain(tree, fields)
            setattr(entry.signature, side, json.dumps([protocol, plain]))
            if plain != tree and (index, side) == (0, "in_spec"):
                examples = None  # which are of the author's classes
    return _deserialize(self, module, weights, constants, _safe(examples), *rest)


def _safe(examples: bytes | None) -> Any:
    """The program records their sizes too, so nothing is lost with those that do not load."""
    with suppress(Exception):
        return torch.load(io.BytesIO(examples or b""), weights_only=True)
    return None


def _plain(tree: dict[str, Any], fields: Mapping[str, list[str]]) -> dict[str, Any]:
    """Makes a class a dict of its fields, or a tuple if the file does not name them."""
    children = [_plain(child, fields) for child in tree["children_spec"]]
    kind, context = tree["type"], tree["context"]
    known = pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.get(kind)
    is_container = isinstance(known, type) and issubclass(known, dict | list | tuple | deque)
    if kind is None or (is_container and "__enum__" not in str(context)):
        return tree | {"children_spec": children}
    keys = fields.get(context) if kind == _NAMED_TUPLE else _keys_in(context)
    if keys is None or len(set(keys)) != len(children):
        return {"type": "builtins.tuple", "context": "null", "children_spec": children}
    return {"type": "builtins.dict", "context": json.dumps(keys), "children_spec": children}


def _keys_in(context: Any) -> list[str] | None:
    """A dict-like class records its keys. A dataclass records them, and then those of its Nones."""
    with suppress(ValueError, TypeError):
        context = json.loads(context, object_hook=lambda member: member.get("name"))
    if isinstance(context, list) and context and isinstance(context[0], list):
        context = context[0]
    is_named = isinstance(context, list) and all(isinstance(key, str) for key in context)
    return context if is_named else None
