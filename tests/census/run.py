"""Takes the census of PyTorch's operators.

    python -m tests.census.run RESULTS.jsonl [--shard 0/2] [--engines-only] [--docs FILE] [NAME...]

Each operator adds a line to RESULTS, and one that is there already is not run again unless it is
named. Shards may share the file.
"""

import tempfile
import time
from functools import partial
from pathlib import Path

from modelkiln.targets.tensorrt import flavour
from tests.census import forks, samples, table, to_engine, to_onnx

PATIENCE_S = 120
OPERATORS_A_PROCESS = 60


def examine(name, engines_only):
    op, start = samples.operators()[name], time.monotonic()
    record = {"name": name, "left_out": samples.left_out(op)}
    if not record["left_out"]:
        with tempfile.TemporaryDirectory() as folder:
            record |= to_engine.verdict(op, Path(folder))
    if not engines_only and not op.name.startswith(samples.UNDEFINED):
        runs = to_onnx.sweep(op)
        record["lifted"] = [[free, kind, why * (kind != "converted")] for free, kind, why in runs]
    return record | {"seconds": round(time.monotonic() - start, 2)}


def crashed(name):
    return {"left_out": samples.left_out(samples.operators()[name])}


def main():
    parser = forks.parser(__doc__)
    parser.add_argument("--engines-only", action="store_true")
    given = parser.parse_intermixed_args()
    tensorrt, task = flavour.installed()[-1], partial(examine, engines_only=given.engines_only)
    found = forks.take(given, samples.operators(), task, PATIENCE_S, OPERATORS_A_PROCESS, crashed)
    print(table.summary(found.values()))
    if given.docs:
        if missing := samples.operators().keys() - found.keys():
            parser.error(f"{len(missing)} operators have not been run")
        given.docs.write_text(table.page(found.values(), tensorrt.title))


if __name__ == "__main__":
    main()
