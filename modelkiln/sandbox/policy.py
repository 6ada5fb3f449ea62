"""The system calls that a child may not make: all that reaches past Landlock."""

from __future__ import annotations

import errno
import fcntl
import os
import signal
import socket

from modelkiln.sandbox.seccomp import ALLOW, ASK, Rule, When, fail

NEWER = (436, 439, 441, 449)
"""close_range, faccessat2, epoll_pwait2 and futex_waitv. libc does without the other new calls."""

_REFUSE, _IGNORE = fail(errno.EPERM), fail(0)
_REFUSED = (
    *("ptrace", "process_vm_readv", "process_vm_writev", "kcmp", "perf_event_open", "bpf"),
    *("execve", "execveat", "setsid", "setpgid"),  # the process group is how a job is ended
    *("unshare", "setns", "mount", "umount2", "pivot_root", "chroot", "quotactl", "userfaultfd"),
    *("keyctl", "add_key", "request_key", "syslog", "name_to_handle_at", "open_by_handle_at"),
    *("inotify_init", "inotify_init1", "fanotify_init", "mq_open", "mq_unlink"),
    *("shmget", "shmat", "shmctl", "msgget", "msgsnd", "msgrcv", "msgctl"),
    *("semget", "semop", "semtimedop", "semctl", "accept", "accept4"),
    *("link", "linkat", "symlink", "symlinkat", "truncate"),
    *("setxattr", "lsetxattr", "fsetxattr", "removexattr", "lremovexattr", "fremovexattr"),
)
# Landlock does not guard these, and libraries that copy a file expect them to work.
_IGNORED = (
    *("chmod", "fchmod", "fchmodat", "chown", "fchown", "lchown", "fchownat"),
    *("utime", "utimes", "futimesat", "utimensat", "setpriority", "ioprio_set"),
)
_ONLY_ON_ITSELF = (
    *("sched_setaffinity", "sched_setparam", "sched_setscheduler", "sched_setattr"),
    *("migrate_pages", "move_pages"),
)
SIGNALLING = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")
FORKING = ("clone", "fork", "vfork")

_CLONE_THREAD, _CLONE_PARENT, _CLONE_NAMESPACES = 0x10000, 0x8000, 0x7E020000
_F_SETOWN_EX, _PR_SET_PDEATHSIG = 15, 1
# FIOSETOWN and SIOCSPGRP aim signals. The others change a file that is open only for reading.
_IOCTLS = (0x8901, 0x8902, 0x40086602, 0x401C5820, 0x40806685, 0x40087602)
_SOCKET_TYPE = 0xF


def rules(pid: int, *, has_gate: bool, lends_proc: bool) -> dict[str, Rule]:
    """What is marked ASK is put to the caller's Gate, and refused if there is none."""
    ask = ASK if has_gate else _REFUSE
    # CUDA does not start without a Unix socket. One that cannot connect or accept reaches nothing.
    sockets: Rule = (
        When(0, socket.AF_UNIX, fail(errno.EACCES), is_equal=False),
        *(When(1, t, ALLOW, _SOCKET_TYPE) for t in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET)),
        fail(errno.EACCES),
    )
    forbidden_flags = _CLONE_PARENT | _CLONE_NAMESPACES
    return {
        **dict.fromkeys(_REFUSED, (_REFUSE,)),
        **dict.fromkeys(_IGNORED, (_IGNORE,)),
        **dict.fromkeys(_ONLY_ON_ITSELF, (When(0, 0, ALLOW), _IGNORE)),
        **dict.fromkeys(SIGNALLING, (When(0, pid, ALLOW), ask)),
        **dict.fromkeys(("socket", "socketpair"), sockets),
        **dict.fromkeys(("fork", "vfork"), (ask,)),
        "clone": (
            When(0, _CLONE_THREAD, ALLOW, _CLONE_THREAD | forbidden_flags),
            When(0, 0, ask, forbidden_flags),
            _REFUSE,
        ),
        "connect": (fail(errno.ENOENT),),  # what CUDA hears where no MPS server runs
        "fallocate": (fail(errno.EOPNOTSUPP),),
        "prlimit64": (When(0, 0, ALLOW), _REFUSE),
        "open": _opening(1, ALLOW),
        "openat": _opening(2, ASK if has_gate and lends_proc else ALLOW),
        "fcntl": (
            *(When(1, c, _REFUSE) for c in (fcntl.F_SETOWN, _F_SETOWN_EX, fcntl.F_SETLEASE)),
            ALLOW,
        ),
        "ioctl": (*(When(1, command, _REFUSE) for command in _IOCTLS), ALLOW),
        "prctl": (
            When(0, _PR_SET_PDEATHSIG, ALLOW, is_equal=False),
            When(1, signal.SIGKILL, ALLOW),
            _REFUSE,
        ),
    }


def _opening(flags: int, action: int) -> Rule:
    """Before Linux 6.2, Landlock lets either of these empty a file that may not be written."""
    return (
        When(flags, os.O_RDONLY | os.O_TRUNC, _REFUSE, os.O_ACCMODE | os.O_TRUNC),
        When(flags, os.O_ACCMODE, _REFUSE, os.O_ACCMODE),
        action,
    )
