import json

import pytest
from jsonschema import Draft202012Validator, ValidationError

from modelkiln.render.schema import schema
from tests.making import FREE_X, X
from tests.running import ROOT

PUBLISHED = json.loads((ROOT / "docs/report.schema.json").read_text())
validate = Draft202012Validator(PUBLISHED).validate


def as_json(report):
    return json.loads(report.model_dump_json())


def test_the_published_schema_is_current():
    rewrite = "Run: python -m modelkiln.render.schema > docs/report.schema.json"
    assert schema() == PUBLISHED, rewrite
    Draft202012Validator.check_schema(PUBLISHED)


def test_real_reports_fit_it(convert, convert_case, linear, tensorrt):
    reports = [
        convert(linear, FREE_X, target="tensorrt").report,
        convert(linear, X | {"shape": [2, 5]}).report,
        convert_case("impossible_eigenvalues").report,
    ]
    assert [report.status for report in reports] == ["succeeded", "failed", "failed"]
    for report in reports:
        validate(as_json(report))


def test_reports_with_every_field_fit_it(blocked, saying):
    for report in (blocked, blocked.cancelled(), saying("text")):
        validate(as_json(report))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda report: report.clear(),
        lambda report: report.update(status="running"),
        lambda report: report["failure"].pop("cause"),
        lambda report: report["failure"]["location"].update(span=[1]),
        lambda report: report["blockers"][0].update(limit_of="some"),
    ],
)
def test_it_refuses_what_is_not_a_report(blocked, spoil):
    spoil(report := as_json(blocked))
    with pytest.raises(ValidationError):
        validate(report)
