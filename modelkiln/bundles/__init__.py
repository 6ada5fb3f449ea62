"""Archives for deploying a result."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from modelkiln.bundles import device, triton
from modelkiln.bundles.bundle import Outcome, pack
from modelkiln.contracts.report import Finding

_CONTENTS = {"device": device.contents, "triton": triton.contents}


def make(outcome: Outcome) -> Iterator[tuple[Path, Sequence[Finding]]]:
    """Writes each bundle that the spec asks for, and gives its file and its warnings."""
    for name, contents_of in _CONTENTS.items():
        if name in outcome.spec.bundles:
            contents = contents_of(outcome)
            yield pack(outcome.order.folder / f"{name}.zip", contents, outcome), contents.warnings
