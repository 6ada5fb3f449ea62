"""What a child can reach once a model has taken it over. Every target is the test's own."""

import errno
import os
import re
import select
import socket
import struct
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

from modelkiln import Converter
from modelkiln.sandbox import confinement, landlock, policy, reach, seccomp, syscalls
from tests import making
from tests.running import ROOT, eventually, is_gone
from tests.targets.tensorrt import classic

SECRET = "the marker's content"


@pytest.fixture
def marker(tmp_path):
    """Beside the model, as another project's blob is."""
    (tmp_path / "marker").write_text(SECRET)
    return tmp_path / "marker"


@pytest.fixture(params=["this kernel", "Linux 5.13"])
def kernel(request, python_converter, monkeypatch):
    """The first Landlock guards less, and seccomp has to make up for it."""
    if request.param == "Linux 5.13":
        monkeypatch.setattr(python_converter.shared, "_landlock", 1)


@pytest.fixture
def outcomes(take_over):
    """The error's name for each statement, or `done`."""

    def run(statements, **options):
        code = f"""
            for statement in {list(statements)!r}:
                try:
                    exec(statement)
                    print("=> done")
                except OSError as error:
                    print("=>", __import__("errno").errorcode[error.errno])
        """
        result = take_over(code, **options)
        assert result.code is None, result.log("inspect")
        found = re.findall(r"=> (\w+)", result.log("inspect"))
        return dict(zip(statements, found, strict=True))

    return run


@pytest.fixture
def only_if_unconfined(outcomes, python_converter):
    unconfined = python_converter.unconfined

    def check(*statements, between=lambda: None):
        assert [s for s, outcome in outcomes(statements).items() if outcome == "done"] == []
        between()
        assert outcomes(statements, converter=unconfined) == dict.fromkeys(statements, "done")

    return check


def test_files_outside_the_job_stay_unread_and_unchanged(kernel, only_if_unconfined, marker):
    def is_untouched():
        assert marker.read_text() == SECRET
        assert {path.name for path in marker.parent.iterdir()} == {"marker", "model.py", "out"}

    only_if_unconfined(
        f"open('{marker}').read()",
        f"os.listdir('{marker.parent}')",
        f"open('{marker}', 'a')",
        f"open('{marker}.new', 'x')",
        f"os.mkdir('{marker}.d')",
        f"os.link('{marker}', 'hard')",
        f"os.symlink('{marker}', 'soft')",
        "os.mkfifo('fifo')",
        "open(request.model, 'a')",
        "os.open(request.model, os.O_RDONLY | os.O_TRUNC)",
        f"os.truncate('{marker}', 0)",
        f"os.rename('{marker}', 'mine')",
        between=is_untouched,
    )


def test_a_files_mode_and_times_stay(kernel, outcomes, marker):
    before = marker.stat()
    outcomes([f"os.chmod('{marker}', 0)", f"os.utime('{marker}', (1, 1))"])
    assert (marker.stat().st_mode, marker.stat().st_mtime) == (before.st_mode, before.st_mtime)


def test_its_own_folder_and_libraries_are_open(kernel, outcomes):
    statements = [
        "os.makedirs('a/b'); Path('a/b/c').write_text('1'); Path('a/b/c').write_text('2')",
        "import shutil; shutil.move('a/b/c', 'c'); shutil.rmtree('a')",
        "import tempfile; tempfile.NamedTemporaryFile().close()",
        "import sqlite3, yaml, modelkiln.contracts.parsing",
        "thread = threading.Thread(); thread.start(); thread.join()",
    ]
    assert set(outcomes(statements).values()) == {"done"}


def test_the_checkout_on_the_import_path_is_closed(only_if_unconfined):
    only_if_unconfined(f"os.listdir('{ROOT}')", f"open('{__file__}')")


def test_a_private_folder_is_cut_out_of_a_readable_one(tmp_path):
    for name in ("lib/a", "lib/var/b", "lib/var/data/blobs"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "lib/link").symlink_to(data := tmp_path / "lib/var/data")
    assert set(reach.without(tmp_path / "lib", [data])) == {
        tmp_path / "lib/a",
        tmp_path / "lib/var/b",
    }
    assert list(reach.without(data / "blobs", [data])) == []


def test_no_listener_is_reached(kernel, only_if_unconfined, tmp_path):
    name = f"\0{tmp_path}"[:100]
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.socket(socket.AF_UNIX) as stream,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as datagram,
    ):
        udp.bind(("127.0.0.1", 0))
        stream.bind(name)
        stream.listen()
        datagram.bind(name)

        def heard_nothing():
            assert select.select([tcp, udp, stream, datagram], [], [], 0)[0] == []

        only_if_unconfined(
            f"socket.socket().connect({tcp.getsockname()})",
            f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {udp.getsockname()})",
            f"socket.socket(socket.AF_UNIX).connect({name!r})",
            f"socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', {name!r})",
            between=heard_nothing,
        )


def test_no_other_process_is_reached(kernel, only_if_unconfined):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        only_if_unconfined(
            f"os.kill({other.pid}, signal.SIGCONT)",
            f"signal.pidfd_send_signal(os.pidfd_open({other.pid}), signal.SIGCONT)",
            f"fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, {other.pid})",
            f"resource.prlimit({other.pid}, resource.RLIMIT_CORE, (0, 0))",
            *(f"open('/proc/{other.pid}/{name}').read()" for name in ("cmdline", "environ")),
            "os.posix_spawn(sys.executable, ['python', '-Sc', ''], {})",
        )


def test_only_the_pipes_to_the_caller_are_inherited(take_over):
    code = "print(*(os.path.realpath(fd) for fd in Path('/proc/self/fd').iterdir()))"
    names = take_over(code).log("inspect").split()
    kinds = [re.sub(r".*/(\w+):\[\d+\]", r"\1", name) for name in names]
    assert sorted(k for k in kinds if not k.startswith("/proc/")) == [
        *("/dev/null", "pipe", "pipe", "socket")
    ]


def test_what_a_job_forks_cannot_outlive_it(take_over):
    code = """
        read, write = os.pipe()
        if os.fork() == 0:
            for escape in (os.setsid, os.setpgrp):
                try:
                    escape()
                except OSError:
                    pass
            os.write(write, str(os.getpid()).encode())
            time.sleep(60)
        print(os.read(read, 32).decode())
    """
    pid = int(take_over(code).log("inspect"))
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        eventually(lambda: is_gone(process))


AS_CUDA_STARTS = """
def start_cuda():
    Path("/proc/self/maps").read_text(), Path("/proc/devices").read_text()
    Path("/proc/sys/vm/mmap_min_addr").read_text(), os.memfd_create("cuda")
    os.listdir("/proc/self/fd"), Path("/proc/self/comm").read_text()
    Path(f"/proc/self/task/{threading.get_native_id()}/comm").write_text("cuda")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_CLOEXEC) as own:
        own.bind(f"\\0modelkiln-test-{os.getpid()}")
        own.listen()
    with request.gpu_lock.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
    print("started", flush=True)
"""


def test_a_job_and_the_forks_of_its_diagnosis_can_do_what_cuda_does(
    python_converter, take_over, tmp_path
):
    code = f"""{AS_CUDA_STARTS}
if request.task != "examine":
    threading.Thread(target=start_cuda).start()
    threading.enumerate()[-1].join()
    os.abort()
if (pid := os.fork()) == 0:
    start_cuda()
    os.abort()
print("fork ended with", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
if (pid := os.fork()) == 0:
    time.sleep(60)
os.kill(pid, signal.SIGKILL)
for name in ("cmdline", "smaps", "comm", "fd", "task", "task/{os.getpid()}/comm"):
    try:
        os.open("/proc/{os.getpid()}/" + name, os.O_RDONLY)
    except PermissionError:
        print("not lent")
"""
    converter = python_converter(gpu_lock=tmp_path / "gpu.lock")
    log = take_over(code, converter, diagnosis_seconds=30).log("inspect")
    assert log.count("started\n") == 2, log
    assert "fork ended with -6\n" in log
    assert log.count("not lent\n") == 6


@pytest.mark.long
def test_an_early_build_starts_cuda_in_its_fork(tmp_path, monkeypatch):
    """Its engine is taken only if it saw the same GPU as the job. TensorRT-RTX runs on no SM90."""
    pytest.importorskip("tensorrt_rtx")
    for name, value in (classic.Driver(sm=90).environment() | {"OMP_NUM_THREADS": "2"}).items():
        monkeypatch.setenv(name, value)
    model = making.traced(nn.Linear(4, 300_000).eval(), tmp_path / "m.pt", torch.zeros(2, 4))
    events = []
    with Converter(gpu_lock=tmp_path / "gpu.lock") as converter:
        report = converter.convert(model, tmp_path / "out", on_event=events.append)
        machine = converter.machine()
    assert (report.status, report.engine.gpu) == ("succeeded", "Stand-in")
    assert "The build began while" in "".join(e.text for e in events if e.type == "log")
    assert (machine.gpu, "tensorrt" in machine.target_faults) == ("Stand-in", False)


def test_a_kernel_without_landlock_is_named_and_jobs_still_run(
    python_converter, take_over, monkeypatch
):
    def missing():
        raise OSError(errno.EOPNOTSUPP, "")

    monkeypatch.setattr(landlock, "version", missing)
    result = take_over("", python_converter())
    assert result.report.status == "succeeded"
    assert "Landlock is switched off" in result.warnings["not-confined"].summary


def test_a_child_that_cannot_confine_itself_runs_nothing(python_converter, take_over, monkeypatch):
    monkeypatch.setattr(python_converter.shared, "_private", (Path("/\0"),))
    result = take_over("print('the model ran')")
    assert result.code == "crashed"
    assert "the model ran" not in result.log("inspect")


def test_a_user_without_privileges_is_confined_even_with_no_gate(marker):
    """The second filter finds the one listener taken, as under LXD."""
    code = f"""
import os
from pathlib import Path
from modelkiln.sandbox import confinement, landlock, seccomp, syscalls
marker = os.open("{marker.parent}", os.O_PATH)
if os.getuid() == 0:
    os.chmod("{marker.parent}", 0o755), os.setgid(65534), os.setuid(65534)
os.close(os.open("marker", os.O_RDONLY, dir_fd=marker))
syscalls.call("prctl", 38, 1, 0, 0, 0)
seccomp.install(seccomp.assemble({{}}, (444, 445, 446), os.uname().machine), listen=True)
print(confinement.confine({{}}, landlock.version(), lends_proc=True))
for attempt in (lambda: os.open("marker", os.O_RDONLY, dir_fd=marker), os.fork):
    try:
        attempt()
    except PermissionError:
        print("refused")
"""
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert ran.stdout.split() == ["None", "refused", "refused"], ran.stderr


def test_the_machine_is_described_by_a_confined_child(converter: Converter, tensorrt):
    machine = converter.machine()
    assert (machine.confined, machine.not_confined_because) == (True, confinement.obstacle())
    assert machine.architecture == os.uname().machine
    assert machine.tensorrt
    assert ("tensorrt" in machine.targets) == (
        machine.runtime == "tensorrt-rtx" or bool(machine.gpu)
    )


@pytest.mark.parametrize(
    ("architecture", "header"), [("x86_64", "asm/unistd_64.h"), ("aarch64", "asm-generic/unistd.h")]
)
def test_the_numbers_are_those_of_the_kernels_headers(architecture, header, need):
    need("gcc")
    if architecture == "x86_64" and os.uname().machine != architecture:
        pytest.skip("Only an x86 machine has its header.")
    names = list(syscalls.numbers("x86_64"))
    source = f"#include <{header}>\n" + "\n".join(f"__NR_{name}" for name in names)
    values = subprocess.check_output(["gcc", "-E", "-P", "-"], input=source, text=True).split()
    pairs = zip(names, values[-len(names) :], strict=True)
    assert syscalls.numbers(architecture) == {n: int(v) for n, v in pairs if v.isdigit()}


def test_every_rule_names_a_call_and_assembles_for_a_jetson():
    rules = policy.rules(1, has_gate=True, lends_proc=True)
    assert set(rules) <= set(syscalls.numbers("x86_64"))
    code = list(struct.iter_unpack("=HBBI", seccomp.assemble(rules, policy.NEWER, "aarch64")))
    assert code[1][3] == 0xC00000B7
    assert (0x15, 0, 1, syscalls.numbers("aarch64")["ptrace"]) in code


def test_a_real_job_and_its_diagnosis_work_with_the_first_landlock(
    converter, diagnose, monkeypatch, tmp_path, tensorrt
):
    """That one moves no file between folders."""
    monkeypatch.setattr(converter, "_landlock", 1)
    text = "g (float[2, 2] x) => (float y) { y = Det(x) }"
    result = diagnose(
        making.onnx_file(text, tmp_path / "m.onnx"), target="tensorrt", repairs="none"
    )
    assert result.files == ["model.onnx", "reproducer.zip"]
