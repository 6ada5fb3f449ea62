"""The GPU's self-test, saved as one file and run with no modelkiln, over the stand-in driver."""

import json
import shlex
import shutil
import subprocess
import venv
from dataclasses import replace

import pytest

from app.cli import main
from app.operations.doctor import self_test
from modelkiln.runners import driver, kernel
from tests.running import MODELKILN
from tests.targets.tensorrt.classic import ABORTS, HEALTHY, IS_WRONG, Driver

WORK = ["start", "memory", "kernel", "lock"]


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    venv.create(folder / "bare", symlinks=True)
    assert main(["self-test", "--save", str(folder / "self-test.pyz")]) == 0
    python = folder / "bare/bin/python"
    assert subprocess.run([python, "-Ic", "import modelkiln"], capture_output=True).returncode
    return [str(python), "-I", str(folder / "self-test.pyz")]


def outcome(command, driver):
    done = subprocess.run([*command, "--json"], env=driver.environment(), capture_output=True)
    assert not done.stderr
    return done.returncode, json.loads(done.stdout)["steps"]


def patched(command, statement):
    """The saved test, with a fault planted in its own process."""
    code = f"""import fcntl, re, sys
sys.path.insert(0, {command[-1]!r})
from modelkiln.runners import self_test
from modelkiln.sandbox import confinement, gate, landlock, reach
{statement}
sys.exit(self_test.main())"""
    return [*command[:-1], "-c", code]


def with_devices(command):
    """Gives it a /dev of its own, in which plain files stand for the GPU's."""
    script = f"""mount -t tmpfs none /dev && cd /dev && touch null nvidiactl nvidia0 nvidia-uvm &&
        exec {shlex.join(command)} "$@" """
    return [shutil.which("unshare"), "--map-root-user", "--mount", "/bin/sh", "-c", script, "sh"]


def test_every_step_passes_unconfined_confined_and_in_a_fork(command):
    status, steps = outcome(with_devices(command), Driver(devices=True))
    assert [(step["place"], step["name"], step["status"]) for step in steps] == [
        *(("unconfined", name, "ok") for name in WORK),
        *(("job", name, "ok") for name in ("confine", *WORK)),
        *(("fork", name, "ok") for name in ("confine", "fork", *WORK)),
    ]
    assert status == 0


@pytest.mark.parametrize(
    ("facts", "name", "detail", "fix"),
    [
        ({"fails": {"cuInit": 803}}, "start", "MISMATCH (803)", "Reboot"),
        ({"fails": {"cuInit": 304}}, "start", "(304)", "container's profile"),
        ({"fails": {"cuDevicePrimaryCtxRetain": 46}}, "start", "another process", "compute-mode"),
        ({"free_bytes": 1000}, "memory", "cuMemAlloc_v2", "what holds the memory"),
        ({"fails": {"cuMemcpyDtoH_v2": IS_WRONG}}, "memory", "came back changed", "faulty"),
        ({"fails": {"cuModuleLoadData": 221}}, "kernel", "compiler", "ptxjitcompiler"),
        ({"fails": {"cuLaunchKernel": IS_WRONG}}, "kernel", "8,192 of 8,192", "faulty"),
        ({"fails": {"cuCtxSynchronize": ABORTS}}, "kernel", "died", "dmesg"),
    ],
)
def test_a_fault_of_the_machine_is_named_with_its_cure(command, facts, name, detail, fix):
    status, (*_, last) = outcome(command, Driver(**facts))
    assert (status, last["place"], last["name"], last["status"]) == (1, "unconfined", name, "fault")
    assert (detail in last["detail"], fix in last["fix"]) == (True, True), last


@pytest.mark.parametrize(
    ("statement", "place", "name", "says"),
    [
        ("reach._DEVICES = ('/dev/null',)", "job", "start", "works without confinement"),
        ("gate._LENT = re.compile(b'none')", "fork", "start", "diagnosis cannot use the GPU"),
        ("landlock.restrict = lambda *_: None", "job", "confine", "can still be written"),
        ("fcntl.flock = lambda *_: None", "unconfined", "lock", "local file system"),
    ],
)
def test_a_fault_of_the_confinement_or_the_lock_is_told_apart(
    command, statement, place, name, says
):
    status, (*_, last) = outcome(with_devices(patched(command, statement)), Driver(devices=True))
    assert (status, last["place"], last["name"]) == (1, place, name)
    assert says in last["detail"] + last["fix"]


def test_a_driver_that_hangs_is_given_up(command):
    status, [step] = outcome(patched(command, "self_test.SECONDS = 0.1"), Driver(start_ms=60_000))
    assert (status, step["detail"]) == (1, "It did not end within 0.1 s.")


def test_a_kernel_that_cannot_confine_does_not_pass(command):
    status, steps = outcome(patched(command, "confinement.obstacle = lambda: 'None.'"), HEALTHY)
    assert (status, [step["status"] for step in steps[len(WORK) :]]) == (3, ["skipped"] * 2)


def test_saving_replaces_no_file(tmp_path):
    (file := tmp_path / "mine").write_text("mine")
    assert (main(["self-test", "--save", str(file)]), file.read_text()) == (2, "mine")


def test_the_doctor_runs_it(tmp_path, monkeypatch):
    (needed := tmp_path / "needed").touch()
    for facts, status in ((HEALTHY, "ok"), (replace(HEALTHY, needs=str(needed)), "fault")):
        for name, value in facts.environment().items():
            monkeypatch.setenv(name, value)
        finding = self_test.examine(tmp_path)
        assert (finding.status, list(tmp_path.iterdir())) == (status, [needed]), finding
    assert "`start` fails (job)" in finding.detail


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["sm_75", "sm_87", "sm_90"])
def test_nvidias_assembler_takes_the_kernel(architecture, tmp_path):
    if not (ptxas := shutil.which("ptxas")):
        pytest.skip("There is no CUDA toolkit.")
    (source := tmp_path / "kernel.ptx").write_text(kernel.PTX)
    subprocess.run([ptxas, "-Werror", f"-arch={architecture}", source], cwd=tmp_path, check=True)


@pytest.mark.gpu
def test_it_passes_on_the_gpu():
    if not driver.is_installed():
        pytest.skip("This machine has no NVIDIA driver.")
    done = subprocess.run([MODELKILN, "self-test"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
