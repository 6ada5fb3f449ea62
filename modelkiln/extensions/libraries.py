"""Loads the installed libraries. Only ever in a child, since a library may abort.

A shared library may hold TensorRT plugins that register themselves or that `getCreators` exports,
and torch operators from `TORCH_LIBRARY`. A Python module may give `IPluginV3` creators to
`register_creator`, and define torch operators with `torch.library`.

A library loads inside the confined job. It can read itself, the shared libraries beside it, and
what Python and the system have installed. It cannot use the network or run a compiler.
"""

from __future__ import annotations

import ctypes
import importlib.util
import sys
import traceback
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import MappingProxyType

import torch

from modelkiln.contracts.codes import Code
from modelkiln.contracts.plugins import Library, Plugin
from modelkiln.contracts.refusal import Refusal, gist


@dataclass(frozen=True)
class PluginRegistry:
    """Where a target keeps the plugins that it can use."""

    plugins: Callable[[], list[Plugin]]
    add_library: Callable[[Path], None]
    """Takes a library that exports its plugins' creators. Raises OSError."""


REGISTRIES: list[PluginRegistry] = []
"""A target that takes plugins adds its registry here, as its package is imported."""
INSTALLED: ContextVar[Mapping[Path, Library]] = ContextVar(
    "installed", default=MappingProxyType({})
)
"""As the survey found them, in the order in which they load."""
HOW_TO_INSTALL = (
    "A job cannot bring native code. Whoever runs the worker must list the library in "
    "MODELKILN_PLUGINS. `modelkiln convert` reads that too; in Python, use Converter(plugins=...)."
)
_MEND = "Whoever runs the worker must fix the library. `modelkiln doctor` tries each library."


def installed() -> list[Library]:
    return list(INSTALLED.get().values())


def installed_plugins() -> list[Plugin]:
    return [plugin for library in installed() for plugin in library.plugins]


def available_plugins() -> list[Plugin]:
    """Lists the targets' own plugins and the installed ones, each with its library."""
    load_all()
    own = {(p.name, p.version, p.namespace): p for p in installed_plugins()}
    return [own.get((p.name, p.version, p.namespace), p) for p in _registered()]


def load_all() -> None:
    """Loads the libraries that passed the survey."""
    for path, library in INSTALLED.get().items():
        if library.error is None:
            try:
                _load(path)
            except Exception as error:
                cause = f"The library {library.name} does not load: {_reason(error, path)}"
                raise Refusal(Code.LIBRARY_FAILED, cause, _MEND, detail=error) from error


def survey(path: Path) -> Library:
    """Loads one more library after the installed ones, and lists what it registers."""
    load_all()
    operators, plugins = _operators(), _registered()
    try:
        loaded = _load(path)
    except Exception as error:
        traceback.print_exc()
        return Library(name=path.name, error=_reason(error, path))
    form = (
        "python" if path.suffix == ".py" else "dynamic" if _exports_creators(loaded) else "static"
    )
    return Library(
        name=path.name,
        operators=sorted(_operators() - operators),
        plugins=[
            plugin.model_copy(update={"library": path.name, "loaded_as": form})
            for plugin in _registered()
            if plugin not in plugins
        ],
    )


def unless_a_library_failed(missing: Refusal) -> Refusal:
    """What a broken library holds is unknown, so it may be what the model lacks."""
    if not (broken := [library for library in installed() if library.error]):
        return missing
    faults = "; ".join(f"{library.name} does not load: {library.error}" for library in broken)
    return Refusal(
        Code.LIBRARY_FAILED,
        f"{missing.cause} It may be in a library that failed: {faults}.",
        _MEND,
        *missing.hints,
        op=missing.op,
        location=missing.location,
        detail=missing.detail,
    )


@cache
def _load(path: Path) -> object:
    """Returns what must stay alive: TensorRT's registry does not own a creator of Python's."""
    if path.suffix != ".py":
        native = ctypes.CDLL(str(path))  # which is all that one that registers itself needs
        if _exports_creators(native):
            for registry in REGISTRIES:
                registry.add_library(path)
        return native
    name = f"modelkiln_library_{_load.cache_info().currsize}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _exports_creators(native: object) -> bool:
    return hasattr(native, "getCreators") or hasattr(native, "getPluginCreators")


def _registered() -> list[Plugin]:
    return [plugin for registry in REGISTRIES for plugin in registry.plugins()]


def _operators() -> set[str]:
    return {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}


def _reason(error: Exception, path: Path) -> str:
    """Users read it, so it leaves out where the worker keeps the file."""
    text = gist(error).replace(f"{path}: ", "").replace(f"{path.parent}/", "")
    return text if isinstance(error, OSError) else f"{type(error).__name__}: {text}"
