"""TensorRT's registry of plugin creators."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln.contracts.plugins import Plugin
from modelkiln.extensions.libraries import REGISTRIES, PluginRegistry
from modelkiln.targets.tensorrt import flavour
from modelkiln.targets.tensorrt.logger import logger_for

_FIRST_DYNAMIC = 3  # PluginVersion::kV2_DYNAMICEXT
_WITHOUT_PYTHON_BIT = 0x3F


def _registry(found: flavour.Flavour) -> Any:
    logger_for(found)  # which registers TensorRT's own plugins
    return found.api.get_plugin_registry()


def _registered() -> list[Plugin]:
    if (found := flavour.imported()) is None:
        return []
    return [
        Plugin(
            name=creator.name,
            version=creator.plugin_version,
            namespace=creator.plugin_namespace or "",
            interface="V2" if isinstance(creator, found.api.IPluginCreator) else "V3",
        )
        for creator in getattr(_registry(found), "all_creators", ())  # too old a TensorRT lacks it
    ]


def _add_library(path: Path) -> None:
    if (found := flavour.imported()) is None:
        raise OSError("it holds plugins, and no TensorRT is installed")
    registry, errors = _registry(found), logger_for(found).errors
    errors.clear()
    if registry.load_library(str(path)) is None:
        raise OSError(f"{found.title} refuses it: {' '.join(errors) or 'it gave no reason'}")


REGISTRIES.append(PluginRegistry(_registered, _add_library))


def has_static_shapes(plugin: Plugin, attributes: Mapping[str, Any]) -> bool:
    """Only an instance of a V2 plugin tells which kind it is. False if none can be made."""
    found = flavour.imported()
    assert found is not None
    api = found.api
    creator = _registry(found).get_creator(plugin.name, plugin.version, plugin.namespace)
    kinds = {"i": (np.int32, "INT32"), "f": (np.float32, "FLOAT32"), "U": (np.bytes_, "CHAR")}
    fields, arrays = [], []  # a field does not own its data
    for name in (field.name for field in creator.field_names or () if field.name in attributes):
        value = attributes[name]
        array = np.atleast_1d(value.numpy() if hasattr(value, "numpy") else value)
        if array.dtype.kind not in kinds:
            return False
        dtype, kind = kinds[array.dtype.kind]
        arrays.append(value.encode() + b"\0" if isinstance(value, str) else array.astype(dtype))
        fields.append(api.PluginField(name, arrays[-1], getattr(api.PluginFieldType, kind)))
    made = creator.create_plugin(plugin.name, api.PluginFieldCollection(fields))
    return made is not None and (made.tensorrt_version >> 24) & _WITHOUT_PYTHON_BIT < _FIRST_DYNAMIC
