#!/bin/sh
# Installs the Python bindings of several releases of classic TensorRT, about 1 MB each, for the
# tests. Each gets a folder of its own, which is on no import path.
set -eu
cd "$(dirname "$0")/.."
while read -r wheel; do
    folder=.venv/tensorrt/${wheel#*==}
    [ -d "$folder" ] || .venv/bin/pip install --quiet --no-deps --target "$folder" "$wheel"
done <tests/targets/tensorrt/classic/wheels.txt
