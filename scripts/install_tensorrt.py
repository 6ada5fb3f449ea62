"""Installs the TensorRT that suits this machine's driver and GPU. install.sh runs it in .venv.

TENSORRT_VERSION, such as 10.9, takes the place of the version in constraints.txt. It is
remembered, until it is set again or to nothing.
"""

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from importlib.metadata import distributions
from pathlib import Path

from modelkiln.runners import driver
from modelkiln.runners.gpu import find_gpu, why_no_gpu
from scripts import requirements

OLDEST_CUDA = (12, 2)  # of r535
OLDEST_GPU, VOLTA, LAST_FOR_VOLTA = (7, 5), (7, 0), "10.4"
SYSTEM = Path("/usr/lib")
REMEMBERED = Path(sys.prefix, "tensorrt-version")
WHEEL = re.compile(r"tensorrt(-rtx)?(-cu\d+(-libs|-bindings)?)?")


def choices(version):
    """Gives the extras to try in order, each with its version."""
    cuda, gpu = driver.cuda_version(), find_gpu()
    suffix = "-cu12" if cuda and cuda[0] == 12 else ""
    rtx = (f"rtx{suffix}", None)
    if version:  # any other would make engines for the wrong runtime
        return [(f"tensorrt{suffix}", version)]
    if gpu is None:
        error = why_no_gpu()
        warn(error.cause, *() if error.is_absence else error.hints)
        if error.is_absence or cuda is None:
            return [rtx]
    if cuda < OLDEST_CUDA:
        oldest = driver.OLDEST_DRIVERS[12]
        warn(f"TensorRT needs NVIDIA's driver {oldest} or later. Upgrade it, and run this again.")
        return [rtx]
    if gpu and (gpu.major, gpu.minor) < VOLTA:
        warn(f"TensorRT 10 and later do not support the GPU {gpu.name} ({gpu.sm}).")
        return [rtx]
    if gpu and (gpu.major, gpu.minor) < OLDEST_GPU:
        return [("tensorrt-cu12", LAST_FOR_VOLTA), rtx]
    return [(f"tensorrt{suffix}", None), rtx]


def pip(*arguments):
    return subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments]).returncode == 0


def wheels():
    """The distributions of either TensorRT in this environment."""
    found = distributions(path=[sysconfig.get_path("purelib")])
    names = {each.name.lower().replace("_", "-") for each in found}
    return sorted(filter(WHEEL.fullmatch, names))


def remove(names):
    if names:
        print("Removing", *names)
        pip("uninstall", "--yes", *names)


def _extra_of(wheel):
    return ("rtx" if "-rtx" in wheel else "tensorrt") + ("-cu12" if "-cu12" in wheel else "")


def install(extra, version):
    """The wheels for CUDA 12 and 13 write the same files, so those of another extra must go.

    They stay unless their replacement has been fetched.
    """
    others = [name for name in wheels() if _extra_of(name) != extra]
    with tempfile.TemporaryDirectory(dir=sys.prefix) as folder:
        (pins := Path(folder, "pins.txt")).write_text("\n".join(requirements.constraints(version)))
        wanted = ["--constraint", str(pins), *requirements.of_extra(extra, version)]
        if others and not pip("wheel", *wanted, "--wheel-dir", folder):
            return False
        remove(others)
        works = pip("install", *wanted, "--find-links", folder)
    return works and imports("tensorrt_rtx" if extra.startswith("rtx") else "tensorrt")


def imports(module):
    return subprocess.run([sys.executable, "-P", "-c", f"import {module}"]).returncode == 0


def use_jetpack():
    """Links JetPack's package alone into .venv, where pip neither sees nor changes it."""
    pip("install", "--constraint", "constraints.txt", *requirements.of_extra("jetpack", None))
    python = "python{}.{}".format(*sys.version_info)
    found = sorted(SYSTEM.glob("python3*/dist-packages/tensorrt"))
    if fitting := [package for package in found if package.parts[-3] in (python, "python3")]:
        remove(wheels())
        (link := Path(sys.prefix, "jetpack/tensorrt")).parent.mkdir(exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(fitting[-1])
        Path(sysconfig.get_path("purelib"), "jetpack.pth").write_text(f"{link.parent}\n")
    if (fitting or wheels()) and imports("tensorrt"):
        return print(f"Using {'the TensorRT of JetPack' if fitting else 'the TensorRT in .venv'}.")
    if found and not fitting:
        warn(f"JetPack's TensorRT is for {found[-1].parts[-3]}, and this is {python}.")
    else:
        warn("JetPack's TensorRT does not import. Run: sudo apt-get install python3-libnvinfer")
    return warn('Until then, use "target": "onnx". For a Jetson, see docs/guides/jetson.md.')


def warn(*sentences):
    print(*sentences, file=sys.stderr)


def main():
    """Fails only if a version was asked for, since the target `onnx` needs no TensorRT."""
    remembered = REMEMBERED.read_text() if REMEMBERED.exists() else ""
    asked = os.environ.get("TENSORRT_VERSION", remembered)
    if driver.is_jetson():
        if asked:
            sys.exit("A Jetson's TensorRT comes with its JetPack, so unset TENSORRT_VERSION.")
        return use_jetpack()
    has_classic = any(_extra_of(name).startswith("tensorrt") for name in wheels())
    if has_classic and not asked and find_gpu() is None and why_no_gpu().is_absence:
        REMEMBERED.unlink(missing_ok=True)
        return warn("No GPU is visible here, so the TensorRT that is installed stays as it is.")
    for extra, version in choices(asked):
        if install(extra, version):
            REMEMBERED.write_text(asked)
            note = " It builds engines without a GPU, but runs them only on one."
            return print(f"Installed modelkiln[{extra}].{note if extra.startswith('rtx') else ''}")
        warn(f"modelkiln[{extra}] does not install on this machine.")
    if not wheels():
        warn('No TensorRT is installed, so only "target": "onnx" will work.')
    return 1 if asked else None


if __name__ == "__main__":
    sys.exit(main())
