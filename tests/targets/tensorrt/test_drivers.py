"""Each fault of the driver gets its own cause and cure, with classic TensorRT's real bindings."""

import json
import os
import subprocess
import sys

import pytest

from app.operations.doctor.machine import judge
from app.settings import Settings
from modelkiln import Spec
from modelkiln.contracts import identity
from modelkiln.contracts.refusal import Refusal
from modelkiln.contracts.report import Artifact
from modelkiln.contracts.requests import ValidateRequest
from modelkiln.pipeline import revalidation
from modelkiln.pipeline.machine import describe_machine
from modelkiln.runners import driver
from modelkiln.runners.gpu import Gpu, find_gpu
from modelkiln.targets.tensorrt import cuda_runtime, flavour
from modelkiln.targets.tensorrt.logger import logger_for
from tests import making
from tests.running import MODELKILN
from tests.targets.tensorrt import classic
from tests.targets.tensorrt.classic import RELEASES, Driver

R550, R520 = Driver(cuda=12040), Driver(cuda=11080)
MISMATCHED, BUSY = Driver(fails={"cuInit": 803}), Driver(fails={"cuDevicePrimaryCtxRetain": 46})
RELU = "g (float[2,4] x) => (float[2,4] y) { y = Relu(x) }"
# The driver, the code, a part of the cause, and a part of the first hint.
FAULTS = [
    (R520, "driver-too-old", "driver is for CUDA 11.8", "Upgrade NVIDIA's driver to r5"),
    (MISMATCHED, "driver-mismatch", "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH (803)", "Reboot"),
    (BUSY, "gpu-unavailable", "held by another process", "--compute-mode=DEFAULT"),
]


def make_a_builder():
    """Gives the builder's type, or the failure."""
    found = flavour.imported()
    try:
        return type(found.builder(logger_for(found))).__name__
    except Refusal as refusal:
        return refusal.at("build")


def choose():
    try:
        return flavour.choose(find_gpu()).version
    except Refusal as refusal:
        return refusal.at("build")


def everywhere(folder):
    """Gives a job's report, that of `validate` on the job, and the machine's description."""
    making.onnx_file(RELU, folder / "model.pt")
    report = classic.convert(folder, Spec())
    (job := folder / "job").mkdir()
    making.onnx_file(RELU, job / "model.pt")
    onnx_only = classic.convert(job, Spec(target="onnx"))
    hashed = {"artifacts": [Artifact.of(job / "model.onnx")]}
    (job / "report.json").write_text(onnx_only.model_copy(update=hashed).model_dump_json())
    (work := folder / "work").mkdir()
    again = revalidation.validate(ValidateRequest(folder=work, downloaded=job), lambda _: None)
    return report, again, describe_machine(work)


def findings_of(machine):
    return {finding.check: finding for finding in judge(machine, Settings())}


def test_the_gpu_is_read_from_the_driver():
    assert classic.run(None, find_gpu, driver=Driver(sm=120)) == Gpu("Stand-in", 12, 0)


@pytest.mark.parametrize("release", RELEASES)
def test_a_builder_is_made_or_its_fault_is_named(release):
    assert classic.run(release, make_a_builder) == "Builder"
    for faulty, code, cause, cure in FAULTS:
        failure = classic.run(release, make_a_builder, driver=faulty)
        assert (failure.code, cause in failure.cause, cure in failure.hints[0]) == (
            code,
            True,
            True,
        )
        assert "CUDA initialization failure" in failure.detail


@pytest.mark.parametrize(
    ("release", "fault"),
    [
        *((release, fault) for release in RELEASES for fault in FAULTS[:2]),
        ("10.16", FAULTS[2]),
        ("11.4", (R550, "driver-too-old", "built for CUDA 13", 'install ".[tensorrt-cu12]"')),
    ],
    ids=lambda value: value if isinstance(value, str) else value[1],
)
def test_a_job_validate_and_the_doctor_give_the_same_cause_and_cure(release, fault, tmp_path):
    faulty, code, cause, cure = fault
    report, again, machine = classic.run(release, everywhere, tmp_path, driver=faulty)
    assert (report.failure.code, report.failure.stage) == (code, "build")
    assert [artifact.name for artifact in report.artifacts] == ["model.onnx"]
    assert (report.repairs, again.engine, "tensorrt" in machine.targets) == ([], None, False)
    finding = findings_of(machine)["tensorrt"]
    assert finding.status == "fault"
    for said in (
        f"{report.failure.cause} {report.failure.hints[0]}",
        again.stage("validate").reason or f"{again.failure.cause} {again.failure.hints[0]}",
        f"{finding.detail} {finding.fix}",
        *machine.faults()[:1],
    ):
        assert (cause in said, cure in said, "no NVIDIA GPU" in said) == (True, True, False), said
    assert (findings_of(machine)["gpu"].status == "fault") == (faulty is MISMATCHED)


def test_a_worker_that_starts_on_a_full_gpu_still_offers_tensorrt(tmp_path):
    full = Driver(fails={"cuDevicePrimaryCtxRetain": 2})
    machine = classic.run("10.3", describe_machine, tmp_path, driver=full)
    assert ("tensorrt" in machine.targets, findings_of(machine)["tensorrt"].status) == (
        True,
        "warning",
    )


@pytest.mark.parametrize(
    ("faulty", "cure"), [(R550, 'pip install ".[rtx-cu12]"'), (MISMATCHED, "Reboot")]
)
def test_rtx_builds_on_a_faulty_driver_and_says_why_the_engine_is_not_run(faulty, cure, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    report, again, machine = classic.run(None, everywhere, tmp_path, driver=faulty)
    assert (report.status, report.engine.executed) == ("succeeded", False)
    assert cure in report.warnings[0].summary
    assert cure in again.stage("validate").reason
    assert cure in "".join(machine.faults())
    assert {findings_of(machine)[check].status for check in ("gpu", "tensorrt")} != {"ok"}


def test_a_volta_gpu_needs_a_release_before_10_5():
    assert classic.run("10.3", choose, driver=Driver(sm=70)) == "10.3.0"
    failure = classic.run("10.16", choose, driver=Driver(sm=70))
    assert (failure.code, "TensorRT 10.4" in failure.hints[0]) == ("gpu-unavailable", True)


def choose_without_runtimes_but(folder):
    sys.path[:] = [root for root in sys.path if "site-packages" not in root] + [str(folder)]
    cuda_runtime._TOOLKIT, os.environ["LD_LIBRARY_PATH"] = folder, ""
    return choose()


def test_torchs_cuda_runtime_alone_does_not_serve_an_old_driver(tmp_path):
    (tmp_path / "libcudart.so.13").touch()
    failure = classic.run("10.3", choose_without_runtimes_but, tmp_path, driver=R550)
    assert (failure.code, failure.hints[0]) == (
        "driver-too-old",
        "Run: pip install nvidia-cuda-runtime-cu12",
    )


@pytest.mark.parametrize(
    ("cuda", "is_jetson", "wanted"),
    [((12, 4), False, "cuda_runtime"), ((13, 0), False, "cu13"), ((13, 0), True, "jetpack")],
)
def test_polygraphy_finds_the_runtime_that_suits_the_driver(
    cuda, is_jetson, wanted, tmp_path, monkeypatch, tensorrt
):
    from polygraphy import util
    from polygraphy.cuda.cuda import _find_cuda_lib_dirs

    for folder, major in (("nvidia/cu13", 13), ("nvidia/cuda_runtime", 12), ("jetpack", 13)):
        (tmp_path / folder / "lib").mkdir(parents=True)
        (tmp_path / folder / f"lib/libcudart.so.{major}").touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "nvidia/cu13/lib"))
    monkeypatch.setattr(cuda_runtime, "_TOOLKIT", tmp_path / "jetpack/lib")
    monkeypatch.setattr(driver, "cuda_version", lambda: cuda)
    monkeypatch.setattr(driver, "is_jetson", lambda: is_jetson)
    cuda_runtime.expose()
    assert f"/{wanted}/lib/" in util.find_in_dirs("libcudart.so*", _find_cuda_lib_dirs())[0]


def test_the_identity_follows_tensorrt_under_any_name_or_none(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "tensorrt").mkdir()
    seen = set()
    for file, text in [
        ("tensorrt/__init__.py", '__version__ = "10.3.0"'),
        ("tensorrt/__init__.py", '__version__ = "10.13.3"'),
        ("tensorrt_cu12_libs-11.4.0.106.dist-info", ""),
    ]:
        (tmp_path / file).write_text(text)
        seen.add(identity.of_installation.__wrapped__())
    assert len(seen) == 3


@pytest.mark.long
def test_the_doctor_names_a_mismatch_through_a_confined_job_and_the_self_test(tmp_path):
    command = [MODELKILN, "doctor", "--json", "--data-dir", tmp_path]
    done = subprocess.run(command, env=MISMATCHED.environment("11.4"), capture_output=True)
    faults = [found for found in json.loads(done.stdout)["findings"] if "Reboot" in str(found)]
    assert [found["check"] for found in faults] == ["gpu", "tensorrt", "self-test"]
    assert done.returncode == 1
