"""The worker's peak memory while it downloads a 2 GB model for a hook."""

import hashlib
import os
import re
import tempfile
from pathlib import Path

import psutil

from tests.app.hook import Hook
from tests.running import Service, eventually
from tests.serving import Server, reply

SIZE = 2 * 1024**3
BLOCK = os.urandom(1024**2)


def peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024 / 1e6


def fetch(hook, files, size):
    """Gives the download's seconds, once its job has ended. The bytes are no model."""
    blocks, digest = [BLOCK] * (size // len(BLOCK)), hashlib.sha256()
    for block in blocks:
        digest.update(block)
    url = files.on("/model.pt", reply(200, lambda: blocks, content_length=size))
    receipt = hook.send({"url": url, "sha256": digest.hexdigest()})
    hook.jobs(receipt)
    [download] = hook.handled(receipt)["downloads"]
    assert download["status"] == "succeeded", download
    return download["tries"][-1]["seconds"]


def main():
    with (
        tempfile.TemporaryDirectory() as name,
        Server() as files,
        Service(Path(name), allowed_hosts="127.0.0.1") as service,
    ):
        eventually(lambda: "is ready" in service.log.read_text())
        [worker], hook = psutil.Process(service.process.pid).children(), Hook(service)
        fetch(hook, files, len(BLOCK))
        small = peak_megabytes(worker)
        seconds = fetch(hook, files, SIZE)
        large = peak_megabytes(worker)
    print(f"peak: {small:.0f} MB after a 1 MB download, {large:.0f} MB after a 2 GB one")
    print(f"it took {seconds:.1f} s over loopback, {SIZE / 1e6 / seconds:.0f} MB/s")


if __name__ == "__main__":
    main()
