"""Takes a census in processes of its own, since TensorRT may crash or stall on an entry."""

import argparse
import json
import logging
import multiprocessing
import warnings
from pathlib import Path

import torch

from modelkiln.targets.tensorrt import flavour


def parser(description):
    made = argparse.ArgumentParser(description=description)
    made.add_argument("results", type=Path)
    made.add_argument("names", nargs="*")
    made.add_argument("--shard", default="0/1")
    made.add_argument("--docs", type=Path, help="write the census's page here")
    return made


def main(description, names, examine, patience, summary, page, in_a_process=1):
    """Runs a census as a command. `page` takes the records and TensorRT's title."""
    given = (arguments := parser(description)).parse_intermixed_args()
    title = flavour.installed()[-1].title
    found = take(given, names, examine, patience, in_a_process)
    print(summary(found.values()))
    if given.docs:
        if missing := set(names) - found.keys():
            arguments.error(f"{len(missing)} entries have not been run")
        given.docs.write_text(page(found.values(), title))


def take(given, names, examine, patience, in_a_process=1, crashed=lambda name: {}):
    """Adds a line to the results for each entry of the shard that has none, and gives them all."""
    (shard, shards), done = map(int, given.shard.split("/")), read(given.results)
    waiting = given.names or [name for name in list(names)[shard::shards] if name not in done]
    for record in _records(waiting, examine, patience, in_a_process, crashed):
        with given.results.open("a") as file:
            file.write(json.dumps(record) + "\n")
        print(record["name"], record.get("verdict", "-"), record.get("why", ""), flush=True)
    return read(given.results)


def read(results):
    lines = results.read_text().splitlines() if results.exists() else []
    return {record["name"]: record for record in map(json.loads, lines)}


def _work(names, examine, pipe):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable()
    for name in names:
        pipe.send({"name": name} | examine(name))


def _records(names, examine, patience, in_a_process, crashed):
    context, waiting = multiprocessing.get_context("fork"), list(names)
    while batch := waiting[:in_a_process]:
        ours, theirs = context.Pipe()
        (child := context.Process(target=_work, args=(batch, examine, theirs))).start()
        theirs.close()
        try:
            for _ in batch:
                if not ours.poll(patience):
                    raise EOFError
                record = ours.recv()
                waiting.pop(0)
                yield record
        except EOFError:
            name, why = waiting.pop(0), "It crashed or stalled."
            yield {"name": name, "verdict": "crashed", "why": why} | crashed(name)
        finally:
            child.kill()
            child.join()
