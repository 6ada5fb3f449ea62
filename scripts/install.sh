#!/bin/sh
# Creates .venv, and installs modelkiln and its client with the TensorRT that this machine can take.
set -eu
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

if [ ! -x .venv/bin/pip ]; then
    "$python" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))' || {
        echo "modelkiln needs Python 3.11 to 3.13. Name one: make install PYTHON=python3.12" >&2
        exit 1
    }
    "$python" -m venv .venv
fi

install() {
    .venv/bin/pip install --quiet --constraint constraints.txt --editable "$1"
}

echo "Installing modelkiln and torch. The first time, this downloads about 3 GB."
install ".[dev,huggingface]"
install ./client
scripts/install_bindings.sh || echo "The tests of classic TensorRT's bindings will skip." >&2

for target in executorch dlc; do
    install ".[$target]" || echo "The target $target does not install on this machine." >&2
done

.venv/bin/python -m scripts.install_tensorrt
