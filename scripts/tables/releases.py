"""What each release of TensorRT adds to the one before it."""

from modelkiln.contracts.releases import JETPACKS, OPSETS, Release
from modelkiln.targets.releases import operators
from modelkiln.targets.releases.forms import FORMS
from scripts.tables.markdown import table

PAGE = "reference/releases.md"


def text() -> str:
    firsts = {*OPSETS, *JETPACKS.values(), *operators.OPERATORS.values()}
    firsts |= {*operators.INTEGERS.values(), *(form.since for form in FORMS if form.is_rewritten)}
    rows = [_row(Release(*first)) for first in sorted(firsts)]
    return f"""
# TensorRT releases

A job with a [`tensorrt_release`](../guides/jetson.md) holds its graph to this table, and repairs
what the release lacks. A name such as `10.x` means the oldest release of that series.

{table(["TensorRT", "JetPack", "Opset", "Adds"], rows)}
"""


def _row(release: Release) -> list[str]:
    def new(since: dict[str, Release]) -> str:
        return ", ".join(op for op, first in since.items() if first == release)

    parts = [new(operators.OPERATORS)]
    for kind, since in (("integers", operators.INTEGERS), ("booleans", operators.BOOLEANS)):
        parts.append(new(since) and f"{new(since)} on {kind}")
    for form in FORMS:
        if form.since == release:
            names = form.operators.split()
            parts.append(f"{' and '.join(names) if len(names) < 3 else 'A step'} {form.what}")
    if release == operators.FIRST:
        parts = [f"{len(new(operators.OPERATORS).split())} operators"]
    jetpacks = ", ".join(name for name, own in JETPACKS.items() if own == release)
    return [str(release), jetpacks, str(release.opset), "; ".join(filter(None, parts))]
