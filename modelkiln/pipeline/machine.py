"""Describes the machine from inside a child, since asking for the GPU starts CUDA."""

from __future__ import annotations

import platform
from pathlib import Path
from typing import Any

from modelkiln.contracts.codes import Code
from modelkiln.contracts.complaint import GraphRejected
from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.machine import Fault, Machine
from modelkiln.contracts.refusal import Refusal, as_refusal
from modelkiln.extensions import libraries
from modelkiln.runners.gpu import driver_version, find_gpu, why_no_gpu
from modelkiln.targets import TARGETS, smallest_build
from modelkiln.targets.base import Target

# Another job may have filled the GPU just now, and a failure of one graph need not be every one's.
_MAY_PASS = (Code.GPU_OUT_OF_MEMORY, Code.BUILD_FAILED, Code.UNCLASSIFIED)


def describe_machine(folder: Path) -> Machine:
    gpu = find_gpu()
    absent = None if gpu else why_no_gpu()
    installed: dict[str, Any] = {}
    faults, not_runnable = {}, {}
    for name, kind in TARGETS.items():
        installed |= kind.installation()
        try:
            if reason := _probed(kind, folder).why_not_runnable():
                not_runnable[name] = reason
        except Exception as error:
            refusal = as_refusal(error)
            faults[name] = Fault(code=refusal.code, cause=refusal.cause, hints=[*refusal.hints])
    offered = [name for name in TARGETS if name not in faults or faults[name].code in _MAY_PASS]
    return Machine(
        gpu=gpu.name if gpu else None,
        compute_capability=f"{gpu.major}.{gpu.minor}" if gpu else None,
        driver=driver_version(),
        no_gpu_because=absent
        and Fault(code=absent.code, cause=absent.cause, hints=[*absent.hints]),
        has_broken_driver=absent is not None and not absent.is_absence,
        architecture=platform.machine(),
        targets=["onnx", *offered],
        target_faults=faults,
        not_runnable_because=not_runnable,
        libraries=libraries.installed(),
        plugins=libraries.available_plugins(),
        confined=False,  # that is for the caller to say
        **installed,
    )


def _probed(kind: type[Target], folder: Path) -> Target:
    """Makes the target's builder. One that needs the GPU must also build."""
    target = kind()
    if examiner := kind.examiner(ShapeRange([])):
        try:
            smallest_build.make(examiner, folder, only_parse=not target.uses_gpu)
        except GraphRejected as rejected:
            raise Refusal(
                Code.BUILD_FAILED,
                f"{target.title} does not build one convolution: {rejected.complaints[0].reason}",
                "Check that its release supports this GPU and driver, and install it again.",
            ) from None
    return target
