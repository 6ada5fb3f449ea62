"""TensorRT's releases: their names, the JetPacks that carry them, and what a spec may ask of each.

`modelkiln.targets.releases` has each release's operators, and docs/reference/releases.md the table.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from pydantic import Field

from modelkiln.contracts.engine_options import EngineOptions
from modelkiln.contracts.fields import field_error
from modelkiln.contracts.places import Frozen


class Release(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"

    @property
    def title(self) -> str:
        return f"TensorRT {self}"

    @property
    def opset(self) -> int:
        """The newest that its parser is known to read."""
        return max(opset for first, opset in OPSETS.items() if first <= self)


OPSETS = {(8, 2): 13, (8, 4): 17, (10, 0): 20, (10, 9): 21, (10, 14): 23, (10, 15): 24}
"""By the first release that reads each, from onnx-tensorrt's operators.md and TensorRT's changelog.

A release has the opset of the newest operator that it is known to take, and may read a newer one.
"""
JETPACKS = {
    "4.6.1": Release(8, 2),
    "5.0": Release(8, 4),
    "5.1": Release(8, 5),
    "6.0": Release(8, 6),
    **dict.fromkeys(("6.1", "6.2"), Release(10, 3)),
    **dict.fromkeys(("7.0", "7.1"), Release(10, 13)),
    "7.2": Release(10, 16),
}
"""The TensorRT in each JetPack, as its users report it."""
_MINORS = {8: (2, 4, 5, 6), 10: range(17), 11: range(100)}
_OPTIONS_SINCE = {
    "optimization_level": Release(8, 6),
    "version_compatible": Release(8, 6),
    "ampere_plus": Release(8, 6),
    "same_compute_capability": Release(10, 9),
    "building several profiles": Release(10, 0),
    "strip_weights": Release(10, 0),
    "weight_streaming": Release(10, 1),
}
_WITHOUT_DLA = Release(10, 8), Release(11, 3)
BF16_SINCE = Release(10, 14)
"""Earlier ones compute in bf16, but do not list opset 22, which a graph in it needs."""
FP8_SINCE = Release(10, 3)
"""The first with fp8 convolutions."""
DLA_TAKES_QDQ_SINCE = Release(11, 0)

_NAME = re.compile(
    r"(?:(?P<jetpack>jetpack|jp)|tensorrt|trt)?[ _-]*v?"
    r"(?P<major>[0-9]{1,2})(?:\.(?:x|(?P<minor>[0-9]{1,2})(?:\.(?P<patch>[0-9]{1,2}|x))?"
    r"(?:\.[0-9]{1,3})?(?:[-+][\w.+-]{1,30})?))?",
    re.ASCII,
)
_KNOWN = (
    "name TensorRT 8.2, 8.4, 8.5, 8.6, 10.0 to 10.16 or 11.x, or JetPack 4.6.1 to 7.2, as in "
    '"10.3" or "JetPack 6.1"'
)


class AskedRelease(Frozen):
    """The TensorRT release that the graph was made for.

    The graph was checked against modelkiln's table of what that release supports. No builder has
    read it.
    """

    tensorrt: str = Field(description="The release of TensorRT, such as `8.6`.")
    jetpack: str | None = Field(None, description="The release of JetPack, if the spec named one.")
    opset: int = Field(description="The newest opset that this release's parser is known to read.")


def read_name(value: Any) -> Any:
    """Gives "8.6" or "JetPack 6.1". With no minor number, a name means the oldest that it can."""
    if type(value) is float and value in (10.1, 11.1):
        raise ValueError(f"as a number, {value} may be {value} or {value}0; put it in quotes")
    if type(value) not in (str, int, float):
        return value
    if not (name := _NAME.fullmatch(str(value).strip().lower())):
        raise ValueError(f"is not the name of a release; {_KNOWN}")
    major, minor = int(name["major"]), int(name["minor"]) if name["minor"] else None
    if name["jetpack"]:
        return f"JetPack {_jetpack(major, minor, name['patch'])}"
    minors = _MINORS.get(major, ())
    if not minors or (minor is not None and minor not in minors):
        raise ValueError(f"is not a release of TensorRT that there is a table for; {_KNOWN}")
    return str(Release(major, minors[0] if minor is None else minor))


def _jetpack(major: int, minor: int | None, patch: str | None) -> str:
    if (major, minor) == (4, 6) and patch in (None, "0"):
        raise ValueError(
            "JetPack 4.6 has TensorRT 8.0, which is too old, and its updates from 4.6.1 on have "
            '8.2; write "JetPack 4.6.1" if the device has one of those'
        )
    start = f"{major}." if minor is None else f"{major}.{minor}."
    if found := next((name for name in JETPACKS if f"{name}.".startswith(start)), None):
        return found
    raise ValueError(f"is not a JetPack that there is a table for; {_KNOWN}")


def release_of(name: str) -> Release:
    """`name` is as `read_name` gives it."""
    return JETPACKS.get(name.removeprefix("JetPack ")) or Release(*map(int, name.split(".")))


def asked(name: str) -> AskedRelease:
    release, jetpack = release_of(name), name.partition(" ")[2] or None
    return AskedRelease(tensorrt=str(release), jetpack=jetpack, opset=release.opset)


def lacking_option(release: Release, options: EngineOptions) -> tuple[str, str] | None:
    """Gives the first field of the options that the release cannot honour, and the reason."""
    wanted = {
        "optimization_level": "optimization_level" * (options.optimization_level is not None),
        "version_compatible": "version_compatible" * options.version_compatible,
        "hardware_compatibility": options.hardware_compatibility,
        "profiles": "building several profiles" * (len(options.profiles) > 1),
        "strip_weights": "strip_weights" * options.strip_weights,
        "weight_streaming": "weight_streaming" * options.weight_streaming,
    }
    for field, what in wanted.items():
        if what and release < (since := _OPTIONS_SINCE[what]):
            return field, f"{what} needs {since.title} or later"
    return None


def check_against(name: str, precision: str, opset: int | None, options: EngineOptions) -> None:
    """Raises a field error for what the rest of the spec asks, and the release lacks."""
    release = release_of(name)
    if opset is not None and opset > release.opset:
        raise field_error("opset", f"{release.title} reads up to opset {release.opset}")
    if precision == "bf16" and release < BF16_SINCE:
        raise field_error(
            "precision",
            f"a graph in bf16 is of opset 22, and {release.title} lists opsets up to "
            f"{release.opset}; use fp16, or {BF16_SINCE.title} or later",
        )
    if precision == "fp8" and release < FP8_SINCE:
        raise field_error(
            "precision",
            f"{release.title} lacks fp8 convolutions; use int8, or {FP8_SINCE.title} or later",
        )
    if lacking := lacking_option(release, options):
        raise field_error(f"engine.{lacking[0]}", f"{lacking[1]}, and the spec names {release}")
    if options.dla_core is None:
        return
    if _WITHOUT_DLA[0] <= release <= _WITHOUT_DLA[1]:
        raise field_error("engine.dla_core", f"{release.title} has no DLA; remove it")
    if precision == "int8" and release < DLA_TAKES_QDQ_SINCE:
        raise field_error(
            "engine.dla_core",
            f"the DLA of {release.title} takes int8 only from its own calibration, and no graph "
            "with Q/DQ nodes; use fp16 on the DLA, or remove dla_core for int8 on the GPU",
        )
