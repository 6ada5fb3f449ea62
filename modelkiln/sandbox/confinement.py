"""Takes from the calling process all that a conversion does not need. There is no way back.

It uses Landlock and seccomp, and neither needs privileges. A confined job may do this:

- It reads its model and samples, Python's and the system's libraries, the installed plugins, facts
  about the hardware, and its own part of /proc (`reach`). It can tell whether any other path
  exists, with its size and times, but cannot open or list it.
- It writes plain files in its own folder. It makes no link, FIFO or socket there, and changes no
  file's mode, owner or times (`landlock` and `policy`).
- It uses NVIDIA's devices, including those of a Jetson and of WSL.
- It has no network. It can make the Unix socket that CUDA needs, but cannot connect or accept, so
  MPS is not used.
- It forks, and signals its own processes (`gate`). It cannot run a program, trace a process, or
  outlive the job. Where the host already listens to seccomp it cannot fork, so diagnosis finds
  less.

It inherits two pipes to its caller, and an environment with no secrets.
"""

from __future__ import annotations

import errno
import os
import struct
from collections.abc import Mapping
from pathlib import Path

from modelkiln.sandbox import landlock, policy, seccomp, syscalls

_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITIES_V3, _CAP_DAC_OVERRIDE = 0x20080522, 1 << 1
_NO_LANDLOCK = {
    errno.ENOSYS: "The kernel has no Landlock, which needs Linux 5.13 or later, built with "
    "CONFIG_SECURITY_LANDLOCK.",
    errno.EOPNOTSUPP: "Landlock is switched off. Add it to the kernel's `lsm=` parameter.",
}


def obstacle() -> str | None:
    """Why nothing can be confined here. Any other fault ends the child, and confines no less."""
    if (architecture := os.uname().machine) not in syscalls.ARCHITECTURES:
        return f"There is no system call filter for {architecture}."
    try:
        landlock.version()
    except OSError as error:
        barred = f"Landlock is barred, as by an old container profile ({error.strerror})."
        return _NO_LANDLOCK.get(error.errno or 0, barred)
    try:
        seccomp.check_available()
    except OSError as error:
        return f"The kernel takes no seccomp filter ({error.strerror})."
    return None


def confine(rights: Mapping[Path, int], abi: int, *, lends_proc: bool) -> int | None:
    """Returns the descriptor for a Gate, which the process must not keep."""
    if len(list(Path("/proc/self/task").iterdir())) > 1:
        raise RuntimeError("another thread is running, and would stay unconfined")
    capabilities = _capabilities()
    syscalls.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    landlock.restrict(rights, abi)
    # Root in a container needs this one for mounted files of other owners. Landlock still holds.
    kept = capabilities & _CAP_DAC_OVERRIDE
    header, sets = struct.pack("=Ii", _CAPABILITIES_V3, 0), struct.pack("=2I16x", kept, kept)
    syscalls.call("capset", header, sets)
    try:
        return _filter(has_gate=True, lends_proc=lends_proc)
    except OSError as error:
        if error.errno != errno.EBUSY:  # a process has one listener, and LXD or WSL may hold it
            raise
        return _filter(has_gate=False, lends_proc=False)


def _filter(*, has_gate: bool, lends_proc: bool) -> int | None:
    rules = policy.rules(os.getpid(), has_gate=has_gate, lends_proc=lends_proc)
    code = seccomp.assemble(rules, policy.NEWER, os.uname().machine)
    return seccomp.install(code, listen=has_gate)


def _capabilities() -> int:
    return int(Path("/proc/self/status").read_text().partition("CapEff:")[2].split()[0], 16)
