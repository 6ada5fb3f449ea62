"""The README's commands work, and the docs list what the code has."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from app.cli.arguments import parser
from app.settings import Settings
from modelkiln import Input, Spec
from modelkiln.contracts import precision, report
from modelkiln.converter import ARTIFACT_NAMES
from scripts import tables
from tests.running import ROOT, environment, eventually
from tests.spec_text import parse_spec

# An archive's fields have a page of their own, and a check's trials are left to the schema.
REPORT_PARTS = [
    *(report.Report, report.Stage, report.ModelInfo, report.Output, report.Artifact, report.Engine),
    *(report.Attempt, report.Check, report.Finding, report.Failure, report.Divergence),
    *(report.Blocker, report.Reproducer, report.Location, report.Call),
    *(report.Repair, report.DeclinedRepair, report.Count),
    *(precision.Lowering, precision.Layer),
]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readmes_commands_convert_the_example(tmp_path, need, tensorrt):
    need("curl")
    need("make")
    shutil.copy(ROOT / "Makefile", tmp_path)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / ".venv").symlink_to(Path(sys.executable).parent.parent)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    quickstart = tmp_path / "examples/quickstart.py"
    quickstart.write_text(quickstart.read_text().replace(":8000", f":{port}"))
    start, *uses = [b for b in blocks("README.md", "sh") if not b.startswith("make test")]
    assert start.split("#")[0].split() == ["make", "run"]

    log, options = tmp_path / "serve.log", {"cwd": tmp_path, "env": environment(port=port)}
    already_installed = ["make", "--old-file=install", "run"]
    with (
        log.open("w") as file,
        subprocess.Popen(already_installed, stderr=file, start_new_session=True, **options) as make,
    ):
        try:
            eventually(lambda: "Listening" in log.read_text())
            for commands in uses:
                script = commands.replace(":8000", f":{port}")
                subprocess.run(["bash", "-euo", "pipefail", "-c", script], check=True, **options)
        finally:
            os.killpg(make.pid, signal.SIGTERM)
    for folder in ("out", "out/cli"):
        assert json.loads((tmp_path / folder / "report.json").read_text())["status"] == "succeeded"
    for engine in ("out/model.engine", "out/cli/model.engine", "out/curl.engine"):
        assert (tmp_path / engine).stat().st_size > 10_000


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("docs/report.md", [name for part in REPORT_PARTS for name in part.model_fields]),
        ("docs/report.md", ARTIFACT_NAMES),
        ("docs/spec.md", [*Spec.model_fields, *Input.model_fields]),
    ],
)
def test_the_page_lists_every_name(page, names):
    text = (ROOT / page).read_text()
    assert [name for name in names if f"`{name}`" not in text] == []


def test_the_operators_pages_list_every_setting_command_and_flag():
    pages = ("running.md", "production.md", "security.md")
    text = "".join((ROOT / "docs" / page).read_text() for page in pages)
    assert [
        name for name in Settings.model_fields if f"`MODELKILN_{name.upper()}" not in text
    ] == []
    [commands] = parser()._subparsers._group_actions
    for name, command in commands.choices.items():
        assert re.search(rf"`modelkiln {name}\b", text), name
        flags = set(command._option_string_actions) - {"-h", "--help"}
        assert [flag for flag in flags if not re.search(rf"{flag}\b", text)] == []


@pytest.mark.parametrize("page", sorted(page.name for page in ROOT.glob("docs/*.md")))
def test_the_pages_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https:)([^#)]+)[#)]", (ROOT / "docs" / page).read_text())
    assert [link for link in links if not (ROOT / "docs" / link).is_file()] == []


def test_the_api_page_lists_every_route(service):
    text = (ROOT / "docs/api.md").read_text()
    for path, methods in service.api.get("/openapi.json").json()["paths"].items():
        for method in methods:
            assert f"`{method.upper()} {re.sub(r'(job|upload)_id', 'id', path)}`" in text


def test_the_example_spec_is_valid():
    assert parse_spec(blocks("docs/spec.md", "json")[0]).inputs


def test_the_generated_tables_are_current():
    stale = [page.name for page, text in tables.pages().items() if page.read_text() != text]
    assert not stale, "run `make docs`"


def test_the_architecture_page_names_files_that_exist():
    text = (ROOT / "docs/architecture.md").read_text()
    paths = re.findall(r"`((?:app|modelkiln|workers|tests)/[\w/.]+)`", text)
    assert len(paths) > 20
    assert [path for path in paths if not (ROOT / path).exists()] == []
