"""The API process's peak memory while it takes a 2 GB upload and serves it as an artifact."""

import hashlib
import os
import re
import tempfile
from pathlib import Path

from app.jobs import attempts
from app.settings import Settings
from app.storage.backend import Backend
from app.storage.blobs import Staged
from modelkiln import Report
from tests.dashboard.staging import claim_job
from tests.running import Service

SIZE = 2 * 1024**3


def peak_megabytes(service):
    status = Path(f"/proc/{service.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024 / 1e6


def main():
    with tempfile.TemporaryDirectory() as name, Service(Path(name), "--no-worker") as service:
        file, block = Path(name, "large"), os.urandom(1024**2)
        with file.open("wb") as large:
            large.writelines([block] * (SIZE // len(block)))
        idle = peak_megabytes(service)
        job_id = service.queue(file)
        taken = peak_megabytes(service)

        # This script stands in for the worker, whose memory is not in question.
        staged = Staged.from_file(file)
        with Backend(Settings(data_dir=service.data)) as backend:
            lease = claim_job(backend, job_id).lease
            attempts.finish(lease, Report(status="succeeded"), {"model.onnx": staged})
        digest = hashlib.sha256()
        with service.api.stream("GET", f"/v1/jobs/{job_id}/artifacts/model.onnx") as reply:
            for chunk in reply.iter_bytes():
                digest.update(chunk)
        assert digest.hexdigest() == staged.sha256
        served = peak_megabytes(service)
    print(f"peak: {idle:.0f} MB idle, {taken:.0f} MB after taking, {served:.0f} MB after serving")
    print(f"{served * 1e6 / SIZE:.3f} of the file's size (the aim: under 200 MB)")


if __name__ == "__main__":
    main()
