"""The fields of a report."""

from modelkiln.render.schema import schema
from scripts.tables.fields import Reference

PAGE = "reference/report.md"
_LEAD = """\
# The report

This page lists the fields of `report.json`, which also has a [JSON Schema](../report.schema.json).
[Results](results.md) describes the report's other forms and the files that come with it. The
[codes](codes.md) of failures and warnings, and the [repairs](repairs.md), have their own pages.
"""
_FIRST = (
    *("Failure", "Blocker", "Finding", "Reproducer", "Stage", "Artifact", "Output", "ValueRange"),
    *("Repair", "DeclinedRepair", "Check", "Engine", "Measurements", "Lowering", "Fusion"),
    *("AskedRelease", "Pte", "Dlc"),
)


def text() -> str:
    in_the_spec = dict.fromkeys(("Input", "Accuracy"), "spec.md")
    fields = Reference(schema(), first=_FIRST, opaque={"Recipe"}, elsewhere=in_the_spec)
    return f"{_LEAD}\n{fields.text()}"
