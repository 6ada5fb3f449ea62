"""The manual's pages, and their fenced blocks."""

import re

from scripts.tables import MARK
from tests.running import ROOT

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BY_HAND = [page for page in MANUAL if not page.read_text().startswith(MARK)]
FENCE = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page, *languages):
    found = FENCE.findall((ROOT / page).read_text())
    return [text for language, text in found if language in languages]
