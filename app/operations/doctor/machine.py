"""What a worker could do on this machine."""

from __future__ import annotations

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Literal

from app.operations.doctor import self_test
from app.operations.doctor.findings import Finding
from app.pools.offer import OPERATOR_ONLY
from app.settings import Settings
from modelkiln import Converter, DiskFull
from modelkiln.contracts.codes import Code
from modelkiln.contracts.machine import Machine
from modelkiln.contracts.plugins import Library
from modelkiln.sandbox.launcher import WarmParentError


def examine(settings: Settings) -> Iterator[Finding]:
    if find_spec("torch") is None:
        yield Finding("machine", "skipped", "There is no torch here, so only the API can run.")
        return
    try:
        with Converter(settings.limits, plugins=settings.plugins) as converter:
            machine = converter.machine()
    except DiskFull as error:
        yield Finding("machine", "fault", f"No job can start: {error}.", "Free some space.")
        return
    except WarmParentError as error:
        yield Finding("machine", "fault", str(error), "Install modelkiln again, with its torch.")
        return
    yield from judge(machine, settings)
    if machine.gpu or machine.has_broken_driver:
        yield self_test.examine(settings.data_dir)
    else:
        yield Finding("self-test", "skipped", "It needs a GPU.")


def judge(machine: Machine, settings: Settings) -> list[Finding]:
    found = [_of_gpu(machine), _of_tensorrt(machine), _of_confinement(machine, settings)]
    found += map(_of_library, machine.libraries)
    if settings.plugins and not machine.libraries:
        detail = "The folders in MODELKILN_PLUGINS hold no .so or .py file."
        found.append(Finding("plugins", "warning", detail, "Name the files, or their own folder."))
    return found


def _of_library(library: Library) -> Finding:
    if library.error:
        fix = "Fix it, or take it out of MODELKILN_PLUGINS. Jobs that do not need it still run."
        return Finding("plugins", "fault", f"{library.name} does not load: {library.error}", fix)
    names = [f"the plugin {p.name} (version {p.version}, {p.interface})" for p in library.plugins]
    if names := names + library.operators:
        return Finding("plugins", "ok", f"{library.name} has {', '.join(names)}.")
    detail = f"{library.name} loads, but registers no new plugin or operator."
    fix = "Unless another one needs it, check that it was built for this TensorRT or torch."
    return Finding("plugins", "warning", detail, fix)


def _of_gpu(machine: Machine) -> Finding:
    if fault := machine.no_gpu_because:
        detail = f"{fault.cause} So no engine is run and compared with its model."
        status: Literal["fault", "warning"] = "fault" if machine.has_broken_driver else "warning"
        return Finding("gpu", status, detail, " ".join(fault.hints))
    facts = f"compute capability {machine.compute_capability}, driver {machine.driver}"
    return Finding("gpu", "ok", f"{machine.gpu}, {facts}, on {machine.architecture}.")


def _of_tensorrt(machine: Machine) -> Finding:
    name = f"{machine.runtime} {machine.tensorrt}"
    if fault := machine.target_faults.get("tensorrt"):
        is_mild = machine.runtime is None or fault.code == Code.GPU_OUT_OF_MEMORY
        fix = " ".join(hint for hint in fault.hints if '"target"' not in hint)  # that is for a job
        return Finding("tensorrt", "warning" if is_mild else "fault", fault.cause, fix)
    if (reason := machine.not_runnable_because.get("tensorrt")) and machine.gpu:
        detail = f"{name} builds engines, but they do not run here. {reason}"
        fix = "scripts/install.sh installs the TensorRT that suits this GPU and its driver."
        return Finding("tensorrt", "warning", detail, fix)
    return Finding("tensorrt", "ok", f"{name} builds engines.")


def _of_confinement(machine: Machine, settings: Settings) -> Finding:
    if machine.confined:
        return Finding("confinement", "ok", "Models are confined by Landlock and seccomp.")
    detail = f"Models cannot be confined. {machine.not_confined_because}"
    if (whose := settings.whose_models(machine)) == "nobody":
        fix = "No worker starts until that is fixed, or MODELKILN_ALLOW_UNCONFINED=1 is set."
        return Finding("confinement", "fault", detail, fix)
    only = f" {OPERATOR_ONLY}" if whose == "operator" else ""
    return Finding("confinement", "warning", detail + only, "Submit only models that you trust.")
