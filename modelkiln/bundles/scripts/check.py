"""Checks an engine against the results in checks.npz: python3 check.py [ENGINE]

Exits with 0 if it agrees, 1 if it does not, and 2 if it could not be checked.
"""

# ruff: noqa: B905

import importlib
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

tally = importlib.import_module("modelkiln.verify.tally" if __package__ else "tally")

SMALLEST_MASK = 9000


class Differs(Exception):
    pass


def largest(wanted: Any) -> float:
    """But for a mask's -1e9, beside which any error would look small."""
    values = wanted[np.isfinite(wanted)]
    sizes = np.abs(values)
    most = float(sizes.max()) if sizes.size else 0.0
    if most >= SMALLEST_MASK:
        masks = (sizes > 0.99 * most) & ((values < 0) | (most >= 1000 * SMALLEST_MASK))
        if not masks.all() and 0 < sizes[~masks].max() < most / 50:
            return float(sizes[~masks].max())
    return most


def differing(got: Any, wanted: Any, tolerance: "dict[str, float]") -> Any:
    """The flat places that are out of tolerance."""
    if wanted.dtype.kind != "f":
        return np.flatnonzero(got != wanted)
    atol = max(tolerance["atol"], tolerance["atol_of_max"] * largest(wanted))
    a, b = got.astype(np.float64).ravel(), wanted.astype(np.float64).ravel()
    near = np.isfinite(b) & (np.abs(a - b) <= atol + tolerance["rtol"] * np.abs(b))
    return np.flatnonzero(~(near | (a == b) | (np.isnan(a) & np.isnan(b))))


def trimmed(results: "dict[str, Any]", plan: "dict[str, Any]") -> "dict[str, Any] | None":
    """Padded outputs, cut to their counts. None if the engine says that it had no room."""
    is_past = plan["overflow"] is not None and bool(results[plan["overflow"]].item())
    for name, count in plan["counts"].items():
        valid, length = int(results[count["output"]].item()), results[name].shape[count["axis"]]
        if valid < 0 or (valid > length) != is_past:
            raise Differs(f"The count of {name!r} is {valid} of {length}, with overflow {is_past}.")
        results[name] = results[name][(slice(None),) * count["axis"] + (slice(valid),)]
    return None if is_past else results


def is_tie(got: Any, places: Any, stored: "list[Any]") -> bool:
    """The conversion stored each integer that noise within the tolerance could give."""
    return bool(stored) and set(zip(places, got.ravel()[places])) <= set(zip(*stored))


def check_round(engine: Any, arrays: Any, plan: "dict[str, Any]", each: "dict[str, Any]") -> str:
    cases, budget = each["cases"], each["budget"]
    tallies = {name: tally.Tally(name) for name in cases[0]["outputs"]}
    ties: Counter[str] = Counter()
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
        for name, key in case["outputs"].items():
            wanted, got = arrays[key], results.get(name)
            if got is None or got.shape != wanted.shape:
                found = "is missing" if got is None else f"has the shape {got.shape}"
                raise Differs(f"{at}, {name!r} {found}, and should have {wanted.shape}.")
            is_judged = budget and tally.same_fillers(got, wanted)
            if is_judged and (not each["judges_each"] or tally.is_near(got, wanted)):
                if turn and case["held_out"]:
                    tallies[name].add(got, wanted)
                continue
            places = differing(got, wanted, each["tolerance"])
            stored = [arrays[key] for key in case["ties"].get(name, ())]
            if places.size and not is_tie(got, places, stored):
                raise Differs(
                    f"{at}, {name!r} differs in {places.size} of {wanted.size} places. The first "
                    f"is {got.flat[places[0]]}, and should be {wanted.flat[places[0]]}."
                )
            ties[name] += places.size * bool(turn)
    if not compared or (overflows and not saw_values):
        raise Differs("The engine says of every input that a size went past its bound.")
    for name, count in ties.items():
        if count > each["most_ties"][name]:
            raise Differs(f"{count} integers of {name!r} differ, too many to be near ties.")
    for name, sums in tallies.items():
        missed = budget and tally.shortfall(sums.figures(), budget)
        if missed:
            raise Differs(f"Over {compared} inputs, {name!r} has {missed}.")
    source = "model.onnx" if each["against_onnx"] else "the model"
    notes = [f" {sum(ties.values())} integers differ at near ties."] * any(ties.values())
    notes += [f" {overflows} more went past a bound, and were not compared."] * bool(overflows)
    return f"It agrees with {source} on {compared} inputs.{''.join(notes)}"


def main() -> int:
    here = Path(__file__).resolve().parent
    file = Path(sys.argv[1]) if sys.argv[1:] else here / "model.engine"
    try:
        arrays = np.load(str(here / "checks.npz"))
        plan = json.loads(arrays["plan"].tobytes().decode())
        plugins, dla_core = sorted(here.glob("plugins/*.so*")), plan["options"]["dla_core"]
        engine = importlib.import_module("engine").Engine(file, plugins, dla_core)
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
