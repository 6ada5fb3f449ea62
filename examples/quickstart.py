"""Saves model.pt, sends it to a running service, and downloads the results into out/."""

import json
import os
import sys
from pathlib import Path

import httpx
import small_model

URL = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
KEY_FILE = Path(os.environ.get("MODELKILN_DATA_DIR", "modelkiln-data"), "admin.key")


def convert(api: httpx.Client) -> int:
    small_model.save("model.pt")
    spec = Path(__file__).with_name("spec.json").read_text()
    with Path("model.pt").open("rb") as model:
        reply = api.post("/v1/jobs", files={"model": model}, data={"spec": spec})
    job = f"/v1/jobs/{reply.raise_for_status().json()['id']}"
    print(f"Submitted {job}")

    with api.stream("GET", f"{job}/events") as events:  # ends when the job does
        for line in events.iter_lines():
            event = json.loads(line.removeprefix("data:")) if line.startswith("data:") else {}
            if "seconds" in event:
                print(f"  {event['stage']:9} {event['status']}")

    report = api.get(job).raise_for_status().json()["report"]
    Path("out").mkdir(exist_ok=True)
    Path("out/report.json").write_text(json.dumps(report, indent=2))
    for artifact in report["artifacts"]:
        content = api.get(f"{job}/artifacts/{artifact['name']}").raise_for_status().content
        Path("out", artifact["name"]).write_bytes(content)
        print(f"Saved out/{artifact['name']}")
    for warning in report["warnings"]:
        print(f"Warning: {warning['summary']}")
    if failure := report["failure"]:
        print(f"Failed: {failure['cause']}", *failure["hints"], sep="\n")
    return 0 if report["status"] == "succeeded" else 1


if __name__ == "__main__":
    try:
        key = os.environ.get("MODELKILN_ADMIN_KEY") or KEY_FILE.read_text().strip()
        headers = {"Authorization": f"Bearer {key}"}
        with httpx.Client(base_url=URL, headers=headers, timeout=60, trust_env=False) as client:
            sys.exit(convert(client))
    except (FileNotFoundError, httpx.ConnectError) as error:
        sys.exit(f"Start the service first, with `make run`. ({error})")
