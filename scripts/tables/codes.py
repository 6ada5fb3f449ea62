"""The codes of failures and warnings, each with the first sentence of its page."""

from modelkiln.contracts import catalogue

PAGE = "report.md"


def tables() -> dict[str, list[list[str]]]:
    return {
        "failures": [["Code", "Cause"], *_rows("failure")],
        "warnings": [["Code", "Means"], *_rows("warning")],
    }


def _rows(kind: catalogue.Kind) -> list[list[str]]:
    return [
        [f"[`{page.code}`](../modelkiln/contracts/catalogue/{page.code}.md)", page.summary]
        for page in catalogue.pages()
        if page.kind == kind
    ]
