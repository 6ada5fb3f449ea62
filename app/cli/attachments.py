"""The files that `modelkiln convert` adds to a result: logs, dumps and the report as Markdown."""

from __future__ import annotations

from pathlib import Path

from modelkiln.contracts.events import Dumped, Event, Logged
from modelkiln.contracts.report import STAGES, Artifact, Report
from modelkiln.render import markdown
from modelkiln.results.ownership import MARKDOWN, Earlier


def expected(out: Path) -> list[str]:
    """Which dumps a job makes is known only at its end, but they are much like the last one's."""
    dumps = [name for name in Earlier(out).listed if name.startswith("dumps/")]
    return [MARKDOWN, *(f"logs/{stage}.log" for stage in STAGES), "dumps/export-1-onnx.txt", *dumps]


class Attachments:
    def __init__(self, folder: Path) -> None:
        self._folder, self._names = folder, set[str]()

    def save(self, event: Event) -> None:
        if isinstance(event, Logged):
            self._write(f"logs/{event.stage}.log", event.text, "a")
        elif isinstance(event, Dumped):
            self._write(f"dumps/{event.stage}-{event.round}-{event.name}", event.text, "w")

    def added_to(self, report: Report) -> Report:
        """Writes the Markdown, and gives the report with every attachment listed."""
        self._write(MARKDOWN, markdown.render(report), "w")
        files = [
            Artifact.of(self._folder / name).model_copy(update={"name": name})
            for name in sorted(self._names)
        ]
        return report.model_copy(update={"attachments": files})

    def _write(self, name: str, text: str, mode: str) -> None:
        self._names.add(name)
        (self._folder / name).parent.mkdir(exist_ok=True)
        with (self._folder / name).open(mode, encoding="utf-8") as file:
            file.write(text)
