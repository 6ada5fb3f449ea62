"""The codes of failures and warnings, each with the first sentence of its page."""

from modelkiln.contracts import catalogue
from scripts.tables.markdown import table

PAGE = "reference/codes.md"


def text() -> str:
    return f"""
# Failure and warning codes

Each code links to its page, which `modelkiln explain CODE` also prints. A page has an example that
gives the code and one that is fixed, and a test runs both.

## Failures

{_table("failure")}

## Warnings

{_table("warning")}
"""


def _table(kind: catalogue.Kind) -> str:
    rows = [
        [f"[`{page.code}`](../../modelkiln/contracts/catalogue/{page.code}.md)", page.summary]
        for page in catalogue.pages()
        if page.kind == kind
    ]
    return table(["Code", "Meaning"], rows)
