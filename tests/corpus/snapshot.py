"""Records what the converter makes of some models, to show that a refactoring changed nothing.

    python tests/corpus/snapshot.py record MODELS before [--set target=onnx] [NAME...]
    python tests/corpus/snapshot.py record MODELS after [--set target=onnx] [NAME...]
    python tests/corpus/snapshot.py compare before after

MODELS is a folder that `build.py` or `recording.py` wrote. A snapshot holds each job's report, its
log and its graph as text.
"""

import argparse
import difflib
import hashlib
import json
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

import onnx

from modelkiln import Converter, Spec

SUFFIXES = (".pt", ".ptl", ".pt2", ".onnx")
# These differ from one run to the next. An engine holds timings, so only graphs are compared.
UNSTEADY = {"seconds", "sha256", "bytes"}


def record(models, snapshot, settings, names, again):
    snapshot.mkdir(parents=True, exist_ok=True)
    names = names or sorted(p.name.removesuffix(".spec.json") for p in models.glob("*.spec.json"))
    with Converter() as converter:
        for name in names:
            spec = {"repairs": "all"} | json.loads((models / f"{name}.spec.json").read_text())
            model = next(p for suffix in SUFFIXES if (p := models / f"{name}{suffix}").exists())
            samples = models / f"{name}.samples.npz"
            job = partial(
                converter.convert,
                model,
                spec=Spec.model_validate(spec | settings),
                samples=samples if samples.exists() else None,
            )
            report = keep(job, snapshot / name)
            if again and report.recipe:
                keep(partial(job, recipes=[report.recipe]), snapshot / f"{name}-again")
            print(name, report.status, flush=True)


def keep(job, stem):
    events = []
    with tempfile.TemporaryDirectory() as folder:
        report = job(out=folder, on_event=events.append)
        graph = Path(folder, "model.onnx")
        stem.with_suffix(".graph").write_text(described(graph) if graph.exists() else "")
    stem.with_suffix(".json").write_text(report.model_dump_json(indent=1))
    stem.with_suffix(".log").write_text("".join(e.text for e in events if e.type == "log"))
    return report


def described(path):
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    return f"{digest}\n{onnx.printer.to_text(onnx.load(path).graph)[:300_000]}"


def steady(value):
    if isinstance(value, dict):
        return {key: steady(item) for key, item in value.items() if key not in UNSTEADY}
    return [steady(item) for item in value] if isinstance(value, list) else value


def lines(path):
    report = steady(json.loads(path.read_text()))
    if report["recipe"]:
        del report["recipe"]["model"]  # a digest of the converter's own code, among other things
    text = re.sub(r"/tmp/\S+", "TEMPORARY", json.dumps(report, indent=1))
    return text.splitlines() + path.with_suffix(".graph").read_text().splitlines()[:1]


def compare(before, after):
    """Prints each job that differs, and returns how many do."""
    jobs = sorted(path.relative_to(after) for path in after.rglob("*.json"))
    changed = 0
    for job in jobs:
        difference = list(difflib.unified_diff(lines(before / job), lines(after / job), n=1))
        if difference:
            changed += 1
            print(job.with_suffix(""), *difference[2:], sep="\n    ")
    print(f"{changed} of {len(jobs)} jobs differ")
    return changed


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=["record", "compare"])
    parser.add_argument("first", type=Path)
    parser.add_argument("second", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE")
    parser.add_argument("--again", action="store_true", help="also convert by the recipe")
    given = parser.parse_intermixed_args()
    if given.command == "compare":
        sys.exit(bool(compare(given.first, given.second)))
    settings = dict(setting.split("=") for setting in given.set)
    record(given.first, given.second, settings, given.names, given.again)
