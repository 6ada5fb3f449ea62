"""A hook on a running service, as its admin and its sender see it."""

import httpx

from tests.running import eventually
from tests.serving import new_secret, signed


class Hook:
    def __init__(self, service, kind="standard", **settings):
        self.service, self.secret = service, new_secret()
        fields = {"kind": kind, "secret": self.secret, "spec": {"target": "onnx"}} | settings
        self.made = service.api.post("/v1/hooks", json=fields).raise_for_status().json()
        self.url, self.own = self.made["url"], f"/v1/hooks/{self.made['id']}"

    def post(self, **request):
        request = self.service.api.build_request("POST", self.url, **request)
        del request.headers["Authorization"]
        return self.service.api.send(request)

    def send(self, body, **options):
        return self.post(**signed(self.secret, body, **options))

    def handled(self, reply: httpx.Response):
        assert reply.status_code == 202, reply.text
        path = f"/v1/deliveries/{reply.json()['id']}"
        return eventually(
            lambda: not (found := self.service.api.get(path).json())["due_at"] and found
        )

    def jobs(self, reply):
        return [self.service.wait(job_id) for job_id in self.handled(reply)["jobs"]]

    def deliveries(self):
        wanted = {"hook": self.made["id"]}
        return self.service.api.get("/v1/deliveries", params=wanted).json()["items"]

    def all_that_is_shown(self):
        paths = ["/v1/hooks", self.own, "/v1/deliveries", "/v1/callbacks", "/v1/jobs"]
        for delivery in self.deliveries():
            paths.append(f"/v1/deliveries/{delivery['id']}")
            for job_id in self.service.api.get(paths[-1]).json()["jobs"]:
                paths += [f"/v1/jobs/{job_id}", f"/v1/jobs/{job_id}/events"]
        replies = (self.service.api.get(path).raise_for_status().text for path in paths)
        return "".join(replies) + self.service.log.read_text()
