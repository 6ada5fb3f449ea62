"""A real worker with no converter in it, so it starts at once and its jobs take no time.

Its first argument is JSON: `confined`, and `recording`, a file of the events and the report to give
for every job. A model whose text is `hold PATH` runs until that file exists. One of `write BYTES`
needs that much disk for a moment. The artifact is the model's text, reversed.
"""

import json
import sys
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter

from modelkiln import Report
from modelkiln.contracts.events import Event, Logged
from modelkiln.contracts.machine import Machine
from modelkiln.contracts.report import Artifact
from modelkiln.contracts.targets import TARGET_FACTS
from workers import __main__ as worker

Recording = TypeAdapter(tuple[list[Event], Report])


class StandIn(AbstractContextManager):
    def __init__(self, *_, confined=True, recording=None, targets=tuple(TARGET_FACTS), **_settings):
        self._targets = list(targets)
        self._confined, self._events, self._report = confined, [], Report(status="succeeded")
        if recording:
            self._events, self._report = Recording.validate_json(Path(recording).read_bytes())

    def __exit__(self, *_):
        pass

    def machine(self):
        why = None if self._confined else "It is a stand-in."
        facts = {"confined": self._confined, "not_confined_because": why}
        return Machine(architecture="x86_64", targets=self._targets, **facts)

    def identity(self):
        return "a stand-in"

    def convert(self, model, out, _spec, *, on_event, cancel, **_):
        text = model.read_text(errors="replace")
        if text.startswith("hold "):
            on_event(Logged(stage="inspect", round=1, text="holding\n"))
            while not Path(text.removeprefix("hold ")).exists():
                if cancel.wait(0.02):
                    return Report().cancelled(during="inspect")
            on_event(Logged(stage="inspect", round=1, text="let go\n"))
        if text.startswith("write "):
            with out.with_name("written").open("wb") as file:
                file.write(bytes(int(text.split()[1])))
        for event in self._events:
            on_event(event)
        out.mkdir()
        (out / "model.onnx").write_text(text[::-1])
        return self._report.model_copy(update={"artifacts": [Artifact.of(out / "model.onnx")]})


if __name__ == "__main__":
    worker.Converter = partial(StandIn, **json.loads(sys.argv.pop(1)))
    sys.exit(worker.main())
