"""The files that a child may reach, and what it may do with each."""

from __future__ import annotations

import glob
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from modelkiln.sandbox.landlock import OWN, READ, USE

_SYSTEM = (
    *("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/local/lib64"),
    *("/usr/share/locale", "/usr/share/zoneinfo", "/etc/localtime", "/etc/ld.so.cache"),
    *("/usr/local/cuda*", "/usr/local/nvidia", "/usr/share/nvidia", "/etc/nv_tegra_release"),
    *("/etc/nvidia/nvidia-application-profiles-rc*", "/dev/random", "/dev/urandom"),
    *("/sys/bus", "/sys/class", "/sys/devices", "/sys/module", "/sys/kernel/mm"),
    *("/sys/firmware/devicetree", "/sys/fs/cgroup/cpu.max", "/proc/driver/nvidia*"),
    *("/proc/cpuinfo", "/proc/meminfo", "/proc/stat", "/proc/devices", "/proc/modules"),
    *("/proc/filesystems", "/proc/version", "/proc/sys/vm", "/proc/sys/kernel/osrelease"),
)
_DEVICES = (
    *("/dev/null", "/dev/zero", "/dev/nvidia*", "/dev/dxg"),  # the last is WSL's
    *("/dev/nvgpu", "/dev/nvhost-*", "/dev/nvmap", "/dev/nvsciipc"),  # these are a Jetson's
    *("/dev/host1x-fence", "/dev/tegra-soc-hwpm", "/dev/dri/renderD*"),
)
_SHARED = re.compile(r"\.so(\.\d+)*$")


def rights_for(
    folder: Path, files: Iterable[Path], beside: Iterable[Path] = (), private: Sequence[Path] = ()
) -> dict[Path, int]:
    """A task owns `folder`. It may read `files`, and those of `beside` in no `private` folder."""
    shared = [*installation(), *_matching(_SYSTEM), *beside]
    private = [path.resolve() for path in private]
    own = Path(f"/proc/{os.getpid()}")
    return {
        **dict.fromkeys((part for path in shared for part in without(path, private)), READ),
        **dict.fromkeys([*files, own], READ),
        # CUDA names its threads there, and does not start if it cannot.
        **dict.fromkeys([*_matching(_DEVICES), own / "task"], USE),
        folder: OWN,
    }


def with_neighbours(paths: Sequence[Path]) -> list[Path]:
    """A library often needs other shared libraries from its own folder."""
    folders = {place.parent for path in paths for place in (path, path.resolve())}
    beside = (file for folder in folders for file in folder.glob("*.so*"))
    return [*paths, *(file for file in beside if _SHARED.search(file.name) and file.is_file())]


@cache
def installation() -> list[Path]:
    """Python's own folders. Of any other on the import path, only the packages that are in use.

    An editable install puts a whole checkout on that path, and a data directory often lies in it.
    """
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib")]
    folders += [*site.getsitepackages(), *(f"{p}/lib" for p in (sys.prefix, sys.base_prefix))]
    folders += [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    found = [Path(folder).resolve() for folder in folders]
    for path in (*_imported(), *_native_libraries()):
        if not any(path.is_relative_to(folder) for folder in found):
            found.append(path)
    return found


def without(path: Path, private: Sequence[Path]) -> Iterator[Path]:
    """Landlock has no exceptions, so a folder that holds a private one is given in parts."""
    if not private:
        yield path
        return
    path = path.resolve()
    if any(path.is_relative_to(folder) for folder in private) and not _is_python(path, private):
        return
    if not any(path in folder.parents for folder in private):
        yield path
        return
    for entry in path.iterdir():
        if not entry.is_symlink():
            yield from without(entry, private)


def _is_python(path: Path, private: Sequence[Path]) -> bool:
    """A data directory may itself hold the virtual environment."""
    return path in installation() and path not in private


def _imported() -> Iterator[Path]:
    for name, module in list(sys.modules.items()):
        if "." not in name and (spec := getattr(module, "__dict__", {}).get("__spec__")):
            places = spec.submodule_search_locations or [spec.origin] * spec.has_location
            yield from (Path(place).resolve() for place in places)


def _native_libraries() -> Iterator[Path]:
    """TensorRT from a tar file loads more of itself from wherever it was unpacked."""
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    for file in _matching(["/etc/ld.so.conf.d/*.conf"]):
        with suppress(OSError):
            folders += file.read_text(errors="replace").split()
    system = [path.resolve() for path in _matching(_SYSTEM)]
    for folder in {Path(name).resolve() for name in folders if name.startswith("/")}:
        if not any(folder.is_relative_to(known) for known in system):
            yield from (file.resolve() for file in folder.glob("*.so*") if file.is_file())


def _matching(patterns: Iterable[str]) -> list[Path]:
    return [Path(name) for pattern in patterns for name in glob.glob(pattern)]  # noqa: PTH207
