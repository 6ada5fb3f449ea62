"""Brings the loaded module's attributes, and a call's constants, into the lifter's heap."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import torch

from modelkiln.export.lifter.heap import Cell, Dict, List, Object, Ref, Unusable
from modelkiln.export.lifter.operators import SCALAR_TYPES
from modelkiln.sources.script_types import ScriptedObject
from modelkiln.tensors.builder import builder
from modelkiln.tensors.composites import from_torch
from modelkiln.tensors.symbols import Sym
from modelkiln.tensors.tensor import Tensor


class Importer:
    def __init__(self, replaced: Mapping[str, Any]) -> None:
        """`replaced` gives lifted values for some attributes, by their paths."""
        self._replaced = replaced
        self._tensors: dict[Hashable, Ref] = {}
        self._read: dict[str, Cell] = {}

    def attribute(self, owner: Object, name: str) -> Cell:
        if name not in owner.attributes:
            path = f"{owner.path}.{name}".removeprefix(".") if owner.path is not None else None
            if path in self._replaced:
                content = self._replaced[str(path)]
            elif owner.loaded is None:
                content = None
            elif isinstance(owner.loaded, ScriptedObject):
                content = self.lifted(getattr(owner.loaded, name), path)
            else:
                content = self.lifted(owner.loaded.getattr(name), path)
            cell = owner.attributes[name] = Cell(content)
            cell.born = owner.born
            if path is not None and path not in self._replaced:
                self._read[path] = cell
        return owner.attributes[name]

    def named(self, path: str, value: Any) -> Any:
        """Lifts an attribute of a program, which has paths and no objects."""
        if path in self._replaced:
            return self._replaced[path]
        if path not in self._read:
            self._read[path] = Cell(self.lifted(value, path))
        return self._read[path].content

    def moved(self) -> set[str]:
        """The attributes that now hold a tensor or a number which is known only at run time."""

        def varies(content: Any) -> bool:
            content = content.memory.content if isinstance(content, Ref) else content
            is_tensor = isinstance(content, Tensor) and content.constant is None
            return is_tensor or isinstance(content, Sym | Unusable)

        return {path for path, cell in self._read.items() if varies(cell.content)}

    def lifted(self, value: Any, path: str | None = None) -> Any:
        """Its cells count as older than the call, wherever they are first read."""
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if isinstance(value, tuple):
            return tuple(self.lifted(part) for part in value)
        if isinstance(value, list | torch._C.ScriptList):
            return List(tuple(self.lifted(part) for part in value), from_module=True)
        if isinstance(value, dict):
            return Dict({key: self.lifted(part) for key, part in value.items()}, from_module=True)
        if isinstance(value, torch._C.ScriptModule):
            return Object(value._type().qualified_name(), loaded=value, path=path, born=0)
        if isinstance(value, ScriptedObject):
            return Object(value.qualified_name, loaded=value, path=path, born=0)
        return SCALAR_TYPES.index(value) if isinstance(value, torch.dtype) else value

    def _tensor(self, tensor: torch.Tensor, path: str | None) -> Ref:
        """Two attributes that hold one tensor are one tensor."""
        key = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if key not in self._tensors:
            memory = Cell(from_torch(tensor), from_module=True)
            self._tensors[key] = Ref(memory, contiguous=tensor.is_contiguous())
            if path:
                builder().weight_names[tensor.data_ptr()] = path
        return self._tensors[key]
