import json


def upload(service, content):
    reply = service.api.post("/v1/uploads", files={"model": ("C:\\models\\net.pt", content)})
    assert reply.status_code == 202
    return service.api.get(reply.headers["Location"], params={"wait": 120}).json()


def test_an_upload_is_described_and_its_suggested_spec_converts(service, linear):
    found = upload(service, linear.read_bytes())
    assert (found["kind"], found["filename"]) == ("torchscript", "net.pt")
    assert found["signature"] == [{"name": "input", "type": "Tensor", "required": True}]
    form = {"upload": found["id"], "spec": json.dumps(found["suggested_spec"] | {"target": "onnx"})}
    job = service.wait(service.api.post("/v1/jobs", data=form).json()["id"])
    assert job["status"] == "succeeded"

    url = f"/v1/uploads/{found['id']}"
    assert service.api.delete(url).status_code == 409
    service.api.delete(f"/v1/jobs/{job['id']}")
    assert service.api.get(url).status_code == 200
    assert service.api.delete(url).status_code == 204
    assert service.api.get(url).status_code == 404


def test_an_upload_that_is_no_model_says_so(service):
    found = upload(service, b"hello")
    assert (found["status"], found["failure"]["code"]) == ("failed", "unrecognised-file")


def test_a_jobs_own_upload_is_inspected_when_asked_for(service, linear):
    job = service.convert(linear, target="onnx")
    found = service.api.get(f"/v1/uploads/{job['upload_id']}", params={"wait": 120}).json()
    assert found["model"]["parameters"] == 15
