"""The manual is current: its links lead somewhere, and its examples fit the code."""

import re
import shlex
from urllib.parse import urlsplit

import pytest
from modelkiln_client import arguments as client_arguments

from app.cli.arguments import parser
from modelkiln.converter import ARTIFACT_NAMES
from scripts import tables
from tests.docs.pages import BY_HAND, FENCE, MANUAL, blocks, name_of
from tests.running import ROOT
from tests.spec_text import parse_spec

MOST_WORDS = 20_000
OTHERS = [ROOT / name for name in ("CHANGELOG.md", "client/README.md", "tests/corpus/README.md")]
PACKAGES = ("app", "benchmarks", "docs", "examples", "modelkiln", "scripts", "tests", "workers")


def prose(page):
    return FENCE.sub("", page.read_text())


def links(page):
    """The file and the anchor of each link that stays in the repository."""
    for link in map(urlsplit, re.findall(r"\]\(([^)\s]+)\)", prose(page))):
        if not link.scheme:
            yield (page.parent / link.path).resolve() if link.path else page, link.fragment


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", MANUAL + OTHERS, ids=name_of)
def test_every_link_resolves(page):
    for file, anchor in links(page):
        assert file.is_file()
        assert not anchor or anchor in anchors(file), file


def test_the_readme_links_to_every_page():
    assert set(MANUAL[1:]) - {file for file, _ in links(ROOT / "README.md")} == set()


@pytest.mark.parametrize("page", BY_HAND, ids=name_of)
def test_the_files_that_a_page_names_exist(page):
    paths = re.findall(rf"`((?:{'|'.join(PACKAGES)})/[\w/.]+)`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_pages_that_the_code_names_exist():
    files = [file for package in (*PACKAGES, "client") for file in ROOT.glob(f"{package}/**/*.py")]
    named = {
        path for f in files for path in re.findall(r"(?<![\w/])docs/[\w/-]+\.md", f.read_text())
    }
    assert named
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_every_command_is_one_that_its_program_takes():
    parsers = {"modelkiln": parser(), "modelkiln-client": client_arguments.parser()}
    text = "".join(block for page in BY_HAND for block in blocks(page, "sh")).replace("\\\n", "")
    commands = re.findall(r"\b(modelkiln|modelkiln-client) ([a-z][^\n>)#]*)", text)
    assert len(commands) > 20
    for program, arguments in commands:
        parsers[program].parse_args(shlex.split(arguments))


def test_every_spec_is_valid():
    specs = [parse_spec(block) for page in BY_HAND for block in blocks(page, "json", "yaml")]
    assert len(specs) > 5


def test_every_artifact_is_listed():
    text = (ROOT / "docs/reference/results.md").read_text()
    assert [name for name in ARTIFACT_NAMES if f"`{name}`" not in text] == []


def test_the_generated_pages_are_current():
    stale = [page.name for page, text in tables.pages().items() if page.read_text() != text]
    assert not stale, "run `make docs`"


def test_the_pages_that_are_written_by_hand_stay_short():
    assert sum(len(page.read_text().split()) for page in BY_HAND) < MOST_WORDS
