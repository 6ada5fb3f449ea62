"""Packs reproducer.zip: a small graph, its inputs, the versions and a script.

- `reproduce.py` needs only the failing tool. It exits with 1, or aborts, while the fault is there.
  `failure.txt` says what it should show, and `versions.json` with which versions.
- `model.onnx` and `inputs.npz` are the smallest graph found that draws the same error, and its
  inputs. It has no paths, source lines or metadata, but node names still have module paths.
- `profile.json` has the inputs' ranges for TensorRT, and `settings.json` the options of ONNX
  Runtime. For a mismatch, `expected.npy` is what the model's own step gave.
- For an operator with no ONNX form, `model.pt` or `model.pt2` takes the graph's place. It holds
  that one call on random tensors, and the script gives it to PyTorch's exporter.

Weights are replaced by random ones, all at once or else one by one, wherever the error survives
that. Those of a mismatch stay, since the expected result was computed with them. The inputs of a
mismatch or a failed run are values from inside the model.
"""

from __future__ import annotations

import json
import platform
import re
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from modelkiln.contracts.complaint import Complaint
from modelkiln.contracts.report import Report, Reproducer
from modelkiln.diagnose import reduction
from modelkiln.diagnose.experiments import BudgetSpent
from modelkiln.diagnose.reduction import Bench
from modelkiln.graph import cuts, graphs, stripping
from modelkiln.graph.cuts import Seen
from modelkiln.graph.feeds import Array

NAME = "reproducer.zip"
# Operands that say what an operator does, and are not learnt.
_SETTINGS = {"Resize", "Upsample", "Clip", "Pad", "Range", "NonMaxSuppression", "OneHot", "TopK"}
_SETTINGS |= {"Reshape", "Expand", "Slice", "Squeeze", "Unsqueeze", "Split", "Tile", "CumSum"}


def reduced(
    bench: Bench, node: ir.Node, complaint: Complaint
) -> tuple[ir.Model, dict[str, Seen], Reproducer] | None:
    """The smallest graph found that draws the complaint, with as few real weights as it can."""
    keep, exhaustive = reduction.smallest(bench, node, complaint)
    if keep is None:
        return None
    inputs = cuts.cut(model := bench.model.clone(), keep, bench.seen)
    real = weights(anonymous(model))
    everything = cuts.names(model.graph)
    # Hiding the weights has time of its own, so that a long search does not leave them in.
    budget = bench.budget.renewed(0.5)
    try:
        for group in (list(real), *([name] for name in real if len(real) > 1)):
            if (hidden := [name for name in group if name in real]) == []:
                continue
            copy = with_random(model, hidden)
            if replace(bench, model=copy, seen=inputs, budget=budget).fails(everything, complaint):
                model, real = copy, [name for name in real if name not in hidden]
    except BudgetSpent:
        exhaustive = False
    return model, inputs, summary(model, real_weights=bool(real), exhaustive=exhaustive)


def summary(model: ir.Model, **fields: bool) -> Reproducer:
    return Reproducer(nodes=sum(1 for _ in model.graph.all_nodes()), **fields)


def anonymous(model: ir.Model) -> ir.Model:
    """Makes every constant a weight and removes the author's notes, in place."""
    passes.InlinePass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    model.metadata_props.clear()
    model.doc_string = None
    return model


def weights(model: ir.Model) -> list[str]:
    return [str(value.name) for value in _constants(model) if _is_weight(value)]


def _constants(model: ir.Model) -> Iterator[ir.Value]:
    return (value for graph in model.graphs() for value in graph.initializers.values())


def _is_weight(value: ir.Value) -> bool:
    """Every constant counts, except an operator's settings and single integers."""
    tensor = value.const_value
    if tensor is None or all(_is_setting(user.op_type, place) for user, place in value.uses()):
        return False
    is_size = tensor.dtype in (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
    return tensor.size > is_size


def _is_setting(op: str, place: int) -> bool:
    if op in ("QuantizeLinear", "DequantizeLinear"):
        return place == 2  # TensorRT takes no zero point but 0
    return op == "ConstantOfShape" or (place > 0 and (op in _SETTINGS or op.startswith("Reduce")))


def with_random(model: ir.Model, names: list[str]) -> ir.Model:
    model, rng = model.clone(), np.random.default_rng(0)
    for value in _constants(model):
        if value.name in names and value.const_value is not None:
            real = value.const_value.numpy()
            value.const_value = ir.tensor(random_like(real.dtype, real.shape, rng), name=value.name)
    return model


def random_like(dtype: np.dtype[Any], shape: Any, rng: np.random.Generator) -> Array:
    """Positive, as a variance must be; integers are 0 or 1, as an index may be."""
    return np.asarray(rng.uniform(0.1, 1.9, shape)).astype(dtype)


def stage_graph(model: ir.Model, inputs: Mapping[str, Seen], folder: Path) -> None:
    """Saves the graph and its inputs. An input whose values were not kept gets random ones."""
    rng = np.random.default_rng(0)
    arrays: dict[str, Any] = {
        name: seen.arrays[1] if seen.arrays else random_like(seen.dtype, seen.shapes[1], rng)
        for name, seen in inputs.items()
    }
    graphs.save(model, folder / "model.onnx", stripping.strip)
    np.savez(folder / "inputs.npz", *(arrays[str(value.name)] for value in model.graph.inputs))


def pack(staged: Path, script: Path, report: Report, expected: str, destination: Path) -> Path:
    """Writes the archive. `expected` is what the script is to show, less the job's folders."""
    versions = report.versions | {"python": platform.python_version()}
    expected = re.sub(rf"{re.escape(str(destination))}/(?:[\w.-]+/)*", "", expected)
    with zipfile.ZipFile(destination / NAME, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for file in sorted(staged.iterdir()):
            archive.write(file, file.name)
        archive.writestr("reproduce.py", script.read_text())
        archive.writestr("versions.json", json.dumps(versions, indent=2) + "\n")
        archive.writestr("failure.txt", f"`python reproduce.py` should show:\n\n{expected}\n")
    return destination / NAME
