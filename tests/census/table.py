"""Writes docs/operators.md from the census."""

import textwrap
from collections import Counter, defaultdict

import torch

from tests.census.to_engine import SAMPLES

_FAMILIES = ("nn.functional", "linalg", "fft", "special", "masked", "signal.windows")
_SHORT_OF_AN_ENGINE = {
    "onnx": "Verified ONNX, but no engine",
    "unsupported-operator": "No ONNX form",
    "not-liftable": "No ONNX form",
    "untraceable": "No trace to dense tensors of a type that we take",
    "crashed": "The builder crashes or stalls",
}
_ONE_IS_ENOUGH = (
    "One sample that fails puts an operator here. So `embedding` and `embedding_bag` are here for "
    "`max_norm`, which writes to the table, and the normalisations for updating their running "
    "statistics. Their usual forms convert."
)


def counted(records):
    return [record for record in records if not record["left_out"]]


def summary(records):
    tally = Counter(record["verdict"] for record in counted(records))
    share = tally["engine"] / max(tally.total(), 1)
    return (
        f"{tally['engine']} of {tally.total()} operators ({share:.1%}) become an engine, and "
        f"{tally['WRONG']} are reported as a success while wrong."
    )


def _names(names, prefix=""):
    short = sorted((name.removeprefix(prefix) for name in names), key=str.lower)
    return ", ".join(f"`{name}`" if name.startswith("_") else name for name in short)


def _whole(records, every):
    """An operator whose variants are all here is named once."""
    here, variants = {record["name"] for record in records}, defaultdict(set)
    for record in every:
        variants[_base(record["name"])].add(record["name"])
    return {_base(name) if variants[_base(name)] <= here else name for name in here}


def _family(name):
    return next((f"{each}." for each in _FAMILIES if name.startswith(f"{each}.")), "")


def _base(name):
    family = _family(name)
    return name if name.startswith("sparse.") else family + name[len(family) :].partition(".")[0]


def _table(heads, groups, every, prefix=lambda key: ""):
    rows = (
        f"| {key} | {_names(_whole(records, every), prefix(key))} |"
        for key, records in sorted(groups.items())
    )
    return "\n".join([f"| {heads} | Operators |", "| --- | --- |", *rows])


def page(records, tensorrt):
    left_out, every = Counter(record["left_out"] for record in records), counted(records)
    plain, repaired, lacking = defaultdict(list), defaultdict(list), defaultdict(list)
    for record in every:
        if record["verdict"] != "engine":
            why = record.get("code") if record["verdict"] == "refused" else record["verdict"]
            lacking[_SHORT_OF_AN_ENGINE.get(why, f"Fails with `{why}`")].append(record)
        elif record["padded"]:
            repaired["`all`: the result is padded"].append(record)
        elif record["repairs"]:
            repaired[", ".join(f"`{code}`" for code in record["repairs"])].append(record)
        else:
            plain[f"`torch.{_family(record['name'])}`"].append(record)
    rule = (
        f"**{summary(records)}** The operators are the {len(records)} entries of PyTorch's test "
        f"suite (OpInfo, torch {torch.__version__.partition('+')[0]}), in which some variants are "
        f"entries of their own, less {left_out['no float32 on the CPU']} with no float32 on the "
        f"CPU, {left_out['private']} private ones, and {left_out['not deterministic']} that are "
        "random or return unset memory."
    )
    method = (
        f"Up to {SAMPLES} of an operator's samples, spread over its list, are traced into one "
        "model with fixed shapes. A sample is passed over if it cannot be traced, draws random "
        "numbers, or has a result with no finite value. The operator counts if that model passes "
        f'verification and builds on {tensorrt} with `"repairs": "all"`, and if a separate '
        "comparison of `model.onnx` with torch agrees. No engine was run. Other arguments, or free "
        "axes, can still be refused."
    )
    parts = [
        "# Operators",
        *(textwrap.fill(text, 100) for text in (rule, method)),
        "This page is written by:\n\n"
        "    python -m tests.census.run census.jsonl --docs docs/operators.md",
        "## No engine",
        textwrap.fill(_ONE_IS_ENOUGH, 100),
        _table("Why", lacking, every),
        "## An engine after a [repair](repairs.md)",
        _table("Repairs", repaired, every),
        "## An engine with no repair",
        _table("In", plain, every, lambda key: key.strip("`").removeprefix("torch.")),
    ]
    return "\n\n".join(parts) + "\n"
