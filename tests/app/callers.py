"""Requests with a project's own key."""

from uuid import uuid4


def problem(reply, status):
    assert (reply.status_code, reply.json()["status"]) == (status, status), reply.text
    assert reply.headers["Content-Type"] == "application/problem+json"
    return reply.json()


def new_project():
    return f"team-{uuid4().hex[:8]}"


def new_key(service, project, role="submit", **more):
    reply = service.api.post("/v1/keys", json={"project": project, "role": role, **more})
    assert reply.status_code == 201, reply.text
    return reply.json()


def bearer(key):
    return {"Authorization": f"Bearer {key['key']}"}
