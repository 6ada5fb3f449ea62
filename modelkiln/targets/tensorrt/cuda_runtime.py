"""Chooses the CUDA runtime library with which Polygraphy moves an engine's inputs and outputs.

torch brings CUDA 13's, which does not start on a driver for CUDA 12.
"""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

from modelkiln.runners import driver

_TOOLKIT = Path("/usr/local/cuda/lib64")


def expose() -> None:
    """Puts the newest that the driver runs first on LD_LIBRARY_PATH, where Polygraphy looks."""
    if folder := folder_for_the_driver():
        others = [name for name in _library_path() if name != str(folder)]
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join([str(folder), *others])


def folder_for_the_driver() -> Path | None:
    found, cuda = _installed(), driver.cuda_version()
    fitting = [folder for folder, major in found.items() if cuda is None or major <= cuda[0]]
    if driver.is_jetson() and _TOOLKIT in fitting:  # the wheels' are built for servers
        return _TOOLKIT
    return max(fitting, key=found.__getitem__, default=None)


def are_all_too_new() -> bool:
    return bool(_installed()) and folder_for_the_driver() is None


def _installed() -> dict[Path, int]:
    """Maps each folder that has a runtime to its major version."""
    wheels = [lib for root in sys.path for lib in sorted(Path(root).glob("nvidia/cu*/lib"))]
    found: dict[Path, int] = {}
    for folder in (*map(Path, _library_path()), *wheels, _TOOLKIT):
        for file in folder.glob("libcudart.so.*"):
            if version := re.match(r"libcudart\.so\.(\d+)", file.name):
                # Polygraphy takes any in the folder, so the newest must do.
                found[folder] = max(found.get(folder, 0), int(version[1]))
    return found


def _library_path() -> list[str]:
    return [name for name in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if name]
