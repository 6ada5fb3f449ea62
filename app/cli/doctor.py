"""`modelkiln doctor`: checks the set-up, and says what to fix."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from dataclasses import asdict

from app.operations.doctor import examine
from app.operations.doctor.findings import Finding
from modelkiln.render.lines import Line, joined, takes_colour

_COLOURS = {"ok": "green", "skipped": "dim", "warning": "yellow", "fault": "red"}


def run(options: Namespace) -> int:
    found = []
    for finding in examine(options.data_dir, with_machine=not options.skip_machine):
        found.append(finding)
        if not options.json:
            print(joined(_lines(finding), takes_colour(sys.stdout)), end="", flush=True)
    works = all(finding.status != "fault" for finding in found)
    if options.json:
        print(json.dumps({"ok": works, "findings": list(map(asdict, found))}, indent=2))
    return 0 if works else 1


def _lines(finding: Finding) -> list[Line]:
    status = (f"{finding.status:9}", _COLOURS[finding.status])
    lines: list[Line] = [[status, f"{finding.check:13}{finding.detail}"]]
    return [*lines, [" " * 22, finding.fix]] if finding.fix else lines
