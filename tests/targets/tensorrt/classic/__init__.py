"""Classic TensorRT's real Python bindings, over stand-ins for its libraries and for the driver.

They build nothing. One process can hold only one TensorRT, so `run` calls a function in a new one.
"""

import ctypes
import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import pytest

from modelkiln.contracts.requests import ConvertRequest
from tests.conftest import missing
from tests.servers import program

HERE = Path(__file__).parent
WHEELS = {
    ".".join(wheel.split("==")[1].split(".")[:2]): wheel
    for wheel in (HERE / "wheels.txt").read_text().split()
}
RELEASES = list(WHEELS)
ABORTS, IS_WRONG = -1, -2


@dataclass(frozen=True)
class Driver:
    """What libcuda.c is to be."""

    cuda: int = 13000
    """As cuDriverGetVersion gives it: 12040 is CUDA 12.4, of r550."""
    sm: int = 86
    fails: dict[str, int] = field(default_factory=dict)
    """The CUresult of a function, such as {"cuInit": 803}, or ABORTS. A copy back or a launch may
    be IS_WRONG. A builder is made with cuInit and cuDevicePrimaryCtxRetain."""
    free_bytes: int = 20 << 30
    start_ms: int = 0
    needs: str = "/dev/null"
    """One more file that cuInit must be able to read."""
    devices: bool = False
    """Whether it opens /dev/nvidia*, which the test must then provide."""

    def variables(self):
        """Their prefix takes them through the warm parent's scrubbing."""
        values = {name.upper(): value for name, value in vars(self).items() if name != "fails"}
        values |= self.fails | {"DEVICES": int(self.devices)}
        return {f"CUDA_STAND_IN_{name}": str(value) for name, value in values.items()}

    def environment(self, release=None):
        """For a program that is to find this driver, and that release of TensorRT if any."""
        found = {"LD_LIBRARY_PATH": ":".join(str(f.parent) for f in libraries(release))}
        if release:
            found["PYTHONPATH"] = ":".join(import_path(release))
        return found | self.variables()


HEALTHY = Driver()


def run(release, function, *arguments, driver=HEALTHY):
    """Returns `function(*arguments)` from a new process, in which `import tensorrt` is `release`.

    With None it has the installed TensorRT. The function is at the top level of its module, and
    what it takes, returns or raises can be pickled, as a Refusal cannot.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "modelkiln.pipeline.entry"])
    setting = (libraries(release), import_path(release) if release else [], driver.variables())
    with ProcessPoolExecutor(1, context, _become, setting) as process:
        return process.submit(function, *arguments).result(timeout=120)


def convert(folder, spec):
    """A job in this process, for `run`. The model is model.pt in that folder."""
    from modelkiln.pipeline import loop

    request = ConvertRequest(model=folder / "model.pt", folder=folder, spec=spec)
    return loop.convert(request, lambda message: None)


def _become(files, path, variables):
    os.environ.update(variables)
    sys.path[:0] = path
    for file in files:  # the loader then finds each by its name alone
        ctypes.CDLL(str(file))


def libraries(release):
    found = [_compiled("libcuda.c", "driver", "libcuda.so.1")]
    if release:
        major, cuda = release.split(".")[0], WHEELS[release].split("-")[1].removeprefix("cu")
        flags = (f"-DTRT_MAJOR={major}", f"-DCUDA_MAJOR={cuda}")
        found.append(_compiled("libnvinfer.c", release, f"libnvinfer.so.{major}", *flags))
        for name in ("nvinfer_plugin", "nvonnxparser"):
            found.append(_compiled(os.devnull, release, f"lib{name}.so.{major}"))
    return found


@cache
def import_path(release):
    """The wheel's folder, and one with the package `tensorrt`, which only renames the bindings."""
    wheel = Path(sys.prefix, "tensorrt", WHEELS[release].split("==")[1])
    if release == "10.3" and sys.version_info >= (3, 13):
        pytest.skip("The bindings of TensorRT 10.3 need Python 3.12 or earlier.")
    if not wheel.exists():
        missing(f"The wheel {WHEELS[release]}", "scripts/install_bindings.sh")
    (package := Path(_scratch().name, release, "tensorrt")).mkdir(parents=True)
    renaming = "from tensorrt_bindings import *\nfrom tensorrt_bindings import __version__\n"
    (package / "__init__.py").write_text(renaming)
    return [str(package.parent), str(wheel)]


@cache
def _compiled(source, folder, name, *flags):
    gcc = program("gcc") or missing("gcc", "apt-get install gcc")
    (file := Path(_scratch().name, folder, name)).parent.mkdir(exist_ok=True)
    options = ["-shared", "-fPIC", "-pthread", f"-Wl,-soname,{name}", *flags]
    subprocess.run([gcc, *options, "-x", "c", HERE / source, "-o", file], check=True)
    return file


@cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="modelkiln-stand-ins-")
