"""Prints the service's ratios from one run: `python -m benchmarks.speed [PART]...`."""

import os
import sys
import tempfile
import warnings
from pathlib import Path

from benchmarks.speed import baselines, checkpoints, decoder, growth
from benchmarks.speed.timing import Bench
from tests.running import Service

PARTS = {
    "by-hand": baselines.by_hand,
    "polygraphy": baselines.polygraphy,
    "checkpoints": checkpoints.measure,
    "decoder": decoder.measure,
    "growth": growth.tenfold,
    "large": growth.large,
}


def main():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    warnings.simplefilter("ignore", FutureWarning)
    if unknown := set(sys.argv[1:]) - PARTS.keys():
        sys.exit(f"There is no part {unknown.pop()!r}. The parts are {', '.join(PARTS)}.")
    with tempfile.TemporaryDirectory() as folder, Service(Path(folder)) as service:
        bench = Bench(service, Path(folder))
        for name in sys.argv[1:] or PARTS:
            print(f"\n{name}", flush=True)
            PARTS[name](bench)


main()
