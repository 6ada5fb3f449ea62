import sys
import textwrap
from contextlib import ExitStack
from pathlib import Path

import pytest

from modelkiln import Converter, Limits
from modelkiln.sandbox import launcher
from tests.conftest import Conversion

STAND_IN = (sys.executable, "-P", str(Path(__file__).with_name("python_as_model.py")))


@pytest.fixture(scope="session")
def python_converter():
    with ExitStack() as stack:

        def start(**options):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(launcher, "_COMMAND", STAND_IN)
                return stack.enter_context(Converter(**options))

        start.shared, start.unconfined = start(), start(confine=False)
        yield start


@pytest.fixture
def take_over(python_converter, tmp_path):
    """Runs Python in a job's process, under a cap on time and memory."""

    def run(code, converter=python_converter.shared, sidecars=False, trailer=b"", **limits):
        imports = "import ctypes, fcntl, os, resource, signal, socket, sys, threading, time\n"
        imports += "from pathlib import Path\nfrom modelkiln.contracts.events import *\n"
        (model := tmp_path / "model.py").write_bytes(
            (imports + textwrap.dedent(code)).encode() + b"\0" + trailer
        )
        events, out = [], tmp_path / "out"
        capped = Limits(**{"seconds": 60, "memory": 10**9, "diagnosis_seconds": 0} | limits)
        report = converter.convert(
            model, out, on_event=events.append, limits=capped, sidecars=sidecars
        )
        return Conversion(report, out, events)

    return run
