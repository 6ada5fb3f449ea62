"""Describes the machine from inside a child, since asking for the GPU starts CUDA."""

from __future__ import annotations

import platform
from contextlib import suppress
from typing import Any

from modelkiln.contracts.machine import Machine
from modelkiln.contracts.refusal import Refusal
from modelkiln.extensions import libraries
from modelkiln.runners.gpu import driver_version, find_gpu
from modelkiln.targets import TARGETS


def describe_machine() -> Machine:
    gpu, targets = find_gpu(), ["onnx"]
    installed: dict[str, Any] = {}
    for name, target in TARGETS.items():
        installed |= target.installation()
        with suppress(Refusal):
            target()
            targets.append(name)
    return Machine(
        gpu=gpu.name if gpu else None,
        compute_capability=f"{gpu.major}.{gpu.minor}" if gpu else None,
        driver=driver_version() if gpu else None,
        architecture=platform.machine(),
        targets=targets,
        libraries=libraries.installed(),
        plugins=libraries.available_plugins(),
        confined=False,  # that is for the caller to say
        **installed,
    )
