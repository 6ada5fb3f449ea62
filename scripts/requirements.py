"""Prints what an image installs: `api`, `worker [EXTRA]...`, or the `constraints` on either.

TENSORRT_VERSION, such as 10.9 or 10.9.0.34, takes the place of the version in constraints.txt.
"""

import os
import re
import sys
import tomllib
from pathlib import Path

# Only a job's own process imports these.
FOR_MODELS = {"ml-dtypes", "numpy", "onnx", "onnx-ir", "onnxruntime", "onnxscript"}
FOR_MODELS |= {"torch", "torchvision"}


def name_of(line):
    return re.split(r"[^\w.-]", line)[0]


def project():
    return tomllib.loads(Path("pyproject.toml").read_text())["project"]


def of_extra(extra, version):
    """The build number is left out, as some wheels leave it out: 10.3.0.26 is the wheel 10.3.0."""
    lines = project()["optional-dependencies"][extra]
    pin = f",=={'.'.join(version.split('.')[:3])}.*" if version else ""
    return [line + pin if line.startswith("tensorrt") else line for line in lines]


def constraints(version):
    lines = Path("constraints.txt").read_text().splitlines()
    return [line for line in lines if not (version and line.startswith("tensorrt"))]


def of_image(image, extras, version):
    left_out = {"api": FOR_MODELS, "worker": set()}[image]
    optional = [line for extra in extras for line in of_extra(extra, version)]
    lines = (*project()["dependencies"], *optional)
    return [line for line in lines if name_of(line) not in left_out]


if __name__ == "__main__":
    what, *extras = sys.argv[1:]
    version = os.environ.get("TENSORRT_VERSION")
    lines = constraints(version) if what == "constraints" else of_image(what, extras, version)
    print(*lines, sep="\n")
