"""Takes the census of PyTorch's operators.

    python -m tests.census.run RESULTS.jsonl [--shard 0/2] [--engines-only] [--docs FILE] [NAME...]

Each operator adds a line to RESULTS, and one that is there already is not run again unless it is
named. Shards may share the file.
"""

import argparse
import json
import logging
import multiprocessing
import tempfile
import time
import warnings
from pathlib import Path

import torch

from modelkiln.targets.tensorrt import flavour
from tests.census import samples, table, to_engine, to_onnx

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


def work(names, engines_only, pipe):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable()
    for name in names:
        pipe.send(examine(name, engines_only))


def records(names, engines_only):
    """In processes of their own, since TensorRT may crash or stall on an operator."""
    context, waiting = multiprocessing.get_context("fork"), list(names)
    while batch := waiting[:OPERATORS_A_PROCESS]:
        ours, theirs = context.Pipe()
        (child := context.Process(target=work, args=(batch, engines_only, theirs))).start()
        theirs.close()
        try:
            for _ in batch:
                if not ours.poll(PATIENCE_S):
                    raise EOFError
                record = ours.recv()
                waiting.pop(0)
                yield record
        except EOFError:
            left_out = samples.left_out(samples.operators()[name := waiting.pop(0)])
            why = "It crashed or stalled."
            yield {"name": name, "left_out": left_out, "verdict": "crashed", "why": why}
        finally:
            child.kill()
            child.join()


def read(results):
    lines = results.read_text().splitlines() if results.exists() else []
    return {record["name"]: record for record in map(json.loads, lines)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--shard", default="0/1")
    parser.add_argument("--engines-only", action="store_true")
    parser.add_argument("--docs", type=Path, help="write the table of operators here")
    given = parser.parse_intermixed_args()
    (shard, shards), done = map(int, given.shard.split("/")), read(given.results)
    names = given.names or [n for n in list(samples.operators())[shard::shards] if n not in done]
    tensorrt = flavour.installed()[-1]
    for record in records(names, given.engines_only):
        with given.results.open("a") as file:
            file.write(json.dumps(record) + "\n")
        print(record["name"], record.get("verdict", "-"), record.get("why", ""), flush=True)
    found = read(given.results)
    print(table.summary(found.values()))
    if given.docs:
        if missing := samples.operators().keys() - found.keys():
            parser.error(f"{len(missing)} operators have not been run")
        given.docs.write_text(table.page(found.values(), tensorrt.title))


if __name__ == "__main__":
    main()
