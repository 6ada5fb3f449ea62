"""Describes the machine from inside a child, since asking for the GPU starts CUDA."""

from __future__ import annotations

import platform
from contextlib import suppress

from modelkiln.contracts.machine import Machine
from modelkiln.contracts.refusal import Refusal
from modelkiln.extensions import libraries
from modelkiln.runners.gpu import driver_version, find_gpu
from modelkiln.targets import TARGETS
from modelkiln.targets.tensorrt import flavour, plugins


def describe_machine() -> Machine:
    gpu, targets = find_gpu(), ["onnx"]
    for name, target in TARGETS.items():
        with suppress(Refusal):
            target()
            targets.append(name)
    found = next((f for f in flavour.installed() if isinstance(f, flavour.Flavour)), None)
    return Machine(
        gpu=gpu.name if gpu else None,
        compute_capability=f"{gpu.major}.{gpu.minor}" if gpu else None,
        driver=driver_version() if gpu else None,
        runtime=found.runtime if found else None,
        tensorrt=found.version if found else None,
        architecture=platform.machine(),
        targets=targets,
        libraries=libraries.installed(),
        plugins=plugins.available(),
        confined=False,  # that is for the caller to say
    )
