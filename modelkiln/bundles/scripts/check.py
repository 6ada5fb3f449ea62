"""Checks an engine against the results in checks.npz: python3 check.py [ENGINE]

Exits with 0 if it agrees, 1 if it does not, and 2 if it could not be checked, as on a full GPU.
"""

import functools
import importlib
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

tally = importlib.import_module("modelkiln.verify.tally" if __package__ else "tally")

MOST_OPEN, MOST_SET_ASIDE = 0.95, 0.75


class Differs(Exception):
    pass


def bounds(wanted: Any, tolerance: "dict[str, float]", scales: "list[Any]", overall: float) -> Any:
    """How far each element may be off. `scales` are those of the channels, axis by axis."""
    if wanted.dtype.kind != "f":
        return np.zeros(wanted.size)
    scale = functools.reduce(np.minimum, scales, tally.largest_magnitude(wanted))
    share = tolerance["atol_of_max"]
    atol = np.maximum(share * scale, min(tolerance["atol"], share * overall) or tolerance["atol"])
    sizes = np.where(np.isfinite(wanted), np.abs(wanted.astype(np.float64)), 0)
    return np.ravel(atol + tolerance["rtol"] * sizes)


def errors(got: Any, wanted: Any) -> Any:
    a, b = got.ravel(), wanted.ravel()
    apart = np.maximum(np.abs(a.astype(np.float64) - b), wanted.dtype.kind != "f")
    apart[np.isnan(apart)] = np.inf
    return np.where((a == b) | ((a != a) & (b != b)), 0, apart)


def differing(got: Any, case: "dict[str, Any]", name: str, each: Any, arrays: Any) -> "list[Any]":
    """The flat places that are out of tolerance, and then those that each leeway leaves.

    The conversion stored how far the model's own rounding moves each value, and its near ties.
    """
    wanted, (overall, scales) = arrays[case["outputs"][name]], case["scales"].get(name, (0, ()))
    apart = errors(got, wanted)
    allowed = bounds(wanted, each["tolerance"], [arrays[key] for key in scales], overall)
    found = [np.flatnonzero(apart > allowed)]
    if case["is_guess"]:
        allowed[np.ravel(wanted != wanted)] = np.inf  # there the model has no answer
    for leeways in (case["own"], case["ties"]):
        if name in leeways:
            places, more = (arrays[key] for key in leeways[name])
            allowed[places] += more
        found.append(np.flatnonzero(apart > allowed))
    return found


def trimmed(results: "dict[str, Any]", plan: "dict[str, Any]") -> "dict[str, Any] | None":
    """Padded outputs, cut to their counts. None if the engine flags an overflow."""
    is_past = plan["overflow"] is not None and bool(results[plan["overflow"]].item())
    for name, count in plan["counts"].items():
        valid, length = int(results[count["output"]].item()), results[name].shape[count["axis"]]
        if valid < 0 or (valid > length) != is_past:
            raise Differs(f"The count of {name!r} is {valid} of {length}, with overflow {is_past}.")
        results[name] = results[name][(slice(None),) * count["axis"] + (slice(valid),)]
    return None if is_past else results


def paired_boxes(got: Any, wanted: Any, each: "dict[str, Any]", tallies: Any) -> "set[str]":
    """Tallies a detector's outputs on the boxes that match, and gives their names."""
    names = set()
    for group in map(tally.Detections._make, each["detections"]):
        for name, rows in (
            tally.matched(group, got, wanted, tallies.get(group.boxes)) or {}
        ).items():
            if tally.same_fillers(*rows):
                names.add(name)
                if tallies:
                    tallies[name].add(*rows)
    return names


def check_round(engine: Any, arrays: Any, plan: "dict[str, Any]", each: "dict[str, Any]") -> str:
    cases, budget = each["cases"], each["budget"]
    tallies = {name: tally.Tally(name) for name in cases[0]["outputs"]}
    ties: Counter[str] = Counter()
    set_aside: Counter[str] = Counter()
    compared, overflows, saw_values = 0, 0, False
    engine.select(each["profile"])
    for turn, case in enumerate([cases[0], *cases]):  # a second run shows state that is kept
        feed = {name: arrays[key] for name, key in case["inputs"].items()}
        at = f"At { {name: array.shape for name, array in feed.items()} } ({case['label']})"
        try:
            results = trimmed(engine.run(feed), plan)
        except (Differs, RuntimeError, KeyError) as error:
            raise Differs(f"{at}: {error!r}") from None
        if results is None:
            if case["label"].startswith("sample"):
                raise Differs(f"{at}, the engine says that a size went past its bound.")
            overflows += bool(turn)
            continue
        compared += bool(turn)
        saw_values |= all(array.size for array in results.values())
        is_tallied = bool(turn) and case["held_out"]
        expected = {name: arrays[key] for name, key in case["outputs"].items()}
        paired = paired_boxes(results, expected, each, tallies if is_tallied else {})
        for name, wanted in expected.items():
            if name in paired:
                continue
            got = results.get(name)
            if got is None or got.shape != wanted.shape:
                if got is not None and 0 < abs(got.size - wanted.size) <= case["elements"].get(
                    name, 0
                ):
                    set_aside[name] += bool(turn)
                    continue
                found = "is missing" if got is None else f"has the shape {got.shape}"
                raise Differs(f"{at}, {name!r} {found}, and should have {wanted.shape}.")
            is_judged = budget and tally.same_fillers(got, wanted)
            if is_judged and (not each["judges_each"] or tally.is_near(got, wanted)):
                if is_tallied:
                    tallies[name].add(got, wanted)
                continue
            out_of_tolerance, decided, places = differing(got, case, name, each, arrays)
            set_aside[name] += (
                bool(turn) and out_of_tolerance.size - decided.size > wanted.size * MOST_OPEN
            )
            if places.size:
                raise Differs(
                    f"{at}, {name!r} differs in {places.size} of {wanted.size} places. The first "
                    f"is {got.flat[places[0]]}, and should be {wanted.flat[places[0]]}."
                )
            ties[name] += decided.size * bool(turn)
    if not compared or (overflows and not saw_values):
        raise Differs("The engine says of every input that a size went past its bound.")
    for name, count in ties.items():
        if count > each["most_ties"][name]:
            raise Differs(f"{count} values of {name!r} differ, too many to be near ties.")
    for name, count in set_aside.items():
        if count > MOST_SET_ASIDE * compared:
            raise Differs(f"On {count} of {compared} inputs, ties decide nearly all of {name!r}.")
    for name, sums in tallies.items():
        missed = budget and tally.shortfall(sums.figures(), budget)
        if missed:
            raise Differs(f"Over {compared} inputs, {name!r} has {missed}.")
    source = "model.onnx" if each["against_onnx"] else "the model"
    notes = [f" {sum(ties.values())} values differ at near ties."] * any(ties.values())
    most = max(set_aside.values(), default=0)
    notes += [f" On {most} of them, an output was set aside for its ties."] * bool(most)
    notes += [f" {overflows} more went past a bound, and were not compared."] * bool(overflows)
    return f"It agrees with {source} on {compared} inputs.{''.join(notes)}"


def main() -> int:
    here = Path(__file__).resolve().parent
    file = Path(sys.argv[1]) if sys.argv[1:] else here / "model.engine"
    try:
        arrays = np.load(str(here / "checks.npz"))
        plan = json.loads(arrays["plan"].tobytes().decode())
        plugins = sorted(here.glob("plugins/*.so*"))
        engine = importlib.import_module("engine").Engine(
            file, plugins, plan["options"]["dla_core"]
        )
        engine.load_weights(plan["options"])
    except Exception as error:
        print(f"NOT CHECKED: {error}")
        return 2
    for each in plan["rounds"]:
        try:
            with np.errstate(all="ignore"):
                print(f"Profile {each['profile']}: {check_round(engine, arrays, plan, each)}")
        except (Differs, RuntimeError) as error:
            said = str(error).encode("ascii", "backslashreplace").decode()
            print(f"FAILED on profile {each['profile']}. {said}")
            return 1
        except Exception as error:
            print(f"NOT CHECKED on profile {each['profile']}: {error!a}")
            return 2
    print(f"PASSED on {engine.title}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
