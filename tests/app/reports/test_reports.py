"""The catalogue, the schema, and a job's report in each form."""

import json

from jsonschema import validate

from modelkiln import Report
from modelkiln.contracts import catalogue
from modelkiln.contracts.codes import Caution, Code
from modelkiln.render import markdown, terminal
from tests.making import X
from tests.running import ROOT


def test_the_codes_are_listed_with_their_summaries(service):
    listed = service.api.get("/v1/codes").json()
    assert [item["code"] for item in listed] == [*Code, *Caution]
    summary = "The engine was built and not run."
    assert {"code": "engine-not-run", "kind": "warning", "summary": summary} in listed


def test_a_codes_page_is_served_and_an_unknown_one_names_the_nearest(service):
    page = service.api.get("/v1/codes/timed-out").json()
    assert (page["kind"], page["markdown"]) == ("failure", catalogue.page("timed-out").markdown)
    reply = service.api.get("/v1/codes/timeout")
    assert reply.status_code == 404
    assert "Did you mean timed-out?" in reply.json()["detail"]


def test_a_jobs_report_comes_in_three_forms(service, linear):
    job = service.convert(linear, inputs=[X | {"shape": [2, 5]}])
    report, path = Report.model_validate(job["report"]), f"/v1/jobs/{job['id']}/report"
    schema = service.api.get("/v1/schemas/report").json()
    assert schema == json.loads((ROOT / "docs/report.schema.json").read_text())
    assert service.api.get(path).json() == job["report"]
    validate(job["report"], schema)
    for form, kind, wanted in (
        ("text", "text/plain", terminal.render(report)),
        ("markdown", "text/markdown", markdown.render(report)),
    ):
        reply = service.api.get(path, params={"format": form})
        assert reply.headers["content-type"] == f"{kind}; charset=utf-8"
        assert reply.headers["x-content-type-options"] == "nosniff"
        assert reply.text == wanted
        assert "modelkiln explain model-rejects-input" in reply.text
    reply = service.api.get(path, params={"format": "html"})
    assert (reply.status_code, reply.json()["errors"][0]["field"]) == (422, "format")


def test_a_job_has_no_report_until_it_ends(service, endless):
    job_id = service.queue(endless, inputs=[X])
    status = service.api.get(f"/v1/jobs/{job_id}/report").status_code
    service.api.post(f"/v1/jobs/{job_id}/cancel")
    service.wait(job_id)
    assert status == 409
    text = service.api.get(f"/v1/jobs/{job_id}/report", params={"format": "text"}).text
    assert "The conversion was cancelled." in text
    assert service.api.get("/v1/jobs/none/report").status_code == 404
