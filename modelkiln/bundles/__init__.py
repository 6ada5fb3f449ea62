"""Archives for deploying a result."""

from __future__ import annotations

from modelkiln.bundles import device, triton
from modelkiln.bundles.bundle import pack
from modelkiln.validate.stage import Outcome

_CONTENTS = {"device": device.contents, "triton": triton.contents}


def make(outcome: Outcome) -> None:
    """Publishes the bundles that the spec asks for."""
    for name, contents in _CONTENTS.items():
        if name in outcome.request.spec.bundles:
            file = pack(outcome.order.folder / f"{name}.zip", contents(outcome), outcome)
            outcome.journal.publish([file], outcome.request.folder)
