"""device.zip: all that a GPU with no worker needs to build the engine and to check it.

- `model.onnx`, `model.onnx.data` and `state.npz` are the job's own files, where it has them.
- `build.sh` has the trtexec command for each release of TensorRT, and picks the installed one's.
- `checks.npz` has test inputs and their results. `check.py` compares an engine with them, by the
  job's tolerance or accuracy budget on every profile. It imports `engine.py` and `tally.py`.
- `manifest.json` has the hashes, the versions, the checks that ran, the warnings' codes and each
  release's command. `README.txt` says what to run.
"""

from __future__ import annotations

import shlex
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from modelkiln.bundles import scripts
from modelkiln.bundles.bundle import Contents, Outcome, published
from modelkiln.bundles.trtexec import Commands, Lacking
from modelkiln.contracts.codes import Code
from modelkiln.contracts.plugins import Plugin
from modelkiln.contracts.refusal import Refusal
from modelkiln.contracts.releases import release_of
from modelkiln.extensions import libraries
from modelkiln.extensions.plugin_nodes import Wanted, is_for_a_plugin
from modelkiln.graph.feeds import Array
from modelkiln.render.lines import printable
from modelkiln.sources.base import ResultPath
from modelkiln.targets.base import BuildOrder
from modelkiln.validate import stored
from modelkiln.validate.rounds import Round, rounds_of
from modelkiln.verify import onnx_reference, tally
from modelkiln.verify.checker import Checker
from modelkiln.verify.compare import atol_by_channel
from modelkiln.verify.referee import CAUSES, TIMES_OWN_ERROR, Cause, Spread, allowance, distance
from modelkiln.verify.references import Reference

_SECONDS_FOR_LEEWAYS = 60
_STEPS = """\
On the device, in this folder:

    sh build.sh        builds model.engine with trtexec, using the flags of the installed TensorRT
"""
_CHECK = """\
    python3 check.py   runs it on the inputs in checks.npz, and compares the results

check.py needs Python 3.6, numpy and TensorRT's Python module (python3-libnvinfer on JetPack). It
exits with 0 if the engine agrees, 1 if it does not, and 2 if it could not be checked.
"""


def contents(outcome: Outcome) -> Contents:
    order, engine = outcome.order, outcome.report.engine
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model := ir.load(order.onnx))
    wanted = {} if engine else _plugins_wanted(model)
    commands = Commands(
        order, model, engine.plugins if engine else [*filter(None, wanted.values())]
    )
    if name := outcome.spec.tensorrt_release:
        commands.oldest = release_of(name)
        _check_it_builds(commands)
    unknown = [plugin for plugin, found in wanted.items() if found is None]
    members: dict[str, Path | str] = {
        "README.txt": _readme(outcome, commands, unknown),
        "build.sh": commands.script(),
        **published(outcome, "model.onnx", "model.onnx.data"),
    }
    if outcome.order.checker:
        rounds = stored.bounded(rounds_of(outcome.order.checker, order), order)
        file = order.folder / "device.npz"
        members[stored.NAME] = stored.save(file, rounds, order, _leeways(rounds, order))
        members |= {n: Path(scripts.__file__).with_name(n) for n in ("check.py", "engine.py")}
        members["tally.py"] = Path(tally.__file__)
    by_release = {}
    for release in commands.releases:
        with suppress(Lacking):
            by_release[str(release)] = shlex.join(["trtexec", *commands.arguments(release)])
    return Contents(members, {"trtexec": by_release})


def _check_it_builds(commands: Commands) -> None:
    try:
        commands.arguments(commands.oldest)
    except Lacking as why:
        raise Refusal(
            Code.OPTION_UNAVAILABLE,
            f"{commands.oldest.title} cannot build this bundle. {why}",
            "Name a later `tensorrt_release`, or convert without what this one lacks.",
        ) from None


def _plugins_wanted(model: ir.Model) -> dict[Wanted, Plugin | None]:
    """With no engine to ask: each one that a node names, and the worker's if it has it."""
    nodes = (n for n in model.graph.all_nodes() if n.op_identifier() not in model.functions)
    wanted = [Wanted.by(node) for node in nodes if is_for_a_plugin(node)]
    available = libraries.available_plugins() if wanted else []
    return {plugin: plugin.among(available) for plugin in wanted}


def _readme(outcome: Outcome, commands: Commands, unknown: Sequence[Wanted]) -> str:
    no_check = "\nThe model could not be run, so there are no results to check an engine against.\n"
    opset = commands.model.opset_imports.get("")
    notes = [f"model.onnx is of opset {opset}. {_made_for(outcome, commands)}"]
    newer = None
    for release in commands.releases:
        try:
            commands.arguments(release)
        except Lacking as why:
            needs = f"build.sh needs TensorRT {newer} or later. " if newer else ""
            notes.append(f"{needs}{why}")
            break
        newer = release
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
    return "\n".join([_STEPS + (_CHECK if outcome.order.checker else no_check), *notes]) + "\n"


def _made_for(outcome: Outcome, commands: Commands) -> str:
    if outcome.spec.tensorrt_release:
        title = commands.oldest.title
        return (
            f"It was made for {title}, from a table of what that supports. No TensorRT has read it."
        )
    parsed = (
        f"{outcome.made[0].title} built an engine from it."
        if outcome.made
        else "No TensorRT has read it, and nothing in it was repaired for one."
    )
    return (
        f"{parsed} If the device's TensorRT lacks an operator, convert with tensorrt_release set."
    )


def _leeways(rounds: Sequence[Round], order: BuildOrder) -> stored.Leeways:
    """The device has no model to run again, so what the referee would allow is stored.

    Where time is short less is found, which can only make the check stricter.
    """
    waiting = {
        id(own): (reference, each.checker)
        for each in rounds
        for own, reference in zip(
            each.checker.references,
            onnx_reference.standing_in(each.checker, order.onnx).references,
            strict=True,
        )
    }
    found: dict[tuple[int, str], stored.Leeway] = {}
    for key, (reference, checker) in waiting.items():
        spreads = _spreads(reference, checker, _SECONDS_FOR_LEEWAYS / len(waiting))
        for name, path in zip(checker.outputs, reference.results, strict=True):
            found[key, name] = _leeway(reference, path, spreads, checker)
    return found


def _spreads(reference: Reference, checker: Checker, seconds: float) -> dict[Cause, Spread]:
    assert reference.latitude is not None
    found = {}
    for cause in CAUSES:
        deadline = time.monotonic() + seconds / len(CAUSES)
        for spread in reference.latitude.spreads(cause, checker.tolerance):
            found[cause] = spread
            is_enough = cause == "rounding" and spread.runs > reference.latitude.usual_runs
            if is_enough or time.monotonic() > deadline:
                break
    return found


def _leeway(
    reference: Reference, path: ResultPath, spreads: dict[Cause, Spread], checker: Checker
) -> stored.Leeway:
    wanted, scales = reference.results[path], reference.scales.get(path)
    # What is far within the tolerance anyway would only make the file larger.
    least = (
        atol_by_channel(wanted, checker.tolerance, scales) / 4 if wanted.dtype.kind == "f" else 0
    )

    plain = reference.latitude and reference.latitude.plain
    reordered = distance(plain.results[path], wanted, checker.tolerance) if plain else None

    def sparse(*causes: Cause) -> tuple[Array, Array] | None:
        found = [spreads[cause].distances.get(path) for cause in causes if cause in spreads]
        found += [reordered] * ("open" in causes)
        if not (
            alike := [each for each in found if each is not None and each.shape == wanted.shape]
        ):
            return None
        allowed = allowance(np.maximum.reduce(alike), wanted, scales)
        places = np.flatnonzero(allowed > least)
        return (places, allowed.flat[places]) if places.size else None

    sizes = [
        spreads[cause].sizes.get(path, 0) for cause in ("rounding", "open") if cause in spreads
    ]
    elements = TIMES_OWN_ERROR * max(sizes, default=0)
    return stored.Leeway(sparse("rounding", "open"), sparse("decision"), elements)
