#!/bin/sh
# Installs the Python bindings of several releases of classic TensorRT, about 1 MB each, for the
# tests. Each gets a folder of its own, which is on no import path.
set -eu
cd "$(dirname "$0")/.."
while read -r wheel; do
    case "$wheel $(.venv/bin/python -V)" in *==10.3.*3.13*) continue ;; esac # it has no such wheel
    folder=.venv/tensorrt/${wheel#*==}
    [ -d "$folder" ] || .venv/bin/pip install --quiet --no-deps --target "$folder" "$wheel"
done <tests/targets/tensorrt/classic/wheels.txt
