"""From upload to downloaded engine for a one-layer model, against tests/corpus/by_hand.py."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from tests import making
from tests.running import ROOT, Service

ROUNDS = 5
INPUTS = [{"name": "x", "shape": [4, 64], "min_shape": [1, 64], "max_shape": [32, 64]}]


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as name, Service(Path(name)) as service:
        model = making.traced(
            torch.nn.Linear(64, 64).eval(), Path(name, "m.pt"), torch.zeros(4, 64)
        )
        model.with_suffix(".spec.json").write_text(json.dumps({"inputs": INPUTS}))

        def by_hand():
            command = [sys.executable, ROOT / "tests/corpus/by_hand.py", model, name]
            subprocess.run(command, check=True, capture_output=True)

        def through_the_service():
            job = service.convert(model, inputs=INPUTS, cache=False)
            service.api.get(f"/v1/jobs/{job['id']}/artifacts/model.engine").raise_for_status()

        through_the_service()  # waits for the worker to start
        by_hand()  # brings the libraries into the page cache
        pairs = [(seconds(through_the_service), seconds(by_hand)) for _ in range(ROUNDS)]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    print(f"median of {ROUNDS}: service {ours:.2f} s, by hand {theirs:.2f} s")
    print(f"ratio {ours / theirs:.2f} (the aim: under 0.25)")


if __name__ == "__main__":
    main()
