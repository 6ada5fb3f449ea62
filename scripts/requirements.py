"""Prints what an image installs: `requirements.py api`, or `requirements.py worker [EXTRA]...`."""

import re
import sys
import tomllib
from pathlib import Path

# Only a job's own process imports these.
FOR_MODELS = {"ml-dtypes", "numpy", "onnx", "onnx-ir", "onnxruntime", "onnxscript"}
FOR_MODELS |= {"torch", "torchvision"}

image, *extras = sys.argv[1:]
project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
left_out = {"api": FOR_MODELS, "worker": set()}[image]
optional = [line for extra in extras for line in project["optional-dependencies"][extra]]
for line in (*project["dependencies"], *optional):
    if re.split(r"[^\w.-]", line)[0] not in left_out:
        print(line)
