"""device.zip: all that a GPU with no worker needs to build the engine and to check it."""

from __future__ import annotations

import shlex
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from modelkiln.bundles import scripts
from modelkiln.bundles.packing import Contents, published
from modelkiln.bundles.trtexec import RELEASES, Commands, Lacking, name_of
from modelkiln.contracts.plugins import Plugin
from modelkiln.render.lines import printable
from modelkiln.sources.base import Array
from modelkiln.targets.base import BuildOrder
from modelkiln.targets.tensorrt import plugins
from modelkiln.targets.tensorrt.plugins import Wanted
from modelkiln.validation import stored
from modelkiln.validation.rounds import Round
from modelkiln.validation.stage import Outcome
from modelkiln.verify import tally
from modelkiln.verify.checking import Checker
from modelkiln.verify.references import Reference
from modelkiln.verify.ties import TieProbe

_SECONDS_FOR_TIES = 60
_STEPS = """\
On the device, in this folder:

    sh build.sh        builds model.engine with trtexec, in the dialect of the TensorRT there
"""
_CHECK = """\
    python3 check.py   runs it on the inputs in checks.npz, and compares the results

check.py needs Python 3.6, numpy and TensorRT's Python module (python3-libnvinfer on JetPack). It
exits with 0 if the engine agrees, 1 if it does not, and 2 if it could not be checked.
"""


def contents(outcome: Outcome) -> Contents:
    order, engine = outcome.order, outcome.journal.report.engine
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model := ir.load(order.onnx))
    wanted = {} if engine else _plugins_wanted(model)
    commands = Commands(
        order, model, engine.plugins if engine else [*filter(None, wanted.values())]
    )
    unknown = [plugin for plugin, found in wanted.items() if found is None]
    members: dict[str, Path | str] = {
        "README.txt": _readme(outcome, commands, unknown),
        "build.sh": commands.script(),
        **published(outcome, "model.onnx", "model.onnx.data"),
    }
    if outcome.checker:
        rounds = stored.bounded(outcome.rounds, order)
        file = order.folder / "device.npz"
        members[stored.NAME] = stored.save(file, rounds, order, _near_ties(rounds, order))
        members |= {n: Path(scripts.__file__).with_name(n) for n in ("check.py", "engine.py")}
        members["tally.py"] = Path(tally.__file__)
    by_release = {}
    for release in RELEASES:
        with suppress(Lacking):
            by_release[name_of(release)] = shlex.join(["trtexec", *commands.arguments(release)])
    return Contents(members, {"trtexec": by_release})


def _plugins_wanted(model: ir.Model) -> dict[Wanted, Plugin | None]:
    """With no engine to ask: each one that a node names, and the worker's if it has it."""
    nodes = (n for n in model.graph.all_nodes() if n.op_identifier() not in model.functions)
    wanted = [Wanted.by(node) for node in nodes if plugins.is_for_a_plugin(node)]
    available = plugins.available() if wanted else []
    return {plugin: plugin.among(available) for plugin in wanted}


def _readme(outcome: Outcome, commands: Commands, unknown: Sequence[Wanted]) -> str:
    no_check = "\nThe model could not be run, so there are no results to check an engine against.\n"
    parsed = (
        f"{outcome.made[0].title} built an engine from it."
        if outcome.made
        else "No TensorRT has read it, and nothing in it was repaired for one."
    )
    opset = commands.model.opset_imports.get("")
    notes = [f"model.onnx is of opset {opset}. {parsed} An older TensorRT may lack an operator."]
    notes += [
        f"Put {printable(library)}, built for the device, in the folder plugins."
        for library in dict.fromkeys(p.library for p in commands.plugins if p.library)
    ]
    notes += [
        f"It needs the plugin {printable(str(plugin))}. Unless TensorRT brings it, put its library "
        "in the folder plugins, and add --staticPlugins=plugins/FILE after build.sh."
        for plugin in unknown
    ]
    notes.append("manifest.json has the hashes, the versions and the checks that have run.")
    return "\n".join([_STEPS + (_CHECK if outcome.checker else no_check), *notes]) + "\n"


def _near_ties(rounds: Sequence[Round], order: BuildOrder) -> stored.Ties:
    """The device has no ONNX Runtime to try noise with, so what noise can give is stored.

    Where time is short fewer are found, which can only make the check stricter.
    """
    waiting = {
        id(reference): (reference, each.checker)
        for each in rounds
        for reference in each.checker.references
        if any(array.dtype.kind != "f" for array in reference.results.values())
    }
    probe, found = TieProbe(order.onnx, order.folder, rounds[0].checker.tolerance), {}
    for key, (reference, checker) in waiting.items():
        deadline = time.monotonic() + _SECONDS_FOR_TIES / len(waiting)
        found[key] = _other_integers(probe, reference, checker, deadline)
    return found


def _other_integers(
    probe: TieProbe, reference: Reference, checker: Checker, deadline: float
) -> dict[str, tuple[Array, Array]]:
    pairs = zip(checker.outputs, reference.results.values(), strict=True)
    integers = {name: array for name, array in pairs if array.dtype.kind != "f"}
    seen: dict[str, Array] = defaultdict(lambda: np.zeros((2, 0), np.int64))
    for noisy in probe.outcomes(reference.feed, checker.padding):
        for name, wanted in integers.items():
            got = noisy[name]
            if got.shape == wanted.shape and (places := np.flatnonzero(got != wanted)).size:
                new = np.stack([places, got.ravel()[places].astype(np.int64)])
                seen[name] = np.unique(np.hstack([seen[name], new]), axis=1)
        if time.monotonic() > deadline:
            break
    return {name: (places, values) for name, (places, values) in seen.items()}
