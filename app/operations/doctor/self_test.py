"""The GPU's self-test, as findings."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from pathlib import Path

from app.operations.doctor.findings import Finding
from modelkiln.runners import self_test
from modelkiln.runners.self_test import Step

_CHECK = "self-test"


def examine(data_dir: Path) -> Finding:
    """Runs it as a program, since it forks, and this process has threads and connections."""
    place = ["--data-dir", str(data_dir)] if os.access(data_dir, os.W_OK) else []
    command = [sys.executable, "-P", "-m", self_test.__name__, "--json", *place]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    try:
        steps = [Step(**step) for step in json.loads(done.stdout)["steps"]]
    except ValueError:
        said = "".join(done.stderr.strip().splitlines()[-1:])
        return Finding(_CHECK, "fault", f"It did not run: {said}", "Run `modelkiln self-test`.")
    if (last := steps[-1]).status == "fault":
        detail = f"The step `{last.name}` fails ({last.place}). {last.detail}"
        return Finding(_CHECK, "warning" if last.place == "fork" else "fault", detail, last.fix)
    where = "in a confined job and its fork" if last.status == "ok" else "tried only unconfined"
    return Finding(_CHECK, "ok", f"CUDA, memory, a kernel and the GPU's lock work, {where}.")
